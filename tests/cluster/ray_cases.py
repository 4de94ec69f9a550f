"""A driver runs these on the first of two Ray nodes."""

import itertools
import os
import shutil
import signal
import socket
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import ray
import ray.data
from scipy import stats

import tensord
import tensord.ray
from support import MIB, wait_until
from tensord.ray._replay import LOOK_SECONDS

ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])

SIGNIFICANCE = 1e-4


@ray.remote(num_cpus=0)
class Worker:
    def run(self, function, *arguments):
        return function(*arguments)


class Place:
    """Calls a function in an actor on one node."""

    def __init__(self, name):
        self.actor = Worker.options(resources={name: 1}).remote()
        self.id = self(lambda: ray.get_runtime_context().get_node_id())

    def __call__(self, function, *arguments):
        return ray.get(self.actor.run.remote(function, *arguments))

    def used(self):
        return self(lambda: tensord.ray.store().stats()["used_bytes"])


@pytest.fixture(scope="module")
def places():
    with pytest.raises(ValueError, match=r"call ray.init\(\)"):
        tensord.ray.store()
    ray.init()
    ray.data.DataContext.get_current().enable_progress_bars = False
    with pytest.raises(ValueError, match=r"call tensord.ray.init\(\) first"):
        tensord.ray.store()
    with pytest.raises(ValueError, match="is not a size"):
        tensord.ray.init(memory="plenty")
    tensord.ray.init(memory="512MiB")
    yield Place("node0"), Place("node1")
    ray.shutdown()


@pytest.fixture
def here(places):
    return places[0]


@pytest.fixture
def there(places):
    return places[1]


@pytest.fixture
def store(places):
    yield tensord.ray.store()
    for place in places:
        place(lambda: [tensord.ray.store().__delitem__(name) for name in tensord.ray.store()])


def received():
    with open("/proc/net/dev") as file:
        return next(int(line.split(":")[1].split()[0]) for line in file if "eth0:" in line)


def assert_emptied(*places):
    for place in places:
        wait_until(
            lambda place=place: place.used() == 0, lambda place=place: f"{place.used()} bytes"
        )


def test_each_node_has_one_daemon(store, here, there):
    def look():
        store = tensord.ray.store()
        return socket.gethostname(), store.socket, store.keys()

    store.put("only here", {"x": 1})
    task = ray.remote(resources={"node1": 1})(look)
    assert here(look) == ("node0", store.socket, ["only here"])
    assert there(look) == ray.get(task.remote())
    assert there(look)[::2] == ("node1", [])
    assert not os.path.exists(there(look)[1])
    assert store.stats()["limit_bytes"] == 512 * MIB
    tensord.ray.init(memory="512MiB")
    with pytest.raises(ValueError, match="run already"):
        tensord.ray.init(memory="1GiB")
    assert here(look) == ("node0", store.socket, ["only here"])


def test_a_worker_maps_its_nodes_memory(store, here):
    def write():
        tensord.ray.store()["shared"]["x"][0] = 7

    td = store.put("shared", {"x": np.zeros(3)})
    here(write)
    assert td["x"].tolist() == [7, 0, 0]


def test_a_handle_is_not_copied_within_a_node(store, here):
    def look(td):
        td.store["shared"]["x"][0] = 7
        return td["x"][0], td["x"].flags.writeable, td.store.stats()["used_bytes"]

    td = store.put("shared", {"x": np.zeros(MIB)})
    assert here(look, td) == (7, False, 8 * MIB)


def test_a_handle_moves_once_for_each_node(store, here, there):
    x = np.arange(5 * MIB)
    td = store.tensordict({"x": x, "y": np.arange(len(x)) % 2 == 0}, [len(x)])
    total = ray.remote(num_cpus=0.5, resources={"node1": 1})(lambda td: int(td["x"][td["y"]].sum()))
    before = there(received)
    totals = ray.get([total.remote(td) for _ in range(4)])
    totals += [ray.get(total.remote(td)), ray.get(total.remote(ray.put(td[:])))]
    assert totals == [x[::2].sum()] * 6
    assert 1 <= (there(received) - before) / (9 * len(x)) < 1.1
    assert there.used() == 9 * len(x)
    del td
    assert_emptied(here, there)


def test_a_handle_that_has_changed_moves_again(store, there):
    td = store.tensordict({"x": np.arange(4).reshape(2, 2)}, [2, 2])
    first = ray.put(td)
    read = lambda td: {key: array.tolist() for key, array in td.items()}  # noqa: E731
    assert there(read, first) == {"x": [[0, 1], [2, 3]]}
    assert there(read, td.transpose(0, 1)) == {"x": [[0, 2], [1, 3]]}
    td["x"][0, 0] = 9
    assert there(read, td) == {"x": [[9, 1], [2, 3]]}
    td.rename_key_("x", "y")
    assert there(read, td) == {"y": [[9, 1], [2, 3]]}


def test_a_result_outlives_its_worker_and_is_freed_with_its_reference(store, here, there):
    maker = Worker.options(resources={"node1": 1}).remote()
    made = maker.run.remote(lambda: tensord.ray.store().tensordict({"x": np.ones(MIB)}))
    assert here(lambda td: td["x"].sum(), made) == MIB
    ray.kill(maker)
    td = ray.get(made)
    assert td.store is store
    del made
    assert_emptied(there)
    assert td["x"].sum() == MIB
    del td
    assert_emptied(here)


def test_a_handle_keeps_its_structure_among_other_arguments(store, there):
    import ml_dtypes

    td = store.tensordict({"half": np.arange(6).reshape(2, 3).astype(ml_dtypes.bfloat16)}, [2])
    td["stack"] = tensord.lazy_stack([store.tensordict({"x": np.ones(size)}) for size in (1, 3)])
    td["scale"], td["none"] = tensord.UnbatchedTensor(np.array(0.5)), np.zeros((2, 0))
    with tensord.launch() as foreign:
        given = [ray.put("before"), td, foreign.tensordict({"x": 4}), td["stack"], ray.put("after")]
        references = ray.put(given)
    del given
    first, copy, other, stack, last = there(
        lambda given: [given[0], given[1].clone(), *given[2:]], references
    )
    assert ray.get([first, last]) == ["before", "after"]
    assert (repr(copy), repr(stack), other["x"]) == (repr(td), repr(td["stack"]), 4)
    assert (copy["half"] == td["half"]).all()
    assert stack[1]["x"].tolist() == [1, 1, 1]


@pytest.mark.parametrize("is_async", [False, True], ids=["threads", "asyncio"])
def test_concurrent_actors_pass_handles_both_ways_at_once(store, here, there, is_async):
    class Threaded:
        def double(self, td):
            return td.store.tensordict({"x": 2 * td["x"]})

    class Async:
        async def double(self, td):
            return Threaded().double(td)

    kind = ray.remote(num_cpus=0, max_concurrency=4)(Async if is_async else Threaded)
    actors = [kind.options(resources={name: 1}).remote() for name in ("node0", "node1")]
    results = [store.tensordict({"x": np.full(1000, at)}) for at in range(12)]
    for turn in range(3):
        results = [actors[(at + turn) % 2].double.remote(td) for at, td in enumerate(results)]
    assert [set(td["x"]) for td in ray.get(results)] == [{8 * at} for at in range(12)]
    del results
    assert_emptied(here, there)


def test_a_function_may_capture_a_handle(store):
    """Ray keeps a function for the whole job, so from here on the stores are never empty."""
    td = store.tensordict({"x": 3})
    assert ray.get(ray.remote(resources={"node1": 1})(lambda: int(td["x"])).remote()) == 3


def test_a_handle_that_does_not_fit_is_an_error_where_it_is_used(store, there):
    there(lambda: bool(tensord.ray.store().put("filler", {"x": np.zeros(500 * MIB, "u1")}).keys()))
    with pytest.raises(tensord.StoreFull):
        there(lambda td: td["x"], store.zeros({"x": 0}, [4 * MIB]))


def filled(places, counts, priorities=None, **options):
    """Row x has x under "x". Each node adds its own count of them."""
    buffer = tensord.ray.replay_buffer("replay", 2000, **options)
    rows = np.split(np.arange(sum(counts)), np.cumsum(counts)[:-1])
    for place, x in zip(places, rows, strict=True):
        if len(x):
            own = None if priorities is None else priorities[x]
            step = {"x": x, "nested": {"twice": 2.0 * x}, "done": x % 10 == 9}
            place(lambda buffer, step, own: buffer.extend(step, own), buffer, step, own)
    return buffer


def assert_drawn_in_proportion(drawn, weights):
    expected = weights / weights.sum() * len(drawn)
    counts = np.bincount(drawn, minlength=len(weights))
    assert not counts[expected == 0].any()
    assert stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > SIGNIFICANCE


def test_adds_stay_on_their_node(store, places, here, there):
    buffer = filled(places, (3, 5))
    there(lambda buffer: buffer.add({"x": 8, "nested": {"twice": 16}, "done": False}), buffer)
    assert buffer.local.rows()["x"].tolist() == [0, 1, 2]
    assert there(lambda buffer: buffer.local.rows()["x"].tolist(), buffer) == [3, 4, 5, 6, 7, 8]
    assert len(buffer) == there(len, buffer) == 9
    lengths = {node: own["length"] for node, own in buffer.stats()["shards"].items()}
    assert (lengths, buffer.lost) == ({here.id: 3, there.id: 6}, [])
    assert buffer.local.settings["capacity"] == 1000
    buffer.empty()
    with pytest.raises(ValueError, match="the buffer is empty"):
        buffer.sample()
    buffer.delete()
    assert there(lambda: tensord.ray.store().keys()) == store.keys() == []


@pytest.mark.parametrize("counts", [(20, 80), (97, 3), (0, 50), (50, 0)])
def test_uniform_chances_span_the_shards(store, places, counts):
    buffer = filled(places, counts)
    batches = [buffer.sample(200, seed=seed) for seed in range(100)]
    rows = tensord.cat(batches)
    assert (rows["nested", "twice"] == 2 * rows["x"]).all()
    assert_drawn_in_proportion(rows["x"], np.ones(sum(counts)))
    assert len(set(zip(np.concatenate([b.ids for b in batches]), rows["x"], strict=True))) == sum(
        counts
    )
    assert not hasattr(batches[0], "weights")


def test_rows_of_a_batch_are_independent(store, places):
    """Neither in order of their shards, nor in fixed shares."""
    buffer = filled(places, (30, 70))
    is_far = np.array([buffer.sample(4, seed=seed)["x"] >= 30 for seed in range(800)])
    patterns = np.arange(16)[:, None] >> np.arange(4) & 1
    assert_drawn_in_proportion(is_far @ 2 ** np.arange(4), np.where(patterns, 0.7, 0.3).prod(1))


def assert_follows(batches, priorities, alpha, beta):
    weights = (priorities + 1e-8) ** alpha
    for batch in batches:
        assert batch.weights.dtype == np.float32
        np.testing.assert_allclose(
            batch.weights, (weights.min() / weights[batch["x"]]) ** beta, 1e-6
        )
    assert_drawn_in_proportion(np.concatenate([batch["x"] for batch in batches]), weights)


@pytest.mark.parametrize("rarest", [0, 59])
def test_prioritized_chances_and_weights_span_the_shards(store, places, there, rarest):
    priorities = np.random.default_rng(0).uniform(1, 3, 60) * np.repeat([9, 1], [15, 45])
    priorities[rarest] = 0.25
    buffer = filled(places, (15, 45), priorities, sampler="prioritized", alpha=0.7)
    assert_follows([buffer.sample(300, 0.5, seed) for seed in range(100)], priorities, 0.7, 0.5)

    def stream(buffer):
        batches = buffer.batches(300, seed=1)
        next(batches)
        batches.beta = 0.9
        assert_follows([next(batches) for _ in range(100)], priorities, 0.7, 0.9)

    there(stream, buffer)


def test_updates_reach_their_shards_and_the_very_next_sample(store, places, there):
    """The weight swings from shard to shard, so each sample is far from what the last foretold."""
    buffer = filled(places, (10, 10), sampler="prioritized", alpha=1)
    everything = buffer.sample(1000, seed=0)
    ids = everything.ids[np.unique(everything["x"], return_index=True)[1]]
    patterns = [np.repeat([9.0, 1.0], 10) + np.arange(20) / 20, np.repeat([1.0, 4.0], 10)]
    batches = [], []
    for seed in range(100):
        there(lambda *given: buffer.update_priorities(*given), ids, patterns[seed % 2])
        batches[seed % 2].append(buffer.sample(200, 1, seed))
    for own, pattern in zip(batches, patterns, strict=True):
        assert_follows(own, pattern, 1, 1)
    assert there(lambda: buffer.local.rows().priorities.tolist()) == [4] * 10

    with pytest.raises(ValueError, match="not negative"):
        buffer.update_priorities(ids, np.r_[np.full(19, 7), -1])
    with pytest.raises(RuntimeError, match="do not fit"):
        buffer.update_priorities(ids, np.ones(3))
    with pytest.raises(IndexError, match="no row has ever had"):
        buffer.update_priorities([1000, 1001], 1.0)
    assert buffer.local.rows().priorities.tolist() == [1] * 10


def test_rows_without_any_priority_are_drawn_alike(store, places):
    buffer = filled(places, (5, 15), np.zeros(20), sampler="prioritized", eps=0)
    batch = buffer.sample(5000, seed=0)
    assert_drawn_in_proportion(batch["x"], np.ones(20))
    assert (batch.weights == 1).all()


def test_batches_are_private_and_threads_may_share_a_buffer(store, places):
    buffer = filled(places, (30, 70))
    with ThreadPoolExecutor(4) as pool:
        kept = list(pool.map(buffer.sample, [64, 64, 64, 5] * 25))
    kept += itertools.islice(buffer.batches(16), 9)
    for batch in kept[::2]:
        batch["x"][:] = -1
    for batch in kept[1::2]:
        rows, shards = np.divmod(batch.ids, 2)
        is_far = np.array(buffer.nodes)[shards] == places[1].id
        assert (batch["x"] == rows + 30 * is_far).all()


def test_replies_of_any_size_arrive_whole(store, there):
    """Each is cut up by the size of the one before."""
    buffer = tensord.ray.replay_buffer("replay", 100, nodes=[there.id])
    rows = np.random.default_rng(0).integers(256, size=(100, 10_001), dtype=np.uint8)
    there(lambda rows: tensord.ray.store()["replay"].extend({"x": rows}), rows)
    for size in (1, 30, 30, 700, 700, 1, 1000, 1000, 2):
        batch = buffer.sample(size)
        assert np.array_equal(batch["x"], rows[batch.ids])


def test_a_seed_fixes_a_sample(store, places, there):
    buffer = filled(places, (90, 10))
    ids = lambda buffer, seed: buffer.sample(500, seed=seed).ids.tolist()  # noqa: E731
    assert ids(buffer, 3) == ids(buffer, 3) == there(ids, buffer, 3) != ids(buffer, 4)
    assert ids(buffer, None) != ids(buffer, None)
    assert ids(buffer, np.int64(3)) == ids(buffer, 3)
    with pytest.raises(TypeError, match="seed must be an integer"):
        ids(buffer, 0.5)

    buffer.delete()
    first = ids(buffer := filled(places, (90, 10), seed=np.int64(2**62)), None)
    buffer.delete()
    assert ids(filled(places, (90, 10), seed=2**62), None) == first


def test_a_sample_that_is_too_large_is_refused(store, places):
    buffer = filled(places, (5, 5))
    with pytest.raises(ValueError, match=r"batch_size must be above 0 and at most 2\^30"):
        buffer.sample(2**40)
    tracemalloc.start()
    try:
        with pytest.raises(tensord.StoreFull):
            buffer.sample(2**26)
        assert tracemalloc.get_traced_memory()[1] < 16 * MIB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("is_alone", [False, True])
def test_a_deleted_buffer_touches_neither_its_rows_nor_a_new_one(store, here, there, is_alone):
    def replace_and_add(old):
        old.add({"x": 0})
        tensord.ray.replay_buffer("replay", 10, nodes=nodes, exist_ok=True).delete()
        tensord.ray.replay_buffer("replay", 10, nodes=nodes).add({"x": 1})
        time.sleep(LOOK_SECONDS)
        with pytest.raises(KeyError, match="'replay' has been deleted"):
            old.add({"x": 0})

    nodes = [here.id] if is_alone else None
    old = tensord.ray.replay_buffer("replay", 10, nodes=nodes)
    old.add({"x": 0})
    old.sample()
    (here if is_alone else there)(replace_and_add, old)
    old.delete()
    for use in (old.writer, old.sample, old.empty, lambda: old.update_priorities([0], 1.0)):
        with pytest.raises(KeyError, match="'replay' has been deleted"):
            use()
    new = tensord.ray.replay_buffer("replay", 10, nodes=nodes, exist_ok=True)
    assert (len(new), set(new.sample()["x"])) == (1, {1})


def test_windows_span_the_shards(store, places):
    buffer = filled(places, (10, 35), sampler="prioritized")
    windows = tensord.cat([buffer.sample(500, seed=seed, length=7) for seed in range(10)])
    assert (windows["x"] == windows["x"][:, :1] + np.arange(7)).all()
    assert_drawn_in_proportion(windows["x"][:, 0], (np.arange(45) % 10 < 4) & (np.arange(45) < 40))

    padded = buffer.sample(100, length=7, pad=True)
    assert (padded.mask == (padded.ids >= 0)).all()
    assert (padded.weights.shape, padded.ids.min()) == ((100,), -1)
    buffer.update_priorities(padded.ids, padded["x"][:, 0] + 2.0)
    assert buffer.local.rows().priorities.max() > 1
    with pytest.raises(ValueError, match="no episode in the buffer has 11 steps"):
        buffer.sample(length=11)


def test_torch_leaves_and_n_step_returns(store, there):
    import torch

    like = {"reward": torch.zeros(()), "half": torch.zeros(2).bfloat16(), "done": False}
    options = {"n_step": 2, "gamma": 0.5, "arrays": "torch", "nodes": [there.id]}
    buffer = tensord.ray.replay_buffer("replay", 10, like, "prioritized", **options)
    steps = {"reward": np.ones(2), "half": np.full((2, 2), 3), "done": np.array([False, True])}
    there(lambda: tensord.ray.store()["replay"].extend(steps))
    batch = buffer.sample(64)
    assert torch.equal(batch["reward"], 1.5 - batch.ids / 2)
    assert torch.equal(batch["half"], torch.full((64, 2), 3).bfloat16())
    assert torch.equal(batch.as_tensordict()["index"], batch.ids)
    buffer.update_priorities(batch.ids, batch["reward"][:, None].clone().requires_grad_() * 2)
    assert there(lambda: tensord.ray.store()["replay"].rows().priorities.tolist()) == [3, 2]
    with pytest.raises(KeyError, match=r"no shard on node .* at 10.213.0.1"):
        buffer.add(like)


@pytest.mark.parametrize("is_alone", [False, True])
def test_samples_wait_for_min_size_over_all_shards(store, here, there, is_alone):
    buffer = tensord.ray.replay_buffer("replay", min_size=5, nodes=[here.id] if is_alone else None)
    buffer.extend({"x": np.arange(3)})
    with pytest.raises(tensord.Timeout, match="to have 5 rows"):
        buffer.sample(timeout=0.2)
    (here if is_alone else there)(lambda: buffer.extend({"x": np.arange(3, 5)}))
    for batch in (buffer.sample(), buffer.sample(), next(buffer.batches())):
        assert set(batch["x"]) == set(range(5))


def test_shards_whose_schemas_differ_are_an_error(store, there):
    buffer = tensord.ray.replay_buffer("replay", 10)
    buffer.add({"x": np.zeros(2), "y": 0})
    there(lambda: buffer.add({"y": 1, "x": np.ones(2)}))
    batch = buffer.sample()
    assert (batch["x"][:, 0] == batch["y"]).all()
    assert set(batch["y"]) == {0, 1}

    other = tensord.ray.replay_buffer("other", 10)
    other.add({"x": np.zeros(2)})
    there(lambda: other.add({"x": np.zeros(2, np.float32)}))
    words = (
        r"the shards of 'other' differ: key 'x' is float\d\d\[2\] on node .* at 10.213.0.\d, and"
    )
    with pytest.raises(ValueError, match=words):
        other.sample()


def test_a_buffer_that_is_refused_leaves_no_shard(store, there):
    for options in ({"sampler": "oldest"}, {"max_samples": 1}, {"samples_per_insert": 2}):
        with pytest.raises(ValueError, match="a sharded buffer"):
            tensord.ray.replay_buffer("replay", **options)
    with pytest.raises(tensord.Deserted, match="not the id of a live Ray node"):
        tensord.ray.replay_buffer("replay", nodes=["node1"])
    there(lambda: len(tensord.ray.store().replay_buffer("replay", 5)))
    with pytest.raises(KeyError, match="replay"):
        tensord.ray.replay_buffer("replay", 10)
    assert "replay" not in store
    assert len(tensord.ray.replay_buffer("replay", 10, exist_ok=True)) == 0


def test_a_dataset_loads_into_the_stores(store, places, here, there):
    def row(at):
        image = np.full((2, 3), at % 256, np.uint8)
        return {"id": at, "image": image, "pair": [at, -at], "info": {"half": at / 2}, "name": "a"}

    def check(first):
        td = tensord.ray.store()["train"]
        ids = first + np.arange(len(td))
        assert sorted(td.keys()) == ["id", "image", "info", "pair"]
        assert (td["id"] == ids).all()
        assert (td["image"].dtype, td["image"].shape[1:]) == (np.uint8, (2, 3))
        assert (ids % 256 == td["image"].T).all()
        assert ([ids, -ids] == td["pair"].T).all()
        assert (td["info", "half"] == ids / 2).all()
        return len(td)

    ray.data.DataContext.get_current().execution_options.preserve_order = True
    dataset = ray.data.from_items([row(at) for at in range(1001)], override_num_blocks=7)
    keys = ["id", "image", "pair", "info"]
    lengths = tensord.ray.from_dataset("train", dataset, keys=keys, nodes=[here.id, there.id])
    assert lengths == {here.id: here(check, 0), there.id: there(check, 500)}
    assert list(lengths.values()) == [500, 501]

    with pytest.raises(TypeError, match=r"key 'name' holds strings.*leave it out with keys="):
        tensord.ray.from_dataset("train", dataset)
    blocks = [np.zeros((4, 2)), np.zeros((4, 3))]
    with pytest.raises(
        ValueError, match=r"the shards of 'train' differ: key 'data' is float64\[2\]"
    ):
        tensord.ray.from_dataset("train", ray.data.from_numpy(blocks))
    assert store.keys() == there(lambda: tensord.ray.store().keys()) == ["train"]
    assert there(check, 500) == 501


def test_a_datasets_numbers_are_kept_exactly_or_refused(store, here):
    def load(dataset):
        tensord.ray.from_dataset("train", dataset, nodes=[here.id])
        return store["train"]

    fields = {
        "large": np.array([2**63 + 1, 1], np.uint64),
        "small": np.array([0.1, np.nan], np.float32),
    }
    struct = pa.StructArray.from_arrays(list(fields.values()), list(fields))
    lists = pa.array([[[1], [2]], [[3], [4]]], pa.list_(pa.list_(pa.int8())))
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(12).reshape(2, 2, 3))
    td = load(ray.data.from_arrow(pa.table({"struct": struct, "lists": lists, "tensors": tensors})))
    for key, expected in fields.items():
        np.testing.assert_array_equal(td["struct", key], expected, strict=True)
    assert (td["lists"].dtype, td["lists"].tolist()) == (np.int8, lists.to_pylist())
    assert td["tensors"].tolist() == np.arange(12).reshape(2, 2, 3).tolist()
    td = load(ray.data.from_pandas(pd.DataFrame({"x": fields["small"]})))
    np.testing.assert_array_equal(td["x"], fields["small"], strict=True)
    td = load(ray.data.from_items([{"obs": {"eye": np.eye(2, dtype=np.float32)}}] * 3))
    assert (td["obs", "eye"].dtype, td["obs", "eye"].shape) == (np.float32, (3, 2, 2))
    assert (td["obs", "eye"] == np.eye(2)).all()

    for words, column in [("nulls", [2**60 + 1, None]), ("ragged rows", [[1], [2, 3]])]:
        with pytest.raises(TypeError, match=f"key 'x' holds {words}"):
            load(ray.data.from_arrow(pa.table({"x": column})))


def test_shutdown_ends_the_daemons_and_init_starts_new_ones(here, there):
    folder = lambda: os.path.dirname(tensord.ray.store().socket)  # noqa: E731
    x = tensord.ray.store().put("old", {"x": np.arange(3)})["x"]
    folders = {place: place(folder) for place in (here, there)}
    tensord.ray.shutdown()
    assert not any(place(os.path.exists, old) for place, old in folders.items())
    assert x.tolist() == [0, 1, 2]
    tensord.ray.init()
    assert tensord.ray.store().keys() == []
    assert there(lambda: tensord.ray.store("jax").keys()) == []  # a kind that it has not had yet
    assert there(lambda td: int(td["x"]), tensord.ray.store().tensordict({"x": 5})) == 5


def test_sampling_goes_on_when_a_daemon_is_killed(places, there):
    buffer = filled(places, (5, 5))
    ids = buffer.sample().ids
    slow = tensord.ray.replay_buffer("slow", 100, min_size=80)
    slow.extend({"x": np.arange(49)})
    folder = there(lambda: os.path.dirname(tensord.ray.store().socket))
    there(lambda: os.kill(tensord.ray.store().pid, signal.SIGKILL))
    with pytest.warns(tensord.ray.ShardLost, match="at 10.213.0.2, which has lost its daemon"):
        wait_until(lambda: buffer.sample()["x"].max() < 5)
    assert (buffer.lost, len(buffer), len(set(ids))) == ([there.id], 5, 10)
    with pytest.warns(tensord.ray.ShardLost):
        assert len(slow) == 49
    with pytest.raises(tensord.Timeout, match="80 rows"):
        slow.sample(timeout=0)
    slow.add({"x": 49})
    assert len(slow.sample(8, timeout=60)) == 8  # what is left is full, and can never have 80
    with pytest.raises(tensord.Disconnected):
        there(lambda buffer: buffer.add({"x": 0}), buffer)
    tensord.ray.shutdown()
    there(shutil.rmtree, folder, True)  # which a daemon that is killed cannot do
