"""`make bench`: prints Markdown tables, and draws the README's chart.

Arguments name suites, and pick the rows that have all the other words. Of such runs, only "chart"
draws the chart, and times just its rows.
"""

import argparse
import multiprocessing
import os
import platform
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tensordict
import torch

import chart
import core
import crowds
import files
import growth
import loading
import model
import readers
import replay
import replay_peers
import sweep
import tensord
import training
from harness import Row, duration, measure, print_header, status_number
from workloads import SCHEMAS, Workload

SUITES = {"core": core, "model": model, "loading": loading, "replay": replay, "files": files}
# TorchRL needs an older tensordict, so both have a folder of their own in the environment.
TORCHRL = str(Path(sys.prefix, "torchrl"))


@dataclass
class Results:
    missed: int = 0  # targets
    ratios: dict[tuple[str, str], float] = field(default_factory=dict)  # by row and peer

    def add(self, other: "Results") -> None:
        self.missed += other.missed
        self.ratios |= other.ratios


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


def is_picked(dataset: str, row: Row, words: list[str]) -> bool:
    if "chart" in words:
        return any((bar.name, bar.peer) == (row.name, row.peer) for bar in chart.BARS)
    return all(word in f"{dataset} {row.name} {row.peer}" for word in words)


def run_rows(suite: str, dataset: str, words: list[str], *peer: Any) -> Results:
    results = Results()
    with tensord.launch() as store:
        stores = {"numpy": store, "torch": tensord.connect(store.socket, "torch")}
        for row in SUITES[suite].rows(Workload(dataset, stores), *peer):
            if is_picked(dataset, row, words):
                results.ratios[row.name, row.peer] = ratio = measure(row, store.pid)
                results.missed += ratio < (row.target or 0)
    return results


def apart(call: Callable[..., Any], *arguments: Any, path: Sequence[str] = ()) -> Any:
    """In a new process, since what numpy's results cost depends on the heap's history."""
    sys.path[:0] = path  # which the child takes over
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        result = pool.submit(call, *arguments).result()
    del sys.path[: len(path)]
    return result


def datasets_of(suite: str, words: list[str]) -> list[str]:
    if "chart" in words:
        named = [bar.dataset for bar in chart.BARS if bar.suite == suite]
    else:
        named = [name for name in SCHEMAS if name in words] or SCHEMAS
    return [name for name in SUITES[suite].DATASETS if name in named]


def run_suite(suite: str, words: list[str]) -> Results:
    results = Results()
    print_header()
    for dataset in datasets_of(suite, words):
        job = run_rows, suite, dataset, words
        if suite == "replay":
            results.add(apart(*job, replay_peers.Cpprb))
            results.add(apart(*job, replay_peers.TorchRL, path=[TORCHRL]))
        else:
            results.add(apart(*job))
    print(flush=True)
    if suite == "replay" and all(word in "atari bytes" for word in words):
        results.missed += not replay.measure_bytes()
    if suite == "loading" and all(word in "eight readers" for word in words):
        results.missed += not readers.measure()
    return results


def from_c(program: str) -> Results:
    with tensord.launch() as store:
        subprocess.run([program, store.socket], check=True)
    idle_cost()
    return Results()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--c-program", required=True)
    parser.add_argument("words", nargs="*")
    arguments = parser.parse_args()
    words = arguments.words
    parts = {suite: partial(run_suite, suite) for suite in SUITES} | {
        "training": lambda words: Results(ratios=apart(training.measure, words, path=[TORCHRL])),
        "sweep": lambda words: Results(sweep.measure(words, arguments.c_program)),
        "crowds": lambda _: Results(crowds.measure()),
        "growth": lambda _: Results(growth.measure()),
        "c": lambda _: from_c(arguments.c_program),
    }
    named = {bar.suite for bar in chart.BARS} if "chart" in words else words
    row_words = [word for word in words if word not in parts]
    describe_machine()
    results, took = Results(), []
    for name in [name for name in parts if name in named] or (SUITES if words else parts):
        start = time.perf_counter()
        results.add(parts[name](row_words))
        took.append(f"{name} {time.perf_counter() - start:.0f} s")
    print(f"{results.missed} targets missed. Time taken: {', '.join(took)}.")
    if not words or "chart" in words:
        chart.draw(results.ratios)
        print(f"The chart is in {chart.PATH}")


if __name__ == "__main__":
    main()
