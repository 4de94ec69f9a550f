"""A replay buffer with a shard on each node."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from tensord._errors import BadIndex, BadKey, BadType, BadValue, Error, Mismatch, Timeout
from tensord._moving import Outline, allocate, outline_of
from tensord._once import once
from tensord._replay import ReplayBuffer, Writer
from tensord._store import Arrays, Store
from tensord._tensordict import TensorDict
from tensord.ray import _cluster
from tensord.ray._calls import Calls
from tensord.ray._parts import Order
from tensord.ray._sampling import Batches, Sampler, check_beta

POLL_SECONDS = 0.05
MOST_ROWS = 1 << 30  # in a sample, as from a plain buffer
_COUNTS = ("length", "added", "stale_updates", "evicted_early", "bytes", "writers")
# Shards draw more than is used, so no draw may use anything up.
_UNSHARDABLE = ("max_samples", "samples_per_insert", "lead")


def _create(store: Store, name: str, like: Outline | None, options: dict[str, Any]) -> bool:
    is_new = name not in store
    store.replay_buffer(name, like=None if like is None else allocate(store, like), **options)
    return is_new


def _delete(store: Store, name: str) -> None:
    with suppress(BadKey):
        del store[name]


def _stats(store: Store, name: str) -> Any:
    return store[name].stats()


def _fullness(store: Store, name: str) -> tuple[int, int]:
    return len(store[name]), store[name].settings["capacity"]


def _empty(store: Store, name: str) -> None:
    store[name].empty()


def _prioritize(store: Store, name: str, ids: Any, priorities: Any) -> None:
    store[name].update_priorities(ids, priorities)


class ShardedReplayBuffer:
    """From `replay_buffer`. Pass it to any task or actor of the job."""

    def __init__(
        self,
        name: str,
        nodes: list[str],
        arrays: Arrays,
        min_size: int,
        patience: float,
        seed: int | None = None,
    ) -> None:
        self.name, self.nodes, self.arrays = name, nodes, arrays
        self._min_size, self._patience, self._seed = min_size, patience, seed
        self._is_ready = not min_size

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.name, self.nodes, self.arrays, self._min_size, self._patience)

    @once
    def _store(self) -> Store:
        return _cluster.store(self.arrays)

    @once
    def _calls(self) -> Calls:
        return Calls(self._store, self.name, self.nodes, self._patience)

    @once
    def _sampler(self) -> Sampler:
        return Sampler(self._store, self.name, self.nodes, self._calls, self._seed)

    @once
    def _is_all_here(self) -> bool:
        return self.nodes == [_cluster.this_node()]

    @once
    def local(self) -> ReplayBuffer:
        """This node's shard, a plain buffer with ids of its own."""
        if (node := _cluster.this_node()) not in self.nodes:
            place = _cluster.describe(node)
            raise BadKey(f"{self.name!r} has no shard on {place}, so rows cannot be added there")
        shard: ReplayBuffer = self._store[self.name]
        return shard

    # These four are the local shard's own methods, so that they cost nothing more.

    @once
    def add(self) -> Callable[..., None]:
        return self.local.add

    @once
    def extend(self) -> Callable[..., None]:
        return self.local.extend

    @once
    def end_episode(self) -> Callable[..., None]:
        return self.local.end_episode

    @once
    def writer(self) -> Callable[..., Writer]:
        return self.local.writer

    def _has_enough(self, timeout: float | None) -> bool:
        """The shards that are left may have no room for `min_size`, and need then only be full."""
        shards = self._calls.on_all(_fullness, timeout).values()
        room = sum(capacity for _, capacity in shards)
        return bool(sum(length for length, _ in shards) >= min(self._min_size, room))

    def _await_rows(self, timeout: float | None) -> None:
        end = time.monotonic() + (np.inf if timeout is None else timeout)
        while not self._is_ready and not self._has_enough(timeout):
            if time.monotonic() >= end:
                raise Timeout(f"timed out waiting for {self.name!r} to have {self._min_size} rows")
            time.sleep(POLL_SECONDS)
        self._is_ready = True

    def _order(self, size: int, beta: float, seed: Any, length: int | None, pad: bool) -> Order:
        for option, number in {
            "batch_size": size,
            "length": 1 if length is None else length,
            "seed": 1 if seed is None else seed,
        }.items():
            if not hasattr(number, "__index__"):
                raise BadType(f"{option} must be an integer, not {number!r}")
            if option != "seed" and not 1 <= number <= MOST_ROWS:
                raise BadValue(f"{option} must be above 0 and at most 2^30, not {number}")
        check_beta(beta)
        return Order(int(size), int(length or 0), pad, None if seed is None else int(seed))

    def sample(
        self,
        batch_size: int = 256,
        beta: float = 0.4,
        seed: int | None = None,
        length: int | None = None,
        pad: bool = False,
        timeout: float | None = None,
    ) -> TensorDict:
        """A private batch from all shards, with the chances and weights of a single buffer."""
        order = self._order(batch_size, beta, seed, length, pad)
        self._await_rows(timeout)
        if not self._is_all_here:
            return self._sampler.start(order)(timeout).batch(beta, pad)
        vars(self).update(sample=self.local.sample, update_priorities=self.local.update_priorities)
        return self.local.sample(batch_size, beta, seed, length, pad, timeout)

    def batches(
        self,
        batch_size: int = 256,
        *,
        beta: float = 0.4,
        seed: int | None = None,
        length: int | None = None,
        pad: bool = False,
        timeout: float | None = None,
    ) -> Iterator[TensorDict]:
        """Samples without end, drawn a few ahead. The iterator's `beta` can be changed."""
        order = self._order(batch_size, beta, seed, length, pad)
        self._await_rows(timeout)
        if not self._is_all_here:
            return Batches(self._sampler, order, beta, timeout)
        return self.local.batches(
            batch_size, beta=beta, seed=seed, length=length, pad=pad, timeout=timeout
        )

    def _numbers(self, given: Any) -> np.ndarray[Any, Any]:
        with suppress(TypeError, RuntimeError):  # on a GPU, with a gradient, or bfloat16
            return np.asarray(given)
        return self._store.tensordict({"x": given}, device="cpu").leaf("x").numpy()

    def update_priorities(self, ids: Any, priorities: Any, timeout: float | None = None) -> None:
        """Sends each to the shard of its row. Those for a lost shard are dropped."""
        ids, values = self._numbers(ids), self._numbers(priorities).astype(np.float64)
        if (ids.size and ids.dtype.kind not in "iu") or (ids < -1).any():
            raise BadIndex("ids must be integers, from the .ids of a sample")
        if not ((values >= 0) & (values <= 1e300)).all():  # now, or some shards would take theirs
            raise BadValue("a priority must be finite and not negative, and at most 1e300")
        while values.ndim and values.shape[-1] == 1 and values.shape != ids.shape[: values.ndim]:
            values = values[..., 0]
        if values.shape != ids.shape[: values.ndim]:
            raise Mismatch(f"priorities of shape {values.shape} do not fit ids of {ids.shape}")
        values = np.broadcast_to(values.T, ids.shape[::-1]).T
        rows, shards = np.divmod(ids.astype(np.int64), len(self.nodes))
        masks = {shard: (shards == shard) & (ids >= 0) for shard in self._calls.live()}
        requests = {
            shard: (rows[mask], values[mask]) for shard, mask in masks.items() if mask.any()
        }
        self._calls.start(_prioritize, requests)(timeout)

    @property
    def lost(self) -> list[str]:
        """The nodes whose shards this process has found lost, and does without."""
        return [self.nodes[shard] for shard in sorted(self._calls.lost)]

    def stats(self, timeout: float | None = None) -> dict[str, Any]:
        """Counts over the live shards, each one's own under "shards", and the nodes "lost"."""
        shards = sorted(self._calls.on_all(_stats, timeout).items())
        totals = {key: sum(stats[key] for _, stats in shards) for key in _COUNTS}
        return totals | {"shards": {self.nodes[at]: own for at, own in shards}, "lost": self.lost}

    def empty(self, timeout: float | None = None) -> None:
        """Removes every row of every shard."""
        self._calls.on_all(_empty, timeout)

    def delete(self, timeout: float | None = None) -> None:
        """Deletes the name on every node. A shard goes once no process there has this buffer."""
        self._calls.on_all(_delete, timeout)

    def __len__(self) -> int:
        length: int = self.stats()["length"]
        return length

    def __bool__(self) -> bool:
        return True  # even with no rows

    def __repr__(self) -> str:
        return f"ShardedReplayBuffer({self.name!r}, shards={len(self.nodes)})"


def replay_buffer(
    name: str,
    capacity: int = 1_000_000,
    like: Any = None,
    sampler: str = "uniform",
    *,
    nodes: Iterable[str] | None = None,
    arrays: Arrays = "numpy",
    min_size: int | None = None,
    patience: float = 10.0,
    seed: int | None = None,
    **options: Any,
) -> ShardedReplayBuffer:
    """`capacity` rows, divided evenly among the nodes. See also `store.replay_buffer`."""
    chosen = _cluster.chosen_nodes(nodes)
    if sampler in ("without_replacement", "oldest"):
        raise BadValue(f"a sharded buffer's sampler is 'uniform' or 'prioritized', not {sampler!r}")
    for option in _UNSHARDABLE:
        if options.get(option) is not None:
            raise BadValue(f"a sharded buffer cannot have {option}")
    if not (isinstance(name, str) and hasattr(capacity, "__index__")):
        raise BadType(
            f"name must be a string and capacity an integer, not {name!r} and {capacity!r}"
        )
    if capacity < len(chosen) or not 0 <= (min_size or 0) <= capacity:
        raise BadValue(
            f"a capacity of {capacity} must give each of {len(chosen)} shards a row, and allow a "
            f"min_size of {min_size or 0}"
        )
    if not 0 < patience < np.inf:
        raise BadValue(f"patience cannot be {patience}")
    if seed is not None and not hasattr(seed, "__index__"):
        raise BadType(f"seed must be an integer, not {seed!r}")
    seed = None if seed is None else int(seed)
    local = _cluster.store(arrays)
    outline = None if like is None else outline_of(local.tensordict(like))
    orders = {}
    for shard, node in enumerate(chosen):
        own = {"capacity": (capacity + shard) // len(chosen), "sampler": sampler}
        own["seed"] = None if seed is None else (seed * len(chosen) + shard) % 2**64
        orders[node] = _cluster.keeper_of(node).run.remote(_create, name, outline, options | own)
    _finish_creating(name, orders)
    return ShardedReplayBuffer(name, chosen, arrays, min_size or 0, patience, seed)


def _finish_creating(name: str, orders: dict[str, Any]) -> None:
    """If one node fails, the others give their new shards up."""
    made, failure = [], None
    for node, order in orders.items():
        try:
            made += [node] if _cluster.answer(node, order) else []
        except Exception as error:
            error.add_note(f"on {_cluster.describe(node)}")
            failure = failure or error
    if failure:
        for node in made:
            with suppress(Error):
                _cluster.answer(node, _cluster.keeper_of(node).run.remote(_delete, name))
        raise failure
