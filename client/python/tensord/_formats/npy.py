"""numpy's file of one array."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np

from tensord._errors import BadFile
from tensord._formats.contents import (
    LONE_KEY,
    STAND_INS,
    Array,
    Foreign,
    Group,
    NDArray,
    numpy_array_of,
)
from tensord._formats.outline import Item, cannot_hold, items
from tensord._formats.pieces import read_into
from tensord._tensordict import TensorDict

_format: Any = np.lib.format


def read_array(opener: Callable[[], IO[bytes]], size: int) -> Array | Foreign:
    """numpy reads the header. Its own reader of the data would make a second copy."""
    with opener() as file:
        is_first = _format.read_magic(file) == (1, 0)
        read_header = _format.read_array_header_1_0 if is_first else _format.read_array_header_2_0
        shape, is_fortran, dtype = read_header(file)
        start = file.tell()

    def fill(target: NDArray) -> Iterator[int]:
        with opener() as file:
            file.read(start)  # not a seek, after which a zip member's checksum may go unchecked
            yield from read_into(file, dtype, target.T if is_fortran else target)

    array = numpy_array_of(dtype, shape, fill)
    if isinstance(array, Array) and start + array.nbytes != size:
        raise BadFile(f"an array of {array.nbytes} bytes has {size - start} in the file")
    return array


@contextmanager
def read(path: str) -> Iterator[Group]:
    with open(path, "rb") as file:  # once, in case the path is replaced meanwhile

        def rewound() -> IO[bytes]:
            os.lseek(file.fileno(), 0, os.SEEK_SET)
            return open(file.fileno(), "rb", closefd=False)

        yield Group({LONE_KEY: read_array(rewound, os.fstat(file.fileno()).st_size)})


def check_dtype(item: Item, format: str) -> None:
    if item.dtype in STAND_INS:
        raise cannot_hold(format, item.parts, f"the dtype {item.dtype}")


def check(td: TensorDict) -> None:
    _, *entries = items(td, ".npy")
    if not entries:
        raise cannot_hold(".npy", (), "a TensorDict without a leaf")
    for item in entries:
        if item.dtype is None:
            raise cannot_hold(".npy", item.parts, "nested keys, as .npz can")
        if item is not entries[0]:
            raise cannot_hold(".npy", item.parts, "a second leaf, as .npz can")
        check_dtype(item, ".npy")


def write_array(file: IO[bytes], array: NDArray) -> None:
    _format.write_array(file, array, allow_pickle=False)


def write(td: TensorDict, path: str) -> None:
    (key,) = td.keys()
    with open(path, "wb") as file:
        write_array(file, td.leaf(key).numpy())
