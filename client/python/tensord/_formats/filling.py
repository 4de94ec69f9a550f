"""From a file's contents to a private TensorDict: zeros first, which are then filled in place."""

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from tensord._arrays import numpy_dtype
from tensord._devices import CPU, device_name
from tensord._errors import BadFile
from tensord._formats.contents import (
    STAND_INS,
    Array,
    Entry,
    Group,
    Parts,
    Shape,
    bits_dtype,
    leaves,
    named,
)
from tensord._join import lazy_stack
from tensord._native import Leaf
from tensord._progress import Progress
from tensord._tensordict import TensorDict

if TYPE_CHECKING:
    from tensord._store import Store


def _leading(entry: Entry) -> set[Shape]:
    """The first dimensions that are found in an entry."""
    if isinstance(entry, Array):
        return {entry.shape[:1]}
    assert isinstance(entry, Group)
    if entry.batch_size is not None:
        return {entry.batch_size[:1]}
    return {size for inner in entry.entries.values() for size in _leading(inner)}


def placeholder(dtype: str, shape: Shape) -> Any:
    """An array of that dtype and shape, which takes no memory."""
    torch = sys.modules.get("torch")
    if torch and dtype in STAND_INS:  # then there is no need for ml_dtypes
        return torch.empty((), dtype=getattr(torch, dtype), device="cpu").expand(shape)
    return np.broadcast_to(np.zeros((), numpy_dtype(dtype)), shape)


def _like(array: Array) -> Any:
    return placeholder(array.dtype, array.shape)


def _zeros(store: "Store", group: Group, device: int, inherited: Shape | None) -> TensorDict:
    """A group without a batch size takes `inherited`, or else the first dimension of its leaves."""
    nested = {key: entry for key, entry in group.entries.items() if isinstance(entry, Group)}
    if group.stack_dim is not None:
        members = [_zeros(store, member, device, None) for member in nested.values()]
        return lazy_stack(members, group.stack_dim)
    batch_size = inherited if group.batch_size is None else group.batch_size
    if batch_size is None and len(sizes := _leading(group)) == 1:
        batch_size = sizes.pop() or None
    like: dict[str, Any] = {
        key: _like(e) if isinstance(e, Array) else {} for key, e in group.entries.items()
    }
    td = store.zeros(like, (), device_name(device))
    td.batch_size = batch_size or ()
    for key, inner in nested.items():
        td[key] = _zeros(store, inner, device, batch_size)
    return td


class Bits:
    """Shows numpy a contiguous leaf of any dtype, and keeps it alive."""

    def __init__(self, leaf: Leaf) -> None:
        self.leaf = leaf
        self.__array_interface__ = {
            "version": 3,
            "data": (leaf.data_ptr, False),
            "shape": leaf.shape,
            "typestr": bits_dtype(leaf.dtype).str,
        }


def _fill_leaf(td: TensorDict, key: str, array: Array, device: int) -> Iterator[int]:
    if device == CPU:
        yield from array.fill(np.asarray(Bits(td.leaf(key))))
        return
    staged = td.store.zeros({key: _like(array)}, (), "cpu")
    yield from array.fill(np.asarray(Bits(staged.leaf(key))))
    td.set_(key, staged.leaf(key))


def _fill(td: Any, group: Group, device: int, parts: Parts) -> Iterator[int]:
    members = None if group.stack_dim is None else td.tensordicts
    for at, (key, entry) in enumerate(group.entries.items()):
        if isinstance(entry, Group):
            yield from _fill(members[at] if members else td[key], entry, device, (*parts, key))
        elif isinstance(entry, Array) and entry.nbytes:
            try:
                yield from _fill_leaf(td, key, entry, device)
            except BadFile as error:
                raise BadFile(f"{named((*parts, key))}: {error}") from None


def build(
    store: "Store", group: Group, batch_size: Any, device: int, label: str | None
) -> TensorDict:
    """With a `label`, there is a progress bar."""
    device = max(device, CPU)
    td = _zeros(store, group, device, None if batch_size is None else ())
    if batch_size is not None:
        td.batch_size = batch_size
    total = sum(leaf.nbytes for _, leaf in leaves(group) if isinstance(leaf, Array))
    bar = Progress(label, total, "bytes") if label else None
    done = 0
    for count in _fill(td, group, device, ()):
        done += count
        if bar and count:
            bar.show(done)
    return td
