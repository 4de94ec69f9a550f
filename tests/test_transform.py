"""A loader's `transform=`, in the consumer and in workers."""

import itertools
import multiprocessing
import os
import random
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

import tensord
from support import is_running, output_of, python, used_becomes, wait_until, wait_until_asleep

ROWS = 24
anywhere = pytest.mark.parametrize("workers", [0, 2])


def loader_of(store, transform, workers, **options):
    if "data" not in store:
        store.put("data", {"x": np.arange(ROWS)}, [ROWS])
    return store.loader("data", 2, transform=transform, num_workers=workers, **options)


def listed(batches):
    return [{key: leaf.tolist() for key, leaf in batch.items()} for batch in batches]


def draws():
    return [random.random(), np.random.random(), torch.rand((), dtype=torch.float64).item()]


def noisy(batch):
    return {"x": batch["x"], "noise": np.array([draws() for _ in range(len(batch))])}


def importable():
    """An environment that finds this tensord from any folder."""
    return {**os.environ, "PYTHONPATH": str(Path(tensord.__file__).parent.parent)}


def worker_pids():
    return [process.pid for process in multiprocessing.active_children()]


def test_batches_arrive_in_order_though_made_out_of_it(store):
    fourth_is_made = multiprocessing.Event()

    def transform(batch):
        if batch.ids[0] == 0:
            assert fourth_is_made.wait(30)
        if batch.ids[0] == 6:
            fourth_is_made.set()
        return {"x": -batch["x"], "pid": np.full(2, os.getpid())}

    batches = list(loader_of(store, transform, 2))
    assert [(-batch["x"]).tolist() for batch in batches] == np.arange(ROWS).reshape(-1, 2).tolist()
    assert all((batch.ids == -batch["x"]).all() and batch.batch_size == (2,) for batch in batches)
    assert len({batch["pid"][0] for batch in batches} - {os.getpid()}) == 2


def test_the_result_depends_on_seed_epoch_rank_and_step_and_not_on_workers(store):
    def two_epochs(workers, **options):
        loader = loader_of(store, noisy, workers, shuffle=True, world_size=2, **options)
        return listed([*loader, *loader])

    expected = two_epochs(0)
    assert two_epochs(1) == two_epochs(3) == expected
    runs = expected + two_epochs(0, rank=1) + two_epochs(0, seed=-1)
    noise = np.array([batch["noise"] for batch in runs])
    assert len(np.unique(noise)) == noise.size


@anywhere
def test_the_consumer_s_generators_are_untouched(store, workers):
    def drawn_between(steps):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        return [[*draws(), random.gauss(), np.random.normal()] for _ in steps]

    assert drawn_between(loader_of(store, noisy, workers)) == drawn_between(range(ROWS // 2))


@anywhere
def test_resuming_repeats_the_noise(store, workers):
    unbroken, broken, resumed = (loader_of(store, noisy, n, shuffle=True) for n in (0, 2, workers))
    head = listed(itertools.islice(broken, 5))
    resumed.load_state_dict(broken.state_dict())
    assert head + listed([*resumed, *resumed]) == listed([*unbroken, *unbroken])


@anywhere
def test_what_a_transform_may_return(torch_store, workers):
    from tensordict import TensorDict

    for transform, expected in [
        (lambda batch: batch.set("x", batch["x"] + 1), [1, 2]),
        (lambda batch: batch[:1], [0]),
        (lambda batch: {"x": torch.ones(2, requires_grad=True) * 2}, [2, 2]),
        (lambda batch: {"x": batch["x"].sum()}, 1),
        (lambda batch: TensorDict(x=batch["x"] + 2, batch_size=[2]), [2, 3]),
    ]:
        batch = next(iter(loader_of(torch_store, transform, workers)))
        assert (batch["x"].tolist(), batch.ids.tolist()) == (expected, [0, 1])
        assert tuple(batch.batch_size) == np.shape(expected)
    for transform in (lambda batch: None, lambda batch: (batch["x"], batch["x"])):
        with pytest.raises(TypeError, match="must return the batch or a dict"):
            next(iter(loader_of(torch_store, transform, workers)))


@anywhere
def test_named_data_that_a_transform_adds_is_copied(store, workers):
    table = store.put("table", {"y": np.ones(ROWS)}, [ROWS])
    for batch in loader_of(store, lambda batch: batch.set("y", table["y"][:2]), workers):
        assert batch["y"].tolist() == [1, 1]
        batch.zero_()
    assert table["y"].all()


class NeedsTwo(Exception):
    """Pickles, but does not unpickle."""

    def __init__(self, one, two):
        super().__init__(f"{one} {two}")


@pytest.mark.parametrize(
    ("workers", "error", "kind", "words"),
    [
        (0, lambda: KeyError("mine"), KeyError, "mine"),
        (2, lambda: KeyError("mine"), KeyError, "mine"),
        (2, lambda: tensord.Timeout("mine"), tensord.Timeout, "mine"),
        (2, lambda: ValueError(threading.Lock()), RuntimeError, "ValueError: <unlocked"),
        (2, lambda: NeedsTwo("not", "this"), RuntimeError, "NeedsTwo: not this"),
        (2, lambda: SystemExit(3), RuntimeError, "SystemExit: 3"),
        (0, StopIteration, RuntimeError, "StopIteration"),
        (2, StopIteration, RuntimeError, "StopIteration"),
    ],
)
def test_an_exception_is_raised_in_its_turn(store, workers, error, kind, words):
    def troubled(batch):
        if batch.ids[0] == 6:
            raise error()
        return batch

    loader, taken = loader_of(store, troubled, workers), []
    with pytest.raises(kind, match=words) as raised:
        taken.extend(loader)
    assert len(taken) == loader.state_dict()["step"] == 3
    assert not workers or "in troubled" in str(raised.value.__cause__)
    assert worker_pids() == []


@pytest.mark.parametrize("row", [0, 10])
@pytest.mark.parametrize(
    ("how", "kind", "words"),
    [
        (lambda: os._exit(7), RuntimeError, "died with status 7"),
        (lambda: signal.raise_signal(signal.SIGKILL), RuntimeError, "died of signal 9"),
        (lambda: signal.raise_signal(signal.SIGSTOP), tensord.Timeout, "waiting for a worker"),
    ],
    ids=["exit", "kill", "stop"],
)
def test_a_lost_worker_raises_and_the_pass_can_go_on(store, folder, row, how, kind, words):
    once = Path(folder, "once")

    def transform(batch):
        if batch.ids[0] == row and not once.exists():
            once.touch()
            how()
        return batch

    batches, taken = iter(loader_of(store, transform, 2)), []
    with tensord.timeout(1 if kind is tensord.Timeout else 30), pytest.raises(kind, match=words):
        taken.extend(batches)
    assert worker_pids() == []
    once.touch()  # in case a busy machine was what timed out
    assert tensord.cat([*taken, *batches])["x"].tolist() == list(range(ROWS))


def test_the_loader_s_own_timeout_covers_its_workers(store):
    loader = loader_of(store, lambda batch: signal.pause(), 1, timeout=0.5)
    with pytest.raises(tensord.Timeout, match="waiting for a worker"):
        list(loader)


@pytest.mark.parametrize("steps", [1, None])
def test_workers_end_with_the_loop(store, steps):
    loader = loader_of(store, noisy, 3)
    before = store.stats()["used_bytes"]
    pids = {pid for _ in itertools.islice(loader, steps) for pid in worker_pids()}
    assert len(pids) == 3
    assert not any(map(is_running, pids))
    used_becomes(store, before)


@pytest.mark.parametrize("end", ["kill", "ctrl-c", "exit", "daemon"])
def test_workers_end_with_the_consumer(store, daemon, end):
    code = """
        import multiprocessing
        def transform(batch):
            time.sleep(100 * (sys.argv[2] in ("ctrl-c", "kill") and int(batch.ids[0])))
            return batch
        store = tensord.connect(sys.argv[1])
        batches = iter(store.loader("data", 2, transform=transform, num_workers=2))
        next(batches)
        try:
            print(*(process.pid for process in multiprocessing.active_children()))
            next(batches), input()
        except KeyboardInterrupt:
            print("interrupted")
    """
    store.put("data", {"x": np.arange(ROWS)}, [ROWS])
    with python(code, store.socket, end, start_new_session=True) as consumer:
        pids = [int(pid) for pid in consumer.stdout.readline().split()]
        assert len(pids) == 2
        wait_until_asleep(consumer.pid)
        if end == "ctrl-c":
            os.killpg(consumer.pid, signal.SIGINT)  # as a terminal does
            assert consumer.stdout.readline() == "interrupted\n"
        elif end == "exit":
            print(file=consumer.stdin, flush=True)
            assert consumer.wait(30) == 0
        else:
            (consumer if end == "kill" else daemon).kill()
        wait_until(lambda: not any(map(is_running, pids)))
    if end == "daemon":
        daemon.wait()


def test_spawned_workers_give_the_same(store, folder):
    Path(folder, "augment.py").write_text(
        "import numpy\ndef noisy(batch): return batch.set('x', batch['x'] + numpy.random.rand(2))"
    )
    code = """
        from augment import noisy
        store = tensord.connect(sys.argv[1])
        def run(**options):
            return [batch["x"].tolist() for batch in store.loader("data", 2, **options)]
        spawned = dict(num_workers=2, multiprocessing_context="spawn")
        try:
            run(transform=lambda batch: batch, **spawned)
        except Exception as error:
            print("top of a module" in error.__notes__[0], end=" ")
        print(run(transform=noisy, **spawned) == run(transform=noisy))
    """
    store.put("data", {"x": np.arange(ROWS)}, [ROWS])
    assert output_of(code, store.socket, cwd=folder, env=importable()) == "True True"


def test_a_short_pass_leaves_nothing_with_a_worker_that_starts_late(store, folder):
    Path(folder, "late.py").write_text(
        "import multiprocessing, time\n"
        "time.sleep(multiprocessing.current_process().name.endswith('-2'))\n"
        "def same(batch): return batch"
    )
    code = """
        from late import same
        store = tensord.connect(sys.argv[1])
        source = store.tensordict({"x": np.ones(3)}, [3])
        options = dict(transform=same, num_workers=2, multiprocessing_context="spawn")
        print(len(list(store.loader(source, **options))))
    """
    assert output_of(code, store.socket, cwd=folder, env=importable()) == "1"
    used_becomes(store, 0)


@anywhere
def test_a_write_to_the_source_is_seen_by_the_next_batch(store, workers):
    expected, loader = listed(loader_of(store, noisy, 0)), loader_of(store, noisy, workers)
    value = 0
    store["data"].zero_()
    for step, batch in enumerate(loader):
        assert listed([batch]) == [{**expected[step], "x": [value] * 2}]
        if step in (0, 1, 6):
            store["data"].fill_("x", value := value + 1)
    assert value == 3


def test_each_pass_has_the_transform_as_it_is_then(store):
    loader = loader_of(store, lambda batch: batch.fill_("x", value), 1)
    for value in (1, 2):
        assert {row for batch in loader for row in batch["x"]} == {value}


def test_two_loaders_with_workers_at_once(store):
    first, second = (loader_of(store, noisy, 2) for _ in range(2))
    pairs = list(zip(first, second, strict=True))
    assert listed(a for a, _ in pairs) == listed(b for _, b in pairs)
    assert len(pairs) == ROWS // 2


def test_workers_fall_back_to_a_shorter_lead_in_a_nearly_full_store():
    with tensord.launch(memory="25MiB") as store:
        source = store.zeros({"x": np.zeros(1 << 20, np.uint8)}, [16])
        loader = store.loader(source, 2, transform=lambda batch: batch, num_workers=4)
        assert [int(batch.ids[0]) for batch in loader] == list(range(0, 16, 2))


def test_what_a_worker_prints_reaches_a_pipe():
    code = """
        sys.stdout = open(1, "w", closefd=False)
        store = tensord.launch()
        source = store.zeros({"x": 0}, [4])
        list(store.loader(source, 1, transform=lambda b: print("seen") or b, num_workers=2))
    """
    assert output_of(code).split() == ["seen"] * 4
