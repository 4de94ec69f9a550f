"""`tensord.torchrl` inside TorchRL, and beside TorchRL's own buffer. test_torchrl.py runs this."""

import copy
import io
import os
import pickle
import random
from functools import partial

import pytest
import tensordict
import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torchrl import collectors, data, envs, modules, objectives
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.data.replay_buffers.scheduler import LinearScheduler

import tensord
from support import assert_clean_exit, start_daemon
from tensord import _checkpoint
from tensord.torchrl import ReplayBuffer

torch.set_num_threads(1)
CARTPOLE = partial(envs.GymEnv, "CartPole-v1", categorical_action_encoding=True)


@pytest.fixture(autouse=True)
def _default_daemon(daemon, monkeypatch):
    monkeypatch.setenv("TENSORD_SOCKET", daemon.socket)
    torch.manual_seed(0)


def both(capacity, ndim=1, **options):
    """Ours and TorchRL's. Callables among the options are factories."""
    return [
        kind(storage=LazyTensorStorage(capacity, ndim=ndim), **copy.deepcopy(options))
        for kind in (ReplayBuffer, TensorDictReplayBuffer)
    ]


def numbered(first, end):
    count = end - first
    agents = TensorDict({"x": torch.randn(count, 2, 3).bfloat16()}, [count, 2])
    return TensorDict({"n": torch.arange(first, end), "agents": agents}, [count])


def assert_same(ours, theirs, *left_out):
    ours, theirs = (td.exclude("index", *left_out) for td in (ours, theirs))
    assert ours.batch_size == theirs.batch_size
    assert set(ours.keys(True)) == set(theirs.keys(True))
    for key, value in theirs.items(True):
        if isinstance(value, torch.Tensor):
            torch.testing.assert_close(ours[key], value, rtol=0, atol=0)
        else:
            assert ours[key].batch_size == value.batch_size


def collected(batches=3, frames=60):
    """Batches of [3 environments, time], in which "n" numbers the steps of each environment."""
    env = envs.TransformedEnv(envs.SerialEnv(3, CARTPOLE), envs.InitTracker())
    env.set_seed(0)
    collector = collectors.Collector(env, frames_per_batch=frames, total_frames=batches * frames)
    time = frames // 3
    for number, batch in enumerate(collector):
        steps = torch.arange(time) + number * time + 1000 * torch.arange(3)[:, None]
        yield batch.clone().set("n", steps)
    collector.shutdown()


def test_handles_work_with_this_tensordict(torch_store):
    assert tensordict.__version__.startswith("0.15")
    given = numbered(0, 4)
    stored = torch_store.put("rows", given)
    real = stored.as_tensordict()
    assert_same(real, given)
    real["n"][0] = 7
    assert stored["n"][0] == 7
    stack = tensordict.lazy_stack([given, given])
    assert_same(torch_store.tensordict(stack).as_tensordict(), stack)


def test_rows_and_indices_equal_torchrls_as_the_ring_comes_round():
    ours, theirs = both(10)
    for first, end in [(0, 4), (4, 9), (9, 16), (16, 23)]:
        rows = numbered(first, end)
        assert torch.equal(ours.extend(rows.clone()) % 10, theirs.extend(rows.clone()))
        assert (len(ours), ours.write_count) == (len(theirs), theirs.write_count)
        for index in [slice(None), slice(1, 3), 0, [2, 1], torch.tensor([[0, 1], [3, 2]])]:
            assert_same(ours[index], theirs[index])
        assert torch.equal(ours["agents", "x"], theirs["agents", "x"])
        batch, info = ours.sample(32, return_info=True)
        assert torch.equal(info["index"], batch["n"])
        assert_same(batch, theirs[batch["index"] % 10])
        assert_same(batch, ours[batch["index"]])
    assert_same(ours[-1], theirs[9])
    for keeps_count in (True, False):
        row = numbered(0, 1)[0]
        for buffer in (ours, theirs):
            buffer.empty(empty_write_count=not keeps_count)
            assert (len(buffer), buffer.add(row.clone()), len(buffer)) == (0, 0, 1)
        assert ours.write_count == theirs.write_count
        assert_same(ours[:], theirs[:])
    with pytest.raises(IndexError, match="no row has the index 1"):
        ours[1]


@pytest.mark.parametrize("ndim", [1, 2])
def test_batches_of_environments_by_time(ndim):
    ours, theirs = both(300, ndim)
    for batch in collected():
        ours.extend(batch.clone())
        theirs.extend(batch.clone())
    assert len(ours) == len(theirs)
    sample = ours.sample(16)
    assert sample.batch_size == theirs.sample(16).batch_size
    assert sample.device == theirs.sample(16).device
    held = theirs[:].reshape(-1)
    assert_same(sample, held[(sample["n"][..., None] == held["n"]).int().argmax(-1)])


def test_samples_follow_the_seed_or_the_generator():
    def draw(seed, generator=None):
        buffer = ReplayBuffer(batch_size=20, generator=generator)
        buffer.extend(numbered(0, 100))
        torch.manual_seed(seed)
        return [batch["n"].tolist() for batch, _ in zip(buffer, range(2), strict=False)]

    assert draw(1) == draw(1) != draw(2)
    assert draw(1)[0] != draw(1)[1]
    assert draw(1, torch.Generator().manual_seed(5)) == draw(2, torch.Generator().manual_seed(5))


@pytest.mark.parametrize("options", [{}, {"drop_last": True}, {"shuffle": False}])
def test_epochs_without_replacement(options):
    sampler = partial(data.SamplerWithoutReplacement, **options)
    epochs = []
    for buffer in both(10, sampler=sampler, batch_size=4):
        torch.manual_seed(0)
        buffer.extend(numbered(0, 10))
        buffer.extend(numbered(10, 13))
        epochs.append([[batch["n"].tolist() for batch in buffer] for _ in range(3)])
    assert epochs[0] == epochs[1]


def test_priorities_and_weights_equal_torchrls():
    sampler = partial(data.PrioritizedSampler, 8, 0.7, 0.5, reduction="mean")
    rows = numbered(0, 8).set("td_error", torch.arange(1.0, 9)[:, None])
    weights = []
    for buffer in both(8, sampler=sampler):
        buffer.extend(rows.clone())
        buffer.update_priority(torch.tensor([1, 2]), torch.tensor([4.0, 0.5]))
        update = TensorDict({"index": [5], "td_error": torch.tensor([[1.0, 5.0]])}, [1])
        buffer.update_tensordict_priority(update)
        LinearScheduler(buffer.sampler, "beta", 1.0, 2).step()
        batch = buffer.sample(2000)
        weights.append(torch.zeros(8).scatter(0, batch["n"], batch["priority_weight"]))
    assert weights[0].all()
    torch.testing.assert_close(*weights)


def test_a_late_priority_does_not_land_on_another_row():
    buffer = ReplayBuffer(storage=LazyTensorStorage(4), alpha=1.0, beta=1.0)
    gone = buffer.extend(numbered(0, 4))
    live = buffer.extend(numbered(4, 8))
    buffer.update_priority(live, 2.0)
    buffer.update_priority(gone, 100.0)
    buffer.update_priority([-1, 5], [100.0, 3.0])
    assert buffer.buffer.rows().priorities.tolist() == [2, 3, 2, 2]


def test_transforms():
    rename = envs.RenameTransform(["stored"], ["read"], ["stored"], ["n"])
    ours, theirs = both(10, transform=rename)
    for buffer in (ours, theirs):
        buffer.append_transform(lambda td: td.set("last", td["first"] + td["read"]))
        buffer.insert_transform(0, envs.Compose(lambda td: td.set("first", td["stored"] * 2)))
        buffer.append_transform(lambda td: td.exclude("agents"), invert=True)
        buffer.extend(numbered(0, 6))
    batch = ours.sample(8)
    assert_same(batch, theirs[batch["index"]])
    assert_same(ours[:], theirs[:])
    assert list(ours.buffer.rows().keys()) == ["stored"]


def test_a_transform_that_holds_steps_back():
    ours, theirs = both(100, transform=envs.MultiStepTransform(3, 0.9))
    rollout = CARTPOLE().rollout(30, break_when_any_done=False)
    for buffer in (ours, theirs):
        for first, end in [(0, 2), (2, 20), (20, 30)]:
            buffer.extend(rollout[first:end].clone())
    assert_same(ours[:], theirs[:])


SLICES = {
    "flat": partial(data.SliceSampler, slice_len=5),
    "counted": partial(data.SliceSampler, num_slices=40),
    "batch_time": partial(data.SliceSampler, slice_len=5, output_layout="batch_time"),
    "prioritized": partial(data.PrioritizedSliceSampler, 300, 0.6, 0.4, slice_len=5),
}


@pytest.mark.parametrize("ndim", [1, 2])
@pytest.mark.parametrize("kind", SLICES)
def test_slices_are_among_those_that_torchrl_gives(kind, ndim):
    ours, theirs = both(300, ndim, sampler=SLICES[kind])
    for batch in collected():
        for buffer in (ours, theirs):
            buffer.extend((batch if ndim == 2 else batch.reshape(-1)).clone())
    sample = ours.sample(200)
    assert sample.batch_size == theirs.sample(200).batch_size
    assert sample.names == theirs.sample(200).names
    known = torch.cat([theirs.sample(200).reshape(40, 5) for _ in range(60)])
    sample = sample.reshape(40, 5)
    assert (sample["n"].diff() == 1).all()
    assert_same(sample, known[(sample["n"][:, :1] == known["n"][:, 0]).int().argmax(-1)])


def trained(loss, buffer, collector, fills):
    optimizer = torch.optim.Adam(loss.parameters(), 1e-2)
    before = [parameter.clone() for parameter in loss.parameters()]
    updater = objectives.SoftUpdate(loss, eps=0.9)
    for batch in collector:
        if fills:
            buffer.extend(batch)
        sample = buffer.sample()
        total = sum(value for key, value in loss(sample).items() if key.startswith("loss"))
        assert total.isfinite()
        optimizer.zero_grad()
        total.backward()
        optimizer.step()
        updater.step()
        buffer.update_tensordict_priority(sample)
    collector.shutdown()
    priorities = buffer.buffer.take(sample["index"]).priorities
    errors = sample["td_error"].reshape(len(sample), -1).amax(-1)
    assert set(priorities.tolist()) <= set(errors.tolist())  # a row may be there twice
    return not all(map(torch.equal, before, loss.parameters()))


@pytest.mark.parametrize("how", ["extend", "collector extends", "collector adds", "processes"])
def test_dqn_trains(how):
    spec = CARTPOLE().action_spec
    actor = modules.QValueActor(modules.MLP(4, 2, num_cells=[16]), spec=spec)
    buffer = ReplayBuffer(storage=LazyTensorStorage(500), alpha=0.6, beta=0.4, batch_size=32)
    options = {"frames_per_batch": 40, "total_frames": 200}
    if how != "extend":
        options |= {"replay_buffer": buffer, "extend_buffer": how != "collector adds"}
    if how == "processes":
        collector = collectors.MultiSyncCollector([CARTPOLE] * 2, actor, **options)
    else:
        collector = collectors.Collector(CARTPOLE(), actor, **options)
    assert trained(objectives.DQNLoss(actor, action_space=spec), buffer, collector, how == "extend")
    assert len(buffer) == buffer.write_count == 200


def test_sac_trains_from_several_environments():
    env = envs.SerialEnv(2, partial(envs.GymEnv, "Pendulum-v1"))
    network = torch.nn.Sequential(torch.nn.Linear(3, 2), NormalParamExtractor())
    actor = modules.ProbabilisticActor(
        TensorDictModule(network, ["observation"], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        spec=env.action_spec_unbatched,
        distribution_class=modules.TanhNormal,
    )
    critic = modules.ValueOperator(modules.MLP(4, 1, num_cells=[16]), ["observation", "action"])
    storage = LazyTensorStorage(100, ndim=2)
    buffer = ReplayBuffer(storage=storage, alpha=0.6, beta=0.4, batch_size=32, prefetch=2)
    collector = collectors.Collector(
        env, actor, frames_per_batch=40, total_frames=200, replay_buffer=buffer
    )
    assert trained(objectives.SACLoss(actor, critic), buffer, collector, fills=False)
    assert (len(buffer), buffer.write_count) == (100, 200)


def through_pickle(buffer, _make, _path):
    saved = pickle.dumps(buffer)
    return lambda: pickle.loads(saved)


def through_state_dict(buffer, make, _path):
    file = io.BytesIO()
    torch.save(buffer.state_dict(), file)

    def load():
        (loaded := make()).load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        return loaded

    return load


def through_files(buffer, make, path):
    buffer.dumps(path)
    stale = buffer[:6].clone().reshape(*([3, 2] if buffer.storage.ndim == 2 else [6]))

    def load():
        loaded = make()
        loaded.extend(stale)  # which loading replaces
        loaded.loads(path)
        return loaded

    return load


def episodes(buffer):
    """For each row, "n" of the step before it."""
    rows = buffer.buffer.rows()
    numbers = dict(zip(rows.ids.tolist(), rows["n"].tolist(), strict=True))
    return [numbers.get(before) for before in rows.previous.tolist()]


@pytest.mark.parametrize("ndim", [1, 2])
@pytest.mark.parametrize("save", [through_pickle, through_state_dict, through_files])
def test_checkpoints_load_in_a_new_daemon(save, ndim, daemon, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(_checkpoint, "PIECE_BYTES", 3000)

    def make():
        storage = LazyTensorStorage(150, ndim=ndim)
        generator = torch.Generator()
        return ReplayBuffer(storage=storage, sampler=SLICES["prioritized"], generator=generator)

    buffer = make()
    for batch in collected():
        batch["agents"] = numbered(0, 60)["agents"].reshape(3, 20, 2)
        index = buffer.extend(batch if ndim == 2 else batch.reshape(-1))
        buffer.update_priority(index, torch.rand(index.shape))
    buffer.sampler.beta = 0.9
    rows, links = buffer[:].clone(), episodes(buffer)
    priorities = buffer.buffer.rows().priorities.tolist()
    load = save(buffer, make, tmp_path / "checkpoint")
    daemon.terminate()
    daemon.wait()

    new = start_daemon(os.path.join(folder, "new"))
    try:
        monkeypatch.setenv("TENSORD_SOCKET", new.socket)
        loaded = load()
        assert_same(loaded[:], rows)
        assert torch.equal(loaded["index"], rows["index"])
        assert episodes(loaded) == links
        assert loaded.buffer.rows().priorities.tolist() == priorities
        assert (loaded.write_count, loaded.sampler.beta) == (180, 0.9)
        assert (loaded.sample(100)["n"].reshape(20, 5).diff() == 1).all()
    finally:
        assert_clean_exit(new)


@pytest.mark.parametrize("seed", range(5))
def test_checkpoints_keep_the_episodes_of_many_writers(seed, monkeypatch):
    monkeypatch.setattr(_checkpoint, "PIECE_BYTES", 1000)
    choose = random.Random(seed)
    buffer = ReplayBuffer(storage=LazyTensorStorage(200))
    writers = [buffer.buffer.writer() for _ in range(5)]
    while (first := buffer.write_count) < 300:
        choose.choice(writers).extend(numbered(first, first + choose.randint(1, 6)))
        choose.choice(writers).end_episode()
    copied = copy.deepcopy(buffer)
    assert_same(copied[:], buffer[:])
    assert episodes(copied) == episodes(buffer)


def test_a_copy_has_rows_of_its_own(store):
    buffer = ReplayBuffer(store=store, name="replay")
    assert len(copy.deepcopy(buffer)) == 0
    buffer.extend(numbered(0, 3))
    copied = copy.deepcopy(buffer)
    copied.extend(numbered(3, 5))
    assert (len(store["replay"]), len(copied), store.keys()) == (3, 5, ["replay"])
    with pytest.raises(tensord.Error, match="replay"):
        ReplayBuffer(store=store, name="replay")
    assert len(ReplayBuffer(store=store, name="replay", exist_ok=True)) == 3


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"storage": data.TensorStorage(numbered(0, 2))}, "TensorStorage"),
        ({"storage": data.ListStorage()}, "max_size"),
        ({"sampler": data.SliceSamplerWithoutReplacement(slice_len=2)}, "WithoutReplacement"),
        ({"sampler": data.SliceSampler(slice_len=2, strict_length=False)}, "strict_length"),
        ({"sampler": data.SliceSampler(slice_len=2, span=True)}, "span"),
        ({"writer": data.TensorDictMaxValueWriter("n")}, "MaxValueWriter"),
        ({"consume_after_n_samples": 1}, "consume_after_n_samples"),
        ({"dim_extend": 1}, "dim_extend"),
        ({"alpha": 0.5}, "beta"),
    ],
)
def test_what_cannot_be_honoured_is_refused(options, named):
    with pytest.raises(ValueError, match=named):
        ReplayBuffer(**options)


def test_misuse_is_refused():
    buffer = ReplayBuffer(alpha=0.6, beta=0.4)
    buffer.extend(numbered(0, 2))
    with pytest.raises(TypeError, match="holds TensorDicts"):
        buffer.extend([1, 2])
    with pytest.raises(tensord.Error, match="agents"):
        buffer.extend(numbered(0, 2).exclude("agents"))
    with pytest.raises(tensord.Error, match="text"):
        ReplayBuffer().extend(numbered(0, 2).set_non_tensor("text", "words"))
    with pytest.raises(ValueError, match="changing rows"):
        buffer[0] = buffer[1]
    with pytest.raises(ValueError, match="batch_size"):
        buffer.sample()
    with pytest.raises(ValueError, match="TorchRL's own"):
        buffer.load_state_dict(TensorDictReplayBuffer().state_dict())
    buffer.sampler.alpha = 0.7
    with pytest.raises(ValueError, match="alpha"):
        buffer.sample(1)
    assert len(buffer) == 2


def test_another_holder_follows_when_the_buffer_is_emptied():
    options = {"sampler": data.SamplerWithoutReplacement, "name": "replay", "exist_ok": True}
    one, other = (ReplayBuffer(storage=LazyTensorStorage(8), **options) for _ in range(2))
    one.extend(numbered(0, 4))
    one.empty()
    one.extend(numbered(4, 8))
    assert sorted(other.sample(4)["n"].tolist()) == [4, 5, 6, 7]
    assert other.write_count == 4


def test_a_checkpoint_with_other_keys_leaves_the_rows():
    ours, other = (ReplayBuffer(storage=LazyTensorStorage(8)) for _ in range(2))
    ours.extend(numbered(0, 4))
    other.extend(numbered(0, 2).select("n"))
    with pytest.raises(KeyError, match="agents"):
        ours.load_state_dict(other.state_dict())
    assert len(ours) == 4


def test_slices_of_a_first_trajectory_that_has_no_done_key():
    sampler = data.SliceSampler(slice_len=2, traj_key="episode")
    ours = ReplayBuffer(storage=LazyTensorStorage(8), sampler=sampler)
    ours.extend(numbered(0, 4).set("episode", torch.zeros(4, dtype=torch.long)))
    assert ours.sample(2)["n"].diff().tolist() == [1]
