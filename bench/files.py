"""Saving and loading snapshots. Every save ends with its files and their folder on the disk."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tensordict
import torch

from harness import Row
from workloads import Arrays, Workload, as_tensordict, assert_same, random_arrays

DATASETS = ["images", "wide", "control"]
LABELS = {"images": "large leaves", "wide": "512 small leaves", "control": "replay buffer"}
DISK = "/var/tmp"  # since /tmp may be in memory
PLAIN_TARGET = 0.8


def files_of(path: Path) -> list[Path]:
    return [*path.rglob("*"), path]


def on_each(paths: list[Path], action: Callable[[int], None]) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        action(descriptor)
        os.close(descriptor)


def evict(folder: Path) -> None:
    on_each(files_of(folder), lambda fd: os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED))


def empty(folder: Path) -> None:
    shutil.rmtree(folder)
    folder.mkdir()
    on_each([folder], os.fsync)


def durably(write: Callable[[Path], Any], path: Path) -> None:
    write(path)
    on_each([*files_of(path), path.parent], os.fsync)


def read_into(memory: np.ndarray, path: Path) -> None:
    """Into memory that has been touched, which is the best that a read can do."""
    with path.open("rb") as file:
        if file.readinto(memory) != memory.size:
            raise AssertionError("the plain file is short")


def read_memmap(path: Path) -> Any:
    mapped = tensordict.TensorDict.load_memmap(path)
    return mapped.apply(lambda leaf: torch.empty(leaf.shape, dtype=leaf.dtype).copy_(leaf))


def arrays_for(name: str) -> Arrays:
    if name == "wide":
        parts = [random_arrays(name, 1024) for _ in range(8)]
        return {f"{key}_{at}": leaf for at, part in enumerate(parts) for key, leaf in part.items()}
    return random_arrays(name, 600 if name == "images" else 300_000)


def rows(workload: Workload) -> Iterator[Row]:
    with tempfile.TemporaryDirectory(prefix="tensord-bench", dir=DISK) as folder:
        yield from rows_in(Path(folder), workload)


def rows_in(folder: Path, workload: Workload) -> Iterator[Row]:
    store, ours = workload.stores["numpy"], folder / "ours.tensord"
    arrays = arrays_for(workload.name)
    td = as_tensordict(arrays)
    is_buffer = workload.name == "control"
    if is_buffer:
        store.replay_buffer("data", len(td), sampler="prioritized").extend(arrays)
    else:
        store.put("data", arrays, [len(td)])
    store.save("data", ours)
    whole = np.fromfile(ours, np.uint8)
    label = f"{LABELS[workload.name]}, {whole.size / 1e6:.0f} MB"

    def check(loaded: Any, theirs: Any) -> None:
        if loaded is None:
            loaded = store.load(None, ours)
        for result in (loaded.rows() if is_buffer else loaded, td if theirs is None else theirs):
            assert_same([result[key] for key in arrays], list(arrays.values()))

    # Of a buffer, torch saves only the rows, and so has nothing to rebuild when it loads.
    peers = {
        "plain write or read": (lambda path: path.write_bytes(whole), partial(read_into, whole)),
        "torch.save or torch.load": (partial(torch.save, dict(td.items())), torch.load),
        "tensordict memmap": (lambda path: td.memmap(str(path)), read_memmap),
    }
    if is_buffer:
        del peers["tensordict memmap"]
    for number, (peer, (write, read)) in enumerate(peers.items()):
        theirs = folder / "theirs"
        target = 1 if number else PLAIN_TARGET
        row = partial(Row, peer=peer, target=target, check=check, batches=1, stream_seconds=0.05)
        save = partial(durably, write, theirs)
        yield row(
            f"save {label}",
            ours=lambda _: store.save("data", ours),
            theirs=lambda _, save=save: save(),
            before=partial(empty, folder),
        )
        empty(folder)
        store.save("data", ours)
        save()
        caches = {"cached": None, "cold": partial(evict, folder)}
        for cache in list(caches)[: 2 if not number or workload.name == "images" else 1]:
            yield row(
                f"load {label}, {cache}",
                ours=lambda _: store.load(None, ours),
                theirs=lambda _, read=read, theirs=theirs: read(theirs),
                before=caches[cache],
            )
