"""Loaders, queues and from_dataset. A timed call is a whole stream, and obtains every leaf."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

import tensord
from harness import Row
from workloads import RANDOM, Arrays, Workload, assert_same

Tensors = dict[str, torch.Tensor]

DATASETS = ["fashion", "images", "control", "tokens", "audio"]
EPOCH_TARGETS = {"fashion": (40, 1.3), "images": (8, 2.5)}  # against DataLoader and numpy
QUEUES = {"control": (100, 256), "images": (8, 32)}  # the target, and the items of a stream
PICTURES = {"fashion": (60_000, 256), "images": (2_560, 64)}  # the rows used, and the batch size
BATCH = 256
WORKERS = 2
QUEUE_SIZE = 8
FORK = torch.multiprocessing.get_context("fork")


def tensors_of(arrays: Arrays, rows: slice = slice(None)) -> Tensors:
    return {key: torch.from_numpy(array[rows]) for key, array in arrays.items()}


def select(tensors: Tensors, rows: np.ndarray) -> Tensors:
    """Several times faster than a subscript, on large rows."""
    index = torch.from_numpy(rows)
    return {key: tensor.index_select(0, index) for key, tensor in tensors.items()}


@dataclass
class Shuffled:
    """A sampler of whole batches, which is quicker than BatchSampler's lists."""

    length: int
    batch_size: int

    def __iter__(self) -> Iterator[np.ndarray]:
        order = RANDOM.permutation(self.length)
        return (order[at : at + self.batch_size] for at in range(0, self.length, self.batch_size))


@dataclass
class Batches:
    """A dataset that fetches a batch at a time."""

    tensors: Tensors
    transform: Callable[[Tensors], Tensors] = dict

    def __getitem__(self, rows: np.ndarray) -> Tensors:
        return self.transform(select(self.tensors, rows))


@dataclass
class Items:
    """A dataset that fetches a row at a time."""

    tensors: Tensors

    def __len__(self) -> int:
        return len(self.tensors["label"])

    def __getitem__(self, row: int) -> Tensors:
        return {key: tensor[row] for key, tensor in self.tensors.items()}


def data_loader(dataset: Batches, sampler: Shuffled) -> DataLoader:
    return DataLoader(
        dataset,
        batch_size=None,
        sampler=sampler,
        num_workers=WORKERS,
        persistent_workers=True,
        multiprocessing_context=FORK,
    )


def drain(batches: Iterable[Any]) -> list[Any]:
    """Returns the leaves of the last batch."""
    for batch in batches:
        leaves = list(batch.values())
    return leaves


def epoch_check(loader: tensord.Loader, rows: int, check_batch: Callable[[Any], None]) -> Any:
    """The two sides shuffle differently, so ours is checked against the source, by its ids."""

    def check(our_last: list[Any], their_last: list[Any]) -> None:
        assert_same(*([leaf.shape for leaf in last] for last in (our_last, their_last)))
        ids = []
        for batch in loader:
            check_batch(batch)
            ids.append(np.asarray(batch.ids))
        assert_same(np.sort(np.concatenate(ids)), np.arange(rows))

    return check


def epochs(data: Workload) -> Iterator[Row]:
    sampler, arrays = Shuffled(data.rows, BATCH), list(data.numpy.values())
    torchs = data_loader(Batches(tensors_of(data.numpy)), sampler)

    def take_all(number: int) -> list[Any]:
        for rows in sampler:
            leaves = [array.take(rows, axis=0) for array in arrays]
        return leaves

    def check_batch(batch: Any) -> None:
        assert_same(list(batch.values()), [array[np.asarray(batch.ids)] for array in arrays])

    def row(peer: str, target: float | None, source: tensord.TensorDict, theirs: Any) -> Row:
        loader = source.store.loader(source, BATCH, shuffle=True)
        check = epoch_check(loader, data.rows, check_batch)
        name = f"shuffled epoch, batch 256, {data.name}"
        return Row(name, peer, target, lambda n: drain(loader), theirs, check, batches=len(loader))

    targets = EPOCH_TARGETS.get(data.name, (None, None))
    yield row("numpy", targets[1], data.ours_numpy, take_all)
    yield row("DataLoader, two workers", targets[0], data.ours_torch, lambda n: drain(torchs))


def augment(batch: Any) -> Tensors:
    """Crops each image to 7/8 of its side, flips half of them, and normalises."""
    images = batch["image"]
    count, side = len(images), images.shape[-1]
    size = side * 7 // 8
    top, left = torch.randint(side - size + 1, (2, count))
    flips = torch.rand(count) < 0.5
    windows = images.view(count, -1, side, side).unfold(2, size, 1).unfold(3, size, 1)
    crops = windows[torch.arange(count), :, top, left]
    crops[flips] = crops[flips].flip(-1)
    return {
        "image": crops.float().sub_(128).div_(64),
        "label": batch["label"],
        "choice": torch.stack([top, left, flips], 1),  # for the check
    }


def augmentation(data: Workload) -> Iterator[Row]:
    length, size = PICTURES[data.name]
    torchs = data_loader(Batches(tensors_of(data.numpy), augment), Shuffled(length, size))
    loader = data.stores["torch"].loader(
        data.ours_torch[:length],
        size,
        shuffle=True,
        transform=augment,
        num_workers=WORKERS,
        multiprocessing_context=FORK,
    )

    def check_batch(batch: Any) -> None:
        made, (top, left, flips) = batch["image"][-1], batch["choice"][-1].tolist()
        side = made.shape[-1]
        crop = data.numpy["image"][int(batch.ids[-1]), ..., top : top + side, left : left + side]
        assert_same(made.squeeze(0), ((crop[..., ::-1] if flips else crop) - 128.0) / 64)
        assert_same(batch["label"], data.numpy["label"][batch.ids.numpy()])

    yield Row(
        f"crop, flip and normalise, batch {size}, {data.name}",
        "DataLoader",
        None,
        lambda n: drain(loader),
        lambda n: drain(torchs),
        epoch_check(loader, length, check_batch),
        batches=len(loader),
    )


def filling(data: Workload) -> Iterator[Row]:
    """A daemon reuses what was freed, so each fill goes to a new one, launched outside the time."""
    dataset = Items(tensors_of(data.numpy, slice(PICTURES[data.name][0])))
    fresh: dict[str, tensord.Store] = {}

    def ours(number: int) -> list[Any]:
        store = fresh["store"]
        filled = store.from_dataset(dataset, WORKERS, progress=False, multiprocessing_context=FORK)
        return list(filled.values())

    def theirs(number: int) -> list[Any]:
        filled = {key: torch.empty_like(tensor) for key, tensor in dataset.tensors.items()}
        batches = DataLoader(dataset, BATCH, num_workers=WORKERS, multiprocessing_context=FORK)
        for step, batch in enumerate(batches):
            for key, tensor in batch.items():
                filled[key][step * BATCH : (step + 1) * BATCH] = tensor
        return list(filled.values())

    yield Row(
        f"from_dataset, 256 rows of {len(dataset):,}, {data.name}",
        "DataLoader",
        None,
        ours,
        theirs,
        assert_same,
        before=lambda: fresh.update(store=tensord.launch(arrays="torch")),
        daemon=lambda: fresh["store"].pid,
        batches=math.ceil(len(dataset) / BATCH),
    )


@contextmanager
def producer(queue: Any, put: Callable[[int], None], count: int) -> Iterator[Callable[[int], Any]]:
    """Gives a call that has another process put `count` items, and gets them."""
    orders = FORK.SimpleQueue()

    def produce() -> None:
        torch.set_num_threads(1)  # its thread pool does not survive a fork
        while True:
            first = orders.get() * count
            for number in range(first, first + count):
                put(number)

    def consume(number: int) -> list[Any]:
        orders.put(number)
        return drain(queue.get() for _ in range(count))

    process = FORK.Process(target=produce, daemon=True)
    process.start()
    try:
        yield consume
    finally:
        process.terminate()
        process.join()


def passing(data: Workload) -> Iterator[Row]:
    target, count = QUEUES[data.name]
    td, tensors = data.ours_torch, tensors_of(data.numpy)
    indices = list(RANDOM.integers(0, data.rows, (8192, BATCH)))

    def rows(number: int) -> np.ndarray:
        return indices[number % len(indices)]

    def own(number: int) -> Arrays:
        start = int(rows(number)[0]) % (data.rows - BATCH)
        return {key: array[start : start + BATCH] for key, array in data.numpy.items()}

    # Each side copies the producer's arrays once: torch's queue moves a new tensor's storage.
    ways = {
        "pass 256 rows": (
            lambda n: our_queue.put(own(n), [BATCH]),
            lambda n: their_queue.put(tensors_of(own(n))),
        ),
        "gather and pass 256 rows": (
            lambda n: our_queue.put(td[rows(n)]),
            lambda n: their_queue.put(select(tensors, rows(n))),
        ),
    }
    for way, (our_put, their_put) in ways.items():
        our_queue, their_queue = td.store.queue(None, QUEUE_SIZE), FORK.Queue(QUEUE_SIZE)
        with (
            producer(our_queue, our_put, count) as ours,
            producer(their_queue, their_put, count) as theirs,
        ):
            name = f"{way} to another process, {data.name}"
            yield Row(name, "torch queue", target, ours, theirs, assert_same, batches=count)


def rows(data: Workload) -> Iterator[Row]:
    if data.name != "control":
        yield from epochs(data)
    if data.name in QUEUES:
        yield from passing(data)
    if data.name in PICTURES:
        yield from augmentation(data)
        yield from filling(data)
