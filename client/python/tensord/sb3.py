"""A `replay_buffer_class` for Stable-Baselines3. docs/drop-ins.md says what it supports."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensord._arrays import load_framework
from tensord._drop_in import DropIn, StoreOrSocket
from tensord._errors import BadValue
from tensord._libraries import needing
from tensord._replay import Writer

with needing("tensord.sb3", "Stable-Baselines3", "sb3"):
    import torch
    from stable_baselines3.common import buffers, preprocessing, type_aliases, utils

__all__ = ["ReplayBuffer"]


class _EpisodeEnds:
    """With optimize_memory_usage, a new `learn()` ends episodes by `buffer.dones[last] = True`."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer

    def __setitem__(self, position: int, done: bool) -> None:
        self._writer.end_episode()


class ReplayBuffer(DropIn, buffers.ReplayBuffer):  # type: ignore[misc]
    """Stands for ReplayBuffer, DictReplayBuffer and NStepReplayBuffer. `buffer` has the rows."""

    def __init__(
        self,
        buffer_size: int,
        observation_space: Any,
        action_space: Any,
        device: Any = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        n_steps: int = 1,
        gamma: float | None = None,
        frame_stack: int | Mapping[str, int] | None = None,
        store: StoreOrSocket = None,
        name: str | None = None,
        exist_ok: bool = False,
    ) -> None:
        if gamma is None and n_steps > 1:
            raise BadValue("with n_steps, put the model's gamma in replay_buffer_kwargs too")
        gamma = 0.99 if gamma is None else gamma
        # The base class's constructor would allocate arrays of its own.
        self.buffer_size = max(buffer_size // n_envs, 1)
        self.observation_space = observation_space
        self.action_space = action_space
        self.obs_shape = preprocessing.get_obs_shape(observation_space)
        self.action_dim = preprocessing.get_action_dim(action_space)
        self.device = utils.get_device(device)
        self.n_envs = n_envs
        self.optimize_memory_usage = optimize_memory_usage
        self.handle_timeout_termination = handle_timeout_termination
        self.n_steps = n_steps
        self.gamma = gamma
        self._open(
            store,
            name,
            exist_ok,
            capacity=self.buffer_size * n_envs,
            like=self._model(),
            frame_stack=self._stacks(frame_stack),
            next_keys={"next_obs": "obs"} if optimize_memory_usage or frame_stack else None,
            n_step=n_steps,
            gamma=gamma,
        )

    def _model(self) -> dict[str, Any]:
        space, shape = self.observation_space, self.obs_shape
        obs: Any
        if isinstance(shape, dict):
            obs = {key: np.zeros(shape[key], space[key].dtype) for key in shape}
        else:
            obs = np.zeros(shape, space.dtype)
        return {
            "obs": obs,
            "next_obs": obs,
            "action": np.zeros(self.action_dim, self._maybe_cast_dtype(self.action_space.dtype)),
            "reward": np.zeros(1, np.float32),
            "terminated": np.zeros(1, bool),
            "truncated": np.zeros(1, bool),
        }

    def _stacks(self, frames: int | Mapping[str, int] | None) -> dict[Any, int] | None:
        if not isinstance(frames, Mapping):
            return None if frames is None else {"obs": frames}
        if not isinstance(self.obs_shape, dict):
            raise BadValue("frame_stack is a number, unless the observations are a Dict")
        return {("obs", key): count for key, count in frames.items()}

    def _as_step(self, values: Any, model: Any) -> Any:
        """SB3 casts whatever it is given to the dtype of its space."""
        if isinstance(model, dict):
            return {key: self._as_step(values[key], model[key]) for key in model}
        return np.asarray(values, model.dtype).reshape(self.n_envs, *model.shape)

    def add(
        self,
        obs: Any,
        next_obs: Any,
        action: Any,
        reward: Any,
        done: Any,
        infos: Sequence[Mapping[str, Any]],
    ) -> None:
        """Adds one step of each environment."""
        timeouts = np.zeros(self.n_envs, bool)
        if self.handle_timeout_termination:
            timeouts[:] = [info.get("TimeLimit.truncated", False) for info in infos]
        step = {
            "obs": obs,
            "next_obs": next_obs,
            "action": action,
            "reward": reward,
            "terminated": np.logical_and(done, ~timeouts),
            "truncated": timeouts,
        }
        self._writer(self.n_envs).add(self._as_step(step, self._options["like"]))

    def _to_device(self, values: Any) -> Any:
        if isinstance(values, dict):
            return {key: self._to_device(entry) for key, entry in values.items()}
        return None if values is None else torch.as_tensor(values, device=self.device)

    def sample(self, batch_size: int, env: Any = None) -> Any:
        """`env` is a VecNormalize. The draw follows numpy's global seed, which SB3 sets."""
        batch = self.buffer.sample(batch_size, seed=int(np.random.randint(1 << 62)))
        rows = batch._with_framework(load_framework("numpy")).to_dict()
        fields = {
            "observations": self._normalize_obs(rows["obs"], env),
            "actions": rows["action"],
            "next_observations": self._normalize_obs(rows["next_obs"], env),
            "dones": rows["terminated"].astype(np.float32),
            "rewards": self._normalize_reward(rows["reward"], env),
            "discounts": rows["discount"].reshape(-1, 1) if "discount" in rows else None,
        }
        if isinstance(self.obs_shape, dict):
            return type_aliases.DictReplayBufferSamples(**self._to_device(fields))
        return type_aliases.ReplayBufferSamples(**self._to_device(fields))

    def reset(self) -> None:
        self.buffer.empty()

    def size(self) -> int:
        """In steps of `n_envs` rows."""
        return len(self.buffer) // self.n_envs

    @property
    def full(self) -> bool:
        return self.size() >= self.buffer_size

    @property
    def pos(self) -> int:
        """The size, or 0 once the buffer is full."""
        return self.size() % self.buffer_size

    @property
    def dones(self) -> _EpisodeEnds:
        return _EpisodeEnds(self._writer(self.n_envs))
