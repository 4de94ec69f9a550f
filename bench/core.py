"""Gather, mask, slice, split, stack and put. Each timed call obtains every leaf and drops it."""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

import tensord
from harness import Row
from workloads import RANDOM, Workload, assert_same

DATASETS = ["control", "wide", "images", "tokens", "audio"]
TARGETS = {
    ("gather 256 rows", "control", "tensordict"): 4,
    ("gather 256 rows", "wide", "tensordict"): 6,
    ("gather 256 rows", "images", "numpy"): 2.5,
    ("mask 10%", "control", "numpy"): 2,
    ("mask 10%", "images", "numpy"): 2,
    ("slice", "control", "tensordict"): 2,
    ("split in 16", "control", "tensordict"): 2,
    ("stack 16 parts of 32 rows", "control", "tensordict"): 5,
    ("stack 16 parts of 32 rows", "images", "numpy"): 2,
    ("put", "control", "share_memory_"): 3,
}
INDICES = 8192  # far more rows than the cache holds


def _row(operation: str, data: Workload, peer: str, ours: Any, theirs: Any) -> Row:
    target = TARGETS.get((operation, data.name, peer))
    return Row(f"{operation}, {data.name}", peer, target, ours, theirs, assert_same)


def against_numpy(data: Workload) -> Iterator[Row]:
    td, arrays = data.ours_numpy, list(data.numpy.values())
    rows = list(RANDOM.integers(0, data.rows, (INDICES, 256)))
    yield _row(
        "gather 256 rows",
        data,
        "numpy",
        lambda n: list(td[rows[n % INDICES]].values()),
        lambda n: [array.take(rows[n % INDICES], axis=0) for array in arrays],
    )

    if data.name == "images":  # no allocation, no check of the indices, and no batch to keep
        outputs = [np.empty((256, *array.shape[1:]), array.dtype) for array in arrays]
        pairs = list(zip(arrays, outputs, strict=True))
        yield _row(
            "gather 256 rows",
            data,
            "numpy into one buffer",
            lambda n: list(td[rows[n % INDICES]].values()),
            lambda n: [a.take(rows[n % INDICES], 0, out, "clip") for a, out in pairs],
        )

    def take_masked(mask: Any) -> list[Any]:
        positions = np.flatnonzero(mask)
        return [array.take(positions, axis=0) for array in arrays]

    masks = list(RANDOM.random((16, data.rows)) < 0.1)
    yield _row(
        "mask 10%",
        data,
        "numpy",
        lambda n: list(td[masks[n % 16]].values()),
        lambda n: take_masked(masks[n % 16]),
    )
    parts = [td[index[:32]] for index in rows[:16]]
    columns = [[array[index[:32]] for index in rows[:16]] for array in arrays]
    yield _row(
        "stack 16 parts of 32 rows",
        data,
        "numpy",
        lambda n: list(tensord.stack(parts).values()),
        lambda n: [np.stack(column) for column in columns],
    )


def against_tensordict(data: Workload) -> Iterator[Row]:
    rows = torch.randint(data.rows, (INDICES, 256)).unbind()
    sides = (data.ours_torch, data.tensordict)
    operations = {
        "gather 256 rows": lambda td: lambda n: list(td[rows[n % INDICES]].values()),
        "slice": lambda td: lambda n: list(td[n % 999 : n % 999 + 256].values()),
        "split in 16": lambda td: lambda n: [list(p.values()) for p in td.chunk(16)],
    }
    for name, operation in operations.items():
        yield _row(name, data, "tensordict", *map(operation, sides))
    ours, theirs = ([td[index[:32]] for index in rows[:16]] for td in sides)
    yield _row(
        "stack 16 parts of 32 rows",
        data,
        "tensordict",
        lambda n: list(tensord.stack(ours).values()),
        lambda n: list(torch.stack(theirs).values()),
    )

    if data.name == "control":  # as in a training loop, where the daemon sleeps between requests
        gathers = map(operations["gather 256 rows"], sides)
        row = _row("gather 256 rows after 1 ms of work", data, "tensordict", *gathers)
        yield replace(row, before=_work_a_millisecond)


def _work_a_millisecond() -> None:
    end = time.perf_counter() + 1e-3
    while time.perf_counter() < end:
        pass


def put_into_fresh_memory(data: Workload) -> Iterator[Row]:
    """A daemon reuses what was freed, so each put goes to a new one, launched outside the time."""
    fresh: dict[str, Any] = {}

    def prepare() -> None:
        fresh.update(store=tensord.launch(arrays="torch"), source=data.tensordict.clone())

    def put(number: int) -> Any:
        return fresh["store"].put("data", fresh["source"]).values()

    def share(number: int) -> Any:
        return list(fresh["source"].share_memory_().values())

    row = _row("put", data, "share_memory_", put, share)
    yield replace(row, before=prepare, daemon=lambda: fresh["store"].pid)


def rows(data: Workload) -> Iterator[Row]:
    yield from against_numpy(data)
    yield from against_tensordict(data)
    if data.name == "control":
        yield from put_into_fresh_memory(data)
