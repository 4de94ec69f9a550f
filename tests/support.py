"""Helpers for tests that start, watch and kill real processes."""

import os
import re
import signal
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import astuple, dataclass
from pathlib import Path

from tensord._store import DAEMON as BUNDLED_DAEMON

ROOT = Path(__file__).parent.parent
DAEMON = os.environ.get("TENSORD_DAEMON") or str(BUNDLED_DAEMON)
MIB = 1 << 20
PATIENCE = 30


def wait_until(condition, describe=lambda: "the condition never held"):
    end = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < end, describe()
        time.sleep(0.005)


def used_becomes(store, expected):
    """Another process's releases reach the daemon promptly, but not in step with this one."""
    wait_until(lambda: store.stats()["used_bytes"] == expected, lambda: f"{store.stats()}")


def _stat(pid):
    """The fields from the state on."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def is_running(pid):
    try:
        return _stat(pid)[0] != "Z"
    except OSError:
        return False


def calls(store, name):
    """How often the daemon has served that operation."""
    return sum(each["calls"] for each in store.stats()["operations"] if each["name"] == name)


def freeze(process):
    """Returns once the child has stopped, which is some time after the signal is sent."""
    process.send_signal(signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)


def wait_until_steady(measure, seconds):
    """Until `measure()` gives the same before and after that long: what only starts up passes."""

    def is_steady():
        before = measure()
        time.sleep(seconds)
        return measure() == before

    wait_until(is_steady, lambda: f"still changing: {measure()}")


def wait_until_idle(processes):
    """Until none of them uses CPU time. Waking a few times a second seldom adds a tick."""
    wait_until_steady(lambda: [_stat(process.pid)[11:13] for process in processes], 0.7)


def wait_until_asleep(pid):
    """Until its main thread has been found sleeping many times in a row."""
    states = []

    def has_slept():
        states.append(_stat(pid)[0])
        return states[-10:] == ["S"] * 10

    wait_until(has_slept)


def shared_pss(pid):
    smaps = Path(f"/proc/{pid}/smaps").read_text()
    return 1024 * sum(map(int, re.findall(r"tensord-segment.*?\nPss: +(\d+)", smaps, re.S)))


@dataclass
class Footprint:
    """What a process has of the kinds that tensord uses."""

    sockets: int
    memfds: int
    lanes: int
    mappings: int

    @classmethod
    def of(cls, pid):
        targets = []
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(OSError):
                targets.append(os.readlink(link))
        maps = Path(f"/proc/{pid}/maps").read_text()
        return cls(
            sum(target.startswith("socket:") for target in targets),
            sum("memfd:tensord" in target for target in targets),
            maps.count("memfd:tensord-lane"),
            maps.count("memfd:tensord"),
        )

    def __le__(self, other):
        return all(a <= b for a, b in zip(astuple(self), astuple(other), strict=True))


def start_daemon(socket, *options, under=()):
    command = [*under, DAEMON, "--socket", socket, *options]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    greeting = process.stderr.readline()
    assert "listening" in greeting, greeting + process.stderr.read()
    process.socket = socket
    process.idle = Footprint.of(process.pid)
    return process


def assert_clean_exit(daemon):
    """A sanitizer's finding shows here, as a failing exit status."""
    daemon.send_signal(signal.SIGCONT)  # first, or it may cancel LeakSanitizer's stop at exit
    daemon.terminate()
    _, log = daemon.communicate(timeout=PATIENCE)
    assert daemon.returncode in (0, -signal.SIGKILL), log
    assert "Sanitizer" not in log


@contextmanager
def python(code, *arguments, under=(), **popen):
    """Runs `code` in a new interpreter, with pipes to talk over, and kills it afterwards."""
    source = "import os, sys, time\nimport numpy as np\nimport tensord\n" + textwrap.dedent(code)
    command = [*under, sys.executable, "-u", "-c", source, *map(str, arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes, **popen) as process:
        try:
            yield process
        finally:
            process.kill()


def output_of(code, *arguments, **popen):
    with python(code, *arguments, **popen) as process:
        output, _ = process.communicate(timeout=4 * PATIENCE)
        assert process.returncode == 0, output
        return output.strip()


@contextmanager
def in_a_loop(action):
    done = threading.Event()

    def loop():
        number = 0
        while not done.is_set():
            action(number := number + 1)

    with ThreadPoolExecutor(1) as pool:
        looping = pool.submit(loop)
        try:
            yield
        finally:
            done.set()
        looping.result()
