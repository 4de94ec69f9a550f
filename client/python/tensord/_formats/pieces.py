"""Moving an array a piece at a time."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from tensord._errors import BadFile
from tensord._formats.contents import NDArray, Shape

PIECE_BYTES = 4 << 20


def slabs(shape: Shape, itemsize: int) -> Iterator[tuple[Any, ...]]:
    """Indices that cover an array in row-major order, each of at most a piece."""
    if math.prod(shape) * itemsize <= PIECE_BYTES:
        yield (...,)
    elif rows := PIECE_BYTES // (math.prod(shape[1:]) * itemsize):
        yield from ((slice(at, at + rows),) for at in range(0, shape[0], rows))
    else:
        for at in range(shape[0]):
            yield from ((at, *rest) for rest in slabs(shape[1:], itemsize))


def read_into(file: Any, stored: np.dtype[Any], target: NDArray) -> Iterator[int]:
    """Reads row-major elements of the dtype `stored`, straight into `target` where that can be."""
    is_direct = target.flags.c_contiguous and stored == target.dtype
    for index in slabs(target.shape, target.itemsize):
        piece = target[index] if is_direct else np.empty(target[index].shape, stored)
        if file.readinto(piece.reshape(-1).view(np.uint8)) != piece.nbytes:
            raise BadFile("it is cut short")
        if not is_direct:
            target[index] = piece
        yield piece.nbytes
