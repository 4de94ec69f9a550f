"""Random data in the shapes that users have, on both sides of a comparison."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import tensordict
import torch

import tensord

Arrays = dict[str, np.ndarray[Any, Any]]

RANDOM = np.random.default_rng(0)
EPISODE = 500  # steps

# A name: the rows, and each leaf's dtype and shape.
SCHEMAS: dict[str, tuple[int, dict[str, tuple[str, tuple[int, ...]]]]] = {
    "control": (
        1_000_000,
        {
            "obs": ("float32", (17,)),
            "action": ("float32", (6,)),
            "reward": ("float32", ()),
            "next_obs": ("float32", (17,)),
            "terminated": ("bool", ()),
            "truncated": ("bool", ()),
        },
    ),
    "wide": (100_000, {f"leaf{number}": ("float32", (8,)) for number in range(64)}),
    "fashion": (60_000, {"image": ("uint8", (28, 28)), "label": ("int64", ())}),
    "images": (10_000, {"image": ("uint8", (3, 224, 224)), "label": ("int64", ())}),
    "atari": (
        20_000,
        {
            "obs": ("uint8", (4, 84, 84)),
            "action": ("int64", ()),
            "reward": ("float32", ()),
            "next_obs": ("uint8", (4, 84, 84)),
            "terminated": ("bool", ()),
        },
    ),
    # Nothing was tuned on the rest.
    "robot": (
        100_000,
        {
            "depth": ("int16", (21, 27)),
            "joints": ("float64", (7, 3)),
            "touch": ("float16", (11,)),
            "action": ("int8", (5,)),
            "terminated": ("bool", ()),
        },
    ),
    "tokens": (200_000, {"ids": ("int32", (333,)), "mask": ("bool", (333,)), "y": ("int16", (3,))}),
    "audio": (3_000, {"wave": ("float16", (2, 16_001)), "speaker": ("uint8", (5,))}),
}


def random_arrays(name: str, rows: int | None = None) -> Arrays:
    own_rows, leaves = SCHEMAS[name]
    arrays = {}
    for key, (dtype, shape) in leaves.items():
        full = (rows or own_rows, *shape)
        top = 2 if dtype == "bool" else 256
        arrays[key] = RANDOM.integers(0, top, full, np.uint8).astype(dtype, copy=False)
    return arrays


def random_episodes(name: str) -> Arrays:
    """Steps in order. Atari's stacks move on by one frame a step, and start afresh each episode."""
    arrays = random_arrays(name)
    steps = np.arange(SCHEMAS[name][0])
    arrays["terminated"] = steps % EPISODE == EPISODE - 1
    if "truncated" in arrays:
        arrays["truncated"][:] = False
    if name == "atari":
        obs, next_obs = arrays["obs"], arrays["next_obs"]
        for step in steps:
            if step % EPISODE:
                obs[step] = next_obs[step - 1]
            next_obs[step, :-1] = obs[step, 1:]
    return arrays


def as_tensordict(arrays: Arrays) -> Any:
    """In memory from torch's own allocator."""
    tensors = {key: torch.from_numpy(array).clone() for key, array in arrays.items()}
    return tensordict.TensorDict(tensors, batch_size=[len(next(iter(arrays.values())))])


class Workload:
    """One dataset in numpy, in tensordict, and in the store for either kind of leaf."""

    def __init__(self, name: str, stores: Mapping[str, tensord.Store]) -> None:
        self.name = name
        self.stores = stores
        self.rows = SCHEMAS[name][0]

    @cached_property
    def numpy(self) -> Arrays:
        return random_arrays(self.name)

    @cached_property
    def episodes(self) -> Arrays:
        return random_episodes(self.name)

    @cached_property
    def tensordict(self) -> Any:
        return as_tensordict(self.numpy)

    @cached_property
    def ours_numpy(self) -> tensord.TensorDict:
        return self.stores["numpy"].put("data", self.numpy, [self.rows])

    @cached_property
    def ours_torch(self) -> tensord.TensorDict:
        self.ours_numpy  # noqa: B018
        return self.stores["torch"]["data"]


def assert_same(ours: Any, theirs: Any) -> None:
    """For leaves, and for nested lists of them."""
    if isinstance(theirs, (list, tuple)):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    elif not np.array_equal(ours, theirs):
        raise AssertionError("tensord and its peer disagree")
