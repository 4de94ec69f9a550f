"""Moves rows between the shards in place, a bounded number at a time.

A node receives as many rows as it sends, so those that come take the slots of those that have gone.
Each node then sorts its rows into their places, which makes the outcome independent of history.
"""

from functools import partial

import numpy as np
import torch
import torch.distributed as dist

from tensord._join import cat
from tensord._moving import bytes_of, leaves_of
from tensord._tensordict import TensorDict
from tensord.distributed._aliases import refuse_shared_rows
from tensord.distributed._nodes import Nodes
from tensord.distributed._placement import Numbers, Placement

_NOTHING = np.empty(0, np.uint8)


def _share(count: int, turn: int, turns: int) -> slice:
    return slice(count * turn // turns, count * (turn + 1) // turns)


class _Mover:
    """One rank of each node does this."""

    def __init__(self, rows: TensorDict, node: int, old: Placement, new: Placement) -> None:
        self.rows, self.start = rows, old.starts[node]
        self.places = new.places_of(old.ids_at(node, np.arange(len(rows))))  # of each slot's row
        starts = np.array(new.starts)
        by_place = np.argsort(self.places)
        self.leaving = np.split(
            by_place, np.searchsorted(self.places, starts[1:-1], sorter=by_place)
        )
        self.leaving[node] = by_place[:0]
        self.free = by_place[:0]
        self.waiting = self._parcel(self.free)  # a turn may bring a few more rows than it takes

    def _parcel(self, slots: Numbers) -> TensorDict:
        parcel = self.rows.store.tensordict({"places": self.places[slots]}, [len(slots)])
        return parcel.set("rows", self.rows[slots].cpu())

    def pack(self, turn: int, turns: int, arriving: int) -> None:
        slots = np.concatenate([to[_share(len(to), turn, turns)] for to in self.leaving])
        self.free = np.concatenate([self.free, slots])
        self.outgoing = self._parcel(slots)
        self.incoming = self._parcel(np.zeros(arriving, np.int64))

    def unpack(self) -> None:
        del self.outgoing
        left = [self._settle(self.waiting), self._settle(self.incoming)]
        self.waiting = cat(left)
        del self.incoming

    def _settle(self, parcel: TensorDict) -> TensorDict:
        slots, self.free = np.split(self.free, [len(parcel)])
        self.rows[slots] = parcel["rows"][: len(slots)]
        self.places[slots] = parcel.leaf("places").numpy()[: len(slots)]
        rest: TensorDict = parcel[len(slots) :]
        return rest

    def sort(self, at_once: int) -> None:
        """Fills the slots in order. The rows that are in the way go where the right ones were."""
        del self.leaving, self.free
        targets = self.places
        targets -= self.start
        slots = np.empty_like(targets)
        slots[targets] = np.arange(len(targets))
        for first in range(0, len(targets), at_once):
            end = min(first + at_once, len(targets))
            sources = slots[first:end]
            vacated = sources[sources >= end]
            displaced = first + np.flatnonzero(targets[first:end] >= end)
            wanted = self.rows[sources]
            self.rows[vacated] = self.rows[displaced]
            self.rows[first:end] = wanted
            del wanted
            targets[vacated] = targets[displaced]
            slots[targets[vacated]] = vacated


def _carry(
    nodes: Nodes, mover: _Mover | None, widths: dict[tuple[str, ...], int], counts: Numbers
) -> None:
    """`counts` has the rows that each node sends to each. Ranks that move none take part too."""
    sent, received = np.zeros((2, dist.get_world_size(nodes.group)), np.int64)
    if mover:
        sent[nodes.leaders], received[nodes.leaders] = counts[nodes.node], counts[:, nodes.node]
    for key, width in widths.items():
        source = bytes_of(mover.outgoing, key) if mover and sent.any() else _NOTHING
        target = bytes_of(mover.incoming, key) if mover and received.any() else _NOTHING
        splits = (received * width).tolist(), (sent * width).tolist()
        with nodes.talking():
            dist.all_to_all_single(
                torch.from_numpy(target), torch.from_numpy(source), *splits, group=nodes.group
            )


def movable_rows(shard: TensorDict) -> TensorDict:
    keys = [key for key, parent in leaves_of(shard) if not parent._describe(key[-1]).is_unbatched]
    rows: TensorDict = shard.select(*keys)
    refuse_shared_rows(rows)
    return rows


def exchange(
    nodes: Nodes, rows: TensorDict, old: Placement, new: Placement, chunk_bytes: int
) -> None:
    widths: dict[tuple[str, ...], int] = {
        ("rows", *key): len(bytes_of(rows[:1], key)) for key, _ in leaves_of(rows)
    }
    widths[("places",)] = 8
    at_once = max(1, chunk_bytes // sum(widths.values()))
    turns = -(-max(old.lengths) // at_once)

    leads = nodes.rank in nodes.leaders
    mover = nodes.patiently(lambda: _Mover(rows, nodes.node, old, new) if leads else None)
    leaving = nodes.gather([len(slots) for slots in mover.leaving] if mover else None)
    totals = np.array([leaving[leader] for leader in nodes.leaders])

    def prepare(turn: int, counts: Numbers) -> None:
        if mover and turn:
            mover.unpack()
        if mover and turn < turns:
            mover.pack(turn, turns, int(counts[:, nodes.node].sum()))

    for turn in range(turns + 1):
        counts = totals * (turn + 1) // turns - totals * turn // turns
        nodes.together(partial(prepare, turn, counts))
        if turn < turns:
            _carry(nodes, mover, widths, counts)
    nodes.patiently(lambda: mover.sort(at_once) if mover else None)
