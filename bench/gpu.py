"""`make bench-gpu`: the GPU's rows, as a Markdown table. It needs a real GPU."""

import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, Dataset, RandomSampler

import tensord
from harness import Row, duration, measure, print_header

try:
    import tensordict
except ImportError:
    tensordict = None

Tensors = dict[str, torch.Tensor]

GPU = "cuda:0"
BATCH = 256
INDEX_SETS = 512
SPAWN = torch.multiprocessing.get_context("spawn")
WORKERS = 8

# As in workloads.py, which cannot be imported without tensordict.
SCHEMAS: dict[str, tuple[int, dict[str, tuple[torch.dtype, tuple[int, ...]]]]] = {
    "control": (
        1_000_000,
        {
            "obs": (torch.float32, (17,)),
            "action": (torch.float32, (6,)),
            "reward": (torch.float32, ()),
            "next_obs": (torch.float32, (17,)),
            "terminated": (torch.bool, ()),
            "truncated": (torch.bool, ()),
        },
    ),
    "images": (10_000, {"image": (torch.uint8, (3, 224, 224)), "label": (torch.int64, ())}),
}


class Workload:
    """One dataset in torch's memory and in the store, with fresh indices on either side."""

    def __init__(self, name: str, store: tensord.Store) -> None:
        rows, leaves = SCHEMAS[name]
        self.name = name
        self.tensors: Tensors = {}
        for key, (dtype, shape) in leaves.items():
            top = 2 if dtype == torch.bool else 256
            values = torch.randint(top, (rows, *shape), dtype=torch.uint8, device=GPU)
            self.tensors[key] = values.to(dtype)
        self.ours = store.tensordict(self.tensors, [rows], device=GPU)
        self.theirs = tensordict and tensordict.TensorDict(self.tensors, [rows], device=GPU)
        indices = torch.randint(rows, (INDEX_SETS, BATCH))
        self.indices = {"host": indices.unbind(), "device": indices.to(GPU).unbind()}

    def rows(self, number: int, where: str = "host") -> torch.Tensor:
        return self.indices[where][number % INDEX_SETS]

    def gather_tensors(self, rows: torch.Tensor) -> Tensors:
        rows = rows.to(GPU)
        return {key: tensor[rows] for key, tensor in self.tensors.items()}

    def gather_theirs(self, rows: torch.Tensor) -> Any:
        return self.theirs[rows.to(GPU)] if tensordict else self.gather_tensors(rows)


def finished(batch: Any) -> list[torch.Tensor]:
    """Every leaf, with its bytes in place."""
    leaves = list(batch.values())
    torch.cuda.synchronize()
    return leaves


def assert_same(ours: list[Any], theirs: list[Any]) -> None:
    if not all(torch.equal(a, b) for a, b in zip(ours, theirs, strict=True)):
        raise AssertionError("tensord and its peer disagree")


def meets(row: Row, daemon: int) -> bool:
    return measure(row, daemon) >= (row.target or 0)


def gather_row(work: Workload, where: str) -> Row:
    return Row(
        f"gather {BATCH} rows, {work.name}, indices on the {where}",
        "tensordict" if tensordict else "dict of torch tensors",
        2,
        lambda number: finished(work.ours[work.rows(number, where)]),
        lambda number: finished(work.gather_theirs(work.rows(number, where))),
        assert_same,
    )


def floor_row(work: Workload) -> Row:
    """No gather can beat one launch that copies as many adjacent rows, and the wait for it."""
    pieces = work.tensors["image"].split(BATCH)[:-1]
    return Row(
        f"gather {BATCH} rows, {work.name}, indices on the host",
        "copy of as many bytes",
        None,
        lambda number: finished(work.ours[work.rows(number)]),
        lambda number: finished({"image": pieces[number % len(pieces)].clone()}),
        lambda ours, _: assert_same(ours, finished(work.gather_tensors(work.rows(0)))),
    )


def stream(batches: Iterable[Any]) -> list[torch.Tensor]:
    """Obtains every leaf of every batch, and waits for the GPU once, as a training loop would."""
    for batch in batches:
        leaves = list(batch.values())
    torch.cuda.synchronize()
    return leaves


def by_ids(work: Workload, draw: Callable[[], Any]) -> Callable[[Any, Any], None]:
    """The two sides draw differently, so a batch of ours is checked against the source."""

    def check(ours: list[Any], theirs: list[Any]) -> None:
        if [leaf.shape for leaf in ours] != [leaf.shape for leaf in theirs]:
            raise AssertionError("tensord and its peer disagree")
        batch = draw()
        assert_same(finished(batch), finished(work.gather_tensors(batch.ids)))

    return check


def replay_row(work: Workload) -> Row:
    rows = len(work.ours)
    buffer = work.ours.store.replay_buffer(None, rows, device=GPU)
    buffer.extend(work.ours)
    return Row(
        f"replay: sample({BATCH}), {work.name}",
        "tensordict" if tensordict else "dict of torch tensors",
        None,
        lambda _: finished(buffer.sample(BATCH)),
        lambda _: finished(work.gather_theirs(torch.randint(rows, (BATCH,), device=GPU))),
        by_ids(work, lambda: buffer.sample(BATCH)),
    )


def loader_row(work: Workload) -> Row:
    """From the host to the GPU. The peer gathers straight into pinned memory."""
    rows, store = len(work.ours), work.ours.store
    on_host = {key: tensor.cpu() for key, tensor in work.tensors.items()}
    source = store.tensordict(on_host, [rows])
    loader = store.loader(source, BATCH, shuffle=True, drop_last=True, device=GPU)

    def upload(tensor: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
        pinned = torch.empty((BATCH, *tensor.shape[1:]), dtype=tensor.dtype, pin_memory=True)
        return torch.index_select(tensor, 0, index, out=pinned).to(GPU, non_blocking=True)

    def their_epoch() -> Iterator[Tensors]:
        for index in torch.randperm(rows).split(BATCH)[: len(loader)]:
            yield {key: upload(tensor, index) for key, tensor in on_host.items()}

    return Row(
        f"shuffled epoch to the GPU, batch {BATCH}, {work.name}",
        "index_select into pinned memory",
        None,
        lambda _: stream(loader),
        lambda _: stream(their_epoch()),
        by_ids(work, lambda: next(iter(loader))),
        batches=len(loader),
    )


class Batches(Dataset[Tensors]):
    """For DataLoader's fastest route: a worker fetches a whole batch at a time."""

    def __init__(self, tensors: Tensors) -> None:
        self.tensors = tensors

    def __getitem__(self, rows: list[int]) -> Tensors:
        return {
            key: tensor.index_select(0, torch.tensor(rows)) for key, tensor in self.tensors.items()
        }


def trainer() -> Callable[[Iterable[Any]], list[torch.Tensor]]:
    """Trains a small convolutional network on each batch."""
    layers = [
        nn.Sequential(nn.Conv2d(a, b, 3, 2, 1), nn.BatchNorm2d(b), nn.ReLU())
        for a, b in pairwise((3, 64, 128, 256, 512))
    ]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 256))
    optimizer = torch.optim.SGD(model.to(GPU).parameters(), 0.01)

    def train(batches: Iterable[Any]) -> list[torch.Tensor]:
        for batch in batches:
            image, label = (batch[key].to(GPU, non_blocking=True) for key in ("image", "label"))
            with torch.autocast("cuda", torch.bfloat16):
                pixels = (image / 255).contiguous(memory_format=torch.channels_last)
                loss = nn.functional.cross_entropy(model(pixels), label)
            optimizer.zero_grad()
            loss.backward()  # type: ignore[no-untyped-call]
            optimizer.step()
        return finished(batch)

    return train


def training_rows(work: Workload) -> Iterator[Row]:
    rows, store, train = len(work.ours), work.ours.store, trainer()
    on_host = {key: tensor.cpu() for key, tensor in work.tensors.items()}
    ours = store.loader(store.tensordict(on_host, [rows]), BATCH, True, drop_last=True, device=GPU)
    sampler = BatchSampler(RandomSampler(range(rows)), BATCH, drop_last=True)
    peers = {
        f"DataLoader, {WORKERS} workers": DataLoader(
            Batches(on_host),
            None,
            sampler=sampler,
            num_workers=WORKERS,
            pin_memory=True,
            persistent_workers=True,
        ),
        "batches on the GPU already": [work.gather_tensors(work.rows(0))] * len(ours),
    }
    for peer, theirs in peers.items():
        yield Row(
            f"a training step, batch {BATCH}, {work.name}",
            peer,
            None,
            lambda _: train(ours),
            partial(lambda batches, _: train(batches), theirs),
            by_ids(work, lambda: next(iter(ours))),
            batches=len(ours),
        )


def device_seconds(call: Callable[[int], Any], numbers: range) -> float:
    """The GPU's own time for a call. The calls queue behind a pause, so no host time counts."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    time.sleep(0.05)  # so that giving back the last round's batches does not wait for the pause
    torch.cuda._sleep(200_000_000)
    start.record()
    kept = [call(number) for number in numbers]
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / len(kept)


def measure_bandwidth(work: Workload) -> bool:
    images = work.tensors["image"]
    pieces = images.split(BATCH)[:-1]
    calls = (
        lambda number: pieces[number % len(pieces)].clone(),
        lambda number: work.ours[work.rows(number)],
    )
    rounds = [
        [device_seconds(call, range(16 * turn, 16 * turn + 16)) for call in calls]
        for turn in range(11)
    ]
    copy, ours = (statistics.median(side) for side in zip(*rounds[2:], strict=True))
    share = copy / ours
    rates = [f"{duration(took)}, {pieces[0].nbytes / took / 1e9:.0f} GB/s" for took in (copy, ours)]
    print(
        f"| gather {BATCH} rows, {work.name}, device time | copy of as many bytes | "
        f"{' | '.join(rates)} | {share:.0%} | 80%{'' if share >= 0.8 else ', missed'} |",
        flush=True,
    )
    return share >= 0.8


def consume(queue: Any, checks: Any, answers: Any) -> None:
    while True:
        leaves = finished(queue.get())
        answer = [leaf.sum().item() if checks.value else leaf.numel() for leaf in leaves]
        del leaves
        answers.send(answer)


@contextmanager
def consumer(queue: Any) -> Iterator[Callable[[Any, bool], Any]]:
    """Gives a function that passes a batch to another process, and waits until that has it."""
    answers, their_end = SPAWN.Pipe(duplex=False)
    checks = SPAWN.RawValue("b")
    process = SPAWN.Process(target=consume, args=(queue, checks, their_end), daemon=True)
    process.start()
    their_end.close()

    def send(batch: Any, sums: bool) -> Any:
        checks.value = sums
        queue.put(batch)
        return answers.recv()

    yield send
    process.kill()
    process.join()


def measure_passing(work: Workload, daemon: int) -> bool:
    """The target is for tensord's own queue. A handle can travel in the peer's as well."""
    fresh: dict[str, Any] = {}

    def draw() -> None:
        rows = torch.randint(len(work.ours), (BATCH,))
        fresh.update(ours=work.ours[rows], theirs=work.gather_tensors(rows))
        torch.cuda.synchronize()

    def row(route: str, target: float | None, ours: Callable[[Any, bool], Any]) -> Row:
        def check(*answers: Any) -> None:
            draw()
            if answers[0] != answers[1] or ours(fresh["ours"], True) != theirs(
                fresh["theirs"], True
            ):
                raise AssertionError("tensord and its peer disagree")

        return Row(
            f"pass {BATCH} rows to another process, {work.name}, {route}",
            "torch's CUDA IPC queue",
            target,
            lambda _: ours(fresh["ours"], False),
            lambda _: theirs(fresh["theirs"], False),
            check,
            before=draw,
        )

    with consumer(SPAWN.SimpleQueue()) as theirs, consumer(work.ours.store.queue(None)) as queued:
        measure(row("as a handle in that queue", None, theirs), daemon)
        return meets(row("by tensord's queue", 5, queued), daemon)


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a real GPU, and torch finds none.")
    peer = f"tensordict {tensordict.__version__}" if tensordict else "no tensordict"
    print(f"{torch.cuda.get_device_name(0)}; torch {torch.__version__}, {peer}\n")
    print_header()
    met = []
    with tensord.launch(arrays="torch") as store:
        for name in SCHEMAS:
            work = Workload(name, store)
            met += [meets(gather_row(work, where), store.pid) for where in work.indices]
            for row in (replay_row, loader_row):  # these have no target
                measure(row(work), store.pid)
        met += [measure_bandwidth(work), measure_passing(work, store.pid)]
        for unrated in (floor_row(work), *training_rows(work)):
            measure(unrated, store.pid)
    print(f"\n{met.count(False)} of {len(met)} targets missed.")


if __name__ == "__main__":
    main()
