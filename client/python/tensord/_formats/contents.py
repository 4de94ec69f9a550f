"""What a file holds, as it is known before any of the data is read."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from tensord._arrays import _flat, refuse_name
from tensord._errors import BadFile, BadKey, BadType
from tensord._formats.advice import keys_option, option
from tensord._keys import Key

Parts = tuple[str, ...]
Shape = tuple[int, ...]
NDArray = np.ndarray[Any, Any]
# Writes a leaf into a contiguous array, and yields the number of bytes after each piece.
Fill = Callable[[NDArray], Iterator[int]]

LONE_KEY = "data"  # for a file that is one array without a name
# The dtypes that numpy lacks, and the integers that their bits are handled as.
STAND_INS = {"bfloat16": "uint16", "float8_e4m3fn": "uint8", "float8_e5m2": "uint8"}
DTYPES = {
    *"bool uint8 uint16 uint32 uint64 int8 int16 int32 int64".split(),
    *"float16 float32 float64 complex64 complex128".split(),
    *STAND_INS,
}


def bits_dtype(dtype: str) -> np.dtype[Any]:
    return np.dtype(STAND_INS.get(dtype, dtype))


@dataclass
class Array:
    dtype: str
    find_shape: Callable[[], Shape]  # called only for a key that is loaded, since it may read
    fill: Fill

    @cached_property
    def shape(self) -> Shape:
        return self.find_shape()

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * bits_dtype(self.dtype).itemsize


@dataclass
class Foreign:
    """An entry that tensord cannot hold. It is an error unless `keys=` leaves it out."""

    what: str


@dataclass
class Group:
    """A TensorDict. With `stack_dim` it is a lazy stack, and the entries are its members."""

    entries: dict[str, "Entry"] = field(default_factory=dict)
    batch_size: Shape | None = None
    stack_dim: int | None = None

    def group_at(self, parts: Parts) -> "Group":
        """The nested group, which is made if it is not there."""
        group = self
        for depth, part in enumerate(parts):
            inner = group.entries.setdefault(part, Group())
            if not isinstance(inner, Group):
                raise BadFile(f"{named(parts[: depth + 1])} is in the file twice")
            group = inner
        return group

    def add(self, parts: Parts, entry: "Entry") -> None:
        entries = self.group_at(parts[:-1]).entries
        if parts[-1] in entries:
            raise BadFile(f"{named(parts)} is in the file twice")
        entries[parts[-1]] = entry


Entry = Array | Foreign | Group


def array_of(dtype: str, shape: Any, fill: Fill) -> Array | Foreign:
    if dtype not in DTYPES:
        return Foreign(f"the dtype {dtype}")
    return Array(dtype, lambda: tuple(shape), fill)


def numpy_array_of(dtype: np.dtype[Any], shape: Any, fill: Fill) -> Array | Foreign:
    if dtype.kind in "SUT":
        return Foreign("strings")
    if dtype.hasobject:
        return Foreign("Python objects, which are never unpickled")
    return array_of(str(dtype) if dtype.kind == "V" else dtype.name, shape, fill)


def as_key(parts: Parts) -> Key:
    return parts[0] if len(parts) == 1 else parts


def named(parts: Parts) -> str:
    return f"key {as_key(parts)!r}" if parts else "the top level"


def leaves(entry: Entry, parts: Parts = ()) -> Iterator[tuple[Parts, Array | Foreign]]:
    if isinstance(entry, Group):
        for key, inner in entry.entries.items():
            yield from leaves(inner, (*parts, key))
    else:
        yield parts, entry


def _select(entry: Entry, wanted: list[Parts], parts: Parts) -> Entry:
    if () in wanted or isinstance(entry, Foreign):
        return entry
    if isinstance(entry, Array):
        raise BadKey(f"the file has no {named(parts + wanted[0])}")
    if entry.stack_dim is not None:
        members = {at: _select(member, wanted, parts) for at, member in entry.entries.items()}
        return replace(entry, entries=members)
    below: dict[str, list[Parts]] = {}
    for first, *rest in wanted:
        if first not in entry.entries:
            there = f"{list(entry.entries)!r:.300}"
            raise BadKey(f"the file has no {named((*parts, first))}; that level has {there}")
        below.setdefault(first, []).append(tuple(rest))
    chosen = {key: _select(entry.entries[key], rest, (*parts, key)) for key, rest in below.items()}
    return replace(entry, entries=chosen)


def select(whole: Group, keys: tuple[Key, ...] | None) -> Group:
    if keys is None:
        return whole
    for key in keys:
        if not isinstance(key, (str, tuple)) or key == ():
            refuse_name(key)
    chosen = _select(whole, [_flat(key) for key in keys], ())
    assert isinstance(chosen, Group)
    return chosen


def _loadable(group: Group, parts: Parts) -> Iterator[Parts]:
    """The fewest keys that cover all that is not foreign. Their data may yet be refused."""
    if group.stack_dim is not None:  # whose keys are those of its members
        members = [m for m in group.entries.values() if isinstance(m, Group)]
        each = [list(_loadable(member, parts)) for member in members] or [[]]
        yield from (key for key in each[0] if all(key in others for others in each))
        return
    for key, entry in group.entries.items():
        if not any(isinstance(leaf, Foreign) for _, leaf in leaves(entry)):
            yield (*parts, key)
        elif isinstance(entry, Group):
            yield from _loadable(entry, (*parts, key))


def refusal(parts: Parts, what: str, advice: str = "") -> BadType:
    advice = advice or f"leave it out with {option('keys')}"
    return BadType(f"{named(parts)} holds {what}, and cannot be stored; {advice}")


def refuse_foreign(group: Group) -> None:
    for parts, leaf in leaves(group):
        if isinstance(leaf, Foreign):
            rest = [as_key(key) for key in _loadable(group, ())]
            advice = f"try {keys_option(rest)}, whose types fit but whose data is not checked yet"
            raise refusal(parts, leaf.what, advice if rest else "")
