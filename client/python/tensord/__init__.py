"""TensorDicts in shared memory, owned by a daemon and mapped without a copy."""

from tensord import _arrays, _errors, _native, _sharing
from tensord._devices import stream
from tensord._errors import BadFile, Deserted, Disconnected, Error, Finished, StoreFull, Timeout
from tensord._join import cat, dense_stack_tds, lazy_stack, maybe_dense_stack, stack
from tensord._loader import Loader
from tensord._native import Leaf
from tensord._queue import Queue
from tensord._replay import ReplayBuffer, Writer
from tensord._store import Store, connect, launch
from tensord._tensordict import LazyStackedTensorDict, TensorDict
from tensord._unbatched import UnbatchedTensor
from tensord._waiting import timeout

__version__ = _native.VERSION
__all__ = [
    "BadFile",
    "Deserted",
    "Disconnected",
    "Error",
    "Finished",
    "LazyStackedTensorDict",
    "Leaf",
    "Loader",
    "Queue",
    "ReplayBuffer",
    "Store",
    "StoreFull",
    "TensorDict",
    "Timeout",
    "UnbatchedTensor",
    "Writer",
    "cat",
    "connect",
    "dense_stack_tds",
    "launch",
    "lazy_stack",
    "maybe_dense_stack",
    "stack",
    "stream",
    "timeout",
]

_native.configure(
    _arrays, _errors.BY_STATUS, TensorDict, LazyStackedTensorDict, (Queue, ReplayBuffer)
)
_sharing.register()
