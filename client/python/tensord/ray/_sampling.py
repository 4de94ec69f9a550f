"""Samples across shards, with the chances that one buffer of all their rows would give.

Each shard draws somewhat more than its likely share, and tells its summed weight at that moment.
Those sums decide how many rows each shard gives, and the surplus is dropped. A shard's draws are
independent, so this is exact. It takes one round trip, or two if one falls short.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import numpy as np

from tensord._errors import BadValue
from tensord._moving import check_schemas
from tensord._store import Store
from tensord._tensordict import TensorDict
from tensord.ray._calls import Calls
from tensord.ray._cluster import describe
from tensord.ray._parts import Drawn, Numbers, Order, Part, Tray, draw, read_layout

SURPLUS = 3.5  # standard deviations
BATCHES_AT_ONCE = 4


def check_beta(beta: float) -> None:
    if not 0 <= beta < math.inf:
        raise BadValue(f"beta cannot be {beta}")


def rows_to_ask(size: int, chance: float) -> int:
    likely = size * chance
    return min(size, int(likely + SURPLUS * math.sqrt(likely * (1 - chance)) + 1))


def generator_for(seed: int | None) -> Any:
    return np.random.default_rng(None if seed is None else seed % 2**64)


def _usable(replies: dict[int, Any]) -> dict[int, Part]:
    parts = {shard: part for shard, part in sorted(replies.items()) if isinstance(part, Part)}
    if replies and not parts:
        raise max(replies.values(), key=lambda error: "is empty" not in str(error))
    return parts


class Sampler:
    def __init__(
        self, store: Store, name: str, nodes: list[str], calls: Calls, seed: int | None
    ) -> None:
        self._store, self._name, self._nodes, self._calls = store, name, nodes, calls
        self._generator = generator_for(seed)
        self._chances = [1 / len(nodes)] * len(nodes)  # as of the latest sample
        self._spare: dict[None, Tray] = {}  # at most one, which a thread takes out to use

    def start(self, order: Order) -> Callable[[float | None], Drawn]:
        """Returns the function that waits for the sample."""
        generator = self._generator if order.seed is None else generator_for(order.seed)
        shards = len(self._nodes)
        seeds = [None] * shards
        if order.seed is not None:
            seeds = generator.integers(2**63, size=shards).tolist()

        def ask(asked: Iterable[int], counts: Sequence[int]) -> Callable[..., dict[int, Any]]:
            orders = {at: Order(counts[at], order.length, order.pad, seeds[at]) for at in asked}
            return self._calls.start(draw, {at: (own, at, shards) for at, own in orders.items()})

        replies = ask(self._calls.live(), [rows_to_ask(order.size, p) for p in self._chances])

        def finish(timeout: float | None) -> Drawn:
            if parts := _usable(replies(timeout)):
                needed = generator.multinomial(order.size, self._weigh(parts)).tolist()
                short = [shard for shard, part in parts.items() if part.size < needed[shard]]
                # To choose anew would favour the other shards.
                again = ask(short, needed)(timeout) if short else {}
                if all(isinstance(again.get(shard), Part) for shard in short):
                    # Only now, since the shards have shown that a sample of this size fits.
                    return self._mix(parts | again, needed, generator.permutation(order.size))
            return self.start(order)(timeout)  # a shard has been lost or emptied meanwhile

        return finish

    def _weigh(self, parts: dict[int, Part]) -> list[float]:
        total = sum(part.summed_weight for part in parts.values())
        self._chances = chances = [
            parts[at].summed_weight / total if at in parts else 0 for at in range(len(self._nodes))
        ]
        return chances[: max(parts) + 1]  # numpy gives the last what rounding leaves

    def _mix(self, parts: dict[int, Part], counts: list[int], places: Numbers) -> Drawn:
        layout, *others = (part.layout for part in parts.values())
        if any(read_layout(other)[1] != read_layout(layout)[1] for other in set(others) - {layout}):
            schemas = {
                f"on {describe(self._nodes[at])}": read_layout(part.layout)[1]
                for at, part in parts.items()
            }
            check_schemas(f"the shards of {self._name!r}", schemas)
        tray = self._spare.pop(None, None)
        if not tray or (tray.layout, tray.size) != (layout, len(places)):
            del tray  # first, to make room
            tray = Tray(self._store, layout, len(places))
        drawn = tray.mix(parts, counts, places)
        self._spare[None] = tray
        return drawn


class Batches:
    """Samples without end. Several are drawn in one round trip, and the next is under way."""

    def __init__(self, sampler: Sampler, order: Order, beta: float, timeout: float | None) -> None:
        self.beta = beta
        self._sampler, self._timeout, self._size = sampler, timeout, order.size
        self._order = order._replace(size=BATCHES_AT_ONCE * order.size)
        self._seeds = None if order.seed is None else generator_for(order.seed)
        self._coming: Callable[[float | None], Drawn] | None = None
        self._drawn: Drawn | None = None
        self._taken = 0
        self._is_closed = False

    def _start(self) -> Callable[[float | None], Drawn]:
        seed = self._seeds and int(self._seeds.integers(2**63))
        return self._sampler.start(self._order._replace(seed=seed))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> TensorDict:
        if self._is_closed:
            raise StopIteration
        check_beta(self.beta)
        if self._drawn is None or self._taken == self._order.size:
            coming, self._coming, self._drawn = self._coming or self._start(), None, None
            self._drawn, self._taken = coming(self._timeout), 0
            self._coming = self._start()
        self._taken += self._size
        own = self._drawn.span(self._taken - self._size, self._size)
        return own.batch(self.beta, self._order.pad)

    def close(self) -> None:
        self._coming, self._drawn, self._is_closed = None, None, True
