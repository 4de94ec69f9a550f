"""Times tensord and a peer in one run, alternating, and prints their ratio beside the target."""

import gc
import multiprocessing
import re
import resource
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROUNDS = 7
ROUND_SECONDS = 0.03
STREAM_ROUNDS = 5
STREAM_ROUND_SECONDS = 0.15


@dataclass
class Row:
    """`ours` and `theirs` take the number of the call, to pick fresh inputs by."""

    name: str
    peer: str
    target: float | None
    ours: Callable[[int], Any]
    theirs: Callable[[int], Any]
    check: Callable[[Any, Any], None]
    before: Callable[[], None] | None = None  # runs before each call, outside the time
    daemon: Callable[[], int] | None = None  # its pid, if it is not the usual one
    # If set, a call is a whole stream of that many batches, and times are for one. It starts and
    # ends with every process idle, so neither side has a head start or slows the other.
    batches: int | None = None
    stream_seconds: float = STREAM_ROUND_SECONDS  # of each round of streams


def cpu_of(pid: int) -> float:
    return time.clock_gettime((~pid << 3) | 2)  # the clock that clock_getcpuclockid gives on Linux


def status_number(pid: int, field: str) -> int:
    tasks = Path(f"/proc/{pid}/task").glob("*/status")
    numbers = [int(re.findall(rf"\n{field}:\s*(\d+)", task.read_text())[0]) for task in tasks]
    return numbers[0] if field == "VmRSS" else sum(numbers)


def workers_cpu() -> float:
    """Of this process's children, running or ended."""
    running = sum(cpu_of(child.pid) for child in multiprocessing.active_children())
    ended = resource.getrusage(resource.RUSAGE_CHILDREN)
    return running + ended.ru_utime + ended.ru_stime


def _time(call: Callable[[int], Any], numbers: range, daemon: int) -> tuple[float, float]:
    cpu = time.process_time() + cpu_of(daemon)
    start = time.perf_counter()
    for number in numbers:
        call(number)
    return time.perf_counter() - start, time.process_time() + cpu_of(daemon) - cpu


def _mean(row: Row, call: Callable[[int], Any], numbers: range, daemon: int) -> Sequence[float]:
    workers = workers_cpu() if row.batches else 0
    wall, cpu = _time(call, numbers, row.daemon() if row.daemon else daemon)
    if row.batches:
        cpu += workers_cpu() - workers
    return wall / len(numbers), cpu / len(numbers)


def _round(row: Row, call: Callable[[int], Any], numbers: range, daemon: int) -> Sequence[float]:
    """The wall and CPU seconds of one call."""
    time.sleep(0.02)  # torch's threads spin for a while after their work
    if row.before is None:
        if not row.batches:
            call(numbers.stop)
        return _mean(row, call, numbers, daemon)
    samples = []
    for number in numbers[:50]:
        row.before()
        samples.append(_mean(row, call, range(number, number + 1), daemon))
    return [statistics.mean(column) for column in zip(*samples, strict=True)]


def _calls_per_round(row: Row, call: Callable[[int], Any], daemon: int) -> int:
    seconds, _ = _round(row, call, range(1 if row.batches else 3), daemon)
    if row.batches:
        return max(1, int(row.stream_seconds / seconds))
    return max(2, min(20_000, int(ROUND_SECONDS / seconds)))


def duration(seconds: float) -> str:
    if seconds >= 1e-3:
        return f"{seconds * 1e3:.3g} ms"
    return f"{seconds * 1e6:.3g} us"


def print_header() -> None:
    print("| Operation | Peer | Peer's time (CPU) | tensord (CPU) | Ratio | Target |")
    print("|---|---|---|---|---|---|", flush=True)


def measure(row: Row, daemon: int) -> float:
    """Prints a line of the table, and returns the ratio."""
    if row.before:
        row.before()
    row.check(row.ours(0), row.theirs(0))
    calls: Sequence[Callable[[int], Any]] = (row.theirs, row.ours)
    counts = [_calls_per_round(row, call, daemon) for call in calls]
    samples: list[list[Sequence[float]]] = [[], []]
    gc.collect()
    gc.freeze()
    for turn in range(STREAM_ROUNDS if row.batches else ROUNDS):
        for side, call in enumerate(calls):
            first = turn * (counts[side] + 1)
            samples[side].append(_round(row, call, range(first, first + counts[side]), daemon))
    gc.unfreeze()
    theirs, ours = ([statistics.median(c) for c in zip(*side, strict=True)] for side in samples)
    ratio = theirs[0] / ours[0]
    met = row.target is None or ratio >= row.target
    each = row.batches or 1
    times = " | ".join(f"{duration(t[0] / each)} ({duration(t[1] / each)})" for t in (theirs, ours))
    target = "" if row.target is None else f"{row.target:g}x{'' if met else ', missed'}"
    print(f"| {row.name} | {row.peer} | {times} | {ratio:.1f}x | {target} |", flush=True)
    return ratio
