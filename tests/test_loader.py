"""Epochs: who gets which rows, resuming, and what becomes of batches that were made ahead."""

import itertools
import json
import pickle
import signal
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tensord
from support import MIB, freeze, output_of, python, shared_pss, used_becomes, wait_until_asleep
from tensord._errors import BadValue, Mismatch

SEEDS = st.integers(0, 2**64 - 1)
ORDERS = st.sampled_from(["sequential", "shuffled", "weighted"])


def numbered(store, length):
    return store.tensordict({"x": np.arange(length)}, [length])


def rows_of(batches):
    """Each batch's rows, which its ids must agree with."""
    rows = []
    for batch in batches:
        rows.append(batch["x"].tolist())
        assert batch.ids.tolist() == rows[-1]
    return rows


def flat(batches):
    return [row for batch in rows_of(batches) for row in batch]


def ranks_of(source, batch_size, world_size, order="shuffled", **options):
    options["shuffle"] = order == "shuffled"
    options["weights"] = np.arange(1, len(source) + 1) if order == "weighted" else None
    return [
        source.store.loader(source, batch_size, rank=rank, world_size=world_size, **options)
        for rank in range(world_size)
    ]


def in_step(loaders, steps=None):
    """One pass of all ranks, as the rows of each step. Unequal steps are an error."""
    return [flat(step) for step in itertools.islice(zip(*loaders, strict=True), steps)]


def can_share(length, batch_size, world_size):
    steps = range(length + 1)
    return any(n * world_size <= length <= n * world_size * batch_size for n in steps)


def assert_fits(counts, expected, freedom):
    """A chi-square test with a tail of about 1e-6, by the approximation of Wilson and Hilferty."""
    statistic = ((counts - expected) ** 2 / expected).sum()
    variance = 2 / (9 * freedom)
    assert abs((statistic / freedom) ** (1 / 3) - 1 + variance) < 4.9 * variance**0.5


@given(st.integers(0, 70), st.integers(1, 9), st.integers(1, 6), st.booleans(), SEEDS)
def test_every_row_once_in_equal_steps_or_else_advice(
    store, length, batch_size, world_size, shuffle, seed
):
    order = "shuffled" if shuffle else "sequential"
    arguments = numbered(store, length), batch_size, world_size, order
    if not can_share(length, batch_size, world_size):
        with pytest.raises(BadValue, match=r"pass (a smaller world_size|drop_last=True)"):
            ranks_of(*arguments)
        return
    loaders = ranks_of(*arguments, seed=seed)
    taken = [rows_of(loader) for loader in loaders]
    steps = -(-length // (batch_size * world_size))
    assert {len(each) for each in [*taken, *loaders]} == {steps}
    assert all(1 <= len(batch) <= batch_size for rank in taken for batch in rank)
    assert all(len(batch) == batch_size for rank in taken for batch in rank[:-2])
    rows = [row for step in zip(*taken, strict=True) for batch in step for row in batch]
    assert (sorted(rows) if shuffle else rows) == list(range(length))


@given(st.integers(0, 70), st.integers(1, 9), st.integers(1, 6))
def test_drop_last_gives_only_whole_batches(store, length, batch_size, world_size):
    loaders = ranks_of(numbered(store, length), batch_size, world_size, drop_last=True)
    steps = length // (batch_size * world_size)
    taken = [batch for loader in loaders for batch in rows_of(loader)]
    assert {len(loader) for loader in loaders} == {steps}
    assert [len(batch) for batch in taken] == [batch_size] * steps * world_size
    assert len(set(itertools.chain(*taken))) == len(taken) * batch_size


@given(st.integers(4, 50), st.integers(2, 6), st.integers(1, 4), ORDERS, SEEDS, st.data())
def test_resuming_anywhere_equals_an_unbroken_run(
    store, length, batch_size, world_size, order, seed, data
):
    arguments = numbered(store, length), batch_size, world_size, order
    drop_last = data.draw(st.booleans())
    unbroken, broken = (ranks_of(*arguments, seed=seed, drop_last=drop_last) for _ in range(2))
    expected = [in_step(unbroken) for _ in range(3)]
    assert in_step(broken) == expected[0]
    head = in_step(broken, data.draw(st.integers(0, len(broken[0]))))
    state = json.loads(json.dumps(broken[0].state_dict()))
    assert all(loader.state_dict() == state for loader in broken)

    resumed = ranks_of(*arguments, drop_last=drop_last)  # the state brings the seed
    for loader in resumed:
        loader.load_state_dict(state)
        loader.set_epoch(1)
    assert [head + in_step(resumed), in_step(resumed)] == expected[1:]


@settings(max_examples=200)
@given(
    st.integers(6, 30),
    ORDERS,
    st.lists(st.tuples(st.integers(2, 5), st.integers(1, 6), st.integers(0, 8)), max_size=5),
)
def test_resuming_with_other_ranks_and_batch_sizes_keeps_the_order(store, length, order, runs):
    source = numbered(store, length)
    (alone,) = ranks_of(source, length, 1, order)
    state, taken = alone.state_dict(), []
    for batch_size, world_size, steps in [*runs, (2, 6, None), (3, 1, None)]:
        loaders = ranks_of(source, batch_size, world_size, order)
        for loader in loaders:
            loader.load_state_dict(state)
        taken += itertools.chain(*in_step(loaders, steps))
        state = loaders[-1].state_dict()
    assert taken == [row for _ in range(state["epoch"]) for row in flat(alone)]


def test_fewer_rows_left_than_ranks_open_the_next_epoch(store):
    source = numbered(store, 10)
    (before,) = ranks_of(source, 4, 1, "sequential")
    in_step([before], 2)
    loaders = ranks_of(source, 2, 3, "sequential")
    for loader in loaders:
        loader.load_state_dict(before.state_dict())
    assert in_step(loaders) == []
    for loader in loaders:
        loader.set_epoch(1)
    assert in_step(loaders) == [[8, 9, 0, 1, 2, 3], [4, 5, 6, 7, 8, 9]]
    assert in_step(loaders) == [[0, 1, 2, 3, 4, 5], [6, 7, 8, 9]]


def test_a_state_that_does_not_fit_is_refused(store):
    source = numbered(store, 20)
    loader = store.loader(source, 4, shuffle=True)
    next(iter(loader))
    state = loader.state_dict()
    with pytest.raises(Mismatch, match="'shuffled' loader's"):
        store.loader(source, 4).load_state_dict(state)
    with pytest.raises(Mismatch, match="20 rows, and the source has 19"):
        store.loader(source[1:], 4, shuffle=True).load_state_dict(state)
    for bad in ({}, {**state, "rows": 21}, {**state, "epoch": -1}):
        with pytest.raises(BadValue):
            loader.load_state_dict(bad)
    assert loader.state_dict() == state
    with pytest.raises(TypeError, match="state_dict"):
        pickle.dumps(loader)


def test_each_pass_is_the_next_epoch_unless_one_is_set(store):
    loader = store.loader(numbered(store, 40), 4, shuffle=True)
    epochs = [rows_of(loader) for _ in range(4)]
    assert loader.epoch == 4
    for epoch in (2, 2, 0):
        loader.set_epoch(epoch)
        assert rows_of(loader) == epochs[epoch]
    left_early = iter(loader)
    assert rows_of([next(left_early)]) == epochs[1][:1]
    assert rows_of(loader) == epochs[2]
    assert rows_of(left_early) == epochs[1][1:]
    assert loader.epoch == 3  # which the older pass has no say in


def orders(store, length, epochs, **options):
    loader = store.loader(numbered(store, length), length, **{"shuffle": True, **options})
    return np.array([next(iter(loader)).ids for _ in range(epochs)])


@pytest.mark.parametrize("length", [2, 3, 4])
def test_every_order_of_a_tiny_source_is_as_likely(store, length):
    _, counts = np.unique(orders(store, length, 1200), axis=0, return_counts=True)
    assert len(counts) == np.prod(range(1, length + 1))
    assert_fits(counts, counts.mean(), len(counts) - 1)


@pytest.mark.parametrize("length", [17, 1024, 1025, 5000, 70_001])
def test_a_shuffle_has_no_pattern(store, length):
    epochs = min(1000, 10**6 // length)
    rows = orders(store, length, epochs)
    assert (np.sort(rows) == np.arange(length)).all()
    places = np.broadcast_to(np.arange(length), rows.shape)
    for a, b in [(rows, places), (rows[1:], rows[:-1])]:
        bins = np.bincount(np.arange(length) * 17 // length)
        cells = a * 17 // length * 17 + b * 17 // length
        expected = np.outer(bins, bins).ravel() * len(a) / length
        assert_fits(np.bincount(cells.ravel(), minlength=17**2), expected, 16**2)
    for lag in (1, 2, 8, *(2**bits for bits in range(5, 10) if 2**bits < length / 2)):
        a, b = rows[:, lag:].ravel(), rows[:, :-lag].ravel()
        assert abs(np.corrcoef(a, b)[0, 1] + 1 / (length - 1)) < 5 / len(a) ** 0.5


def test_seeds_and_epochs_do_not_repeat_each_other(store):
    seeds = [0, 1, 2, 3, 2**32, 2**63, -1]
    rows = np.concatenate([orders(store, 50, 4, seed=seed) for seed in seeds])
    assert len(np.unique(rows, axis=0)) == len(rows)
    assert (orders(store, 50, 4, seed=np.int64(1)) == rows[4:8]).all()


@pytest.mark.parametrize("scale", [1, 1e-320, 1e307])
@pytest.mark.parametrize("length", [3, 9, 600])
def test_rows_are_drawn_in_proportion_to_their_weights(store, length, scale):
    shares = np.arange(length) % 4 * (np.arange(length) < 500)
    drawn = orders(store, length, 3000 // min(length, 100), weights=shares * scale)
    counts = np.bincount(drawn.ravel(), minlength=length)
    assert not counts[shares == 0].any()
    expected = shares[shares > 0] / shares.sum() * drawn.size
    assert_fits(counts[shares > 0], expected, len(expected) - 1)


def test_weights_may_be_any_array_and_are_read_once(store):
    source, weights = numbered(store, 4), np.array([0, 0, 1, 0])
    given = [weights, weights.tolist(), weights > 0, weights.repeat(2).astype("f2")[::2]]
    loaders = [store.loader(source, weights=each) for each in given]
    weights[:] = 1
    assert [flat(loader) for loader in loaders] == [[2] * 4] * 4


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"weights": [1, -1, 1]}, "row 1 has -1"),
        ({"weights": [1, 1, np.nan]}, "row 2 has nan"),
        ({"weights": [np.inf, 1, 1]}, "row 0 has inf"),
        ({"weights": [0, 0, 0]}, "all zero"),
        ({"weights": [1, 1]}, "2 weights for 3 rows"),
        ({"weights": []}, "0 weights for 3 rows"),
        ({"weights": np.ones((3, 1))}, "one real number for each row"),
        ({"weights": np.ones(3, complex)}, "one real number for each row"),
        ({"rank": 2, "world_size": 2}, "rank 2 is outside a world of size 2"),
        ({"rank": -1}, "rank -1"),
        ({"world_size": 0}, "world_size"),
        ({"batch_size": 0}, "batch_size cannot be 0"),
        ({"batch_size": 2**62, "world_size": 3}, "batch_size"),
        ({"num_workers": -1}, "num_workers"),
        ({"transform": 3}, "callable"),
        ({"keys": ["y"]}, '"y"'),
        ({"timeout": -1}, "timeout"),
    ],
)
def test_bad_options_are_refused_at_once(store, options, words):
    with pytest.raises(tensord.Error, match=words):
        store.loader(numbered(store, 3), **options)


def test_bad_sources_are_refused_at_once(store):
    store.put("scalar", {"x": np.arange(3)})
    store.queue("queue")
    for source, words in [
        ("scalar", "no batch dimension"),
        ("missing", '"missing"'),
        ("queue", "queue"),
        (store["queue"], "queue|a name, or data"),
        ({"x": np.arange(3)}, "a name, or data"),
    ]:
        with pytest.raises(tensord.Error, match=words):
            store.loader(source)


def source_of_kind(store, kind):
    td = store.put("data", {"x": np.arange(12), "in": {"y": np.ones((12, 2, 3))}}, [12])
    if kind == "unbatched":
        td["names"] = tensord.UnbatchedTensor(np.arange(1, 6))
    if kind == "lazy unbatched":
        return tensord.lazy_stack([source_of_kind(store, "unbatched") for _ in range(2)], 1)
    if kind == "nested lazy":
        return store.tensordict({"x": td["x"]}, [12]).set("in", source_of_kind(store, "lazy"))
    if kind == "lazy":
        rows = [store.tensordict({"x": at, "y": np.ones(at + 1)}) for at in range(12)]
        return tensord.lazy_stack(rows)
    if kind == "lazy columns":
        return tensord.lazy_stack([td, td.select("x").clone()], 1)
    views = {"view": td[::2], "nested": td["in"], "grid": td.view(6, 2)}
    return store.get("data", readonly=True) if kind == "readonly" else views.get(kind, td)


def leaves_of(td):
    if not isinstance(td, tensord.TensorDict):
        return [np.asarray(td)]
    entries = td.tensordicts if isinstance(td, tensord.LazyStackedTensorDict) else td.values()
    return [leaf for entry in entries for leaf in leaves_of(entry)]


def contents(td):
    return type(td), td.batch_size, [leaf.tolist() for leaf in leaves_of(td)]


KINDS = [
    *"plain view nested grid readonly unbatched lazy".split(),
    "lazy columns",
    "lazy unbatched",
    "nested lazy",
]


@pytest.mark.parametrize("transform", [None, lambda batch: batch], ids=["as is", "transformed"])
@pytest.mark.parametrize("kind", KINDS)
def test_batches_are_private_and_may_be_kept(store, kind, transform):
    source = source_of_kind(store, kind)
    before = contents(source)
    loader = store.loader(source, 5, shuffle=True, transform=transform)
    for batch in [*loader, *loader]:
        assert contents(batch) == contents(source[batch.ids])
        for leaf in leaves_of(batch):
            leaf[...] = -1
    assert contents(source) == before


def test_a_transform_cannot_write_to_the_source_s_unbatched_entries(store):
    source = source_of_kind(store, "lazy unbatched")
    before = contents(source)
    assert len(list(store.loader(source, 5, transform=lambda batch: batch.fill_("names", 0)))) == 3
    assert contents(source) == before


def test_a_torch_store_gives_tensors(torch_store):
    torch_store.put("data", {"x": torch.arange(9), "half": torch.ones(9).bfloat16()}, [9])
    source = torch_store.get("data", readonly=True)
    batches = list(torch_store.loader(source, 4, weights=torch.ones(9, requires_grad=True)))
    assert len(flat(batches)) == 9
    assert isinstance(batches[0].ids, torch.Tensor)
    assert batches[0]["half"].add_(1).dtype == torch.bfloat16
    assert batches[0].clone()["half"].tolist() == [2] * 4


def test_only_the_chosen_keys_are_copied(store):
    large = np.zeros((8, MIB), np.uint8)
    store.put("data", {"x": np.arange(8), "in": {"y": np.arange(8), "z": large}}, [8])
    before = store.stats()["used_bytes"]
    batches = list(store.loader("data", 2, keys=["x", ("in", "y")]))
    assert flat(batches) == list(range(8))
    assert list(batches[0].keys(True, True)) == ["x", ("in", "y")]
    assert store.stats()["used_bytes"] < before + MIB
    assert list(next(iter(store.loader("data", keys="in"))).keys()) == ["in"]


def test_batches_whose_index_is_too_large_for_a_request(store):
    loader = store.loader(numbered(store, 50_000), 7000, shuffle=True)
    assert sorted(flat(loader)) == list(range(50_000))


def test_each_pass_looks_the_name_up(store):
    store["data"] = numbered(store, 4)
    loader = store.loader("data", 2)
    begun = iter(loader)
    store["data"] = numbered(store, 6)
    assert (len(loader), len(flat(loader)), len(flat(begun))) == (3, 6, 4)
    store["data"]["y"] = np.ones(6)
    assert "y" in next(iter(loader))
    del store["data"]
    with pytest.raises(KeyError, match="data"):
        iter(loader)


WRITES = {
    "fill": lambda td, value: td.fill_("x", value),
    "set": lambda td, value: td.set_("x", np.full(len(td), value)),
    "slice": lambda td, value: td.__setitem__(slice(None), {"x": np.full(len(td), value)}),
    "rows": lambda td, value: td.__setitem__(np.arange(len(td)), {"x": np.full(len(td), value)}),
    "view": lambda td, value: td[1:].fill_("x", value),
    "each": lambda td, value: [td.__setitem__(at, {"x": value}) for at in range(len(td))],
}


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize("write", WRITES)
def test_batches_made_before_a_write_are_not_given(store, write, named):
    td = numbered(store, 40).zero_()
    if named:
        store["data"] = td
    expected = 0
    for step, batch in enumerate(store.loader("data" if named else td, 2)):
        assert (batch["x"].tolist(), batch.ids[0]) == ([expected] * 2, 2 * step)
        if step in (0, 1, 2, 9, 18):
            WRITES[write](td, expected := expected + 1)
    assert expected == 5


def test_another_process_s_write_is_seen_too(store):
    code = """
        td = tensord.connect(sys.argv[1])["data"]
        for line in sys.stdin:
            td.fill_("x", int(line)), print()
    """
    store["data"] = numbered(store, 40)
    batches = iter(store.loader("data", 2))
    with python(code, store.socket) as writer:
        for value in (-1, -2):
            next(batches)
            print(value, file=writer.stdin, flush=True)
            writer.stdout.readline()
            assert [next(batches)["x"].tolist() for _ in range(5)] == [[value] * 2] * 5


def test_a_store_with_room_for_one_batch_is_enough():
    with tensord.launch(memory="11MiB") as store:
        td = store.zeros({"x": 0, "wide": np.zeros(MIB, np.uint8)}, [8])
        td["x"][:] = np.arange(8)
        loader = store.loader(td, 2)
        for _ in range(3):
            batches = iter(loader)
            assert [flat([next(batches)]) for _ in range(4)] == [[0, 1], [2, 3], [4, 5], [6, 7]]
        batches = iter(loader)
        kept = next(batches)
        with pytest.raises(tensord.StoreFull):
            next(batches)
        del kept
        assert flat([next(batches)]) == [2, 3]


def test_leaving_early_gives_everything_back(store):
    loader = store.loader(numbered(store, 10_000), 100)
    before = store.stats()["used_bytes"]
    for steps in range(30):
        assert len(list(itertools.islice(loader, steps))) == steps
    batches = iter(loader)
    next(batches)
    batches.close()
    assert list(batches) == []
    used_becomes(store, before)


@pytest.mark.parametrize("workers", [None, 0, 2])
def test_parent_and_child_both_finish_an_epoch_that_was_forked(store, workers):
    code = f"""
        store = tensord.connect(sys.argv[1])
        workers = {workers}
        options = {{}} if workers is None else dict(transform=lambda b: b, num_workers=workers)
        batches = iter(store.loader("data", 2, timeout=20, **options))
        first = next(batches)
        pid = os.fork()
        assert [row for batch in [first, *batches] for row in batch["x"]] == list(range(60))
        if not pid:
            os._exit(0)
        print(os.waitpid(pid, 0)[1])
    """
    store["data"] = numbered(store, 60)
    assert output_of(code, store.socket) == "0"


def test_a_stopped_daemon_times_out_and_the_pass_goes_on_after_it(store, daemon):
    loader = store.loader(numbered(store, 100), 2)
    batches = iter(loader)
    taken = [next(batches)]
    freeze(daemon)
    with pytest.raises(tensord.Timeout), tensord.timeout(0):
        taken.extend(batches)
    assert loader.state_dict()["step"] == len(taken)
    daemon.send_signal(signal.SIGCONT)
    assert flat([*taken, *batches]) == list(range(100))


@pytest.mark.parametrize("end", ["death", "close"])
def test_the_end_of_the_connection_raises_and_batches_stay(store, daemon, end):
    loader = store.loader(numbered(store, 100), 2)
    batches = iter(loader)
    kept = next(batches)["x"]
    if end == "death":
        daemon.kill()
        daemon.wait()
    else:
        store.close()
    for rest in (batches, batches, loader):
        with pytest.raises(tensord.Disconnected):
            list(rest)
    assert kept.tolist() == [0, 1]


def test_ctrl_c_ends_a_wait_and_loses_no_batch(store, daemon):
    code = """
        batches = iter(tensord.connect(sys.argv[1]).loader("data", 2))
        taken = [next(batches)]
        print("ready"), input()
        try:
            print("taking"), taken.extend(batches)
        except KeyboardInterrupt:
            print("interrupted")
        print([row for batch in [*taken, *batches] for row in batch["x"]] == list(range(100)))
    """
    store["data"] = numbered(store, 100)
    with python(code, store.socket) as reader:
        assert reader.stdout.readline() == "ready\n"
        freeze(daemon)
        print(file=reader.stdin, flush=True)
        assert reader.stdout.readline() == "taking\n"
        wait_until_asleep(reader.pid)
        reader.send_signal(signal.SIGINT)
        assert reader.stdout.readline() == "interrupted\n"
        daemon.send_signal(signal.SIGCONT)
        assert reader.stdout.readline() == "True\n"


READER = """
    loader = tensord.connect(sys.argv[1]).loader("data", 16, shuffle=True)
    while sys.stdin.readline():
        for step, batch in enumerate(loader):
            if step == len(loader) // 2:
                print(batch["x"].sum()), input()
"""


@pytest.mark.plain_build
def test_eight_readers_cost_one_copy_over_epochs(store, daemon):
    store.put("data", {"x": np.broadcast_to(np.int64(1), (16384, 2048))}, [16384])
    with ExitStack() as stack:
        readers = [stack.enter_context(python(READER, store.socket)) for _ in range(8)]
        for epoch in range(3):
            for reader in readers:
                print("\n" * bool(epoch), file=reader.stdin, flush=True)
            assert {reader.stdout.readline() for reader in readers} == {f"{16 * 2048}\n"}
            total = sum(shared_pss(p.pid) for p in [daemon, *readers]) + shared_pss("self")
            assert 255 * MIB <= total <= 1.1 * 256 * MIB


def test_a_stopped_or_killed_reader_holds_up_nobody(store):
    td = store.put("data", {"x": np.arange(640)}, [640])
    before = store.stats()["used_bytes"]
    with python(READER, store.socket) as reader:
        print(file=reader.stdin, flush=True)
        reader.stdout.readline()
        reader.send_signal(signal.SIGSTOP)
        td.fill_("x", 1)
        assert sum(batch["x"].sum() for batch in store.loader("data", 16)) == 640
    used_becomes(store, before)


def test_a_look_at_a_batch_on_one_rank_keeps_the_ranks_in_step(store):
    source = numbered(store, 100)
    ranks = [store.loader(source, 10, shuffle=True, rank=rank, world_size=2) for rank in range(2)]
    for _ in range(3):
        next(iter(ranks[0]))
        iter(ranks[1])
        assert sorted(row for rank in ranks for batch in rank for row in batch.ids) == [*range(100)]
    assert len({tuple(next(iter(ranks[0])).ids) for _ in range(6)}) == 3


def test_a_loader_s_options_are_checked_by_name(store):
    loader = store.loader(numbered(store, 10))
    with pytest.raises(AttributeError, match="batch_size is fixed"):
        loader.batch_size = 5
    with pytest.raises(TypeError, match="rank must be an integer"):
        store.loader(numbered(store, 10), rank="0")
    with pytest.raises(TypeError, match="from_dataset"):
        store.loader([1, 2, 3])
