"""Connecting, and the store's names."""

import os
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, Self

from tensord import _dataset, _files, _native, _replay
from tensord._arrays import load_framework
from tensord._checks import integer, optional_integer
from tensord._devices import destination, device_number
from tensord._errors import BadKey, BadType
from tensord._keys import Key, key_tuple
from tensord._loader import Loader
from tensord._queue import Queue
from tensord._tensordict import TensorDict
from tensord._waiting import within

Arrays = Literal["numpy", "torch", "jax"]
BatchSize = int | Sequence[int]
Size = int | str | None

QUEUE_SIZE = 8
DAEMON = Path(__file__).with_name("_daemon")

# For data that travels between processes, which should use a connection that is there.
_opened: "weakref.WeakValueDictionary[int, Store]" = weakref.WeakValueDictionary()


def open_stores() -> list["Store"]:
    """Iterating over a weak container would fail if another thread connected meanwhile."""
    return [store for reference in _opened.valuerefs() if (store := reference()) is not None]


class Store(_native.Connection):
    """A connection to a daemon, from `connect` or `launch`. Safe with threads and across a fork."""

    arrays: Arrays

    def __new__(cls, launches: Any = None, *arguments: Any, **keywords: Any) -> Self:
        if not isinstance(launches, bool):
            raise BadType("a store comes from tensord.connect() or tensord.launch()")
        return super().__new__(cls, launches, *arguments)

    def put(
        self,
        name: str,
        data: Any,
        batch_size: BatchSize | None = None,
        device: Any = None,
        *,
        timeout: float | None = None,
    ) -> TensorDict:
        """Copies `data` in, replaces `name` atomically, and returns an attached handle."""
        return within(timeout, self._put, data, batch_size, device_number(device), name)

    def tensordict(
        self,
        data: Any,
        batch_size: BatchSize | None = None,
        device: Any = None,
        *,
        timeout: float | None = None,
    ) -> TensorDict:
        """An unnamed copy of `data`, which lives while someone holds it."""
        return within(timeout, self._put, data, batch_size, device_number(device))

    def zeros(
        self,
        like: Any,
        batch_size: BatchSize = (),
        device: Any = None,
        *,
        timeout: float | None = None,
    ) -> TensorDict:
        """Unnamed zeros: the row `like`, with `batch_size` in front of every shape."""
        return within(timeout, self._zeros, like, batch_size, device_number(device))

    def get(
        self,
        name: str,
        *,
        readonly: bool = False,
        timeout: float | None = None,
        newer_than: int | None = None,
    ) -> Any:
        """An attached handle, or None. With `timeout` it waits for one, and else raises Timeout."""
        try:
            return within(timeout, self._get, name, readonly, timeout is not None, newer_than or 0)
        except BadKey:
            return None

    def get_or_create(
        self,
        name: str,
        load: Callable[[], Any],
        tag: str | None = None,
        *,
        timeout: float | None = None,
    ) -> TensorDict:
        """One caller runs `load()` while the others wait. Data under another `tag` is reloaded."""
        if not callable(load):
            raise BadType("load must be a function that returns the data, such as lambda: data")
        return within(timeout, self._get_or_create, name, load, "" if tag is None else str(tag))

    save = _files.save
    load = _files.load
    from_dataset = _dataset.from_dataset
    replay_buffer = _replay.replay_buffer

    def loader(
        self,
        source: str | TensorDict,
        batch_size: int = 256,
        shuffle: bool = False,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
        drop_last: bool = False,
        keys: Iterable[Key] | None = None,
        weights: Any = None,
        transform: Callable[[TensorDict], Any] | None = None,
        num_workers: int = 0,
        device: Any = None,
        pin_memory: bool = False,
        *,
        timeout: float | None = None,
        multiprocessing_context: Any = None,
        _steps: int = 0,
    ) -> Loader:
        """Epochs of private batches. Over all ranks, each row comes once and steps are equal."""
        batch_size, seed = integer("batch_size", batch_size), integer("seed", seed)
        rank, world_size = integer("rank", rank), integer("world_size", world_size, 1)
        num_workers = integer("num_workers", num_workers, 0)
        sharing = batch_size, shuffle, drop_last, seed, rank, world_size
        chosen = key_tuple(keys)
        options = *sharing, chosen, weights, *destination(device, pin_memory), _steps
        epochs = within(timeout, _native.Epochs, self, source, *options)
        order = "weighted" if weights is not None else "shuffled" if shuffle else "sequential"
        return Loader(
            epochs,
            order,
            batch_size,
            rank,
            world_size,
            transform,
            num_workers,
            timeout,
            multiprocessing_context,
        )

    def queue(
        self,
        name: str | None,
        maxsize: int = QUEUE_SIZE,
        producers: int = 1,
        subscribers: int | None = None,
        exist_ok: bool = False,
        *,
        timeout: float | None = None,
    ) -> Queue:
        """A bounded queue. With `subscribers`, each of that many consumers gets every item."""
        maxsize, producers = integer("maxsize", maxsize, 1), integer("producers", producers, 1)
        subscribers = optional_integer("subscribers", subscribers, 1)
        # Only what differs from its default has to agree with a queue that exists.
        given = maxsize * (maxsize != QUEUE_SIZE), producers * (producers != 1), subscribers or 0
        return within(timeout, self._queue, name, *given, exist_ok)

    def keys(self, *, timeout: float | None = None) -> list[str]:
        """The names, in order."""
        return within(timeout, self._names)

    def stats(self, *, timeout: float | None = None) -> dict[str, Any]:
        """The daemon's memory, names, clients, waiting calls, and latency by operation."""
        return within(timeout, self._stats)

    @contextmanager
    def reclaiming_paused(self) -> Iterator[None]:
        """Holds off the background wait for the GPU, which would end a CUDA graph's capture."""
        self._pause_reclaiming(True)
        try:
            yield
        finally:
            self._pause_reclaiming(False)

    def __getitem__(self, name: str) -> Any:
        """An attached TensorDict, a Queue or a ReplayBuffer."""
        return self._get(name, False, False, 0)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names())

    def __len__(self) -> int:
        return len(self._names())

    def __bool__(self) -> bool:
        return True  # even with no names

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return connect, (self.socket, self.arrays)

    def __repr__(self) -> str:
        return f"Store(socket={self.socket!r}, pid={self.pid}, arrays={self.arrays!r})"


def _open(
    launches: bool,
    socket: bytes | None,
    arrays: Arrays,
    sizes: tuple[Size, Size],
    timeout: float | None,
) -> Store:
    budgets = [None if size is None else str(size) for size in sizes]
    program = os.fsencode(os.environ.get("TENSORD_DAEMON") or DAEMON)
    store = within(timeout, Store, launches, socket, *budgets, program, load_framework(arrays))
    store.arrays = arrays
    _opened[id(store)] = store
    return store


def connect(
    socket: str | os.PathLike[str] | None = None,
    arrays: Arrays = "numpy",
    memory: Size = None,
    *,
    timeout: float | None = None,
) -> Store:
    """Connects to `socket`, else `$TENSORD_SOCKET`, else the user's own daemon.

    That one is started if it is not running, and `memory` raises its budget. `arrays` is what
    leaves come back as.
    """
    store = _open(
        False, None if socket is None else os.fsencode(socket), arrays, (memory, None), timeout
    )
    if store._started:
        sys.stderr.write(f"tensord: started a daemon (pid {store.pid}) at {store.socket!r}\n")
    return store


def launch(
    memory: Size = None,
    arrays: Arrays = "numpy",
    *,
    gpu_memory: Size = None,
    timeout: float | None = None,
) -> Store:
    """Starts a private daemon, which ends with this process or when the store is closed."""
    return _open(True, None, arrays, (memory, gpu_memory), timeout)
