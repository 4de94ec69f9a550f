"""Starts a daemon and its clients, deals out faults, and checks that all comes back.

This process never connects, so that its children inherit nothing. Checks run in children too.
"""

import os
import random
import select
import shutil
import signal
import tempfile
import time
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import tensord
from chaos import process, world
from chaos.ledger import SEATS, Ledger
from support import PATIENCE, assert_clean_exit, start_daemon, wait_until

MAX_STOPPED = 2


def fork(function, *arguments):
    pid = os.fork()
    if pid == 0:
        process.run_and_exit(function, *arguments)
    return pid


def in_child(function, *arguments):
    _, status = os.waitpid(fork(function, *arguments), 0)
    assert status == 0, f"{function.__name__} has failed"


def footprint(pid):
    """Descriptors and shared mappings."""
    maps = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return len(os.listdir(f"/proc/{pid}/fd")), sum("memfd:tensord" in line for line in maps)


def held(stats):
    """What the daemon holds for anyone but the client that asks."""
    kinds = ("used_bytes", "resident_bytes", "blocks", "tickets", "waiting")
    return {kind: stats[kind] for kind in kinds} | {
        "clients": len(stats["clients"]) - 1,
        "gpu bytes": sum(gpu["resident_bytes"] for gpu in stats["gpus"]),
    }


class Conductor:
    def __init__(self, folder, devices, seed):
        self.folder, self.devices, self.seed = Path(folder), devices, seed
        self.random = random.Random(seed)
        self.counts = Counter()
        self.pidfds, self.stopped = {}, set()
        self.targets = range(SEATS)
        options = "--memory", "4GiB", "--gpu-memory", "1GiB", "--ticket-seconds", "2"
        self.daemon = start_daemon(str(self.folder / "s"), *options)
        self.idle = footprint(self.daemon.pid)
        if "cuda" in devices:
            self._count_driver_as_idle()

    def _count_driver_as_idle(self):
        """A real driver opens descriptors of its own, for good."""
        socket = self.daemon.socket
        in_child(lambda: tensord.connect(socket).tensordict({"x": 0}, device="cuda"))
        with tensord.connect(socket) as store:
            wait_until(lambda: not any(held(store.stats()).values()))
            self.idle = self._own_footprint(store.stats())

    def _own_footprint(self, stats):
        """Less the one client, and the segments, which stay since clients keep their mappings."""
        return [count - stats["segments"] - 1 for count in footprint(self.daemon.pid)]

    def begin(self, fills_logs=False):
        shutil.rmtree(self.folder / "files", ignore_errors=True)
        (self.folder / "files").mkdir()
        self.ledger = Ledger()
        self.world = world.World(self.daemon.socket, self.folder, self.devices, self.ledger)
        in_child(world.create, self.world, fills_logs)
        for seat in range(SEATS):
            self._start(seat)

    def _start(self, seat):
        self.ledger.pid[seat] = 0
        self.counts["clients"] += 1
        pid = fork(self._become_client, seat, [self.seed, self.counts["clients"]])
        self.pidfds[seat] = os.pidfd_open(pid)
        self._await(lambda: self.ledger.pid[seat], "a client to connect")

    def _become_client(self, seat, seed):
        for pidfd in self.pidfds.values():
            os.close(pidfd)
        process.start(self.world, seat, seed)

    def _signal(self, seat, number):
        signal.pidfd_send_signal(self.pidfds[seat], number)

    def _end(self, seat):
        pidfd = self.pidfds.pop(seat)
        with suppress(ProcessLookupError):
            signal.pidfd_send_signal(pidfd, signal.SIGKILL)
        select.select([pidfd], [], [])
        with suppress(ChildProcessError):  # another client's child
            os.waitid(os.P_PIDFD, pidfd, os.WEXITED)
        os.close(pidfd)
        self.stopped.discard(seat)

    def end_all(self):
        for seat in list(self.pidfds):
            self._end(seat)

    def _await(self, condition, what):
        end = time.monotonic() + PATIENCE
        while not condition():
            ended, _, _ = select.select(self.pidfds.values(), [], [], 0.001)
            assert not ended, "a client has failed or crashed"
            if time.monotonic() > end:
                for seat in self.pidfds:
                    self._signal(seat, process.DUMP)
                    time.sleep(0.1)
                raise AssertionError(f"hung, waiting for {what}")

    def _running(self, seats=range(SEATS)):
        return [seat for seat in seats if seat not in self.stopped]

    def await_progress(self):
        """Whatever has befallen the others, each running client must finish a whole action."""
        running = self._running()
        goal = self.ledger.steps[running] + 2
        self._await(lambda: (self.ledger.steps[running] >= goal).all(), f"seats {running}")

    def kill(self):
        seat = self.random.choice(self.targets)
        self._end(seat)
        self._start(seat)

    def stop(self):
        if len(self.stopped) == MAX_STOPPED:
            self._resume(self.random.choice(sorted(self.stopped)))
        seat = self.random.choice(self._running(self.targets))
        self._signal(seat, signal.SIGSTOP)
        self.stopped.add(seat)

    def _resume(self, seat):
        self._signal(seat, signal.SIGCONT)
        self.stopped.remove(seat)

    def interrupt(self):
        seat = self.random.choice(self._running(self.targets))
        before = self.ledger.interrupts[seat]
        self._signal(seat, signal.SIGINT)
        self._await(lambda: self.ledger.interrupts[seat] > before, "Ctrl-C to be noticed")

    def fork(self):
        """The child takes the seat of a client that is killed for it."""
        heir = self.random.choice(self.targets)
        parent = self.random.choice([seat for seat in self._running() if seat != heir])
        self._end(heir)
        self.ledger.pid[heir], self.ledger.heir[parent] = 0, heir
        self._signal(parent, process.FORK)
        self._await(lambda: self.ledger.pid[heir], "a fork")
        self.pidfds[heir] = os.pidfd_open(self.ledger.pid[heir])

    def strike(self):
        [fault] = self.random.choices(
            [self.kill, self.stop, self.fork, self.interrupt], [3, 2, 2, 1]
        )
        time.sleep(self.random.random() * 0.003)
        fault()
        self.counts[fault.__name__] += 1
        self.await_progress()

    def resume_all(self):
        for seat in sorted(self.stopped):
            self._resume(seat)
        self.await_progress()

    def finish(self):
        """Kills every client, and audits what they have left."""
        self.resume_all()
        self.end_all()
        self.counts["actions"] += int(self.ledger.steps.sum())
        in_child(world.audit, self.world)
        in_child(self._check_empty)

    def _check_empty(self):
        store = tensord.connect(self.daemon.socket)

        def left():
            stats = store.stats()
            descriptors, mappings = self._own_footprint(stats)
            return held(stats) | {
                "descriptors": descriptors - self.idle[0],
                "mappings": mappings - self.idle[1],
            }

        wait_until(lambda: not any(left().values()), lambda: f"left over: {left()}")

    def kill_daemon(self):
        """While some clients are at work, some wait for ever, and some are stopped."""
        self.ledger.is_waiting[self.random.sample(range(SEATS), SEATS // 2)] = 1
        time.sleep(0.02 + self.random.random() * 0.05)
        self.ledger.is_doomed[:] = 1
        self.daemon.kill()
        self.daemon.wait()
        for seat in sorted(self.stopped):
            self._resume(seat)
        self._await(self.ledger.has_survived.all, "clients to notice the daemon's death")
        self.counts["daemon kills"] += 1


@contextmanager
def conducting(devices, seed):
    with tempfile.TemporaryDirectory(prefix="td", dir="/tmp") as folder:
        violations = Path(folder, "violations")
        os.environ["STANDIN_LOG"] = str(violations)
        conductor = Conductor(folder, devices, seed)
        try:
            yield conductor
        finally:
            conductor.end_all()
            assert_clean_exit(conductor.daemon)
        assert not violations.exists(), violations.read_text()
