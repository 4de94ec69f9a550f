"""A shard's part of a sample as plain bytes, and the parts of all shards as one batch.

What is the same for every draw is worked out once: done each time, it costs as much as Ray's call.
"""

import functools
import pickle
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensord._arrays import NUMPY
from tensord._errors import BadValue
from tensord._formats.contents import Parts
from tensord._moving import (
    Outline,
    Schema,
    allocate,
    bytes_of,
    leaf_bytes,
    leaves_of,
    outline_of,
    schema_of,
)
from tensord._store import Store
from tensord._tensordict import TensorDict
from tensord.ray._calls import Address, shard_at

Numbers = np.ndarray[Any, Any]

REMEMBERED_LAYOUTS = 256


class Order(NamedTuple):
    size: int
    length: int
    pad: bool
    seed: int | None


class Part(NamedTuple):
    size: int
    layout: bytes  # which `read_layout` opens
    leaves: list[bytes]
    ids: bytes
    rarities: bytes | None
    summed_weight: float
    least_weight: float


# By daemon, buffer and window length.
_layouts: dict[tuple[int, int, int], tuple[bytes, list[Parts]]] = {}


def _layout_of(key: tuple[int, int, int], rows: TensorDict) -> tuple[bytes, list[Parts]]:
    if not (found := _layouts.get(key)):
        if len(_layouts) >= REMEMBERED_LAYOUTS:
            _layouts.clear()
        layout = pickle.dumps((outline_of(rows[:1]), schema_of(rows, rows.batch_dims)))
        found = _layouts[key] = layout, [parts for parts, _ in leaves_of(rows)]
    return found


@functools.lru_cache(REMEMBERED_LAYOUTS)
def read_layout(layout: bytes) -> tuple[Outline, Schema]:
    opened: tuple[Outline, Schema] = pickle.loads(layout)
    return opened


def draw(store: Store, address: Address, order: Order, shard: int, shards: int) -> Part | BadValue:
    """A shard that has nothing to give says why, which matters only if none has."""
    buffer = shard_at(store, address)
    try:
        rows = buffer._sample_with_odds(order.size, order.length, order.pad, 0, order.seed)
    except BadValue as error:
        return error.with_traceback(None)
    layout, keys = _layout_of((store._instance, buffer._version, order.length), rows)
    leaves = [bytes_of(rows, key).tobytes() for key in keys]
    plain = rows._with_framework(NUMPY)
    ids = plain.ids * shards + shard
    ids = np.maximum(ids, -1) if order.pad else ids
    rarities = plain._rarities.tobytes() if hasattr(plain, "_rarities") else None
    return Part(order.size, layout, leaves, ids.tobytes(), rarities, *plain._odds.tolist())


class Drawn(NamedTuple):
    """Rows, and beside them what each needs to be in a sample."""

    rows: TensorDict
    ids: Numbers
    rarities: Numbers | None

    def span(self, start: int, count: int) -> "Drawn":
        at = slice(start, start + count)
        rarities = None if self.rarities is None else self.rarities[at]
        return Drawn(self.rows[at].clone(), self.ids[at], rarities)

    def batch(self, beta: float, pads: bool) -> TensorDict:
        extras = {"ids": self.ids}
        if self.rarities is not None:
            extras["weights"] = (self.rarities**beta).astype(np.float32)
        if pads:
            extras["mask"] = self.ids >= 0
        self.rows._make_sample(extras)
        return self.rows


def _first(rows: bytes, part: Part, count: int) -> memoryview:
    return memoryview(rows)[: len(rows) // part.size * count]


class Tray:
    """Rows in the store, where the parts of one sample after another are laid end to end."""

    def __init__(self, store: Store, layout: bytes, size: int) -> None:
        self.layout, self.size = layout, size
        self._rows = allocate(store, read_layout(layout)[0])[np.zeros(size, np.int64)]
        self._leaves = [leaf.data for leaf in leaf_bytes(self._rows)]

    def mix(self, parts: Mapping[int, Part], counts: Sequence[int], places: Numbers) -> Drawn:
        """A private copy of the first rows of each part, in the order of `places`."""
        least = min(part.least_weight for part in parts.values())
        ids, rarities, start = [], [], 0
        for shard, part in parts.items():
            count = counts[shard]
            for leaf, given in zip(self._leaves, part.leaves, strict=True):
                width = len(leaf) // self.size
                leaf[start * width : (start + count) * width] = _first(given, part, count)
            start += count
            ids.append(_first(part.ids, part, count))
            if part.rarities is not None:
                # Both are infinite where no row has any priority.
                scale = 1 if part.least_weight == least else least / part.least_weight
                rarities.append(np.frombuffer(part.rarities)[:count] * scale)
        rows = self._rows[places]
        numbers = np.frombuffer(b"".join(ids), np.int64).reshape(rows.batch_size)[places]
        return Drawn(rows, numbers, np.concatenate(rarities)[places] if rarities else None)
