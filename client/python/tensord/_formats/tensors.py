"""The contents of what torch or tensordict has mapped from a file."""

import sys
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from tensord._formats.contents import Entry, Foreign, Group, NDArray, array_of, numpy_array_of
from tensord._formats.pieces import slabs
from tensord._unbatched import is_unbatched

BATCH_SIZE = "tensord_batch_size"  # an attribute of an OrderedDict


def _fill_from_tensor(tensor: Any, target: NDArray) -> Iterator[int]:
    torch = sys.modules["torch"]
    source = tensor.detach().as_subclass(torch.Tensor)
    destination = torch.from_numpy(target).view(source.dtype)
    for index in slabs(target.shape, target.itemsize):
        destination[index].copy_(source[index])
        yield target[index].nbytes


def _tensor(tensor: Any) -> Entry:
    is_dense = tensor.layout == sys.modules["torch"].strided
    if tensor.is_nested or tensor.is_meta or tensor.is_quantized or not is_dense:
        return Foreign("a sparse, nested, quantized or meta tensor")
    dtype = str(tensor.dtype).removeprefix("torch.")
    return array_of(dtype, tensor.shape, partial(_fill_from_tensor, tensor))


def _numbers(value: Any) -> Entry:
    items = value if isinstance(value, (list, tuple)) else [value]
    dtype = None
    if type(items[0]) is int:  # numpy would make floats of a mix of int64 and uint64
        low, high = min(items), max(items)
        dtype = np.dtype("int64" if low < 0 or high < 2**63 else "uint64")
        if low < np.iinfo(dtype).min or high > np.iinfo(dtype).max:
            return Foreign("integers that fit neither int64 nor uint64")
    array = np.asarray(value, dtype)

    def fill(target: NDArray) -> Iterator[int]:
        target[...] = array
        yield target.nbytes

    return numpy_array_of(array.dtype, array.shape, fill)


def _group(pairs: Any, batch_size: Any = None, stack_dim: int | None = None) -> Group:
    group = Group({}, None if batch_size is None else tuple(batch_size), stack_dim)
    for key, value in pairs:
        is_named = isinstance(key, (str, int))
        group.add((str(key),), entry_of(value) if is_named else Foreign("a key that is no string"))
    return group


def _collection(tensordict: Any, value: Any) -> Entry:
    if tensordict.utils.is_non_tensor(value):
        return Foreign("strings or other non-tensor data")
    if tensordict.is_tensorclass(value):
        group = entry_of(value._tensordict)
        for key, other in value._non_tensordict.items():
            if other is not None and isinstance(group, Group):
                group.add((key,), Foreign("strings or other non-tensor data"))
        return group
    if isinstance(value, tensordict.LazyStackedTensorDict):
        return _group(enumerate(value.tensordicts), value.batch_size, value.stack_dim)
    return _group(value.items(), value.batch_size)


def entry_of(value: Any) -> Entry:
    tensordict = sys.modules.get("tensordict")
    if is_unbatched(value):
        return Foreign("an unbatched entry")
    if isinstance(value, sys.modules["torch"].Tensor):
        return _tensor(value)
    if tensordict and tensordict.is_tensor_collection(value):
        return _collection(tensordict, value)
    if isinstance(value, Mapping):
        return _group(value.items(), getattr(value, BATCH_SIZE, None))
    if isinstance(value, (int, float, complex)):
        return _numbers(value)
    if isinstance(value, (list, tuple)):
        is_numbers = {type(item) for item in value} in ({bool}, {int}, {float})
        return _numbers(value) if is_numbers else _group(enumerate(value))
    return Foreign("None" if value is None else f"a {type(value).__name__}")
