"""Other libraries' file formats, one module each.

A module has `read(path)`, a context manager that gives the file's `contents.Group`. If the format
can be saved, it also has `check(td)`, which refuses what it cannot hold, and `write(td, path)`.
"""

import errno
import importlib
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from tensord._errors import BadFile, BadType, BadValue, Error, SystemFailure
from tensord._formats import contents, filling, replacing
from tensord._formats.advice import option
from tensord._keys import Key
from tensord._tensordict import TensorDict

if TYPE_CHECKING:
    from tensord._store import Store

SNAPSHOT, MEMMAP = "tensord", "memmap"
EXTENSIONS = {
    SNAPSHOT: (".tensord",),
    "npy": (".npy",),
    "npz": (".npz",),
    "safetensors": (".safetensors",),
    "pt": (".pt", ".pth"),
    MEMMAP: (),
    "hdf5": (".hdf5", ".h5"),
    "parquet": (".parquet",),
    "arrow": (".arrow", ".feather"),
    "arrows": (".arrows",),
}


class MissingFile(SystemFailure, FileNotFoundError):
    """There is nothing at the path."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.errno = errno.ENOENT


def choose(path: str, format: str | None) -> str:
    """The name of the format that was asked for, or else that the path stands for."""
    if format is None and os.path.isfile(os.path.join(path, "meta.json")):
        return MEMMAP
    suffix = os.path.splitext(path)[1] if format is None else "." + format.removeprefix(".")
    for name, extensions in EXTENSIONS.items():
        if suffix.lower() in (extensions if format is None else (f".{name}", *extensions)):
            return name
    names = ", ".join(EXTENSIONS)
    if format is not None:
        raise BadValue(f"there is no format {format!r}; the formats are {names}")
    known = " ".join(extension for each in EXTENSIONS.values() for extension in each)
    raise BadValue(
        f"cannot tell the format of {path!r}: end its name in one of {known}, "
        f"or pass {option('format')} one of {names}"
    )


@contextmanager
def _reported(action: str, otherwise: type[Error]) -> Iterator[None]:
    """Puts the path in every error. Libraries raise all manner of types for a damaged file."""
    try:
        yield
    except Error as error:
        error.args = (f"{action}: {error}",)
        raise
    except FileNotFoundError as error:
        raise MissingFile(f"{action}: {error.strerror or error}") from error
    except (PermissionError, IsADirectoryError, NotADirectoryError) as error:
        raise SystemFailure(f"{action}: {error.strerror or error}") from error
    except (MemoryError, Warning):
        raise
    except Exception as error:
        raise otherwise(f"{action}: {str(error) or type(error).__name__}") from error


def choose_to_load(path: str, format: str | None) -> str:
    """As `choose`, but refuses what is not there or is no file: a FIFO would never open."""
    if format is not None or os.path.isfile(os.path.join(path, "meta.json")):
        format = choose(path, format)
    with _reported(f"cannot load {path!r}", SystemFailure):
        if "\0" in path:
            raise BadValue("a path cannot have a null byte")
        mode = os.stat(path).st_mode
        if format == MEMMAP:
            if not stat.S_ISDIR(mode):
                raise BadFile("it is not a folder, as a memmap is")
        elif stat.S_ISDIR(mode):
            raise BadFile(
                "it is a folder, and only a memmap, which has a meta.json, is loaded from one; "
                "load the files of a Parquet or Arrow dataset one by one, and join them with "
                "tensord.cat"
            )
        elif not stat.S_ISREG(mode):
            raise BadFile("it is not a regular file")
    return format or choose(path, None)


def load(
    store: "Store",
    path: str,
    format: str,
    batch_size: Any,
    keys: tuple[Key, ...] | None,
    device: int,
    progress: bool,
) -> TensorDict:
    """The file, as an unnamed TensorDict."""
    module = importlib.import_module(f"{__name__}.{format}")
    with _reported(f"cannot load {path!r}", BadFile):
        if format != MEMMAP:
            open(path, "rb").close()  # so that an unreadable file is not called a damaged one
        with module.read(path) as whole:
            chosen = contents.select(whole, keys)
            contents.refuse_foreign(chosen)
            label = f"tensord: loading {os.path.basename(path.rstrip('/'))!r}" if progress else None
            return filling.build(store, chosen, batch_size, device, label)


def save(data: Any, path: str, format: str) -> None:
    module = importlib.import_module(f"{__name__}.{format}")
    with _reported(f"cannot save to {path!r}", SystemFailure):
        if not hasattr(module, "write"):
            raise BadValue(f"{format} can only be loaded; save to .tensord, .safetensors or .npz")
        if not isinstance(data, TensorDict):
            raise BadType(
                f"{format} holds a tensord.TensorDict, not a {type(data).__name__}; "
                "a queue or a replay buffer is saved to .tensord"
            )
        td = data.clone(recurse=False)  # whose keys nobody else can change
        module.check(td)
        folder_check = module.check_replaceable if format == MEMMAP else None
        with replacing.replacement(path, folder_check) as scratch:
            module.write(td.cpu(), scratch)
