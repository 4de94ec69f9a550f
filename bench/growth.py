"""Whether ten times the job costs ten times as much, in CPU time and in the daemon's memory.

A job sets itself up for a size, and gives the part that is timed.
"""

import gc
import random
import re
import resource
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

import tensord
from harness import cpu_of, duration
from tensord import Store

# Larger jobs miss the cache more, so a little above 10 is still linear. Quadratic is 100.
TARGET = 20
ROUNDS = 3
# Memory comes in pages of this size, so less than one says nothing about growth.
HUGE_PAGE = 2 << 20
ROW = {"x": np.zeros(4, np.float32), "done": False}

Work = Callable[[], Any]
Job = Callable[[Store, int, ExitStack], Work]
JOBS: dict[str, tuple[Job, int, int, str | None]] = {}


def job(
    name: str, usual: int, target: int = TARGET, budget: str | None = None
) -> Callable[[Job], Job]:
    def register(function: Job) -> Job:
        JOBS[name] = function, usual, target, budget
        return function

    return register


def leaves(count: int) -> dict[str, Any]:
    return {f"key{number}": np.zeros(2) for number in range(count)}


def clients(store: Store, count: int, stack: ExitStack) -> list[Store]:
    return [stack.enter_context(tensord.connect(store.socket)) for _ in range(count)]


def set_each(td: Any, entries: dict[Any, Any]) -> Work:
    return lambda: [td.set(key, value) for key, value in entries.items()]


@job("keys: put, gather and stack", 2000)
def _(store: Store, count: int, stack: ExitStack) -> Work:
    data = leaves(count)
    return lambda: tensord.stack([store.put("td", data, [2])[[1, 0]]] * 2).values()


@job("keys: set one by one", 2000)
def _(store: Store, count: int, stack: ExitStack) -> Work:
    return set_each(store.tensordict({}, [2]), leaves(count))


@job("keys: set one by one, under a name", 200)
def _(store: Store, count: int, stack: ExitStack) -> Work:
    return set_each(store.put("td", {}, [2]), leaves(count))


@job("keys: set one by one, by a nested key", 500)
def _(store: Store, count: int, stack: ExitStack) -> Work:
    entries = {("inner", key): leaf for key, leaf in leaves(count).items()}
    return set_each(store.tensordict({}, [2]), entries)


@job("keys: set one by one, in a nested handle", 500)
def _(store: Store, count: int, stack: ExitStack) -> Work:
    return set_each(store.tensordict({"inner": {}}, [2])["inner"], leaves(count))


@job("keys: set and read by turns", 500)
def _(store: Store, count: int, stack: ExitStack) -> Work:
    td, entries = store.tensordict({}, [2]), leaves(count)
    return lambda: [td.set(key, leaf)[key] for key, leaf in entries.items()]


@job("keys: write each in place", 500)
def _(store: Store, count: int, stack: ExitStack) -> Work:
    td, entries = store.put("td", leaves(count), [2]), leaves(count)
    return lambda: [td.set_(key, leaf) for key, leaf in entries.items()]


@job("keys: delete one by one", 500)
def _(store: Store, count: int, stack: ExitStack) -> Work:
    td = store.tensordict(leaves(count), [2])
    keys = list(td.keys())
    return lambda: [td.del_(key) for key in keys]


@job("keys: delete in a random order", 500)
def _(store: Store, count: int, stack: ExitStack) -> Work:
    td = store.tensordict(leaves(count), [2])
    keys = random.Random(0).sample(list(td.keys()), count)
    return lambda: [td.del_(key) for key in keys]


@job("keys: select and exclude half", 1000)
def _(store: Store, count: int, stack: ExitStack) -> Work:
    td = store.tensordict(leaves(count), [2])
    keys = list(td.keys())[::2]
    return lambda: (td.select(*keys), td.exclude(*keys))


@job("keys: select and exclude half, nested", 1000)
def _(store: Store, count: int, stack: ExitStack) -> Work:
    td = store.tensordict({"inner": leaves(count)}, [2])
    keys = list(td.keys(True, True))[::2]
    return lambda: (td.select(*keys), td.exclude(*keys))


@job("keys: flatten, unflatten and update", 1000)
def _(store: Store, count: int, stack: ExitStack) -> Work:
    td = store.tensordict({"inner": leaves(count)}, [2])
    return lambda: td.flatten_keys().unflatten_keys().update(td)


@job("names: put, get, list and delete", 2000)
def _(store: Store, count: int, stack: ExitStack) -> Work:
    def work() -> None:
        for number in range(count):
            store.put(f"name{number}", ROW)
        for name in store:
            store[name]
        for name in store:
            del store[name]

    return work


@job("names: describe all", 20_000)
def _(store: Store, count: int, stack: ExitStack) -> Work:
    empty = store.tensordict({})
    for number in range(count):
        store[f"name{number}"] = empty
    return lambda: (store.stats(),)


@job("clients: connect, gather and close", 200)
def _(store: Store, count: int, stack: ExitStack) -> Work:
    store.put("td", leaves(2), [2])

    def work() -> None:
        with ExitStack() as own:
            for client in clients(store, count, own):
                client["td"][[0]]
            store.stats()

    return work


@job("holds: keep, count and drop batches", 5000)
def _(store: Store, count: int, stack: ExitStack) -> Work:
    td, row = store.put("td", leaves(2), [2]), np.array([0])

    def work() -> None:
        kept = [td[row] for _ in range(count)]
        store.stats()
        kept.clear()
        store.stats()

    return work


@job("rows: a shuffled epoch", 500_000)
def _(store: Store, count: int, stack: ExitStack) -> Work:
    loader = store.loader(store.zeros(ROW, [count]), 256, shuffle=True)
    return lambda: sum(1 for _ in loader)


@job("rows: unbind and stack", 5000)
def _(store: Store, count: int, stack: ExitStack) -> Work:
    td = store.zeros(ROW, [count])
    return lambda: tensord.stack(td.unbind())


@job("rows: fill a prioritized buffer twice, and sample it", 100_000)
def _(store: Store, count: int, stack: ExitStack) -> Work:
    rows = store.zeros(ROW, [1000])

    def work() -> None:
        buffer = store.replay_buffer(None, count, ROW, "prioritized")
        for _ in range(count // 500):
            buffer.extend(rows)
            buffer.update_priorities(buffer.sample(256).ids, 2)

    return work


@job("queue items: fill and drain", 2000)
def _(store: Store, count: int, stack: ExitStack) -> Work:
    queue = store.queue(None, maxsize=count)
    return lambda: ([queue.put(ROW) for _ in range(count)], [queue.get() for _ in range(count)])


@job("queues: one item into each", 2000)
def _(store: Store, count: int, stack: ExitStack) -> Work:
    queues = [store.queue(None) for _ in range(count)]
    return lambda: [queue.put(ROW) for queue in queues]


def waiting(store: Store, count: int, stack: ExitStack, wait: Callable[[Store, int], Any]) -> Work:
    """Has `count` clients wait. Gives the call that collects them."""
    threads = stack.enter_context(ThreadPoolExecutor(count))
    waits = [threads.submit(wait, *pair[::-1]) for pair in enumerate(clients(store, count, stack))]
    while store.stats()["waiting"] < count:
        time.sleep(0.01)
    return lambda: [each.result() for each in waits]


@job("waiters: each for its own name", 100)
def _(store: Store, count: int, stack: ExitStack) -> Work:
    collect = waiting(store, count, stack, lambda own, number: own.get(f"{number}", timeout=600))
    return lambda: ([store.put(f"{number}", ROW) for number in range(count)], collect())


@job("waiters: all for one queue", 100)
def _(store: Store, count: int, stack: ExitStack) -> Work:
    queue = store.queue("queue", maxsize=1)
    collect = waiting(store, count, stack, lambda own, _: own["queue"].get())
    return lambda: ([queue.put(ROW) for _ in range(count)], collect())


@job("writers: 100 rows from each, by turns", 100)
def _(store: Store, count: int, stack: ExitStack) -> Work:
    buffer = store.replay_buffer(None, 10_000, ROW)

    def work() -> None:
        writers = [buffer.writer() for _ in range(count)]
        for _ in range(100):
            for writer in writers:
                writer.add(ROW)
        len(buffer)

    return work


@job("capacity: the same 2,000 adds and samples of windows", 100_000, target=2)
def _(store: Store, capacity: int, stack: ExitStack) -> Work:
    buffer = store.replay_buffer(None, capacity, ROW)
    buffer.extend(
        {"x": np.zeros((capacity, 4), np.float32), "done": np.arange(capacity) % 200 == 0}
    )
    buffer.sample(1, length=64)
    rows = store.zeros(ROW, [64])
    return lambda: [(buffer.extend(rows), buffer.sample(16, length=64)) for _ in range(2000)]


@job("idle clients: the same 100,000 rows into a full store", 100, target=2, budget="64M")
def _(store: Store, count: int, stack: ExitStack) -> Work:
    buffer = store.replay_buffer("buffer", 100_000, frame_stack={"obs": 4})
    rows = {"obs": np.arange(5000 * 128).reshape(5000, -1)}  # no two frames are alike
    handles = [own["buffer"] for own in clients(store, count, stack)]
    stack.callback(handles.clear)

    def work() -> None:
        for _ in range(20):
            buffer.extend(rows)

    work()
    return work


def peak_bytes(pid: int) -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0])


def cost(set_up: Job, size: int, budget: str | None) -> tuple[float, int]:
    """The CPU seconds of client and daemon, and how far the daemon's peak is above its start."""
    with tensord.launch(memory=budget) as store, ExitStack() as stack:
        idle = peak_bytes(store.pid)
        work = set_up(store, size, stack)
        gc.disable()  # its passes over a long list are Python's cost
        before = time.process_time() + cpu_of(store.pid)
        work()
        seconds = time.process_time() + cpu_of(store.pid) - before
        gc.enable()
        return seconds, max(peak_bytes(store.pid) - idle, HUGE_PAGE)


def print_row(name: str, set_up: Job, usual: int, target: int, budget: str | None) -> bool:
    """Returns whether a target was missed."""
    rounds = [
        (cost(set_up, usual, budget), cost(set_up, 10 * usual, budget)) for _ in range(ROUNDS)
    ]
    (seconds, memory), (more_seconds, more_memory) = np.median(rounds, axis=0)
    is_missed = more_seconds > target * seconds or more_memory > TARGET * memory
    print(
        f"| {name} | {usual:,} | {duration(seconds)} | {more_seconds / seconds:.1f}x "
        f"| {target}x{', missed' if is_missed else ''} "
        f"| {memory / 1e6:.1f} MB | {more_memory / memory:.1f}x |",
        flush=True,
    )
    return bool(is_missed)


def measure() -> int:
    """Prints a table, and returns how many targets were missed."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    print("| Job | Size | CPU time | At ten times | Target | Daemon's memory | At ten times |")
    print("|---|---|---|---|---|---|---|")
    missed = sum(print_row(name, *entry) for name, entry in JOBS.items())
    print()
    return missed
