"""Lets Ray pass handles: by reference within a node, and as one copy for each other node."""

import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ray.util.serialization import StandaloneSerializationContext

from tensord._errors import Error
from tensord._sharing import Undelivered
from tensord._store import Arrays
from tensord._tensordict import LazyStackedTensorDict, TensorDict
from tensord.ray._cluster import answer, keeper_of, store, this_node

Sending = tuple[str, int, Any, Arrays]  # the node, the export's serial, and the token

# A handle keeps its latest token, so that copies last from one sending to the next.
_tokens: "weakref.WeakKeyDictionary[TensorDict, Any]" = weakref.WeakKeyDictionary()


def _export(td: TensorDict) -> Sending:
    node, local = this_node(), store()
    is_here = td.store._instance == local._instance
    shared = td.cpu().clone(False) if is_here else local.tensordict(td, device="cpu")
    serial, token = answer(node, keeper_of(node).export.remote(shared._ticket()))
    if is_here:
        _tokens[td] = token
    return node, serial, token, td.store.arrays


def _send(td: TensorDict) -> Sending:
    """A call of Ray's on this thread would spoil the state of the serialization under way."""
    with ThreadPoolExecutor(1) as other:
        return other.submit(_export, td).result()


def _receive(sending: Sending) -> Any:
    origin, serial, token, arrays = sending
    try:
        node, local = this_node(), store(arrays)
        keeper = keeper_of(node)
        if origin == node:
            return local._redeem(answer(node, keeper.open_export.remote(serial)))
        return local._redeem(answer(node, keeper.open_copy.remote(origin, serial, token.hex())))
    except Error as error:  # Ray would make it an error of its own, about unpickling
        return Undelivered(error.with_traceback(None), lambda: _receive(sending))


def register() -> None:
    """As `ray.util.register_serializer` does, which would need Ray to have been started."""
    for kind in (TensorDict, LazyStackedTensorDict):
        StandaloneSerializationContext()._register_cloudpickle_serializer(kind, _send, _receive)
