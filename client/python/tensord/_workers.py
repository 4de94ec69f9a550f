"""Processes that run the user's Python. Their orders and results pass through unnamed queues."""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from tensord import _native
from tensord._errors import Deserted, Disconnected, Error, Timeout
from tensord._queue import Queue
from tensord._tensordict import TensorDict

if TYPE_CHECKING:
    from tensord._store import Store

# Takes an order's numbers, and gives a TensorDict or None.
Work = Callable[[np.ndarray[Any, Any]], Any]

# A worker that dies as it starts is noticed only by looking.
LOOK_SECONDS = 0.25
UNBOUNDED = sys.maxsize


class WorkerTraceback(Exception):
    """The cause of an exception that is raised again in the consumer."""


def _packed(error: BaseException) -> bytes:
    text = "".join(traceback.format_exception(error))
    with suppress(Exception):
        packed = pickle.dumps((error, text))
        pickle.loads(packed)
        if isinstance(error, Exception):
            return packed
    return pickle.dumps((RuntimeError(f"{type(error).__name__}: {error}"), text))


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _flush() -> None:
    """A worker is ended without warning, so what it has printed must be out before each result."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()


def _serve(work: Work, orders: Queue, results: Queue) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the consumer's to handle
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    _native.set_timeout(-1)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # its thread pool does not survive a fork
    with suppress(Deserted, Disconnected):  # the consumer or the daemon has gone
        results.put({})  # it has started
        for order in orders:
            numbers = order.leaf("numbers").numpy()
            try:
                made = work(numbers[1:])
                _flush()
                results.put({"serial": numbers[:1], "made": {} if made is None else made})
            except BaseException as error:
                made = None
                _flush()
                results.put({"serial": numbers[:1], "error": _packed(error)})
            del order, numbers, made


def _end(owner: int, processes: list[Any]) -> None:
    if os.getpid() == owner:
        for process in processes:
            process.kill()
        for process in processes:
            process.join()


def _context(choice: Any) -> Any:
    if choice is None or isinstance(choice, str):
        method = choice or multiprocessing.get_start_method(allow_none=True) or "fork"
        return multiprocessing.get_context(method)
    return choice


def _start(process: Any) -> None:
    try:
        process.start()
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        error.add_note(
            "workers that are not forked need a transform or dataset that pickles: define it at "
            'the top of a module, or pass multiprocessing_context="fork"'
        )
        raise


class Workers:
    """They end when this is dropped, or when its process dies."""

    def __init__(self, store: "Store", count: int, work: Work, context: Any) -> None:
        self._orders = store.queue(None, UNBOUNDED)
        self._results = store.queue(None, UNBOUNDED, producers=UNBOUNDED)
        # From its first put, a process's death is the queue's news.
        self._orders.put({})
        self._orders.get()
        self._arrived: dict[int, TensorDict] = {}
        self._starting = count
        self._processes: list[Any] = []
        self.owner = os.getpid()
        self.close = weakref.finalize(self, _end, self.owner, self._processes)
        for _ in range(count):
            process = _context(context).Process(
                target=_serve, args=(work, self._orders, self._results), daemon=True
            )
            _start(process)
            self._processes.append(process)

    def order(self, serial: int, *numbers: Any) -> None:
        self._orders.put({"numbers": np.hstack([serial, *numbers], dtype=np.int64)})

    def _check_alive(self) -> None:
        for process in self._processes:
            if (code := process.exitcode) is not None:
                how = f"of signal {-code} ({signal.strsignal(-code)})" if code < 0 else ""
                raise Deserted(f"worker {process.pid} has died {how or f'with status {code}'}")

    def _receive(self, serial: int, seconds: float) -> bool:
        """Takes in one result, and drops those before `serial`."""
        try:
            result = self._results.get(seconds)
        except (Timeout, Deserted):
            return False
        if "serial" not in result:
            self._starting -= 1
            return True
        self._arrived[int(result.leaf("serial").numpy()[0])] = result
        self._arrived = {at: kept for at, kept in self._arrived.items() if at >= serial}
        return True

    def has_made(self, serial: int) -> bool:
        """Does not wait, and leaves any failure for `result` to raise."""
        with suppress(Error):
            while serial not in self._arrived and self._receive(serial, 0):
                pass
        return "made" in self._arrived.get(serial, ())

    def result(self, serial: int, timeout: float | None) -> TensorDict:
        end = time.monotonic() + (np.inf if timeout is None else timeout)
        # A worker that was ended while it started would leave the handles sent to it unclaimed.
        while self._starting or serial not in self._arrived:
            if not self._receive(serial, min(LOOK_SECONDS, max(0, end - time.monotonic()))):
                self._check_alive()
                if time.monotonic() >= end:
                    raise Timeout(f"timed out after {timeout} seconds of waiting for a worker")
        if "error" in self._arrived[serial]:
            raise _unpacked(self._arrived.pop(serial))
        made: TensorDict = self._arrived.pop(serial)["made"]
        return made


def _unpacked(result: TensorDict) -> BaseException:
    packed: tuple[BaseException, str] = pickle.loads(result.leaf("error").numpy().tobytes())
    error, text = packed
    error.__cause__ = WorkerTraceback(f"in a worker:\n{text}")
    return error
