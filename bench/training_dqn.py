"""Double DQN learns CartPole in one process, from a prioritized buffer: tensord's or TorchRL's."""

import copy
import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

import gymnasium
import numpy as np
import torch
from torch import nn

import tensord
from dqn import network

Tensors = dict[str, torch.Tensor]

UPDATES = 2_500  # each follows a step of every environment
ENVIRONMENTS = 8
BATCH = 128
CAPACITY = 100_000
ALPHA, BETA, GAMMA = 0.6, 0.4, 0.99
TARGET_PERIOD = 25  # updates
NAME = f"DQN, {UPDATES:,} updates on CartPole"
SCORE, LEAST_SCORE = "return {:.0f}", 100  # random play gets 22


class Ours:
    """With `sample`, which draws by the latest priorities as the peer does, unlike `batches`."""

    def __init__(self, store: tensord.Store, seed: int) -> None:
        self.buffer = store.replay_buffer(
            None, CAPACITY, sampler="prioritized", alpha=ALPHA, seed=seed
        )
        self.extend, self.update = self.buffer.extend, self.buffer.update_priorities

    def sample(self) -> tuple[Tensors, torch.Tensor, torch.Tensor]:
        batch = self.buffer.sample(BATCH, BETA)
        return dict(batch.items()), batch.ids, batch.weights


class Theirs:
    """The plain ReplayBuffer, which is quicker than TensorDictReplayBuffer."""

    def __init__(self, seed: int) -> None:
        from torchrl import data

        logging.getLogger("torchrl").setLevel(logging.WARNING)  # it would print into the table
        self.buffer = data.ReplayBuffer(
            storage=data.LazyTensorStorage(CAPACITY),
            sampler=data.PrioritizedSampler(CAPACITY, ALPHA, BETA),
            generator=torch.Generator().manual_seed(seed),
        )
        self.update = self.buffer.update_priority

    def extend(self, steps: Tensors) -> None:
        from tensordict import TensorDict

        self.buffer.extend(TensorDict(steps, steps["reward"].shape))

    def sample(self) -> tuple[Tensors, torch.Tensor, torch.Tensor]:
        batch, info = self.buffer.sample(BATCH, return_info=True)
        return dict(batch.items()), info["index"], info["priority_weight"]


@torch.no_grad()
def best_actions(model: nn.Module, obs: np.ndarray) -> np.ndarray:
    return model(torch.from_numpy(obs)).argmax(1).numpy()


def errors(model: nn.Module, target: nn.Module, batch: Tensors) -> torch.Tensor:
    with torch.no_grad():
        best = model(batch["next_obs"]).argmax(1, keepdim=True)
        future = target(batch["next_obs"]).gather(1, best)[:, 0]
        wanted = batch["reward"] + GAMMA * future * ~batch["terminated"]
    return model(batch["obs"]).gather(1, batch["action"][:, None])[:, 0] - wanted


def train(make_buffer: Callable, seed: int, waiting: AbstractContextManager) -> nn.Module:
    torch.manual_seed(seed)
    model, random = network(), np.random.default_rng(seed)
    target = copy.deepcopy(model)
    optimizer = torch.optim.Adam(model.parameters(), 2e-3, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, UPDATES)
    envs = gymnasium.make_vec("CartPole-v1", ENVIRONMENTS)
    obs, _ = envs.reset(seed=seed)
    running = np.ones(ENVIRONMENTS, bool)  # the step after an episode's end only resets
    with waiting:
        buffer = make_buffer(seed)
    for update in range(UPDATES):
        explores = random.random(ENVIRONMENTS) < max(0.05, 1 - 2 * update / UPDATES)
        action = np.where(explores, random.integers(2, size=ENVIRONMENTS), best_actions(model, obs))
        next_obs, reward, terminated, truncated, _ = envs.step(action)
        step = {"obs": obs, "action": action, "reward": reward.astype(np.float32)}
        step |= {"next_obs": next_obs, "terminated": terminated}
        steps = {key: torch.from_numpy(array[running]) for key, array in step.items()}
        obs, running = next_obs, ~(terminated | truncated)
        with waiting:
            buffer.extend(steps)
            batch, ids, weights = buffer.sample()
        error = errors(model, target, batch)
        optimizer.zero_grad()
        (weights * error**2).mean().backward()
        optimizer.step()
        schedule.step()
        priorities = error.detach().abs()
        with waiting:
            buffer.update(ids, priorities)
        if update % TARGET_PERIOD == 0:
            target.load_state_dict(model.state_dict())
    return model


def score(model: nn.Module) -> float:
    """The mean return of 50 new episodes, without exploring. The most is 500."""
    envs = gymnasium.make_vec("CartPole-v1", 50)
    obs, _ = envs.reset(seed=1_000)
    returns, running = np.zeros(len(obs)), np.ones(len(obs), bool)
    while running.any():
        obs, reward, terminated, truncated, _ = envs.step(best_actions(model, obs))
        returns += reward * running
        running &= ~(terminated | truncated)
    return float(returns.mean())


def sides(store: tensord.Store) -> dict[str, Callable]:
    return {"tensord": partial(train, partial(Ours, store)), "TorchRL": partial(train, Theirs)}
