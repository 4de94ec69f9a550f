"""Calls on the shards of a buffer, which go on without those that do not answer."""

import pickle
import time
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import ray

from tensord._errors import BadKey, Deserted, Disconnected, Error, Timeout
from tensord._replay import ReplayBuffer
from tensord._store import Store
from tensord.ray._cluster import GONE, describe, keeper_of, this_node

# A shard's name and its version there, which tells it from a later buffer of that name.
Address = tuple[str, int]
Work = Callable[..., Any]  # takes the store, the shard's address, and its own arguments
Requests = Mapping[int, tuple[Any, ...]]  # arguments by shard

# Ray sends results of up to 100 KiB, 10 MiB in all, with the reply itself. Larger ones go through
# two object stores and take several times as long, so a reply is cut up if the last was large.
PIECE_BYTES, MOST_PIECES = 80 << 10, 96


class ShardLost(UserWarning):
    """A shard's node has died or stopped answering, and the buffer goes on without it."""


def shard_at(store: Store, address: Address) -> ReplayBuffer:
    name, version = address
    shard: ReplayBuffer = store.get(name)
    if not isinstance(shard, ReplayBuffer) or shard._version != version:
        raise BadKey(
            f"the sharded buffer {name!r} has been deleted; if the name has been made anew, use "
            "the object that tensord.ray.replay_buffer returned then"
        )
    return shard


def _probe(store: Store, address: Address) -> None:
    shard_at(store, address)


def _opened(reply: bytes) -> Any:
    result, error = pickle.loads(reply)
    if error is not None:
        raise error
    return result


class Calls:
    def __init__(self, store: Store, name: str, versions: dict[str, int], patience: float) -> None:
        nodes = list(versions)
        self._store, self._name, self._nodes, self._patience = store, name, nodes, patience
        self._addresses = [(name, version) for version in versions.values()]
        self._keepers = [keeper_of(node) for node in nodes]
        self.own = nodes.index(this_node()) if this_node() in nodes else None
        # With a call that is answered if the shard comes back, or None once it cannot.
        self.lost: dict[int, Any] = {}
        self._reply_bytes: dict[tuple[int, Work], int] = {}

    def _order(self, shard: int, work: Work, *arguments: Any) -> list[Any]:
        """Returns Ray's references to the pieces of the reply."""
        method = self._keepers[shard].run_packed
        packed = pickle.dumps((work, self._addresses[shard], *arguments))
        pieces = self._reply_bytes.get((shard, work), 0) // PIECE_BYTES + 1
        if not 1 < pieces <= MOST_PIECES:
            return [method.remote(packed)]
        return list(method.options(num_returns=pieces).remote(packed, pieces))

    def live(self) -> list[int]:
        for shard, probe in list(self.lost.items()):
            if probe is not None and ray.wait(probe, timeout=0)[0]:
                self._look_at(shard, probe)
        if len(self.lost) == len(self._nodes):
            places = ", ".join(map(describe, self._nodes))
            raise Deserted(f"every shard of {self._name!r} is lost, with {places}")
        return [shard for shard in range(len(self._nodes)) if shard not in self.lost]

    def _look_at(self, shard: int, probe: Any) -> None:
        try:
            _opened(b"".join(ray.get(probe)))
            self.lost.pop(shard, None)
        except ray.exceptions.ActorUnavailableError:
            self.lost[shard] = self._order(shard, _probe)
        except (*GONE, Error):
            self.lost[shard] = None

    def _lose(self, shard: int, reason: str) -> None:
        self.lost[shard] = self._order(shard, _probe)
        place = describe(self._nodes[shard])
        message = f"{self._name!r} goes on without its shard on {place}, which {reason}"
        warnings.warn(message, ShardLost, stacklevel=2)

    def start(self, work: Work, requests: Requests) -> Callable[[float | None], dict[int, Any]]:
        """Returns the function that waits for the results, by shard. Lost shards have none."""
        asked = {
            shard: arguments for shard, arguments in requests.items() if shard not in self.lost
        }
        orders = {
            shard: self._order(shard, work, *arguments)
            for shard, arguments in asked.items()
            if shard != self.own
        }

        def finish(timeout: float | None) -> dict[int, Any]:
            results = {}
            if self.own is not None and self.own in asked:
                results[self.own] = work(self._store, self._addresses[self.own], *asked[self.own])
            return results | self._collect(work, orders, timeout)

        return finish

    def _collect(self, work: Work, orders: dict[int, Any], timeout: float | None) -> dict[int, Any]:
        is_hurried = timeout is not None and timeout < self._patience
        end = time.monotonic() + (timeout or 0 if is_hurried else self._patience)
        results = {}
        for shard, order in orders.items():
            if shard in self.lost:
                continue
            try:
                reply = b"".join(ray.get(order, timeout=max(0, end - time.monotonic())))
                self._reply_bytes[shard, work] = len(reply)
                results[shard] = _opened(reply)
            except Disconnected:
                self._lose(shard, "has lost its daemon")
            except ray.exceptions.GetTimeoutError:
                if is_hurried:
                    raise Timeout(f"timed out waiting for {describe(self._nodes[shard])}") from None
                self._lose(shard, f"has not answered for {self._patience:g} seconds")
            except GONE:
                self._lose(shard, "has died or cannot be reached")
        return results

    def on_all(self, work: Work, timeout: float | None) -> dict[int, Any]:
        return self.start(work, dict.fromkeys(self.live(), ()))(timeout)
