"""Stands in for TorchRL's TensorDictReplayBuffer. docs/drop-ins.md says what it supports."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

from tensord import _torchrl_options as options
from tensord._drop_in import DropIn, StoreOrSocket
from tensord._errors import BadIndex, BadType, BadValue
from tensord._formats.replacing import replacement
from tensord._libraries import needing
from tensord._tensordict import TensorDict

with needing("tensord.torchrl", "TorchRL", "torchrl"):
    import torch
    from tensordict import TensorDictBase, unravel_key
    from tensordict.utils import expand_as_right
    from torchrl.data import PrioritizedSampler, SamplerWithoutReplacement, SliceSampler
    from torchrl.envs.transforms import Compose
    from torchrl.envs.transforms.transforms import _InvertTransform

__all__ = ["ReplayBuffer"]

_CHECKPOINT_FILE = "tensord.pt"
_READ_ATTEMPTS = 20
_SAMPLE_KEYS = "index", "priority_weight"
_TRAJECTORY_KEYS = ("collector", "traj_ids"), "episode"
_REDUCTIONS = {
    "max": torch.amax,
    "min": torch.amin,
    "mean": torch.mean,
    "sum": torch.sum,
    "median": lambda values, dim: values.median(dim).values,
}


class ReplayBuffer(DropIn):
    """Takes the arguments of TensorDictReplayBuffer or TensorDictPrioritizedReplayBuffer.

    `buffer` has the rows. An "index" counts writes: it is TorchRL's slot, plus the capacity for
    each time the ring has come round, so a late priority cannot land on another row.
    """

    shared = True

    def __init__(
        self,
        *,
        storage: Any = None,
        sampler: Any = None,
        writer: Any = None,
        batch_size: int | None = None,
        priority_key: Any = "td_error",
        transform: Any = None,
        transform_factory: Callable[[], Any] | None = None,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        dim_extend: int | None = None,
        generator: Any = None,
        alpha: float | None = None,
        beta: float | None = None,
        eps: float = 1e-8,
        reduction: str = "max",
        store: StoreOrSocket = None,
        name: str | None = None,
        exist_ok: bool = False,
        **others: Any,
    ) -> None:
        for key, value in others.items():
            is_only_tuning = key in ("prefetch", "shared", "compilable", "delayed_init")
            options.refuse_if(value is not None and not is_only_tuning, f"the argument {key}")
        if alpha is not None or beta is not None:
            if alpha is None or beta is None or sampler is not None:
                raise BadValue("give both alpha and beta, or else a sampler")
            sampler = PrioritizedSampler(1, alpha, beta, eps, reduction=reduction)
        if transform_factory is not None:
            if transform is not None:
                raise BadValue("give transform or transform_factory, not both")
            transform = transform_factory()
        options.check_writer(writer)
        self.storage = self._storage = options.read_storage(storage, collate_fn, dim_extend)
        self.sampler, settings = options.read_sampler(sampler)
        self.transform = Compose() if transform is None else transform
        if not isinstance(self.transform, Compose):
            self.transform = Compose(transform)
        self.transform.eval()
        self.batch_size = batch_size
        self.priority_key = priority_key
        self._collate_fn = collate_fn
        self._pin_memory = pin_memory
        self._generator = generator
        self._zero_id = 0  # the id of the row whose index is 0
        self._earlier_writes = 0
        self._trajectories: Any = None  # of each environment's latest step
        device = None if self.storage.device == "auto" else self.storage.device
        self._open(store, name, exist_ok, capacity=self.storage.max_size, device=device, **settings)

    def _stats(self) -> dict[str, Any]:
        """Until the buffer is full its oldest row has index 0, whichever process has emptied it."""
        stats = self.buffer.stats()
        if stats["length"] < self.storage.max_size:
            self._zero_id = stats["added"] - stats["length"]
        return stats

    # Writing

    def add(self, data: Any) -> Any:
        """Adds one row, and returns its index."""
        index = self._write(data, is_batch=False, with_priorities=True)
        return int(index) if index.ndim == 0 else index

    def extend(self, tensordicts: Any, *, update_priority: bool | None = None) -> Any:
        """Returns the rows' indices, or -1 for each if another process has written meanwhile."""
        return self._write(tensordicts, is_batch=True, with_priorities=update_priority is not False)

    def _write(self, data: Any, is_batch: bool, with_priorities: bool) -> Any:
        if not isinstance(data, TensorDictBase):
            raise BadType(f"the buffer holds TensorDicts, not a {type(data).__name__}")
        if len(self.transform) and (data := self.transform.inv(data)) is None:
            return torch.zeros(0, dtype=torch.long)
        if self.storage.device == "auto" and data.device is not None:
            self.storage.device = data.device
        time = self.storage.ndim - 1
        if data.ndim < time + is_batch:
            raise BadValue(f"a batch_size of {list(data.shape)} is too short for ndim={time + 1}")
        steps = data.exclude(*_SAMPLE_KEYS).contiguous()  # a collector may pass a lazy stack
        if not is_batch:
            steps = steps.unsqueeze(time)
        if time > 1:
            steps = steps.flatten(0, time - 1)
        steps = steps.transpose(0, 1) if time else steps.unsqueeze(1)  # [time, environments]
        length, width = steps.shape[:2]

        before = self._stats()["added"]
        if length and width:
            self._write_steps(steps, self._priorities(steps, 2) if with_priorities else None)
        index = torch.arange(length * width).reshape(length, width).T + (before - self._zero_id)
        if self.buffer.stats()["added"] != before + length * width:
            index.fill_(-1)
        index = index.reshape(data.shape[: time + is_batch])
        if not data.is_locked:
            data.set("index", expand_as_right(index, data))
        return index

    def _write_steps(self, steps: Any, priorities: Any) -> None:
        writer = self._writer(steps.shape[1])
        starts = self._trajectory_starts(steps)
        if starts is None:
            return writer.extend(steps, priority=priorities)
        cuts = {0, len(steps), *starts.any(1).nonzero().flatten().tolist()}
        for first, end in pairwise(sorted(cuts)):
            writer.end_episode(starts[first])
            part = None if priorities is None else priorities[first:end]
            writer.extend(steps[first:end], priority=part)

    def _trajectory_starts(self, steps: Any) -> Any:
        """In a flattened batch, only trajectory ids tell where one environment's part ends."""
        if not isinstance(self.sampler, SliceSampler) or not self.sampler._fetch_traj:
            return None
        keys = [self.sampler.traj_key] if self.sampler.traj_key else _TRAJECTORY_KEYS
        key = next((key for key in keys if key in steps.keys(True)), None)
        if key is None:
            return None
        own = steps[key].reshape(*steps.shape[:2], -1).to("cpu", copy=True)
        latest, self._trajectories = self._trajectories, own[-1:]
        if latest is None or latest.shape != own[:1].shape:
            latest = own[:1]
        return (own != torch.cat([latest, own[:-1]])).any(-1)

    def empty(self, empty_write_count: bool = True) -> None:
        self._earlier_writes = 0 if empty_write_count else self.write_count
        self.buffer.empty()
        self._zero_id = self.buffer.stats()["added"]
        if isinstance(self.sampler, SamplerWithoutReplacement):
            self.sampler._empty()

    @property
    def write_count(self) -> int:
        """Rows added by all processes."""
        return int(self._stats()["added"] - self._zero_id + self._earlier_writes)

    # Priorities

    def _priorities(self, data: Any, dims: int) -> Any:
        """One for each position in the first `dims` dimensions, if there is a use for them."""
        values = data.get(self.priority_key, None)
        if values is None or not isinstance(self.sampler, PrioritizedSampler):
            return None
        values = values.detach().reshape(*data.shape[:dims], -1)
        return _REDUCTIONS[self.sampler.reduction](values, -1)

    def update_priority(self, index: Any, priority: Any) -> None:
        """Rows that have gone, and negative indices, are passed over."""
        if not isinstance(self.sampler, PrioritizedSampler):
            return
        index = torch.as_tensor(index, dtype=torch.long).cpu().reshape(-1)
        values = torch.as_tensor(priority).detach().to("cpu", torch.float64).reshape(-1)
        if len(values) not in (1, len(index)):
            raise BadValue(f"{len(values)} priorities for {len(index)} indices")
        known = index >= 0
        self.buffer.update_priorities(
            index[known] + self._zero_id, values.expand(len(index))[known]
        )

    def update_tensordict_priority(self, data: Any) -> None:
        """From the keys "index" and `priority_key`."""
        dims = min(data.ndim, self.storage.ndim)
        priorities = self._priorities(data, dims)
        if priorities is not None:
            self.update_priority(data["index"].reshape(*data.shape[:dims], -1)[..., 0], priorities)

    # Reading

    def __len__(self) -> int:
        return len(self.buffer)

    def sample(self, batch_size: int | None = None, return_info: bool = False) -> Any:
        """The draw follows `generator`, or else torch's global seed."""
        batch_size = self.batch_size if batch_size is None else batch_size
        if batch_size is None:
            raise BadValue("give a batch_size, to sample() or to the buffer")
        self._stats()
        rows = self._draw(batch_size)
        data = self._as_tensordict(rows)
        info = {key: data[key] for key in _SAMPLE_KEYS if key in data}
        if isinstance(self.sampler, SliceSampler):
            data, info = self._as_slices(data, info)
        else:  # one for each row, though rows may have batch dimensions of their own
            info = {key: values.reshape(len(data), -1)[:, 0] for key, values in info.items()}
        data = self._transformed(data)
        for key, values in info.items():
            data.set(key, expand_as_right(values, data) if values.ndim < data.ndim else values)
        return (data, info) if return_info else data

    def _draw(self, batch_size: int) -> TensorDict:
        sampler = self.sampler
        if isinstance(sampler, SamplerWithoutReplacement):  # whose epochs are its process's own
            sampler._rng = self._generator
            return self._take(sampler.sample(options.Slots(len(self)), batch_size)[0])
        device = "cpu" if self._generator is None else self._generator.device
        seed = int(torch.randint(1 << 62, (), generator=self._generator, device=device))
        length, beta = None, 0.0
        if isinstance(sampler, PrioritizedSampler):
            options.refuse_if(sampler.alpha != self._options["alpha"], "a change of alpha")
            beta = float(sampler.beta)
        if isinstance(sampler, SliceSampler):
            length, batch_size = sampler._adjusted_batch_size(batch_size)
        return self.buffer.sample(batch_size, beta, seed, length)

    def _as_slices(self, data: Any, info: dict[Any, Any]) -> tuple[Any, dict[Any, Any]]:
        """Marks where each slice starts and ends, as SliceSampler does."""
        sampler = self.sampler
        last = torch.zeros(*data.shape[:2], 1, dtype=torch.bool, device=info["index"].device)
        last[:, -1] = True
        if sampler.init_key is not None and sampler.init_key in data.keys(True):
            stored = data[sampler.init_key]
            info[sampler.init_key] = stored | last.flip(1).reshape(stored.shape)
        if sampler.output_layout == "batch_time":
            data.names = [None] * (data.ndim - 1) + [sampler.time_dim_name]
            return data, info | {sampler.slice_end_key: last}
        if (key := sampler.truncated_key) is not None:
            parent = () if isinstance(key, str) else key[:-1]
            done, terminated = (unravel_key((*parent, name)) for name in ("done", "terminated"))
            info[key] = last
            info[done] = data.get(done, last) | last
            info[terminated] = data.get(terminated, torch.zeros_like(last))
        return data.flatten(0, 1), {key: values.flatten(0, 1) for key, values in info.items()}

    def _as_tensordict(self, rows: TensorDict) -> Any:
        data = (rows.pin_memory() if self._pin_memory else rows).as_tensordict()
        data.set("index", data["index"] - self._zero_id)
        return data if self.storage.device == "auto" else data.to(self.storage.device)

    def _transformed(self, data: Any) -> Any:
        if self._collate_fn is not None:
            data = self._collate_fn(data)
        return self.transform(data) if len(self.transform) else data

    def _take(self, index: Any) -> TensorDict:
        """The rows that are in these slots now. Other processes may replace them meanwhile."""
        capacity = self.storage.max_size
        for _ in range(_READ_ATTEMPTS):
            stats = self._stats()
            length, end = stats["length"], stats["added"]
            wrong = (index < -length) | (index >= end - self._zero_id)
            if wrong.any():
                raise BadIndex(f"no row has the index {int(index[wrong][0])}, among {length}")
            ids = torch.where(index < 0, index + length, index) + self._zero_id
            with suppress(BadIndex):
                return self.buffer.take(end - 1 - (end - 1 - ids) % capacity)
        raise BadIndex("the rows at those indices have gone")

    def __getitem__(self, index: Any) -> Any:
        """A copy of rows by slot or "index", or of one key of all rows."""
        if isinstance(index, tuple):
            return self[index[0]] if len(index) == 1 else self[:][index]
        if isinstance(index, str):
            return self[:][index]
        if isinstance(index, slice) and index == slice(None):  # in one step, whoever is writing
            self._stats()
            data = self._as_tensordict(self.buffer.rows())
            slots = data["index"].reshape(len(data), -1)[:, 0] if len(data) else data["index"]
            return self._transformed(data[(slots % self.storage.max_size).argsort()])
        if isinstance(index, slice):
            index = torch.arange(*index.indices(len(self)))
        index = torch.as_tensor(index).cpu()
        if index.dtype == torch.bool:
            index = index.nonzero().flatten()
        data = self._as_tensordict(self._take(index.reshape(-1).long()))
        return self._transformed(data.reshape(torch.Size([*index.shape, *data.shape[1:]])))

    def __setitem__(self, index: Any, value: Any) -> None:
        options.refuse_if(True, "changing rows that have been added")

    def __iter__(self) -> Iterator[Any]:
        """Endless, or one epoch with SamplerWithoutReplacement."""
        while True:
            yield self.sample()
            if self.sampler.ran_out:
                return

    # Transforms

    def append_transform(self, transform: Any, *, invert: bool = False) -> Self:
        """With `invert`, it is applied to what is written and not to what is read."""
        return self.insert_transform(len(self.transform), transform, invert=invert)

    def insert_transform(self, index: int, transform: Any, *, invert: bool = False) -> Self:
        if invert:
            transform = _InvertTransform(Compose(transform))
        self.transform.insert(index, transform)
        self.transform.eval()
        return self

    # Checkpoints and other processes

    def share(self, shared: bool = True) -> Self:
        """The buffer always is."""
        return self

    def _attributes(self) -> dict[str, Any]:
        generator = self._generator
        if generator is not None:  # whose state, as a tensor, would not outlive the call
            generator = str(generator.device), generator.get_state().tolist()
        sampler = options.sampler_settings(self.sampler)
        return super()._attributes() | {"sampler": sampler, "_generator": generator}

    def _set_attributes(self, attributes: dict[str, Any]) -> None:
        super()._set_attributes(attributes)
        self.sampler = options.sampler_from(*attributes["sampler"])
        if self._generator is not None:
            device, state = self._generator
            self._generator = torch.Generator(device)
            self._generator.set_state(torch.tensor(state, dtype=torch.uint8))

    def _save(self) -> dict[str, Any]:
        saved = super()._save()
        pieces = saved["pieces"]
        end = int(pieces[-1]["ids"][-1]) + 1 if pieces else self._zero_id
        return saved | {"next_index": end - self._zero_id, "earlier_writes": self._earlier_writes}

    def _restore(self, saved: dict[str, Any]) -> None:
        count = sum(len(piece["ids"]) for piece in saved["pieces"])
        capacity, next_index = self.storage.max_size, saved["next_index"]
        if count > capacity:
            raise BadValue(f"the checkpoint has {count} rows, and the buffer room for {capacity}")
        first_id = self.buffer.stats()["added"]
        super()._restore(saved)
        passed = next_index - count
        self._zero_id = first_id - (passed if count == capacity else 0)  # else slots start at 0
        self._earlier_writes = saved["earlier_writes"] + (0 if count == capacity else passed)

    def state_dict(self) -> dict[str, Any]:
        """A copy of the rows, with their priorities and episodes."""
        return self._save() | {
            "batch_size": self.batch_size,
            "beta": float(getattr(self.sampler, "beta", 0)),
            "transform": self.transform.state_dict(),
            "generator": None if self._generator is None else self._generator.get_state(),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Replaces the rows, for every process that shares the buffer."""
        options.refuse_if("pieces" not in state_dict, "the checkpoints of TorchRL's own buffers")
        self._restore(state_dict)
        self.batch_size = state_dict["batch_size"]
        self.transform.load_state_dict(state_dict["transform"])
        if isinstance(self.sampler, PrioritizedSampler):
            self.sampler.beta = state_dict["beta"]
        if self._generator is not None and state_dict["generator"] is not None:
            self._generator.set_state(state_dict["generator"])

    def dumps(self, path: str | os.PathLike[str]) -> None:
        """Writes into the folder `path`. An earlier checkpoint there stays until this is whole."""
        Path(path).mkdir(parents=True, exist_ok=True)
        with replacement(os.path.join(path, _CHECKPOINT_FILE), None) as unfinished:
            torch.save(self.state_dict(), unfinished)

    def loads(self, path: str | os.PathLike[str]) -> None:
        self.load_state_dict(torch.load(Path(path, _CHECKPOINT_FILE), mmap=True))

    save = dump = dumps
    load = loads

    def __repr__(self) -> str:
        sampler = type(self.sampler).__name__
        return (
            f"tensord.torchrl.ReplayBuffer({self.storage}, {sampler}, batch_size={self.batch_size})"
        )
