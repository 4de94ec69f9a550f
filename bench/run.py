"""`make bench`: prints Markdown tables. Arguments pick the rows that have all those words."""

import argparse
import os
import platform
import re
import statistics
import subprocess
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import tensordict
import torch

import core
import loading
import model
import readers
import tensord
from harness import duration, measure, print_header
from workloads import SCHEMAS, Workload

SUITES = {"core": core, "model": model, "loading": loading}


def describe_machine() -> None:
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    print(
        f"{names[0] if names else platform.machine()}, {len(os.sched_getaffinity(0))} CPUs; "
        f"Python {platform.python_version()}, numpy {np.__version__}, torch {torch.__version__}, "
        f"tensordict {tensordict.__version__}\n"
    )


def status_number(pid: int, field: str) -> int:
    tasks = Path(f"/proc/{pid}/task").glob("*/status")
    numbers = [int(re.findall(rf"\n{field}:\s*(\d+)", task.read_text())[0]) for task in tasks]
    return numbers[0] if field == "VmRSS" else sum(numbers)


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


def run_rows(suite_name: str, dataset: str, words: list[str]) -> int:
    """Returns how many targets were missed."""
    missed = 0
    with tensord.launch() as store:
        stores = {"numpy": store, "torch": tensord.connect(store.socket, "torch")}
        for row in SUITES[suite_name].rows(Workload(dataset, stores)):
            if all(word in f"{suite_name} {row.name} {row.peer}" for word in words):
                missed += not measure(row, store.pid)
    return missed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--c-program", required=True)
    parser.add_argument("words", nargs="*")
    arguments = parser.parse_args()
    words = arguments.words
    describe_machine()
    missed = 0
    # A process for each dataset, since what numpy's results cost depends on the heap's history.
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for suite in [name for name in SUITES if name in words] or SUITES:
            print_header()
            for dataset in [name for name in SCHEMAS if name in words] or SUITES[suite].DATASETS:
                if dataset in SUITES[suite].DATASETS:
                    missed += pool.submit(run_rows, suite, dataset, words).result()
            print(flush=True)
    if all(word in "loading eight readers" for word in words):
        missed += not readers.measure()
    if not words:
        with tensord.launch() as store:
            subprocess.run([arguments.c_program, store.socket], check=True)
        idle_cost()
    print(f"{missed} targets missed.")


if __name__ == "__main__":
    main()
