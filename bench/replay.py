"""Replay buffers. Each is full before it is timed, and holds the workload's steps in order."""

import itertools
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

import tensord
from harness import Row
from replay_peers import Cpprb, TorchRL
from workloads import RANDOM, Arrays, Workload, assert_same, random_episodes

DATASETS = ["control", "atari", "robot"]
TARGETS = {
    ("control", Cpprb): {"add": 6, "sample": 2.5, "batches": 5, "prioritized": 4},
    ("control", TorchRL): {"windows": 20},
    ("atari", Cpprb): {"batches": 1.3},
}
FRAMES_ONCE = {"frame_stack": {"obs": 4}, "next_keys": {"next_obs": "obs"}}
STREAM = {Cpprb: 500, TorchRL: 100}  # batches; a stream starts with none drawn ahead
ENVIRONMENTS = 16
WINDOWS, LENGTH = 16, 64
ADDED_BYTES = 64 << 20  # of one stream of adds, unless that is more than so many calls:
ADDS = 2_000


def filled(store: tensord.Store, steps: Arrays, times: int = 1, **options: Any) -> Any:
    buffer = store.replay_buffer(None, times * len(steps["terminated"]), **options)
    for _ in range(times):
        buffer.extend(steps)
    return buffer


def pick(steps: Arrays, index: Any) -> Arrays:
    return {key: array[index] for key, array in steps.items()}


def check_sample(batch: Any, steps: Arrays) -> None:
    """The two sides draw differently, so ours is checked against the source, by its ids."""
    ids = np.asarray(batch.ids)
    assert_same(list(batch.values()), list(pick(steps, ids % len(steps["terminated"])).values()))
    if ids.ndim == 2:
        assert_same(ids, ids[:, :1] + np.arange(LENGTH))
        assert not batch["terminated"][:, :-1].any()


def check_sizes(ours: list[Any], theirs: list[Any]) -> None:
    assert_same(*(sorted(math.prod(leaf.shape) for leaf in side) for side in (ours, theirs)))


class Contest:
    """One workload against one peer."""

    def __init__(self, data: Workload, peer: Any) -> None:
        self.peer, self.steps, self.store = peer, data.episodes, data.stores[peer.arrays]
        self.name, self.rows = data.name, data.rows
        self.targets = TARGETS.get((data.name, peer), {})

    def row(self, kind: str, name: str, *calls: Any, **options: Any) -> Row:
        return Row(
            f"{name}, {self.name}", self.peer.name, self.targets.get(kind), *calls, **options
        )

    def given(self, arrays: Arrays) -> Any:
        """A step in our side's kind of array, as `peer.native` is in the peer's."""
        if self.peer.arrays == "numpy":
            return arrays
        return {key: torch.as_tensor(array) for key, array in arrays.items()}

    def checker(self, buffer: Any, *arguments: Any, **options: Any) -> Any:
        def check(ours: list[Any], theirs: list[Any]) -> None:
            check_sizes(ours, theirs)
            check_sample(buffer.sample(*arguments, **options), self.steps)
            check_sample(next(buffer.batches(*arguments, **options)), self.steps)

        return check

    def sampling(self, ours: Any, theirs: Any, size: int, how: str = "") -> Iterator[Row]:
        count = STREAM[self.peer]

        def their_sample(number: int) -> list[Any]:
            return list(theirs.sample(size).values())

        def our_stream(number: int) -> list[Any]:
            for batch in itertools.islice(ours.batches(size), count):
                leaves = list(batch.values())
            return leaves

        def their_stream(number: int) -> list[Any]:
            for _ in range(count):
                leaves = list(theirs.sample(size).values())
            return leaves

        check = self.checker(ours, size)
        calls = lambda number: list(ours.sample(size).values()), their_sample
        yield self.row("sample", f"sample({size}){how}", *calls, check)
        calls = our_stream, their_stream
        yield self.row("batches", f"batches({size}){how}", *calls, check, batches=count)

    def adding(self, kind: str, name: str, ours: Any, add: Any, theirs: Any, index: Any) -> Row:
        """`index` has the rows of each call. A stream ends once the daemon has them all."""
        row_bytes = sum(array[0].nbytes for array in self.steps.values())
        index = index[: min(ADDS, max(2, ADDED_BYTES // (row_bytes * index[0].size)))]
        pieces = [pick(self.steps, rows) for rows in index]
        our_pieces, their_pieces = (
            list(map(self.given, pieces)),
            list(map(self.peer.native, pieces)),
        )
        their_add = theirs.adder(is_one=index.ndim == 1)

        def our_stream(number: int) -> int:
            for piece in our_pieces:
                add(piece)
            return ours.stats()["added"]

        def their_stream(number: int) -> None:
            for piece in their_pieces:
                their_add(piece)

        def check(added: int, _: None) -> None:
            newest = ours.rows(added - index.size)
            assert_same(list(newest.values()), list(pick(self.steps, index.ravel()).values()))

        return self.row(kind, name, our_stream, their_stream, check, batches=len(index))

    def adds(self, ours: Any, theirs: Any, bulk: int, how: str = "") -> Iterator[Row]:
        steps = np.arange(self.rows)
        yield self.adding("add", f"add one row{how}", ours, ours.add, theirs, steps)
        name, add = f"add {ENVIRONMENTS} environments' steps{how}", ours.writer(ENVIRONMENTS).add
        yield self.adding("vector", name, ours, add, theirs, steps.reshape(ENVIRONMENTS, -1).T)
        pieces = steps[: self.rows - self.rows % bulk].reshape(-1, bulk)
        yield self.adding("bulk", f"extend by {bulk} rows{how}", ours, ours.extend, theirs, pieces)

    def prioritized(self, size: int) -> Row:
        ours = filled(self.store, self.steps, sampler="prioritized")
        theirs = self.peer(self.steps, prioritized=True)
        priorities = list(self.given({"all": RANDOM.random((1024, size), np.float32)})["all"])

        def our_turn(number: int) -> list[Any]:
            batch = ours.sample(size, 0.4)
            ours.update_priorities(batch.ids, priorities[number % 1024])
            return [*batch.values(), batch.weights]

        calls = our_turn, lambda number: theirs.sample_and_update(size, priorities[number % 1024])
        name = f"prioritized sample and update, {size}"
        return self.row("prioritized", name, *calls, self.checker(ours, size))

    def windows(self) -> Row:
        ours, theirs = filled(self.store, self.steps), self.peer(self.steps, length=LENGTH)
        starts = range(0, 64_000, LENGTH)  # whole episodes, so that the steps can go round
        pieces = [pick(self.steps, slice(start, start + LENGTH)) for start in starts]
        our_pieces = itertools.cycle(list(map(self.given, pieces)))
        their_pieces = itertools.cycle(list(map(self.peer.native, pieces)))
        their_extend = theirs.adder(is_one=False)

        def our_turn(number: int) -> list[Any]:
            ours.extend(next(our_pieces))
            return list(ours.sample(WINDOWS, length=LENGTH).values())

        def their_turn(number: int) -> list[Any]:
            their_extend(next(their_pieces))
            return list(theirs.sample(WINDOWS * LENGTH).values())

        name = f"{LENGTH} rows in, {WINDOWS} windows of {LENGTH} out"
        check = self.checker(ours, WINDOWS, length=LENGTH)
        return self.row("windows", name, our_turn, their_turn, check)

    def scale(self) -> Iterator[Row]:
        """Against tensord itself. The time may at most double."""
        large, small = (filled(self.store, self.steps, times) for times in (10, 1))

        def row(name: str, size: int, length: int | None) -> Row:
            return Row(
                f"{name} from ten times the rows, {self.name}",
                f"tensord, {self.rows:,} rows",
                0.5,
                lambda number: list(large.sample(size, length=length).values()),
                lambda number: list(small.sample(size, length=length).values()),
                self.checker(large, size, length=length),
            )

        yield row("sample(256)", 256, None)
        yield row(f"{WINDOWS} windows of {LENGTH}", WINDOWS, LENGTH)


def rows(data: Workload, peer: Any) -> Iterator[Row]:
    """Samples come before adds, after which an id no longer says which step a row is."""
    contest = Contest(data, peer)
    theirs = peer(contest.steps)
    if data.name == "atari":
        ours = filled(contest.store, contest.steps, **FRAMES_ONCE)
        yield from contest.sampling(ours, theirs, 32, ", frames once")
        if peer is Cpprb:  # the quicker of the two
            yield from contest.adds(ours, theirs, 256, ", frames once")
            yield from contest.adds(filled(contest.store, contest.steps), theirs, 256)
        return
    ours = filled(contest.store, contest.steps)
    yield from contest.sampling(ours, theirs, 256)
    if peer is Cpprb or data.name == "control":
        yield from contest.adds(ours, theirs, 1024)
    yield contest.prioritized(256)
    if peer is TorchRL:
        yield contest.windows()
    elif data.name == "control":
        yield from contest.scale()


def measure_bytes() -> bool:
    """Counts the daemon's own memory too, which has the bookkeeping."""
    steps = random_episodes("atari")
    naive = sum(array.nbytes for array in steps.values())
    with tensord.launch() as store:
        buffer = filled(store, steps, **FRAMES_ONCE)
        assert len(buffer) == len(steps["obs"])
        status = Path(f"/proc/{store.pid}/status").read_text()
        ours = store.stats()["used_bytes"] + 1024 * int(re.findall(r"RssAnon:\s*(\d+)", status)[0])
    met = naive / ours >= 7
    print(
        f"Atari rows with frames stored once: {ours / 1e6:,.0f} MB, where a naive buffer has "
        f"{naive / 1e6:,.0f} MB: {naive / ours:.1f}x fewer (target 7x{'' if met else ', missed'})."
    )
    return met
