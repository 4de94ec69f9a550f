"""A TensorDict as an outline and bytes, for an engine to carry to another node's store."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tensord._errors import Mismatch
from tensord._formats.contents import Parts, Shape, named
from tensord._formats.filling import Bits, placeholder
from tensord._join import lazy_stack
from tensord._tensordict import TensorDict
from tensord._unbatched import UnbatchedTensor

if TYPE_CHECKING:
    from tensord._store import Store

Bytes = np.ndarray[Any, np.dtype[np.uint8]]
Schema = dict[Parts, str]  # each leaf's dtype and the shape of a row, in words


class Array(NamedTuple):
    dtype: str
    shape: Shape
    is_unbatched: bool


class Branch(NamedTuple):
    batch_size: Shape
    entries: dict[str, "Array | Outline"]


class Stack(NamedTuple):
    dim: int
    members: list["Outline"]


Outline = Branch | Stack


def outline_of(td: TensorDict) -> Outline:
    """All but the bytes. It pickles."""
    if members := getattr(td, "tensordicts", None):
        return Stack(td._describe(None).stack_dim, [outline_of(member) for member in members])
    entries: dict[str, Array | Outline] = {}
    for key in td._keys():
        shape, dtype, is_unbatched, *_ = td._describe(key)
        entries[key] = Array(dtype, tuple(shape), is_unbatched) if dtype else outline_of(td[key])
    return Branch(tuple(td.batch_size), entries)


def allocate(store: "Store", outline: Outline) -> TensorDict:
    """Zeros on the host, to be filled through `leaf_bytes`."""
    if isinstance(outline, Stack):
        return lazy_stack([allocate(store, member) for member in outline.members], outline.dim)
    like: dict[str, Any] = {}
    for key, entry in outline.entries.items():
        like[key] = placeholder(entry.dtype, entry.shape) if isinstance(entry, Array) else {}
        if isinstance(entry, Array) and entry.is_unbatched:
            like[key] = UnbatchedTensor(like[key])
    td = store.zeros(like, (), "cpu")
    td.batch_size = outline.batch_size
    for key, entry in outline.entries.items():
        if not isinstance(entry, Array):
            td[key] = allocate(store, entry)
    return td


def leaves_of(td: TensorDict, parts: Parts = ()) -> Iterator[tuple[Parts, TensorDict]]:
    """Each leaf's key and its parent, in an order that does not depend on that of the keys."""
    if members := getattr(td, "tensordicts", None):
        for member in members:
            yield from leaves_of(member, parts)
        return
    leaves = frozenset(td._keys(False, True))
    for key in sorted(td._keys()):
        if key in leaves:
            yield (*parts, key), td
        else:
            yield from leaves_of(td[key], (*parts, key))


def bytes_of(td: TensorDict, key: Any) -> Bytes:
    """The leaf's own memory if it is contiguous and on the host, and otherwise a copy's."""
    leaf: Any = td.leaf(key)
    try:
        return np.frombuffer(leaf, np.uint8)
    except BufferError:  # also for a dtype that numpy lacks
        leaf = td.select(key).cpu().contiguous().leaf(key)
        return np.asarray(Bits(leaf)).reshape(-1).view(np.uint8)


def leaf_bytes(td: TensorDict) -> list[Bytes]:
    return [bytes_of(parent, parts[-1]) for parts, parent in leaves_of(td)]


def schema_of(td: TensorDict, batch_dims: int = 1) -> Schema:
    schema = {}
    for parts, parent in leaves_of(td):
        shape, dtype, is_unbatched, *_ = parent._describe(parts[-1])
        words = f"{dtype}{list(shape if is_unbatched else shape[batch_dims:])}"
        schema[parts] = f"an unbatched {words}" if is_unbatched else words
    return schema


def check_schemas(what: str, schemas: Mapping[str, Schema]) -> None:
    """They are keyed by where each one is."""
    (here, ours), *others = schemas.items()
    for there, theirs in others:
        for key in sorted(ours | theirs):
            if ours.get(key) != theirs.get(key):
                raise Mismatch(
                    f"{what} differ: {named(key)} is {ours.get(key, 'missing')} {here}, "
                    f"and {theirs.get(key, 'missing')} {there}"
                )
