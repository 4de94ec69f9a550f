"""numpy's zip of arrays. A slash nests keys, and the zip's comment holds the batch sizes."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from tensord._errors import BadFile
from tensord._formats import npy
from tensord._formats.contents import Foreign, Group, named
from tensord._formats.outline import batch_sizes, cannot_hold, items, restore_batch_sizes
from tensord._tensordict import TensorDict

COMMENT = b"tensord.batch_sizes="
LONGEST_COMMENT = 65535


@contextmanager
def read(path: str) -> Iterator[Group]:
    with zipfile.ZipFile(path) as archive:
        whole = Group()
        for member in archive.infolist():
            parts = tuple(member.filename.removesuffix(".npy").split("/"))
            if member.filename.endswith(".npy"):
                try:
                    array = npy.read_array(partial(archive.open, member), member.file_size)
                except ValueError as error:
                    raise BadFile(f"{named(parts)}: {error}") from error
                whole.add(parts, array)
            elif not member.is_dir():
                whole.add(parts, Foreign("a file that is no array"))
        if archive.comment.startswith(COMMENT):
            restore_batch_sizes(whole, archive.comment.removeprefix(COMMENT).decode())
        yield whole


def _comment(td: TensorDict) -> bytes:
    return COMMENT + batch_sizes(td, ".npz").encode()


def check(td: TensorDict) -> None:
    _, *entries = items(td, ".npz")
    for item in entries:
        key = item.parts[-1]
        if "/" in key or "\\" in key:
            raise cannot_hold(".npz", item.parts, "a key with a slash or a backslash")
        if item.dtype is None and key in ("", ".", ".."):  # which unzip would follow
            raise cannot_hold(".npz", item.parts, "a nested TensorDict of that name")
        npy.check_dtype(item, ".npz")
    if len(_comment(td)) > LONGEST_COMMENT:
        raise cannot_hold(".npz", (), "so many nested batch sizes")


def write(td: TensorDict, path: str) -> None:
    """As `np.savez` does, which would take the keys "file" and "allow_pickle" for its options."""
    with zipfile.ZipFile(path, "w") as archive:
        archive.comment = _comment(td)
        for parts, dtype, parent in items(td, ".npz"):
            if dtype:
                with archive.open("/".join(parts) + ".npy", "w", force_zip64=True) as member:
                    npy.write_array(member, parent.leaf(parts[-1]).numpy())
