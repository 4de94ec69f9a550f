"""Filling the store from a map-style dataset."""

import multiprocessing
import os
import random
import signal
from collections import namedtuple
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import torch

import tensord
from support import python, used_becomes

Pair = namedtuple("Pair", "image label")
anywhere = pytest.mark.parametrize("workers", [0, 2])


class Made:
    def __init__(self, length, make):
        self.length, self.make = length, make

    def __len__(self):
        return self.length

    def __getitem__(self, at):
        return self.make(at)


@anywhere
@pytest.mark.parametrize("length", [1, 5, 1031])
def test_every_item_becomes_its_row(store, workers, length):
    def item(at):
        inner = {"odd": bool(at % 2), "half": at / 2}
        return {"image": np.full((3, 2), at, np.int16).T, "label": at, "in": inner}

    td = store.from_dataset(Made(length, item), workers)
    rows = np.arange(length)
    assert (td.batch_size, td["image"].dtype, store.keys()) == ((length,), np.int16, [])
    assert np.array_equal(td["image"], np.broadcast_to(rows[:, None, None], (length, 2, 3)))
    assert np.array_equal(td["label"], rows)
    assert np.array_equal(td["in", "odd"], rows % 2 == 1)
    assert np.array_equal(td["in", "half"], rows / 2)


@pytest.mark.parametrize(
    ("item", "keys", "names"),
    [
        (lambda at: (np.ones(2), at), None, ["0", "1"]),
        (lambda at: [np.ones(2), at], ["a", "b"], ["a", "b"]),
        (lambda at: Pair(np.ones(2), at), None, ["image", "label"]),
        (lambda at: Pair(np.ones(2), at), ["a", "b"], ["a", "b"]),
        (np.int8, None, ["0"]),
        (np.array, "label", ["label"]),
    ],
)
def test_the_parts_of_an_item_are_named(store, item, keys, names):
    td = store.from_dataset(Made(3, item), keys=keys)
    assert list(td.keys()) == names
    assert td[names[-1]].tolist() == [0, 1, 2]


@anywhere
def test_torch_s_datasets_and_tensordicts(torch_store, workers):
    from tensordict import TensorDict

    images, labels = torch.rand(9, 2, 3, requires_grad=True), torch.arange(9)
    subset = torch.utils.data.Subset(torch.utils.data.TensorDataset(images, labels), range(9))
    plain = TensorDict({"0": images.detach(), "1": labels}, [9])
    for dataset in (subset, plain, torch_store.tensordict(plain)):
        td = torch_store.from_dataset(dataset, workers)
        assert torch.equal(td["0"], images)
        assert torch.equal(td["1"], labels)
    steps = torch_store.from_dataset(plain.view(3, 3), workers)
    assert steps.batch_size == (3, 3)
    assert torch.equal(steps["1"].flatten(), labels)


@anywhere
@pytest.mark.parametrize(
    ("odd", "words"),
    [
        ({"x": np.ones(3), "y": 0}, r'"x".*shape \[3\] where \[2\]'),
        ({"x": 1.0, "y": 0}, r"shape \[\] where \[2\]"),
        ({"x": np.ones(2)}, 'lacks key "y"'),
        ({"x": np.ones(2), "y": 0, "z": 0}, 'has key "z"'),
        ({"x": np.ones(2), "y": {"z": 0}}, "another has keys"),
        ({"x": np.ones(2), "y": 0.5}, "0.5 does not fit uint8"),
        ({"x": np.ones(2), "y": 256}, "256 does not fit uint8"),
        ({"x": np.ones(2), "y": "cat"}, "str"),
    ],
)
def test_an_item_that_does_not_match_is_named(store, workers, odd, words):
    items = [{"x": np.ones(2), "y": np.uint8(0)}] * 7 + [odd] * 2
    with pytest.raises(tensord.Error, match=words) as raised:
        store.from_dataset(items, workers)
    assert raised.value.__notes__ == ["in item 7 of the dataset"]
    assert multiprocessing.active_children() == []


def test_numbers_that_fit_are_converted(store):
    td = store.from_dataset([(0, np.float32(0)), (2.0, 0.1), (True, 3)])
    assert td["0"].tolist() == [0, 2, 1]
    assert td["1"].tolist() == [0, np.float32(0.1), 3]


@anywhere
@pytest.mark.parametrize("broken", [0, 4])
def test_the_dataset_s_own_exception_names_the_item(store, workers, broken):
    with pytest.raises(ZeroDivisionError, match=f"in item {broken} of"):
        store.from_dataset(Made(9, lambda at: 1 / (at - broken)), workers)
    used_becomes(store, 0)


@pytest.mark.parametrize(
    ("dataset", "options", "words"),
    [
        ([], {}, "empty"),
        (iter([1]), {}, "no map-style dataset"),
        ([(1, 2)], {"keys": ["a"]}, "1 keys for an item of 2"),
        ([(1, 2)], {"keys": ["a", "a"]}, "twice"),
        ([{"a": 1}], {"keys": ["a"]}, "have their own"),
        ([1], {"num_workers": -1}, "num_workers"),
        ([1], {"num_workers": 0.5}, "num_workers must be an integer"),
        (Made(1 << 40, int), {}, "GiB"),
    ],
)
def test_what_cannot_be_read_is_refused(store, dataset, options, words):
    with pytest.raises(tensord.Error, match=words):
        store.from_dataset(dataset, **options)


@pytest.mark.parametrize(
    ("number", "kind"), [(signal.SIGKILL, RuntimeError), (signal.SIGSTOP, tensord.Timeout)]
)
def test_a_lost_worker_raises(store, number, kind):
    dataset = Made(9, lambda at: signal.raise_signal(number) if at == 5 else at)
    with pytest.raises(kind, match="worker"):
        store.from_dataset(dataset, 2, timeout=1 if kind is tensord.Timeout else None)
    assert multiprocessing.active_children() == []


def test_random_items_depend_on_the_seed_and_not_on_workers(store):
    dataset = Made(300, lambda at: (random.random(), np.random.random(), torch.rand(2).double()))

    def read(workers, seed=0):
        return np.column_stack(list(store.from_dataset(dataset, workers, seed=seed).values()))

    before = random.getstate()
    assert np.array_equal(read(0), read(3, np.int64(0)))
    assert len(np.unique(np.concatenate([read(0), read(0, -1)]), axis=0)) == 600
    assert random.getstate() == before


def test_workers_do_the_reading(store):
    pids = store.from_dataset(Made(50, lambda at: os.getpid()), 2)["0"]
    assert os.getpid() not in pids


def test_progress_goes_to_standard_error(store, capsys):
    store.from_dataset(range(1200), progress=False)
    assert capsys.readouterr() == ("", "")
    store.from_dataset(range(1200))
    out, err = capsys.readouterr()
    assert not out
    assert "#] 1,200/1,200 rows" in err.splitlines()[-1]


def test_eight_ranks_load_it_once(store, folder):
    code = """
        store = tensord.connect(sys.argv[1])
        def load():
            with open(sys.argv[2], "a") as log:
                print("loaded", file=log)
            return store.from_dataset(range(1000), 2, keys=["x"], progress=False)
        print("ready"), input()
        td = store.get_or_create("train", load)
        print(td.version, td["x"].sum())
    """
    log = Path(folder, "log")
    with ExitStack() as stack:
        ranks = [stack.enter_context(python(code, store.socket, log)) for _ in range(8)]
        assert {rank.stdout.readline() for rank in ranks} == {"ready\n"}
        for rank in ranks:
            print(file=rank.stdin, flush=True)
        assert {rank.stdout.readline() for rank in ranks} == {
            f"{store.get('train', timeout=30).version} 499500\n"
        }
    assert log.read_text() == "loaded\n"


def test_a_tuple_inside_an_item_becomes_nested_keys(store):
    items = [((np.ones(2, np.float32), np.arange(2)), (row, row)) for row in range(3)]
    data = store.from_dataset(items, keys=["views", "pair"], progress=False)
    assert [data["views", key].dtype for key in "01"] == [np.float32, np.int64]
    assert data["pair"].shape == (3, 2)
