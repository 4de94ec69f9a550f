"""The actor that keeps a node's daemon, and does there what other nodes ask."""

import pickle
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import ray

from tensord._errors import BadValue, Deserted, Error
from tensord._store import Size, launch
from tensord.ray import _cluster
from tensord.ray._transfer import Copies, Exports

# Calls that wait for another keeper have threads of their own, so two never block each other.
_THREADS = {"max_concurrency": 8, "concurrency_groups": {"fetching": 32}}
# The daemon ends with its keeper anyway. Killed by Ray, it could not remove its socket's folder.
_ENVIRONMENT = {"env_vars": {"RAY_kill_child_processes_on_worker_exit": "false"}}


class Keeper:
    """The driver owns the first, and that owns the rest: they last exactly as long as the job."""

    def __init__(self, memory: Size, gpu_memory: Size) -> None:
        self._sizes = memory, gpu_memory
        self._store = launch(memory, gpu_memory=gpu_memory)
        self._exports, self._copies = Exports(self._store), Copies(self._store)
        self._others: dict[str, Any] = {}
        self._lock = threading.Lock()

    def socket(self) -> str:
        return self._store.socket

    def sizes(self) -> tuple[Size, Size]:
        return self._sizes

    def keeper_of(self, node: str) -> Any:
        if node == _cluster.this_node():
            return ray.get_runtime_context().current_actor
        with self._lock:
            if node not in self._others:
                self._others[node] = _start(node, self._sizes)
            return self._others[node]

    def others(self) -> dict[str, Any]:
        return self._others

    def close(self) -> None:
        self._store.close()

    def run(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """Takes no handle: Ray unpacks under a lock, which the call to open one would need too."""
        return work(self._store, *arguments)

    def run_packed(self, packed: bytes, pieces: int = 1) -> bytes | list[bytes]:
        """The same for frequent work, since Ray carries bytes faster than objects.

        An error is returned too, or Ray would log it if the call was made ahead and then dropped.
        """
        work, *arguments = pickle.loads(packed)
        try:
            reply = pickle.dumps((work(self._store, *arguments), None))
        except Error as error:
            reply = pickle.dumps((None, error))
        step = -(-len(reply) // pieces)
        return (
            reply if pieces == 1 else [reply[at * step : (at + 1) * step] for at in range(pieces)]
        )

    def export(self, ticket: bytes) -> tuple[int, Any]:
        return self._exports.add(ticket)

    def outline(self, serial: int, reader: str, hashes: bool) -> Any:
        return self._exports.outline(serial, reader, hashes)

    def piece(self, serial: int, start: int) -> Any:
        return self._exports.piece(serial, start)

    def open_export(self, serial: int) -> bytes:
        return self._exports.ticket(serial)

    def open_copy(self, origin: str, serial: int, sending: str) -> bytes:
        return self._copies.ticket(origin, serial, sending)

    def drop_copy(self, origin: str, serial: int) -> None:
        self._copies.drop(origin, serial)


ray.method(concurrency_group="fetching")(Keeper.open_copy)
_Actor = ray.remote(**_THREADS, runtime_env=_ENVIRONMENT)(Keeper)
# Ray ends an actor, even one with a name, once the handle that created it has gone.
_kept: list[Any] = []


def _start(node: str, sizes: tuple[Size, Size], **options: Any) -> Any:
    return _Actor.options(**_cluster.pinned_to(node), **options).remote(*sizes)


def init(memory: Size = None, *, gpu_memory: Size = None) -> None:
    """Starts a daemon with this budget on each node, and on any later one when it is first used.

    Call it in the driver, after `ray.init()`. The daemons end with the driver.
    """
    nodes, here = _cluster.chosen_nodes(None), _cluster.this_node()
    launch(memory, gpu_memory=gpu_memory).close()  # for the error, which an actor's start buries
    naming = {"name": _cluster.first_keepers_name(), "namespace": _cluster.NAMESPACE}
    first = _start(here, (memory, gpu_memory), **naming, get_if_exists=True)
    _kept.append(first)
    if (sizes := _cluster.answer(here, first.sizes.remote())) != (memory, gpu_memory):
        raise BadValue(f"the daemons run already, with the budgets {sizes}; call shutdown() first")
    for node, started in [(node, _cluster.keeper_of(node).socket.remote()) for node in nodes]:
        _cluster.answer(node, started)


def shutdown() -> None:
    """Ends the daemons now. Arrays stay valid."""
    first, here = _cluster.first_keeper(), _cluster.this_node()
    keepers = _cluster.answer(here, first.others.remote()) | {here: first}
    for node, closed in [(node, keeper.close.remote()) for node, keeper in keepers.items()]:
        with suppress(Deserted):
            _cluster.answer(node, closed)
    for keeper in keepers.values():
        ray.kill(keeper)
    _kept.clear()
    _cluster.forget()
