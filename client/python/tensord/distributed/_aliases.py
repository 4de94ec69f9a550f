"""Which memory a shard's leaves lie in, since rows that move in place must have their own."""

import itertools
from types import SimpleNamespace
from typing import Any

import numpy as np

from tensord._errors import BadValue
from tensord._formats.contents import Parts, bits_dtype, named
from tensord._moving import leaves_of
from tensord._tensordict import TensorDict


def addresses_of(td: TensorDict) -> dict[Parts, int]:
    return {key: parent.leaf(key[-1]).data_ptr for key, parent in leaves_of(td)}


def _footprint(leaf: Any) -> Any:
    """An array at the leaf's addresses. They may be a GPU's, so it must never be read."""
    dtype = bits_dtype(leaf.dtype)
    interface = {"version": 3, "data": (leaf.data_ptr, True), "typestr": dtype.str}
    interface |= {"shape": leaf.shape, "strides": tuple(s * dtype.itemsize for s in leaf._strides)}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _mix_rows(one: Any, other: Any) -> bool:
    """Within a row they may overlap, since a row moves as a whole."""
    return np.shares_memory(one, other) and (
        one.strides[0] != other.strides[0]
        or np.shares_memory(one[:1], other[1:])
        or np.shares_memory(one[1:], other[:1])
    )


def refuse_shared_rows(rows: TensorDict) -> None:
    leaves = {key: parent.leaf(key[-1]) for key, parent in leaves_of(rows)}
    arrays = {key: _footprint(leaf) for key, leaf in leaves.items() if all(leaf.shape)}
    for one, other in itertools.combinations_with_replacement(arrays, 2):
        if _mix_rows(arrays[one], arrays[other]):
            raise BadValue(
                f"rows of {named(one)} share memory with other rows of {named(other)}, so they "
                "cannot move apart; put a copy under one of those keys"
            )
