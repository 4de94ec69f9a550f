"""Replacing a file or a folder in one step, once the new one is on the disk."""

import ctypes
import errno
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tensord._errors import BadValue, SystemFailure

AT_FDCWD, RENAME_EXCHANGE = -100, 2


def _sync(path: str) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some file systems cannot sync a folder, and need not
            raise
    finally:
        os.close(fd)


def _exchange(new: str, old: str) -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.renameat2(AT_FDCWD, os.fsencode(new), AT_FDCWD, os.fsencode(old), RENAME_EXCHANGE):
        raise SystemFailure(
            f"the old folder cannot be replaced in one step ({os.strerror(ctypes.get_errno())}); "
            "save under a new name"
        )


@contextmanager
def replacement(path: str, check_folder: Callable[[str], None] | None) -> Iterator[str]:
    """Gives an empty file to write, which becomes `path` unless there is an exception.

    With `check_folder` it is a folder, and that function raises if an old one has to be kept.
    """
    target = os.path.realpath(path)
    parent = os.path.dirname(target)

    def check_old() -> bool:
        if not os.path.exists(target):
            return False
        if check_folder:
            check_folder(target)
        elif not os.path.isfile(target):
            raise BadValue("it exists, and is not a regular file")
        return True

    exists = check_old()
    # A folder also for a file, since a library may write temporary files of its own beside it.
    scratch = tempfile.mkdtemp(prefix=".tensord-", suffix=".partial", dir=parent)
    try:
        new = os.path.join(scratch, "new")
        if check_folder:
            os.mkdir(new)
        else:
            open(new, "xb").close()
        mode = stat.S_IMODE(os.stat(target if exists else new).st_mode)
        yield new
        for folder, folders, files in os.walk(new):
            for name in folders + files:
                _sync(os.path.join(folder, name))
        os.chmod(new, mode)
        _sync(new)
        if check_old() and check_folder:  # again, since writing may have taken long
            _exchange(new, target)
        else:
            os.replace(new, target)
        _sync(parent)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
