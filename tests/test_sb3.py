"""`tensord.sb3` inside Stable-Baselines3, and beside its own buffers."""

import multiprocessing
import os

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DQN, SAC, TD3
from stable_baselines3.common import buffers
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from support import PATIENCE, assert_clean_exit, start_daemon
from tensord import _checkpoint
from tensord.sb3 import ReplayBuffer

pytestmark = pytest.mark.plain_build

VECTOR = spaces.Box(-5, 5, (3,), np.float64)
IMAGE = spaces.Box(0, 255, (1, 40, 40), np.uint8)
DICT = spaces.Dict({"vector": VECTOR, "image": IMAGE, "kind": spaces.Discrete(4)})


def small():
    return {"learning_starts": 20, "batch_size": 16, "seed": 0, "policy_kwargs": {"net_arch": [8]}}


@pytest.fixture(autouse=True)
def _default_daemon(daemon, monkeypatch):
    monkeypatch.setenv("TENSORD_SOCKET", daemon.socket)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


class Noise(gymnasium.Env):
    """Random observations, and episodes that end by termination or by truncation."""

    action_space = spaces.Box(-1, 1, (2,), np.float64)

    def __init__(self, observation_space):
        self.observation_space = observation_space

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        reward, ends, times_out = self.np_random.random(3)
        return self.observation_space.sample(), reward, ends < 0.1, times_out < 0.1, {}


def noise(space, count=3):
    env = DummyVecEnv([lambda: Noise(space)] * count)
    env.seed(0)
    return env


def fill(env, steps, *targets):
    """Steps `env` as SB3 does. No two actions are the same, so an action names its step."""
    random = np.random.default_rng(0)
    obs = env.reset()
    for _ in range(steps):
        action = random.uniform(-1, 1, (env.num_envs, 2))
        following, reward, done, infos = env.step(action)
        ends = [info.get("terminal_observation") for info in infos]
        next_obs = with_ends(following, ends)
        for buffer in targets:
            buffer.add(with_ends(obs, []), next_obs, action, reward, done, infos)
        obs = following


def with_ends(obs, ends):
    if isinstance(obs, dict):
        return {key: with_ends(obs[key], [end and end[key] for end in ends]) for key in obs}
    copied = obs.copy()
    for at, end in enumerate(ends):
        if end is not None:
            copied[at] = end
    return copied


def assert_samples_match(ours, theirs, env=None):
    sample, known = ours.sample(1500, env), theirs.sample(1500, env)
    assert type(sample) is type(known)
    assert set(sample.actions[:, 0].tolist()) == set(known.actions[:, 0].tolist())
    places = (sample.actions[:, :1] == known.actions[:, 0]).int().argmax(-1)
    if known.discounts is not None:  # a loss uses only this product
        sample, known = (s._replace(discounts=s.discounts * (1 - s.dones)) for s in (sample, known))
    for own, other in zip(sample, known, strict=True):
        if isinstance(other, dict):
            torch.testing.assert_close(own, {key: other[key][places] for key in other})
        else:
            torch.testing.assert_close(own, None if other is None else other[places])
    assert (ours.size(), ours.full) == (theirs.size(), theirs.full)


def arguments(env, size=60):
    return size, env.observation_space, env.action_space, "cpu", env.num_envs


@pytest.mark.parametrize("steps", [12, 50])
@pytest.mark.parametrize(
    ("space", "kind", "options", "own_options"),
    [
        (VECTOR, buffers.ReplayBuffer, {}, {}),
        (VECTOR, buffers.ReplayBuffer, {"handle_timeout_termination": False}, {}),
        (VECTOR, buffers.ReplayBuffer, {}, {"optimize_memory_usage": True}),
        (VECTOR, buffers.NStepReplayBuffer, {"n_steps": 3, "gamma": 0.9}, {}),
        (spaces.Discrete(5), buffers.ReplayBuffer, {}, {}),
        (spaces.MultiBinary(3), buffers.ReplayBuffer, {}, {}),
        (DICT, buffers.DictReplayBuffer, {}, {}),
        (DICT, buffers.DictReplayBuffer, {}, {"frame_stack": {"image": 1}}),
    ],
)
def test_samples_equal_sb3s(store, space, kind, options, own_options, steps):
    env = noise(space)
    ours = ReplayBuffer(*arguments(env), store=store, **options, **own_options)
    theirs = kind(*arguments(env), **options)
    fill(env, steps, ours, theirs)
    assert_samples_match(ours, theirs)
    ours.reset()
    assert (ours.size(), ours.pos, ours.full) == (0, 0, False)


@pytest.mark.parametrize("n_steps", [1, 3])
def test_vec_normalize(torch_store, n_steps):
    env = noise(VECTOR)
    normalizer = VecNormalize(noise(VECTOR))
    fill(normalizer, 30)
    ours = ReplayBuffer(*arguments(env), store=torch_store, n_steps=n_steps, gamma=0.99)
    theirs = buffers.ReplayBuffer(*arguments(env))
    if n_steps > 1:
        theirs = buffers.NStepReplayBuffer(*arguments(env), n_steps=n_steps)
    fill(env, 30, ours, theirs)
    assert_samples_match(ours, theirs, normalizer)


def test_stacked_frames_are_stored_once(store):
    env = VecFrameStack(noise(IMAGE), 4, "first")
    ours = ReplayBuffer(*arguments(env), store=store, frame_stack=4)
    theirs = buffers.ReplayBuffer(*arguments(env))
    fill(env, 50, ours, theirs)
    assert_samples_match(ours, theirs)
    ours, whole = (
        ReplayBuffer(*arguments(env, 3000), store=store, frame_stack=n) for n in (4, None)
    )
    fill(env, 1000, ours, whole)
    assert ours.buffer.stats()["bytes"] < whole.buffer.stats()["bytes"] / 4


@pytest.mark.parametrize(
    ("algorithm", "policy", "make_env", "options"),
    [
        (DQN, "MlpPolicy", lambda: make_vec_env("CartPole-v1", 2), {"n_steps": 3, "gamma": 0.99}),
        (SAC, "MlpPolicy", lambda: VecNormalize(make_vec_env("Pendulum-v1", 2)), {}),
        (TD3, "MultiInputPolicy", lambda: noise(spaces.Dict(a=VECTOR, b=DICT["kind"]), 2), {}),
    ],
)
def test_training(algorithm, policy, make_env, options):
    def train():
        model = algorithm(
            policy,
            make_env(),
            buffer_size=100,
            replay_buffer_class=ReplayBuffer,
            replay_buffer_kwargs=options,
            **small(),
        )
        before = model.policy.parameters_to_vector()
        after = model.learn(120).policy.parameters_to_vector()
        assert len(model.replay_buffer.buffer) == 100
        assert np.isfinite(after).all()
        assert (before != after).any()
        return after

    assert np.array_equal(train(), train())


def test_learning_twice_with_optimize_memory_usage(daemon, store):
    model = DQN(
        "MlpPolicy",
        "CartPole-v1",
        buffer_size=100,
        optimize_memory_usage=True,
        replay_buffer_class=ReplayBuffer,
        replay_buffer_kwargs={"store": store, "name": "replay"},
        **small(),
    ).learn(4)
    with pytest.warns(UserWarning, match="truncated"):
        model.learn(4)
    assert store["replay"].rows().previous.tolist() == [-1, 0, 1, 2, -1, 4, 5, 6]


def test_checkpoints_load_in_a_new_daemon(daemon, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(_checkpoint, "PIECE_BYTES", 2000)
    env = noise(VECTOR)
    options = {"n_steps": 3, "gamma": 0.99, "name": "replay", "frame_stack": 1}
    model = SAC(
        "MlpPolicy",
        env,
        buffer_size=60,
        replay_buffer_class=ReplayBuffer,
        replay_buffer_kwargs=options,
        **small(),
    )
    theirs = buffers.NStepReplayBuffer(*arguments(env), n_steps=3)
    fill(env, 50, model.replay_buffer, theirs)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    daemon.terminate()
    daemon.wait()

    new = start_daemon(os.path.join(folder, "new"))
    try:
        monkeypatch.setenv("TENSORD_SOCKET", new.socket)
        model = SAC.load(tmp_path / "model", env)
        model.load_replay_buffer(tmp_path / "buffer")
        assert_samples_match(model.replay_buffer, theirs)
        model.learn(30, reset_num_timesteps=False)
        assert model.replay_buffer.buffer.stats()["added"] == 90
    finally:
        assert_clean_exit(new)


def test_multiprocessing_shares_the_buffer():
    env = noise(VECTOR)
    buffer = ReplayBuffer(*arguments(env))
    fill(env, 5, buffer)
    step = np.zeros((3, 3)), np.ones((3, 3)), np.zeros((3, 2)), [7] * 3, [False] * 3, [{}] * 3
    child = multiprocessing.get_context("spawn").Process(target=buffer.add, args=step)
    child.start()
    child.join(4 * PATIENCE)
    assert (child.exitcode, buffer.size()) == (0, 6)
    assert buffer.buffer.rows(15)["reward"].tolist() == [[7]] * 3
