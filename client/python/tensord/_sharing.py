"""Lets `multiprocessing` pass handles, and torch tensors that lie in a store, by reference."""

from collections.abc import Callable
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn

from tensord._errors import Disconnected, Error
from tensord._queue import Queue
from tensord._replay import ReplayBuffer
from tensord._store import Arrays, Store, connect, open_stores
from tensord._tensordict import LazyStackedTensorDict, TensorDict

# Connections made for arriving handles stay open, so that the next one is quick.
_kept: dict[tuple[str, str], Store] = {}


class Undelivered:
    """Stands for what could not be received, and raises the reason on any use.

    Raising while unpickling would end a pool's worker, and leave the pool waiting for ever.
    """

    def __init__(self, reason: Error, receive: Callable[[], Any]) -> None:
        self._reason = reason
        self._receive = receive

    def retry(self) -> Any:
        """What was sent, if the cause has passed, or else another `Undelivered`."""
        return self._receive()

    def _refuse(self, *arguments: Any) -> NoReturn:
        raise self._reason

    __getattr__ = __getitem__ = __setitem__ = __len__ = __contains__ = __iter__ = _refuse

    def __repr__(self) -> str:
        return f"Undelivered({self._reason})"


def _redeem(socket: str, arrays: Arrays, ticket: bytes) -> TensorDict:
    for store in [s for s in open_stores() if (s.socket, s.arrays) == (socket, arrays)]:
        try:
            return store._redeem(ticket)
        except Disconnected:  # closed, or of an earlier daemon
            pass
    store = _kept[socket, arrays] = connect(socket, arrays)
    return store._redeem(ticket)


def _receive(socket: str, arrays: Arrays, ticket: bytes, key: str | None = None) -> Any:
    try:
        td = _redeem(socket, arrays, ticket)
        return td if key is None else td[key]
    except Error as error:
        return Undelivered(
            error.with_traceback(None), partial(_receive, socket, arrays, ticket, key)
        )


def _send(td: TensorDict | Queue | ReplayBuffer) -> tuple[Any, ...]:
    return _receive, (td.store.socket, td.store.arrays, td._ticket())


def register() -> None:
    for kind in (TensorDict, LazyStackedTensorDict, Queue, ReplayBuffer):
        ForkingPickler.register(kind, _send)


def _receive_tensor(socket: str, ticket: bytes, kind: Any, requires_grad: bool) -> Any:
    tensor = _receive(socket, "torch", ticket, "tensor")
    if isinstance(tensor, Undelivered):
        return Undelivered(
            tensor._reason, partial(_receive_tensor, socket, ticket, kind, requires_grad)
        )
    return (tensor if type(tensor) is kind else kind(tensor, False)).requires_grad_(requires_grad)


def register_tensors(torch: Any) -> None:
    """Torch would move a leaf to /dev/shm, whole, and so cut its views off from the store."""
    torchs_own = torch.multiprocessing.reductions.reduce_tensor

    def send(tensor: Any) -> Any:
        plain = tensor.detach()
        for store in open_stores():
            if tensor.is_leaf and store._owns(plain):
                try:
                    ticket = store.tensordict({}).set("tensor", plain)._ticket()
                except Disconnected:  # the array has outlived its daemon
                    return torchs_own(plain.clone())
                return _receive_tensor, (store.socket, ticket, type(tensor), tensor.requires_grad)
        return torchs_own(tensor)

    ForkingPickler.register(torch.Tensor, send)
    ForkingPickler.register(torch.nn.Parameter, send)
