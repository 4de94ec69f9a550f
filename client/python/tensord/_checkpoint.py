"""A replay buffer's rows, priorities and episodes, as plain containers of torch tensors."""

from collections import deque
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np

from tensord._arrays import load_framework
from tensord._replay import ReplayBuffer
from tensord._store import Store
from tensord._tensordict import TensorDict

# Rows pass through the store a piece at a time, since it may have no room for a second copy.
PIECE_BYTES = 16 << 20
Piece = dict[str, Any]


def _copied_out(value: Any) -> Any:
    if not isinstance(value, TensorDict):
        return value.to("cpu", copy=True)
    return tuple(value.batch_size), {key: _copied_out(entry) for key, entry in value.items()}


def _copied_in(store: Store, saved: Any) -> Any:
    if not isinstance(saved, tuple):
        return saved
    batch_size, entries = saved
    rows = store.tensordict({}, batch_size)
    for key, entry in entries.items():
        rows[key] = _copied_in(store, entry)
    return rows


def save(buffer: ReplayBuffer) -> list[Piece]:
    """Oldest first. Rows that other processes add meanwhile are left out."""
    stats = buffer.stats()
    pieces: list[Piece] = []
    first, count = 0, 1
    while stats["length"] and first < stats["added"]:
        rows = buffer.rows(first, min(count, stats["added"] - first))
        rows = rows._with_framework(load_framework("torch"))
        if not len(rows):
            break
        extras = {name: getattr(rows, name).clone() for name in ("ids", "priorities", "previous")}
        pieces.append({"rows": _copied_out(rows), **extras})
        first = int(extras["ids"][-1]) + 1
        size = sum(leaf.nbytes for leaf in rows.values(True, True))
        count = max(1, PIECE_BYTES * len(rows) // max(size, len(rows)))
    return pieces


def _lanes(pieces: list[Piece]) -> tuple[int, Iterator[tuple[int, bool]]]:
    """How many episodes run at once; and for each row its lane, and whether it is the last there.

    The lane that was left first is taken first, so each of several environments keeps its own.
    """
    ids, previous = (
        list(chain.from_iterable(piece[name].tolist() for piece in pieces))
        for name in ("ids", "previous")
    )
    followed = set(previous)
    running: dict[int, int] = {}  # by the id of its latest row
    vacant: deque[int] = deque()
    places = []
    for own, before in zip(ids, previous, strict=True):
        lane = running.pop(before, None)
        if lane is None:
            lane = vacant.popleft() if vacant else len(running)
        if own in followed:
            running[own] = lane
        else:
            vacant.append(lane)
        places.append((lane, own not in followed))
    return len(vacant), iter(places)


def _grids(count: int, width: int, places: Iterator[tuple[int, bool]]) -> Iterator[tuple[Any, Any]]:
    """The next `count` rows' numbers in order, as [steps, lanes] with -1 for none.

    With each grid come the lanes whose episode ends in it.
    """
    grid: list[list[int]] = []
    ends = np.zeros(width, bool)
    latest = width
    for row in range(count):
        lane, is_last = next(places)
        if ends[lane] or len(grid) * width > count:
            yield np.array(grid), ends
            grid, ends, latest = [], np.zeros(width, bool), width
        if lane <= latest:
            grid.append([-1] * width)
        grid[-1][lane] = row
        ends[lane], latest = is_last, lane
    yield np.array(grid), ends


def check(buffer: ReplayBuffer, pieces: list[Piece]) -> None:
    """Raises, having added nothing, if the rows have other keys or shapes than the buffer's."""
    for piece in pieces[:1]:
        buffer.writer().extend(_copied_in(buffer.store, piece["rows"])[:0])


def restore(buffer: ReplayBuffer, pieces: list[Piece]) -> None:
    """Adds the rows in their order. Episodes that were still running are cut off."""
    if not pieces:
        return
    width, places = _lanes(pieces)
    writer = buffer.writer(width)
    for piece in pieces:
        rows = _copied_in(buffer.store, piece["rows"])
        priorities = piece["priorities"].numpy()
        for grid, ends in _grids(len(rows), width, places):
            writer.extend(rows[grid], grid >= 0, priorities[grid])
            writer.end_episode(ends)
