"""A TensorDict that is to be saved: its entries, what to refuse, and its batch sizes as text."""

import json
from collections.abc import Iterator
from typing import NamedTuple

from tensord._errors import BadFile, BadValue
from tensord._formats.contents import Group, Parts, Shape, named
from tensord._tensordict import TensorDict


class Item(NamedTuple):
    parts: Parts
    dtype: str | None  # None for a TensorDict
    td: TensorDict  # the entry itself, or the parent of a leaf


def cannot_hold(format: str, parts: Parts, what: str) -> BadValue:
    return BadValue(f"{named(parts)}: {format} cannot hold {what}; save to .tensord instead")


def items(td: TensorDict, format: str, parts: Parts = (), stacks: bool = False) -> Iterator[Item]:
    """Every entry, parents first. Refuses unbatched ones, and lazy stacks unless `stacks`."""
    if members := getattr(td, "tensordicts", None):
        if not stacks:
            raise cannot_hold(format, parts, "a lazy stack, which contiguous() would make dense")
        for member in members:
            yield from items(member, format, parts, stacks)
        return
    yield Item(parts, None, td)
    for key in td._keys():
        _, dtype, is_unbatched, *_ = td._describe(key)
        if is_unbatched:
            raise cannot_hold(format, (*parts, key), "an unbatched entry")
        if dtype is None:
            yield from items(td[key], format, (*parts, key), stacks)
        else:
            yield Item((*parts, key), dtype, td)


def batch_sizes(td: TensorDict, format: str) -> str:
    """For formats that are a flat list of arrays: JSON pairs of a key and its batch size.

    A nested TensorDict is listed only if it is empty or differs from its parent.
    """
    sizes: dict[Parts, Shape] = {}
    listed = []
    for parts, dtype, inner in items(td, format):
        if dtype is None:
            sizes[parts] = tuple(inner.batch_size)
            if not parts or sizes[parts] != sizes[parts[:-1]] or not inner.keys():
                listed.append((parts, sizes[parts]))
    return json.dumps(listed, separators=(",", ":"))


def restore_batch_sizes(whole: Group, text: str) -> None:
    for parts, sizes in json.loads(text):
        if not all(type(part) is str for part in parts) or not all(type(n) is int for n in sizes):
            raise BadFile("its record of batch sizes is damaged")
        whole.group_at(tuple(parts)).batch_size = tuple(sizes)
