"""Finding each node's keeper, and this node's store, from any process of a job."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import ray

from tensord._errors import BadValue, Deserted, Disconnected
from tensord._store import Arrays, Store, connect

NAMESPACE = "tensord"
# What Ray raises for work on a node or in an actor that has gone.
GONE = (
    ray.exceptions.RayActorError,
    ray.exceptions.ActorUnschedulableError,
    ray.exceptions.TaskUnschedulableError,
    ray.exceptions.NodeDiedError,
    ray.exceptions.WorkerCrashedError,
    ray.exceptions.ObjectLostError,
)


@dataclass
class _Known:
    keepers: dict[str, Any] = field(default_factory=dict)
    stores: dict[str, Store] = field(default_factory=dict)


# By job and node, since a driver may start Ray again.
_known: dict[tuple[str, str], _Known] = {}


def _context() -> Any:
    if not ray.is_initialized():
        raise BadValue("call ray.init() and tensord.ray.init() first")
    return ray.get_runtime_context()


def this_node() -> str:
    node: str = _context().get_node_id()
    return node


def first_keepers_name() -> str:
    return f"keeper-{_context().get_job_id()}"


def _here() -> _Known:
    return _known.setdefault((first_keepers_name(), this_node()), _Known())


def forget() -> None:
    _known.clear()


def describe(node: str) -> str:
    addresses = [found["NodeManagerAddress"] for found in ray.nodes() if found["NodeID"] == node]
    return f"node {node[:8]}" + "".join(f" at {address}" for address in addresses)


def chosen_nodes(nodes: Iterable[str] | None) -> list[str]:
    """The ids that are given, or else those of all live nodes."""
    _context()
    alive = sorted(node["NodeID"] for node in ray.nodes() if node["Alive"])
    chosen = alive if nodes is None else [nodes] if isinstance(nodes, str) else list(nodes)
    if not chosen or len(set(chosen)) < len(chosen):
        raise BadValue(f"nodes must list one or more ids of Ray nodes, each once; not {chosen}")
    for node in set(chosen) - set(alive):
        raise Deserted(f"{node!r} is not the id of a live Ray node")
    return chosen


def pinned_to(node: str) -> dict[str, Any]:
    strategy = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node, soft=False)
    return {"num_cpus": 0, "scheduling_strategy": strategy}


def answer(node: str, reference: Any) -> Any:
    """Waits for what runs on a node, and raises its own error, or Deserted if it has gone."""
    try:
        return ray.get(reference)
    except ray.exceptions.RayTaskError as error:
        raise error.cause from error
    except GONE as error:
        raise Deserted(f"the store of {describe(node)} is lost: {error}") from error


def first_keeper() -> Any:
    name = first_keepers_name()
    try:
        return ray.get_actor(name, NAMESPACE)
    except ValueError:
        raise BadValue("call tensord.ray.init() first, in the driver") from None


def keeper_of(node: str) -> Any:
    keepers = _here().keepers
    if node not in keepers:
        keepers[node] = answer(node, first_keeper().keeper_of.remote(node))
    return keepers[node]


def store(arrays: Arrays = "numpy") -> Store:
    """This process's connection to the daemon of its node."""
    stores = _here().stores
    try:
        for known in [stores[arrays]] if arrays in stores else list(stores.values()):
            known.__contains__(NAMESPACE)
        if arrays in stores:
            return stores[arrays]
    except Disconnected:  # it was closed, or is from before a shutdown
        forget()
    node = this_node()
    socket = answer(node, keeper_of(node).socket.remote())
    return _here().stores.setdefault(arrays, connect(socket, arrays))
