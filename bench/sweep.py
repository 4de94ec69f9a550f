"""Every operation over inputs that nobody tuned for, ranked by the ratio to the best peer.

Words pick the cells that have them all, as in `python bench/sweep.py gather leaves=1000`. A word
with commas gives alternatives.
"""

import argparse
import gc
import multiprocessing
import os
import statistics
import subprocess
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

import tensord
from harness import duration
from sweep_calls import Call, Inputs, Numpy, Ours, Side, Tensordict
from sweep_cases import VIEWS, Case, cases
from workloads import assert_same

ROUNDS, ROUND_SECONDS, CROWD_SECONDS = 3, 0.012, 0.15
SETTLE_SECONDS = 0.012  # torch's threads spin for a while after their work
WORST = 10
C_OPERATIONS = ("gather", "mask", "stack", "clone", "put")


@dataclass
class Cell:
    """Seconds for one call. Each peer follows tensord with that peer's kind of leaves."""

    name: str
    ours_numpy: float
    numpy: float
    ours_torch: float
    tensordict: float
    c: Sequence[float] = ()  # tensord, and a memcpy loop

    @property
    def to_numpy(self) -> float:
        return self.numpy / self.ours_numpy

    @property
    def to_tensordict(self) -> float:
        return self.tensordict / self.ours_torch

    def line(self) -> str:
        pairs = [(self.ours_numpy, self.numpy), (self.ours_torch, self.tensordict), self.c]
        texts = [f"{duration(p[0])} | {p[1] / p[0]:.2f}x" if p else "|" for p in pairs]
        return f"| {self.name} | {' | '.join(texts)} |"


def _compute(seconds: float) -> None:
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass


def _round(call: Call, first: int, pause: float, seconds: float = ROUND_SECONDS) -> float:
    """Calls go in growing groups, so that reading the clock costs nothing."""
    call(first)
    calls, spent, end = 0, 0.0, time.perf_counter() + seconds
    while calls < 2 or time.perf_counter() < end:
        group = 1 if pause else 1 + calls // 4
        _compute(pause)
        start = time.perf_counter()
        for number in range(first + 1 + calls, first + 1 + calls + group):
            call(number)
        spent += time.perf_counter() - start
        calls += group
    return spent / calls


def _crowd_round(side: Side, operation: str) -> float:
    """The time for one call, with all clients' calls taken together."""
    context, clients = multiprocessing.get_context("fork"), side.case.clients
    barrier, times = context.Barrier(clients), context.SimpleQueue()

    def client(number: int) -> None:
        torch.set_num_threads(1)
        call = getattr(side, operation)()
        _round(call, 0, 0)
        barrier.wait()
        times.put(_round(call, 997 * number, 0, CROWD_SECONDS))

    processes = [context.Process(target=client, args=(number,)) for number in range(clients)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
        if process.exitcode:
            raise RuntimeError("a client has failed")
    return 1 / sum(1 / times.get() for _ in processes)


def _check(operation: str, side: Ours, ours: Call, theirs: Call, number: int) -> None:
    result = ours(number)
    if operation in ("epoch", "sample"):
        rows = np.asarray(result[0].ids)
        assert_same(result[1], [array[rows] for array in side.inputs.arrays.values()])
    elif operation in ("add", "extend"):
        batch, added = side.buffer.sample(8), side.fresh()
        for at, row in enumerate(np.asarray(batch.ids)):
            if row < side.case.rows:
                assert_same(batch["leaf0"][at], side.td["leaf0"][row])
            elif not (np.asarray(added["leaf0"]) == np.asarray(batch["leaf0"][at])).all(1).any():
                raise AssertionError("a buffer holds a row that nobody added")
    elif callable(result):
        assert_same(result(), theirs(number)())
    else:
        assert_same(result, theirs(number))


def _measure_cell(operation: str, sides: Sequence[Any]) -> Cell:
    case, method = sides[0].case, operation.replace(" ", "_")
    calls = [getattr(side, method)() for side in sides]
    _check(operation, sides[0], calls[0], calls[1], 0)
    _check(operation, sides[2], calls[2], calls[3], 1)
    if case.clients > 1:
        return Cell(case.name(operation), *(_crowd_round(side, method) for side in sides))
    times = []
    for turn in range(ROUNDS):
        time.sleep(SETTLE_SECONDS)
        times.append([_round(call, 1009 * turn, case.pause) for call in calls])
    return Cell(case.name(operation), *map(statistics.median, zip(*times, strict=True)))


def _from_c(program: str, socket: str, case: Case, operations: list[str]) -> dict[str, Any]:
    operations = [operation for operation in operations if operation in C_OPERATIONS]
    if not operations or case.layout != "plain" or case.clients > 1 or case.pause:
        return {}
    shape = map(str, (case.rows, case.leaves, case.width, case.batch, case.density))
    lines = subprocess.check_output([program, socket, *shape, *operations], text=True).splitlines()
    return {op: list(map(float, line.split())) for op, line in zip(operations, lines, strict=True)}


def _measure_case(case: Case, operations: list[str], c_program: str | None) -> Iterator[Cell]:
    with tensord.launch() as store:
        from_c = _from_c(c_program, store.socket, case, operations) if c_program else {}
        inputs = Inputs(case)
        store.put("data", inputs.arrays, inputs.shape)
        ours_torch = Ours(inputs, tensord.connect(store.socket, "torch"), True)
        sides = [Ours(inputs, store, False), Numpy(inputs), ours_torch, Tensordict(inputs)]
        for operation in operations:
            cell = _measure_cell(operation, sides)
            cell.c = from_c.get(operation, ())
            yield cell


def _measure_on(cpus: int, words: Sequence[str], c_program: str | None) -> list[Cell]:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cpus])
    torch.set_num_threads(cpus)
    gc.freeze()
    gc.disable()
    cells = []
    for case in cases():
        picked = [op for op in case.operations if _is_picked(case.name(op), words)]
        if picked and case.cpus == cpus:
            for cell in _measure_case(case, picked, c_program):
                print(cell.line(), flush=True)
                cells.append(cell)
            gc.collect()
    return cells


def _is_picked(name: str, words: Sequence[str]) -> bool:
    return all(set(word.split(",")) & set(name.split()) for word in words)


def _print_header(title: str) -> None:
    print(f"\n| {title} | numpy leaves | numpy | torch leaves | tensordict | C | memcpy |")
    print("|---|---|---|---|---|---|---|", flush=True)


def measure(words: Sequence[str] = (), c_program: str | None = None) -> int:
    """Prints all cells and then the worst. Returns how many move bytes slower than tensordict."""
    _print_header("Cell")
    cells: list[Cell] = []
    for cpus in (2, 1):
        if any(
            _is_picked(c.name(op), words) for c in cases() if c.cpus == cpus for op in c.operations
        ):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                cells += pool.submit(_measure_on, cpus, words, c_program).result()
    if len(cells) > WORST:
        for peer in ("numpy", "tensordict"):
            ratios = [getattr(cell, f"to_{peer}") for cell in cells]
            _print_header(f"Worst against {peer}")
            for at in np.argsort(ratios)[:WORST]:
                print(cells[at].line())
            print(
                f"\nAgainst {peer}, {sum(ratio < 1 for ratio in ratios)} of {len(cells)} cells "
                f"lose, and the median is {statistics.median(ratios):.2f}x."
            )
    return sum(cell.to_tensordict < 1 for cell in cells if cell.name.split()[0] not in VIEWS)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--c-program")
    parser.add_argument("words", nargs="*")
    arguments = parser.parse_args()
    measure(arguments.words, arguments.c_program)
