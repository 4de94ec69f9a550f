"""A replay buffer with a shard on each node."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from tensord._checks import integer, optional_integer
from tensord._errors import BadIndex, BadKey, BadType, BadValue, Error, Mismatch, Timeout
from tensord._moving import Outline, allocate, outline_of
from tensord._once import once
from tensord._replay import ReplayBuffer, Writer
from tensord._store import Arrays, Store
from tensord._tensordict import TensorDict
from tensord.ray import _cluster
from tensord.ray._calls import Address, Calls, shard_at
from tensord.ray._parts import Order
from tensord.ray._sampling import Batches, Sampler, check_beta

POLL_SECONDS = 0.05
# Looking the name up costs more than an add, so a process that only adds does it this often.
LOOK_SECONDS = 0.1
MOST_ROWS = 1 << 30  # in a sample, as from a plain buffer
_COUNTS = ("length", "added", "stale_updates", "evicted_early", "bytes", "writers")
# Shards draw more than is used, so no draw may use anything up.
_UNSHARDABLE = ("max_samples", "samples_per_insert", "lead")


def _create(
    store: Store, name: str, like: Outline | None, options: dict[str, Any]
) -> tuple[int, bool]:
    """Returns the shard's version, and whether it is new."""
    is_new, model = name not in store, None if like is None else allocate(store, like)
    return store.replay_buffer(name, like=model, **options)._version, is_new


def _delete(store: Store, address: Address) -> None:
    with suppress(BadKey):
        shard_at(store, address)  # a later buffer of that name stays
        del store[address[0]]


def _stats(store: Store, address: Address) -> Any:
    return shard_at(store, address).stats()


def _fullness(store: Store, address: Address) -> tuple[int, int]:
    shard = shard_at(store, address)
    return len(shard), shard.settings["capacity"]


def _empty(store: Store, address: Address) -> None:
    shard_at(store, address).empty()


def _prioritize(store: Store, address: Address, ids: Any, priorities: Any) -> None:
    shard_at(store, address).update_priorities(ids, priorities)


def _count(option: str, value: Any) -> int:
    if not 1 <= (number := integer(option, value)) <= MOST_ROWS:
        raise BadValue(f"{option} must be above 0 and at most 2^30, not {number}")
    return number


def _order(size: int, beta: float, seed: Any, length: int | None, pad: bool) -> Order:
    check_beta(beta)
    steps = 0 if length is None else _count("length", length)
    return Order(_count("batch_size", size), steps, pad, optional_integer("seed", seed))


class ShardedReplayBuffer:
    """From `replay_buffer`. Pass it to any task or actor of the job."""

    def __init__(
        self,
        name: str,
        versions: dict[str, int],
        arrays: Arrays,
        min_size: int,
        patience: float,
        seed: int | None = None,
    ) -> None:
        self.name, self.nodes, self.arrays = name, list(versions), arrays
        self._versions = versions  # of the shards, by node
        self._min_size, self._patience, self._seed = min_size, patience, seed
        self._is_ready = not min_size
        self._next_look = -math.inf

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.name, self._versions, self.arrays, self._min_size, self._patience)

    @once
    def _store(self) -> Store:
        return _cluster.store(self.arrays)

    @once
    def _calls(self) -> Calls:
        return Calls(self._store, self.name, self._versions, self._patience)

    @once
    def _sampler(self) -> Sampler:
        return Sampler(self._store, self.name, self.nodes, self._calls, self._seed)

    @once
    def _is_all_here(self) -> bool:
        return self.nodes == [_cluster.this_node()]

    @once
    def _address(self) -> Address:
        if (node := _cluster.this_node()) not in self.nodes:
            place = _cluster.describe(node)
            raise BadKey(f"{self.name!r} has no shard on {place}, so rows cannot be added there")
        return self.name, self._versions[node]

    @once
    def _shard(self) -> ReplayBuffer:
        return shard_at(self._store, self._address)

    @once
    def _add(self) -> Callable[..., None]:
        return self._shard._writer._add

    @property
    def local(self) -> ReplayBuffer:
        """This node's shard, a plain buffer with ids of its own."""
        if time.monotonic() >= self._next_look:
            shard_at(self._store, self._address)
            self._next_look = time.monotonic() + LOOK_SECONDS
        return self._shard

    def add(self, row: Any, priority: Any = None, timeout: float | None = None) -> None:
        """Adds to this node's shard."""
        if timeout is None and time.monotonic() < self._next_look:
            return self._add(row, None, priority)  # two more Python calls would cost a third more
        return self.local.add(row, priority, timeout)

    def extend(self, rows: Any, priority: Any = None, timeout: float | None = None) -> None:
        self.local.extend(rows, priority, timeout)

    def end_episode(self, timeout: float | None = None) -> None:
        self.local.end_episode(timeout)

    def writer(self, num_envs: int | None = None) -> Writer:
        """A plain writer to this node's shard."""
        return self.local.writer(num_envs)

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
        if not (self._is_ready and self._is_all_here):
            order = _order(batch_size, beta, seed, length, pad)
            self._await_rows(timeout)
            if not self._is_all_here:
                return self._sampler.start(order)(timeout).batch(beta, pad)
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
        order = _order(batch_size, beta, seed, length, pad)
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
        if self._is_all_here:
            return self.local.update_priorities(ids, priorities, timeout)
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
        self._next_look = -math.inf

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
    if not isinstance(name, str):
        raise BadType(f"name must be a string, not {name!r}")
    capacity, seed = integer("capacity", capacity), optional_integer("seed", seed)
    if capacity < len(chosen) or not 0 <= (min_size or 0) <= capacity:
        raise BadValue(
            f"a capacity of {capacity} must give each of {len(chosen)} shards a row, and allow a "
            f"min_size of {min_size or 0}"
        )
    if not 0 < patience < np.inf:
        raise BadValue(f"patience cannot be {patience}")
    local = _cluster.store(arrays)
    outline = None if like is None else outline_of(local.tensordict(like))
    orders = {}
    for shard, node in enumerate(chosen):
        own = {"capacity": (capacity + shard) // len(chosen), "sampler": sampler}
        own["seed"] = None if seed is None else (seed * len(chosen) + shard) % 2**64
        orders[node] = _cluster.keeper_of(node).run.remote(_create, name, outline, options | own)
    versions = _finish_creating(name, orders)
    return ShardedReplayBuffer(name, versions, arrays, min_size or 0, patience, seed)


def _finish_creating(name: str, orders: dict[str, Any]) -> dict[str, int]:
    """Returns the versions by node. If one node fails, the others give their new shards up."""
    versions, made, failure = {}, [], None
    for node, order in orders.items():
        try:
            versions[node], is_new = _cluster.answer(node, order)
            made += [node] if is_new else []
        except Exception as error:
            error.add_note(f"on {_cluster.describe(node)}")
            failure = failure or error
    if failure:
        for node in made:
            deleted = _cluster.keeper_of(node).run.remote(_delete, (name, versions[node]))
            with suppress(Error):
                _cluster.answer(node, deleted)
        raise failure
    return versions
