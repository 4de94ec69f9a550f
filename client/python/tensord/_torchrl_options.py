"""Reads TorchRL's storages, samplers and writers as options, and refuses those with no match."""

from dataclasses import dataclass
from typing import Any

from tensord._errors import BadValue
from tensord._libraries import needing

with needing("tensord.torchrl", "TorchRL", "torchrl"):
    from torchrl import data

_LISTS = data.ListStorage, data.LazyStackStorage
_STORAGES = data.LazyTensorStorage, data.LazyMemmapStorage, *_LISTS
_WRITERS = data.RoundRobinWriter, data.TensorDictRoundRobinWriter
_SAMPLERS = (
    data.RandomSampler,
    data.PrioritizedSampler,
    data.SamplerWithoutReplacement,
    data.SliceSampler,
    data.PrioritizedSliceSampler,
)


def refuse_if(is_asked: object, what: str) -> None:
    if is_asked:
        raise BadValue(f"tensord.torchrl.ReplayBuffer does not support {what}")


def _one_of(given: Any, kinds: tuple[type, ...]) -> Any:
    """`given` may be a factory. A subclass is refused, since its methods would not be run."""
    made = given() if callable(given) else given
    names = ", ".join(kind.__name__ for kind in kinds)
    refuse_if(type(made) not in kinds, f"{type(made).__name__}; it takes {names}")
    return made


@dataclass
class Storage:
    """What TorchRL's collectors and trainers ask of a buffer's storage."""

    max_size: int
    device: Any
    ndim: int
    initialized: bool = True  # or a collector would write made-up rows to size it


@dataclass
class Slots:
    """What SamplerWithoutReplacement asks of a storage."""

    count: int
    ndim: int = 1

    def __len__(self) -> int:
        return self.count


def read_storage(storage: Any, collate_fn: Any, dim_extend: int | None) -> Storage:
    storage = _one_of(data.ListStorage(1000) if storage is None else storage, _STORAGES)
    refuse_if(len(storage), "a storage that has rows already; extend the buffer with them")
    refuse_if(storage.max_size >= 1 << 62, "a storage with no max_size")
    refuse_if(collate_fn and type(storage) in _LISTS, "collate_fn with a storage of lists")
    refuse_if(dim_extend not in (None, storage.ndim - 1), "a dim_extend other than ndim - 1")
    return Storage(int(storage.max_size), getattr(storage, "device", None) or "auto", storage.ndim)


def check_writer(writer: Any) -> None:
    if writer is not None:
        refuse_if(_one_of(writer, _WRITERS).tracks_generations, "track_generations")


def read_sampler(sampler: Any) -> tuple[Any, dict[str, Any]]:
    """Also gives the options of `store.replay_buffer` that it stands for."""
    sampler = _one_of(data.RandomSampler if sampler is None else sampler, _SAMPLERS)
    options: dict[str, Any] = {}
    if isinstance(sampler, data.PrioritizedSampler):
        options |= {"sampler": "prioritized", "alpha": sampler.alpha, "eps": sampler._eps}
    if isinstance(sampler, data.SliceSampler):
        refuse_if(not sampler.strict_length, "strict_length=False")
        refuse_if(any(sampler.span), "span")
        refuse_if(sampler.fragmented, "fragmented=True")
        refuse_if(sampler._cache, "a sampler's own `ends` or `trajectories`")
        if not sampler._fetch_traj:
            options["done_keys"] = sampler.end_keys or [sampler.end_key]
        elif sampler.traj_key:  # which alone says where they end
            options["done_keys"] = []
    return sampler, options


def sampler_settings(sampler: Any) -> tuple[type, dict[str, Any]]:
    """Without its trees, which are unused here, and with which it refuses to be shared."""
    left_out = "_sum_tree", "_min_tree", "_get_index", "_rng"
    return type(sampler), {k: v for k, v in vars(sampler).items() if k not in left_out}


def sampler_from(kind: Any, settings: dict[str, Any]) -> Any:
    sampler = kind.__new__(kind)
    vars(sampler).update(settings)
    return sampler
