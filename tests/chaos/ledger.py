"""The model: what each client has begun, and what it has been told is done.

One client at a time sits in each seat, and only it writes that seat's figures. Each is one aligned
store to shared memory, so the ledger is right wherever a client is stopped or killed.
"""

import mmap
from contextlib import contextmanager

import numpy as np

SEATS = 6
MAX_WRITES = 1 << 27  # of one seat to one history; untouched pages cost nothing
UNKNOWN, DONE, REFUSED = range(3)


def shared(*shape, dtype=np.int64):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer(mmap.mmap(-1, size), dtype).reshape(shape)


class Register:
    """For what each seat overwrites. Writes count from 1; the first state is write 0."""

    def __init__(self):
        self.begun, self.done = shared(2, SEATS)

    @contextmanager
    def writing(self, seat):
        self.begun[seat] += 1
        yield int(self.begun[seat])
        self.done[seat] = self.begun[seat]


class History:
    """For what each seat appends to: the outcome of every write, and who has taken it."""

    def __init__(self):
        self.begun, self.unfinished_gets = shared(2, SEATS)
        self.outcome, self.taken = shared(2, SEATS, MAX_WRITES, dtype=np.uint8)

    @contextmanager
    def appending(self, seat, count):
        first = int(self.begun[seat])
        self.begun[seat] += count
        writes = np.arange(first, first + count)
        yield writes
        self.outcome[seat, writes] = DONE

    def take(self, seat, write):
        assert write < self.begun[seat], f"seat {seat} never began write {write}"
        assert not self.taken[seat, write], f"write {write} of seat {seat} came twice"
        self.taken[seat, write] = 1

    def outcomes(self, seat):
        return self.outcome[seat, : self.begun[seat]]


class Ledger:
    def __init__(self):
        self.tables = {name: Register() for name in ("small", "large")}
        self.names = {name: Register() for name in ("cpu", "cuda", "file")}
        self.queue = History()
        self.logs = {device: History() for device in ("cpu", "cuda")}
        self.ring = History()
        # pid: set by whoever takes the seat. steps: its heartbeat. heir: where its child is to sit.
        self.pid, self.steps, self.heir, self.interrupts = shared(4, SEATS)
        # Set by the conductor before it kills the daemon, and by each client that has come through.
        self.is_doomed, self.is_waiting, self.has_survived = shared(3, SEATS)
