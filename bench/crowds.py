"""One daemon under many clients: busy ones, idle ones, and a small request beside a large one."""

import mmap
import multiprocessing
import os
import resource
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import cycle, product
from multiprocessing.synchronize import Barrier
from typing import Any

import numpy as np

import tensord
from harness import cpu_of, duration, status_number
from workloads import random_arrays

ROWS, BATCH, GIB = 1_000_000, 256, 1 << 30
CROWDS, ROUNDS, SECONDS = (1, 2, 4, 16, 64), 3, 1.0
WARM_UP_CALLS = (
    1000  # of each client: a new fork is slow until it has copied the pages that it uses
)
IDLE_CLIENTS = 1000
BUSY_TARGET, LATENCY_TARGET = 0.8, 5e-3

Job = Callable[[tensord.Store], Callable[[], Any]]  # gives the call that a client repeats


def gather(store: tensord.Store) -> Callable[[], Any]:
    data = store["data"]
    # All the rows, or those of one client would stay in the cache and those of a crowd would not.
    indices = cycle(np.resize(np.random.default_rng().permutation(ROWS), (ROWS // BATCH, BATCH)))
    return lambda: data[next(indices)].to_dict()


def epochs(store: tensord.Store) -> Callable[[], Any]:
    loader = store.loader("data", BATCH, shuffle=True, seed=os.getpid())
    batches = (batch for _ in cycle([0]) for batch in loader)
    return lambda: next(batches).to_dict()


def sample(store: tensord.Store) -> Callable[[], Any]:
    buffer = store["replay"]
    return lambda: buffer.sample(BATCH).to_dict()


def add(store: tensord.Store) -> Callable[[], Any]:
    buffer, row = store["replay"], {key: leaf.copy() for key, leaf in store["data"][0].items()}
    return lambda: buffer.add(row)


def large_gather(store: tensord.Store) -> Callable[[], Any]:
    large = store["large"]
    return lambda: large[np.random.permutation(len(large))]


def large_put(store: tensord.Store) -> Callable[[], Any]:
    data = {"x": np.ones(GIB, np.uint8)}
    return lambda: store.tensordict(data)


def large_save(store: tensord.Store) -> Callable[[], Any]:
    def save() -> None:
        with tempfile.TemporaryDirectory() as folder:
            store.save("large", f"{folder}/large.tensord")

    return save


def _repeat(job: Job, socket: str, counts: np.ndarray, client: int, ready: Barrier) -> None:
    call = job(tensord.connect(socket))
    ready.wait(timeout=120)  # or the first would leave the last no CPU to start on
    while not counts[-1]:
        call()
        counts[client] += 1


@contextmanager
def crowd(job: Job, socket: str, size: int) -> Iterator[np.ndarray]:
    """Gives the calls that each process has made so far, once all are at work."""
    counts = np.frombuffer(mmap.mmap(-1, 8 * (size + 1)), np.int64)
    fork = multiprocessing.get_context("fork")
    ready = fork.Barrier(size)
    clients = [
        fork.Process(target=_repeat, args=[job, socket, counts, n, ready]) for n in range(size)
    ]
    for client in clients:
        client.start()
    try:
        while not counts[:-1].all():
            if any(client.exitcode for client in clients):
                raise RuntimeError("a client has failed")
            time.sleep(0.01)
        yield counts[:-1]
    finally:
        counts[-1] = 1
        for client in clients:
            client.join()


def _rates(job: Job, socket: str, size: int) -> np.ndarray:
    with crowd(job, socket, size) as counts:
        while counts.min() < WARM_UP_CALLS:
            time.sleep(0.1)
        start, before = time.perf_counter(), counts.copy()
        time.sleep(SECONDS)
        return (counts - before) / (time.perf_counter() - start)


def busy_clients(store: tensord.Store) -> int:
    """Returns how many targets were missed."""
    sizes = " | ".join(map(str, CROWDS))
    print(f"| Thousands of calls a second, by clients | {sizes} | Of the best | Slowest client |")
    print("|---" * (len(CROWDS) + 3) + "|")
    missed = 0
    for job in (gather, epochs, sample, add):
        rounds = [[_rates(job, store.socket, size) for size in CROWDS] for _ in range(ROUNDS)]
        totals = np.median([[rates.sum() for rates in each] for each in rounds], axis=0)
        kept = totals[-1] / totals[:-1].max()
        slowest = min(each[-1].min() / each[-1].mean() for each in rounds)
        missed += kept < BUSY_TARGET or not slowest
        figures = " | ".join(f"{total / 1e3:.0f}" for total in totals)
        print(
            f"| {job.__name__} | {figures} | {kept:.0%} | {slowest:.0%} of the mean |", flush=True
        )
    return missed


def _latencies(call: Callable[[], Any], count: int, pause: float = 0) -> list[float]:
    times = []
    for _ in range(count):
        if pause:
            time.sleep(pause)
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times


def idle_clients() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with tensord.launch() as store:
        data = store.put("data", {"x": np.zeros((ROWS, 4))}, [ROWS])
        store.replay_buffer("replay", ROWS).extend(data)
        call = sample(store)
        alone = statistics.median(_latencies(call, 20_000))
        before = status_number(store.pid, "VmRSS")
        idlers = [tensord.connect(store.socket)["data"] for _ in range(IDLE_CLIENTS)]
        each = (status_number(store.pid, "VmRSS") - before) / len(idlers)
        among = statistics.median(_latencies(call, 20_000))
        time.sleep(4)  # for idle memory to go back
        cpu, wakeups = cpu_of(store.pid), status_number(store.pid, "voluntary_ctxt_switches")
        time.sleep(2)
        cpu = cpu_of(store.pid) - cpu
        wakeups = status_number(store.pid, "voluntary_ctxt_switches") - wakeups
    print(
        f"\n{IDLE_CLIENTS} idle clients: {each:.0f} KiB each in the daemon, which takes {wakeups} "
        f"wake-ups and {duration(cpu)} of CPU in 2 s. A sample takes {duration(among)} among "
        f"them, and {duration(alone)} alone.\n",
        flush=True,
    )


def beside_large_requests(store: tensord.Store) -> int:
    """Returns how many targets were missed."""
    store["large"] = store.zeros({"x": np.zeros(4096, np.uint8)}, [GIB // 4096])
    print("| 256 rows each millisecond | Beside | Median | p99 | Longest |")
    print("|---|---|---|---|---|")
    missed = 0
    # The client gathers by itself, and the daemon samples.
    for small, job in product((gather, sample), (large_gather, large_put, large_save)):
        with crowd(job, store.socket, 1):
            times = _latencies(small(store), 4000, pause=1e-3)
        median, p99, longest = np.percentile(times, [50, 99, 100])
        missed += p99 >= LATENCY_TARGET
        name = job.__name__.replace("large_", "1 GiB ")
        figures = " | ".join(map(duration, (median, p99, longest)))
        print(f"| {small.__name__} | {name} | {figures} |", flush=True)
    return missed


def measure() -> int:
    """Prints two tables and a line, and returns how many targets were missed."""
    idle_clients()
    control = random_arrays("control", ROWS)
    with tensord.launch(memory=4 * GIB) as store:
        store.replay_buffer("replay", ROWS).extend(store.put("data", control, [ROWS]))
        missed = busy_clients(store)
        print()
        return missed + beside_large_requests(store)
