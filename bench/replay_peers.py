"""Other replay buffers, each full of the same steps and used by its fastest documented route.

They are imported late, since no process can have both TorchRL and the usual tensordict.
"""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from workloads import Arrays


class Cpprb:
    """Without next_of and stack_compress, which save memory and cost time."""

    name, arrays = "cpprb", "numpy"

    def __init__(self, steps: Arrays, prioritized: bool = False) -> None:
        import cpprb

        leaves = {key: {"shape": a.shape[1:] or 1, "dtype": a.dtype} for key, a in steps.items()}
        kind = cpprb.PrioritizedReplayBuffer if prioritized else cpprb.ReplayBuffer
        self.buffer = kind(len(steps["terminated"]), leaves)
        self.buffer.add(**steps)
        self.sample = self.buffer.sample

    @staticmethod
    def native(arrays: Arrays) -> Any:
        return arrays

    def adder(self, is_one: bool) -> Callable[[Any], Any]:
        add = self.buffer.add
        return lambda rows: add(**rows)

    def sample_and_update(self, size: int, priorities: np.ndarray) -> list[Any]:
        batch = self.buffer.sample(size, 0.4)
        self.buffer.update_priorities(batch.pop("indexes"), priorities)
        weights = batch.pop("weights")
        return [*batch.values(), weights]


class TorchRL:
    """The plain ReplayBuffer, which is quicker than TensorDictReplayBuffer."""

    name, arrays = "TorchRL", "torch"

    def __init__(self, steps: Arrays, prioritized: bool = False, length: int | None = None) -> None:
        from torchrl import data

        logging.getLogger("torchrl").setLevel(logging.WARNING)  # it would print into the table
        rows, sampler = len(steps["terminated"]), None
        if prioritized:
            sampler = data.PrioritizedSampler(rows, alpha=0.6, beta=0.4)
        if length:
            unmarked = {"truncated_key": None, "init_key": None}
            sampler = data.SliceSampler(slice_len=length, end_key="terminated", **unmarked)
        self.buffer = data.ReplayBuffer(storage=data.LazyTensorStorage(rows), sampler=sampler)
        self.buffer.extend(self.native(steps))
        self.sample = self.buffer.sample

    @staticmethod
    def native(arrays: Arrays) -> Any:
        from tensordict import TensorDict

        tensors = {key: torch.as_tensor(array) for key, array in arrays.items()}
        return TensorDict(tensors, arrays["terminated"].shape)

    def adder(self, is_one: bool) -> Callable[[Any], Any]:
        return self.buffer.add if is_one else self.buffer.extend

    def sample_and_update(self, size: int, priorities: torch.Tensor) -> list[Any]:
        batch, info = self.buffer.sample(size, return_info=True)
        self.buffer.update_priority(info["index"], priorities)
        return [*batch.values(), info["priority_weight"]]
