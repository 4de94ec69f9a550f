"""Limits and measures the memory of the processes that a test starts."""

import os
import re
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

# A prefix that runs a command without huge pages. 41 is PR_SET_THP_DISABLE.
SMALL_PAGES = [
    sys.executable,
    "-c",
    "import ctypes, os, sys; ctypes.CDLL(None).prctl(41, 1, 0, 0, 0); "
    "os.execv(sys.argv[1], sys.argv[1:])",
]


def status_bytes(pid, field):
    return 1024 * int(
        re.findall(rf"\n{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0]
    )


def segment_bytes(pid):
    """The memory behind a daemon's segments, by the kernel's count."""
    total = 0
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            total += 512 * link.stat().st_blocks * ("tensord-segment" in os.readlink(link))
    return total


def memory_touched(pid, work):
    """The pages that a process reads or writes during `work`: a cost that load cannot change.

    Those of files are left out, since any process that ends marks the libraries that it shared.
    """
    Path(f"/proc/{pid}/clear_refs").write_text("1")
    work()
    mapping = r"^[0-9a-f]+-(?:\S+ +){5}(.*)\n(?:.*\n)*?Referenced: +(\d+)"
    mappings = re.findall(mapping, Path(f"/proc/{pid}/smaps").read_text(), re.MULTILINE)
    return 1024 * sum(int(size) for name, size in mappings if not Path(name).is_file())


class Cgroup:
    def __init__(self, folder, is_unified):
        self.folder, self.is_unified = folder, is_unified
        # A prefix that runs a command inside.
        self.under = ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(folder / "cgroup.procs")]

    def limit(self, size):
        (self.folder / ("memory.max" if self.is_unified else "memory.limit_in_bytes")).write_text(
            str(size)
        )
        no_swap = self.folder / ("memory.swap.max" if self.is_unified else "memory.swappiness")
        if no_swap.exists():
            no_swap.write_text("0")

    def kills(self):
        events = self.folder / ("memory.events" if self.is_unified else "memory.oom_control")
        return int(re.findall(r"^oom_kill (\d+)", events.read_text(), re.M)[0])


@contextmanager
def memory_cgroup(size):
    """A new child of this process's own group. Whatever was started in it must end first."""
    groups = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    own = [f"memory{path}" for _, controllers, path in groups if "memory" in controllers.split(",")]
    parent = Path(f"/sys/fs/cgroup/{own[0] if own else groups[-1][2]}")
    group = Cgroup(parent / f"tensord-test-{os.getpid()}", is_unified=not own)
    try:
        group.folder.mkdir()
    except OSError as error:
        pytest.skip(f"cannot make a cgroup beneath this one: {error}")
    try:
        try:
            group.limit(size)
        except OSError as error:
            pytest.skip(f"this cgroup does not let its children limit memory: {error}")
        yield group
    finally:
        group.folder.rmdir()
