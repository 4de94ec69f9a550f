"""Whole training runs, whose sides differ only in where the batches come from.

A task is a module. Its `sides` are calls that train a model from a seed, and its `score` shows
outside the time that the model has learned.
"""

import gc
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import torch

sys.path.append(str(Path(__file__).parents[1] / "examples"))  # for the tasks' data and network

import tensord
import training_classifier
import training_dqn
from harness import cpu_of, workers_cpu

TASKS = {"classifier": training_classifier, "dqn": training_dqn}
SEEDS = range(3)


class Stopwatch:
    """Sums the time that is spent inside it."""

    seconds = 0.0

    def __enter__(self) -> None:
        self.start = time.perf_counter()

    def __exit__(self, *exception: object) -> None:
        self.seconds += time.perf_counter() - self.start


class Run(NamedTuple):
    wall: float
    cpu: float
    waiting: float
    score: float


def run_once(task: ModuleType, train: Callable, seed: int, daemon: int) -> Run:
    def cpu() -> float:
        return time.process_time() + cpu_of(daemon) + workers_cpu()

    gc.collect()
    cpu_before, whole, waiting = cpu(), Stopwatch(), Stopwatch()
    with whole:
        model = train(seed, waiting)
    return Run(whole.seconds, cpu() - cpu_before, waiting.seconds, task.score(model))


def run_task(task: ModuleType, store: tensord.Store) -> dict[tuple[str, str], float]:
    sides = task.sides(store)
    rounds = [
        [run_once(task, train, seed, store.pid) for train in sides.values()] for seed in SEEDS
    ]
    medians = {
        side: Run(*map(statistics.median, zip(*runs, strict=True)))
        for side, runs in zip(sides, zip(*rounds, strict=True), strict=True)
    }
    ratios = {}
    for side, run in medians.items():
        ratios[task.NAME, side] = ratio = run.wall / medians["tensord"].wall
        print(
            f"| {task.NAME} | {side} | {run.wall:.2f} s ({run.cpu:.2f} s) "
            f"| {run.waiting / run.wall:.0%} | {task.SCORE.format(run.score)} "
            f"| {'' if side == 'tensord' else f'{ratio:.2f}x'} |",
            flush=True,
        )
        if run.score < task.LEAST_SCORE:
            raise AssertionError(f"the model that was fed by {side} has not learned")
    return ratios


def measure(words: list[str]) -> dict[tuple[str, str], float]:
    """Prints a table, and returns its ratios. TorchRL must be on the path."""
    torch.set_num_threads(1)  # more would compete with DataLoader's workers, and slow them
    print("| Run | Fed by | Time (CPU) | Waiting for data | Result | Ratio |")
    print("|---|---|---|---|---|---|", flush=True)
    ratios = {}
    with tensord.launch(arrays="torch") as store:
        for name in [name for name in TASKS if name in words] or TASKS:
            ratios |= run_task(TASKS[name], store)
    print(flush=True)
    return ratios
