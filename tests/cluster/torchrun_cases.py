"""Every rank runs these at one time, on nodes that have different numbers of ranks."""

import os
import socket
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
from scipy import stats

import tensord
from support import MIB
from tensord.distributed import broadcast, shard

NODE, RANK = int(os.environ["GROUP_RANK"]), int(os.environ["RANK"])
NODES, WORLD = int(os.environ["GROUP_WORLD_SIZE"]), int(os.environ["WORLD_SIZE"])
LENGTHS = (1003, 257, 640)[:NODES]


@pytest.fixture(scope="module", autouse=True)
def _group():
    dist.init_process_group("gloo")
    yield
    dist.destroy_process_group()


@pytest.fixture
def store():
    with tensord.connect(arrays="torch") as store:
        yield store
        dist.barrier()
        if os.environ["LOCAL_RANK"] == "0":
            for name in store:
                del store[name]
        dist.barrier()


def everyone(own):
    gathered = [None] * WORLD
    dist.all_gather_object(gathered, own)
    return gathered


def rows_for(ids):
    ids = torch.as_tensor(ids)
    nested = {"half": (ids % 200).bfloat16(), "odd": ids % 2 == 1}
    return {"id": ids, "x": ids[:, None, None] * torch.ones(3, 5), "nested": nested}


def assert_rows(td, ids):
    torch.testing.assert_close(td.to_dict(), rows_for(ids), rtol=0, atol=0)


def numbered(store, lengths=LENGTHS, name="train"):
    first = sum(lengths[:NODE])
    return shard(store, name, lambda node, _: rows_for(np.arange(first, first + lengths[node])))


def ids_of(batches):
    ids = []
    for batch in batches:
        assert_rows(batch, batch.ids)
        ids.append(batch.ids.tolist())
    return ids


def assert_each_row_once(ranks, rows):
    assert sorted(at for batches in ranks for batch in batches for at in batch) == list(range(rows))
    assert len({len(batches) for batches in ranks}) == 1


def test_each_node_loads_its_shard_once(store):
    calls = []

    def load(node, nodes):
        calls.append((socket.gethostname(), node, nodes))
        return {"x": np.full(10 + node, node)}

    shards = shard(store, "train", load, tag="v1")
    again = shard(store, "train", load, tag="v1")
    made = [call for own in everyone(calls) for call in own]
    assert made == [(f"node{node}", node, NODES) for node in range(NODES)]
    assert shards.lengths == again.lengths == tuple(range(10, 10 + NODES))
    assert (shards.node, len(shards)) == (NODE, sum(shards.lengths))
    assert store["train"]["x"].tolist() == [NODE] * (10 + NODE)
    assert shards.local["x"].data_ptr() == store["train"]["x"].data_ptr()
    dist.barrier()
    shard(store, "train", load, tag="v2")
    assert sum(everyone(len(calls))) == 2 * NODES


@pytest.mark.parametrize("lengths", [LENGTHS, (64,) * NODES, (2, 5, 1), (130, 999, 65)])
@pytest.mark.parametrize("batch_size", [16, 100])
def test_every_row_comes_once_in_equal_steps(store, lengths, batch_size):
    loader = numbered(store, lengths[:NODES]).loader(batch_size, shuffle=True)
    epochs = [ids_of(loader), ids_of(loader)]
    for epoch in epochs:
        assert_each_row_once(everyone(epoch), sum(lengths[:NODES]))
        assert len(epoch) == len(loader)
        assert all(1 <= len(batch) <= batch_size for batch in epoch)
    assert epochs[0] != epochs[1] or lengths[NODE] < 10


def test_a_smaller_shard_has_smaller_batches_throughout(store):
    sizes = [len(batch) for batch in numbered(store, (1000, 301, 500)[:NODES]).loader(10)]
    assert len(sizes) == 50
    assert set(sizes) == [{10}, {6, 7}, {10}][NODE]


def test_drop_last_gives_only_full_batches(store):
    ranks = everyone(ids_of(numbered(store).loader(50, shuffle=True, drop_last=True)))
    assert {(len(batches), len(batch)) for batches in ranks for batch in batches} == {(5, 50)}
    assert len({at for batches in ranks for batch in batches for at in batch}) == 250 * WORLD


def test_shards_that_cannot_keep_step_are_refused_on_every_rank(store):
    shards = numbered(store, (1000, 3, 100)[:NODES])
    with pytest.raises(ValueError, match=r"the 3 rows of node 1 cannot give.*even out the shards"):
        shards.loader(10)
    with pytest.raises(ValueError, match="the 3 rows of node 1 do not give"):
        shards.loader(10, drop_last=True)


def test_one_rank_may_look_at_a_first_batch(store):
    loader = numbered(store).loader(32, shuffle=True)
    if RANK == WORLD - 1:
        next(iter(loader))
    ids_of(loader)
    assert loader.epoch == 1


def train(shards, loader, exchanges, stop=None):
    seen = []
    for epoch in range(loader.epoch, 3):
        if exchanges:
            shards.exchange(epoch)
        for batch in loader:
            assert_rows(batch.exclude("noise"), batch.ids)
            seen.append((batch.ids.tolist(), batch["noise"].tolist()))
            if len(seen) == stop:
                return seen
    return seen


def add_noise(batch):
    assert (batch.ids == batch["id"]).all()
    return batch.set("noise", torch.rand(len(batch)))


@pytest.mark.parametrize("exchanges", [False, True])
def test_any_ranks_state_resumes_all_exactly(store, exchanges):
    def start(name, seed=7):
        shards = numbered(store, name=name)
        return shards, shards.loader(100, shuffle=True, seed=seed, transform=add_noise)

    whole = train(*start("whole"), exchanges)
    assert len({noise[0] for noise in everyone(whole[0][1])}) == WORLD
    steps = len(whole) // 3
    for stop in (1, steps, steps + 2, 3 * steps - 1):
        shards, loader = start("broken")
        before = train(shards, loader, exchanges, stop)
        states = everyone(loader.state_dict())
        assert states == [states[0]] * WORLD
        shards, loader = start("broken", seed=8)
        loader.load_state_dict(states[-1])
        assert before + train(shards, loader, exchanges) == whole


def test_workers_transform_with_the_same_ids(store):
    shards = numbered(store)
    shards.exchange(1)
    epochs = [
        [batch["noise"].tolist() for batch in shards.loader(transform=add_noise, num_workers=count)]
        for count in (0, 1)
    ]
    assert epochs[0] == epochs[1]


def test_a_state_fits_other_batches_only_between_epochs(store):
    shards = numbered(store)
    loader, other = shards.loader(32, shuffle=True), shards.loader(64, shuffle=True)
    batches = iter(loader)
    next(batches)
    with pytest.raises(ValueError, match="only a state from between epochs"):
        other.load_state_dict(loader.state_dict())
    list(batches)
    other.load_state_dict(loader.state_dict())
    assert other.epoch == 1
    assert_each_row_once(everyone(ids_of(other)), len(shards))


def test_a_pass_does_not_go_on_over_other_rows(store):
    shards = numbered(store)
    shards.exchange(1)
    loader = shards.loader(32)
    batches = iter(loader)
    next(batches)
    state = loader.state_dict()
    shards.exchange(2)
    assert loader.state_dict() == state
    with pytest.raises(RuntimeError, match="exchanged since this pass began"):
        next(batches)
    loader.load_state_dict(state)
    with pytest.raises(RuntimeError, match=r"after exchange\(1\); call that first"):
        iter(loader)


@pytest.mark.parametrize("chunk_bytes", [900, 20_000, 1 << 26])
def test_an_exchange_depends_on_its_seed_alone(store, chunk_bytes):
    shards, other = numbered(store), numbered(store, name="other")
    loaded = shards.local["id"].clone()
    shards.exchange(5, chunk_bytes=chunk_bytes)
    assert "train" not in store
    assert_each_row_once(everyone(ids_of(shards.loader(64))), len(shards))
    other.exchange(4)
    assert (other.local["id"] != shards.local["id"]).float().mean() > 0.9
    other.exchange(5)
    assert_rows(other.local, shards.local["id"])
    shards.exchange(None, chunk_bytes=chunk_bytes)
    assert_rows(shards.local, loaded)


def test_an_exchange_is_a_global_shuffle(store):
    """Where a row lands, in tenths of all shards, is independent of where it was."""
    shards = numbered(store, [length * 10 for length in LENGTHS])
    before = np.arange(len(shards))
    for seed in range(3):
        shards.exchange(seed)
        by_node = dict(everyone((NODE, shards.local["id"].numpy().copy())))
        places = np.argsort(np.concatenate(list(by_node.values())))
        table, *_ = np.histogram2d(before, places, bins=10)
        assert stats.chi2_contingency(table).pvalue > 1e-4
        before = places


def test_an_exchange_needs_little_room_beside_the_shard(store):
    """Each rank has a daemon of its own here, and so is a node."""
    with tensord.launch(memory=40 * MIB) as small:
        like = {"x": np.zeros(1024, np.int32)}
        shards = shard(small, "large", lambda *_: small.zeros(like, [8192]))
        assert shards.lengths == (8192,) * WORLD
        shards.local["x"][:] = (RANK * 8192 + np.arange(8192))[:, None]
        shards.local["table"] = tensord.UnbatchedTensor(np.full(3, RANK))
        shards.exchange(0, chunk_bytes=2 * MIB)
        for batch in shards.loader(64):
            assert (batch["x"] == batch.ids[:, None]).all()
        assert len(np.unique(shards.local["x"][:, 0] // 8192)) == WORLD
        assert shards.local["table"].tolist() == [RANK] * 3

        with pytest.raises(tensord.Error, match="the store is full"):
            shards.exchange(1, chunk_bytes=32 * MIB)
        with pytest.raises(tensord.Deserted, match="broke off"):
            iter(shards.loader())


def test_ranks_must_agree_on_the_exchange(store):
    with pytest.raises(ValueError, match="the same seed"):
        numbered(store).exchange(RANK)
    shards = numbered(store)
    shards.exchange([3, np.int64(3), torch.tensor(3)][RANK % 3])
    assert shards.loader().state_dict()["exchange"] == 3


def test_ranks_must_make_the_same_call(store):
    with pytest.raises(ValueError, match=r"the same call.*loading 'part 0'"):
        numbered(store, name=f"part {min(RANK, 1)}")
    with pytest.raises(ValueError, match=r"the same call.*broadcasting 'table' from rank 0"):
        broadcast(store, "table", {"x": 1}, src=min(RANK, 1))
    for timeout in (None, 0, np.inf):
        with pytest.raises(ValueError, match="a finite number of seconds"):
            broadcast(store, "table", {"x": 1}, timeout=timeout)


def test_rows_that_share_memory_are_not_exchanged(store):
    def load(node, nodes):
        text = store.tensordict({"token": np.arange(101) + 1000 * node}, [101])
        return text[:-1].clone(False).set("next", text["token"][1:])

    shards = shard(store, "text", load)
    with pytest.raises(ValueError, match="key 'next' share memory with other rows of key 'token'"):
        shards.exchange(0)
    dist.barrier()
    if os.environ["LOCAL_RANK"] == "0":
        pairs = store.tensordict({"x": shards.local["token"][:, None] + torch.arange(2)})["x"]
        shards.local.update({"pair": pairs, "next": pairs[:, 1]})
    dist.barrier()
    shards.exchange(0)
    assert len(np.unique(shards.local["token"] // 1000)) == NODES
    assert torch.equal(shards.local["next"], shards.local["token"] + 1)


def test_only_one_of_a_shards_holders_may_exchange_it(store):
    shards, rival = numbered(store), numbered(store)
    shards.exchange(0)
    for is_loaded_anew in (False, True):
        with pytest.raises(tensord.Error, match="'train' no longer names these rows"):
            rival.exchange(1)
        assert ("train" in store) == is_loaded_anew
        numbered(store)
    assert_each_row_once(everyone(ids_of(shards.loader(64))), len(shards))


def test_a_key_that_one_node_has_set_stops_an_exchange(store):
    shards = numbered(store)
    if NODE == 1:
        shards.local["extra"] = torch.zeros(LENGTHS[1])
    with pytest.raises(ValueError, match="key 'extra' is missing on node 0"):
        shards.exchange(0)
    assert_each_row_once(everyone(ids_of(shards.loader(64, keys=list(rows_for([]))))), len(shards))


@pytest.mark.parametrize(
    ("theirs", "words"),
    [
        (
            {"x": np.zeros((4, 2), "f4")},
            r"'x' is float64\[2\] on node 0, and float32\[2\] on node 1",
        ),
        ({"x": np.zeros((4, 3))}, r"'x' is float64\[2\] on node 0, and float64\[3\] on node 1"),
        ({"x": np.zeros((4, 2)), "y": np.zeros(4)}, "'y' is missing on node 0"),
    ],
)
def test_schemas_that_differ_are_an_error_on_every_rank(store, theirs, words):
    with pytest.raises(ValueError, match=f"the shards of 'train' differ: key {words}"):
        shard(store, "train", lambda node, _: theirs if node == 1 else {"x": np.zeros((9, 2))})


def test_a_load_that_fails_is_an_error_on_every_rank(store):
    def load(node, nodes):
        if node == 1:
            raise FileNotFoundError("no such part")
        return {"x": np.zeros(4)}

    expected = FileNotFoundError if NODE == 1 else tensord.Deserted
    with pytest.raises(expected, match="no such part" if NODE == 1 else "on node 1.*no such part"):
        shard(store, "train", load)
    assert len(numbered(store, name="other")) == sum(LENGTHS)


def test_a_load_may_take_longer_than_the_timeout(store):
    def load(node, nodes):
        time.sleep(12 if node == 1 else 0)
        return {"x": np.zeros(4)}

    dist.barrier()
    assert len(shard(store, "train", load, timeout=10)) == 4 * NODES


def bytes_received():
    with open("/proc/net/dev") as file:
        return next(int(line.split(":")[1].split()[0]) for line in file if "eth0:" in line)


@pytest.mark.parametrize("src", [0, 1, WORLD - 1])
def test_a_broadcast_reaches_each_node_once(store, src):
    table = torch.arange(4 * MIB, dtype=torch.int32)
    dist.barrier()
    before = bytes_received()
    td = broadcast(store, "table", {"table": table} if src == RANK else None, src=src)
    assert torch.equal(td["table"], table)
    is_source = everyone(NODE)[src] == NODE
    assert round((bytes_received() - before) / table.nbytes, 1) == (0 if is_source else 1)
    assert store["table"]["table"].data_ptr() == td["table"].data_ptr()
    assert store.stats()["used_bytes"] < 1.5 * table.nbytes


def test_a_broadcast_keeps_the_whole_structure(store):
    members = [store.tensordict({"ragged": torch.ones(2, size)}, [2]) for size in (1, 3)]
    td = store.tensordict(rows_for(np.arange(2)), [2])
    td["stack"] = tensord.lazy_stack(members)
    td["deeper"] = store.tensordict(
        {"turned": torch.arange(24).view(4, 3, 2).permute(2, 1, 0)}, [2, 3]
    )
    td["none"], td["hollow"] = torch.zeros(2, 0), {}
    td["scale"] = tensord.UnbatchedTensor(torch.tensor(0.5))
    copy = broadcast(store, "all", td if RANK == 0 else None)
    assert repr(copy) == repr(td)
    assert list(copy.keys()) == list(td.keys())
    assert copy["stack"][1]["ragged"].tolist() == [[1] * 3] * 2
    torch.testing.assert_close(*(each.exclude("stack").to_dict() for each in (copy, td)))


def test_a_broadcast_of_nothing_is_an_error_on_every_rank(store):
    with pytest.raises(tensord.Error, match=r"NoneType|dict"):
        broadcast(store, "nothing", None)


def test_a_group_of_ones_own(store):
    members = [1, WORLD - 1]
    group = dist.new_group(members)
    if RANK in members:
        shards = shard(
            store, "some", lambda node, _: rows_for(np.arange(9) + 9 * node), group=group
        )
        shards.exchange(0)
        td = broadcast(store, "ids", {"id": shards.local["id"]}, src=1, group=group)
        assert shards.lengths == (9, 9)
        assert torch.equal(td["id"], shards.local["id"]) == (RANK != 1)
        assert sum(map(len, ids_of(shards.loader(4)))) == 9
    else:
        with pytest.raises(ValueError, match=f"rank {RANK} is not in the group"):
            broadcast(store, "ids", group=group)
