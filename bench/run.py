"""`make bench`: prints Markdown tables. Arguments pick the rows that have all those words."""

import argparse
import multiprocessing
import os
import platform
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import tensordict
import torch

import core
import crowds
import files
import growth
import loading
import model
import readers
import replay
import replay_peers
import tensord
from harness import duration, measure, print_header, status_number
from workloads import SCHEMAS, Workload

SUITES = {"core": core, "model": model, "loading": loading, "replay": replay, "files": files}
# Each prints tables of its own, and returns how many targets were missed.
REPORTS = {"crowds": crowds.measure, "growth": growth.measure}
# TorchRL needs an older tensordict, so both have a folder of their own in the environment.
TORCHRL = str(Path(sys.prefix, "torchrl"))


def describe_machine() -> None:
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    print(
        f"{names[0] if names else platform.machine()}, {len(os.sched_getaffinity(0))} CPUs; "
        f"Python {platform.python_version()}, numpy {np.__version__}, torch {torch.__version__}, "
        f"tensordict {tensordict.__version__}\n"
    )


def idle_cost() -> None:
    launches = []
    for _ in range(9):
        start = time.perf_counter()
        with tensord.launch():
            launches.append(time.perf_counter() - start)
    with tensord.launch() as store:
        time.sleep(0.1)
        before = status_number(store.pid, "voluntary_ctxt_switches")
        time.sleep(2)
        wakeups = status_number(store.pid, "voluntary_ctxt_switches") - before
        resident = status_number(store.pid, "VmRSS") * 1024 / 1e6
    print(f"\nIdle daemon: {resident:.1f} MB resident (target 10), {wakeups} wake-ups in 2 s.")
    print(f"launch(): {duration(statistics.median(launches))} (target 50 ms).")


def run_rows(suite_name: str, dataset: str, words: list[str], *peer: Any) -> int:
    """Returns how many targets were missed."""
    missed = 0
    with tensord.launch() as store:
        stores = {"numpy": store, "torch": tensord.connect(store.socket, "torch")}
        for row in SUITES[suite_name].rows(Workload(dataset, stores), *peer):
            if all(word in f"{suite_name} {row.name} {row.peer}" for word in words):
                missed += not measure(row, store.pid)
    return missed


def run_apart(*arguments: Any, path: Sequence[str] = ()) -> int:
    """In a new process, since what numpy's results cost depends on the heap's history."""
    sys.path[:0] = path  # which the child takes over
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        missed = pool.submit(run_rows, *arguments).result()
    del sys.path[: len(path)]
    return missed


def run_dataset(suite: str, dataset: str, words: list[str]) -> int:
    if suite != "replay":
        return run_apart(suite, dataset, words)
    missed = run_apart(suite, dataset, words, replay_peers.Cpprb)
    return missed + run_apart(suite, dataset, words, replay_peers.TorchRL, path=[TORCHRL])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--c-program", required=True)
    parser.add_argument("words", nargs="*")
    arguments = parser.parse_args()
    words = arguments.words
    describe_machine()
    missed = 0
    reports = [name for name in REPORTS if name in words]
    for suite in [name for name in SUITES if name in words] or ([] if reports else SUITES):
        print_header()
        for dataset in [name for name in SCHEMAS if name in words] or SUITES[suite].DATASETS:
            if dataset in SUITES[suite].DATASETS:
                missed += run_dataset(suite, dataset, words)
        print(flush=True)
    if all(word in "replay atari bytes" for word in words):
        missed += not replay.measure_bytes()
    if all(word in "loading eight readers" for word in words):
        missed += not readers.measure()
    missed += sum(REPORTS[name]() for name in (reports if words else REPORTS))
    if not words:
        with tensord.launch() as store:
            subprocess.run([arguments.c_program, store.socket], check=True)
        idle_cost()
    print(f"{missed} targets missed.")


if __name__ == "__main__":
    main()
