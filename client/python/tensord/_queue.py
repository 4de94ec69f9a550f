"""Bounded queues of TensorDicts between processes."""

import threading
from collections.abc import Sequence
from typing import Any, NoReturn, Self

from tensord import _native
from tensord._errors import BadType, Finished
from tensord._once import once
from tensord._tensordict import TensorDict
from tensord._waiting import within


class Queue(_native.QueueEnd):
    """From `store.queue(name)` or `store[name]`. Each handle that gets is one subscriber."""

    def __new__(cls, *arguments: Any, **keywords: Any) -> NoReturn:
        raise BadType("a queue lives in a store: use store.queue(name)")

    @once
    def _finishers(self) -> set[int]:
        """The threads that have finished and not put since, so that none counts twice."""
        return set()

    def put(
        self,
        data: Any,
        batch_size: int | Sequence[int] | None = None,
        timeout: float | None = None,
    ) -> None:
        """Waits for room. A whole private result is passed on, and anything else is copied."""
        if data is None:
            raise BadType("an item is a dict of arrays, not None; to end the queue, call finish()")
        within(timeout, self._put, data, batch_size)
        if self._finishers:
            self._finishers.discard(threading.get_native_id())

    def get(self, timeout: float | None = None) -> TensorDict:
        """Waits for an item. Raises Finished once every producer has, and the queue is drained."""
        item = within(timeout, self._get)
        if item is None:
            raise Finished("every producer has finished, and the queue is drained")
        return item

    def finish(self, timeout: float | None = None) -> None:
        """Says that this producer will put no more."""
        if threading.get_native_id() not in self._finishers:
            within(timeout, self._finish)
            self._finishers.add(threading.get_native_id())

    def qsize(self, timeout: float | None = None) -> int:
        """The items that are waiting, or with subscribers that the slowest has yet to get."""
        return within(timeout, self._length)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> TensorDict:
        item = self._get()
        if item is None:
            raise StopIteration
        return item

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise BadType(
            "a queue lives in a daemon, so a pickle of it would not hold its items: use "
            "store.save. multiprocessing does pass queues, and any process can use store[name]"
        )

    def __repr__(self) -> str:
        return f"Queue(socket={self.store.socket!r})"
