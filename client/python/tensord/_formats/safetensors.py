"""safetensors. Its metadata holds the batch sizes, and says if a dot nests keys."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO

from tensord._errors import BadFile
from tensord._formats.contents import Group, NDArray, array_of, bits_dtype
from tensord._formats.outline import batch_sizes, cannot_hold, items, restore_batch_sizes
from tensord._formats.pieces import read_into
from tensord._libraries import need
from tensord._tensordict import TensorDict

FORMAT = ".safetensors"
BATCH_SIZES, SEPARATOR = "tensord.batch_sizes", "tensord.separator"
DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "C64": "complex64",
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
}


def _bits(code: str) -> int:
    number = re.search(r"\d+", code)
    return int(number[0]) if number else 8


def _fill(file: IO[bytes], start: int, target: NDArray) -> Iterator[int]:
    file.seek(start)
    return read_into(file, target.dtype.newbyteorder("<"), target)


@contextmanager
def read(path: str) -> Iterator[Group]:
    """The library reads the header, and checks that the tensors fill the rest without a gap.

    So their places follow from their order. It cannot give float8 without torch, or read in place.
    """
    library = need("safetensors", "safetensors")
    with open(path, "rb") as file, library.safe_open(path, "numpy") as header:
        if not os.path.samestat(os.fstat(file.fileno()), os.stat(path)):
            raise BadFile("it was replaced while it was being opened; try again")
        metadata = header.metadata() or {}
        whole = Group()
        start = 8 + int.from_bytes(file.read(8), "little")
        for name in header.offset_keys():
            tensor = header.get_slice(name)
            code, shape = tensor.get_dtype(), tensor.get_shape()
            parts = name.split(metadata[SEPARATOR]) if SEPARATOR in metadata else [name]
            fill = partial(_fill, file, start)
            whole.add(tuple(parts), array_of(DTYPES.get(code, code), shape, fill))
            start += math.prod(shape) * _bits(code) // 8
        restore_batch_sizes(whole, metadata.get(BATCH_SIZES, "[]"))
        yield whole


def _is_nested(td: TensorDict) -> bool:
    return len(td.keys()) != len(td.keys(leaves_only=True))


def check(td: TensorDict) -> None:
    need("safetensors", "safetensors")
    _, *entries = items(td, FORMAT)
    is_nested = _is_nested(td)
    for parts, dtype, _ in entries:
        if is_nested and "." in parts[-1]:
            raise cannot_hold(FORMAT, parts, "a key with a dot, which is what joins nested keys")
        if dtype and parts == ("__metadata__",):
            raise cannot_hold(FORMAT, parts, "a leaf of that name")
        if dtype and dtype not in DTYPES.values():
            raise cannot_hold(FORMAT, parts, f"the dtype {dtype}")


def write(td: TensorDict, path: str) -> None:
    library = need("safetensors", "safetensors")
    dense = td.contiguous()
    leaves = {".".join(at): up.leaf(at[-1]) for at, dtype, up in items(dense, FORMAT) if dtype}
    specs = {
        name: library.TensorSpec(
            dtype=leaf.dtype,
            shape=leaf.shape,
            data_ptr=leaf.data_ptr,
            data_len=math.prod(leaf.shape) * bits_dtype(leaf.dtype).itemsize,
        )
        for name, leaf in leaves.items()
    }
    metadata = {BATCH_SIZES: batch_sizes(td, FORMAT)}
    if _is_nested(td):
        metadata[SEPARATOR] = "."
    library.serialize_file(specs, path, metadata)
