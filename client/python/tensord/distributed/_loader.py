"""A node's loader, kept in step with those of the other nodes."""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn, Self

from tensord import _native
from tensord._errors import BadType, BadValue, Mismatch
from tensord._tensordict import TensorDict
from tensord._transform import Transform
from tensord.distributed._placement import Placement

if TYPE_CHECKING:
    from tensord.distributed._shards import Shards

# What decides the rows of each step, and so must agree with a state from within an epoch.
_DIVISION = ("steps", "batch_size", "drop_last", "lengths", "ranks")
_STATE = ("seed", "epoch", "step", "order", "exchange", *_DIVISION)
# Between the seeds of two nodes, whose orders and augmentations would otherwise be alike.
_SEED_STRIDE = 0x9E3779B97F4A7C15


def _steps(lengths: tuple[int, ...], ranks: list[int], batch_size: int, drop_last: bool) -> int:
    shards = list(zip(lengths, ranks, strict=True))
    if drop_last:
        steps = min(rows // (batch_size * count) for rows, count in shards)
    else:
        steps = max(-(-rows // (batch_size * count)) for rows, count in shards)
    for node, (rows, count) in enumerate(shards):
        if drop_last and rows < batch_size * count:
            raise BadValue(
                f"the {rows} rows of node {node} do not give each of its {count} ranks one batch "
                f"of {batch_size}; pass a smaller batch_size, or drop_last=False"
            )
        if rows < steps * count:
            raise BadValue(
                f"the {rows} rows of node {node} cannot give each of its {count} ranks {steps} "
                f"batches, none of them empty; even out the shards, which have {list(lengths)} "
                "rows, or pass a larger batch_size"
            )
    return steps


@dataclass
class _WithIds:
    """A transform that sees the ids that the loop will."""

    transform: Transform
    placement: Placement
    node: int

    def __call__(self, batch: TensorDict) -> Any:
        batch._set_ids(self.placement.ids_at(self.node, batch.ids))
        return self.transform(batch)


class _Pass:
    def __init__(self, stream: "_native.Stream", shards: "Shards") -> None:
        self._stream, self._shards, self._placement = stream, shards, shards._placement

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> TensorDict:
        if self._shards._placement is not self._placement:
            raise Mismatch("the rows have been exchanged since this pass began; begin another")
        batch = next(self._stream)
        batch._set_ids(self._placement.ids_at(self._shards.node, batch.ids))
        return batch

    def close(self) -> None:
        self._stream.close()


class ShardedLoader:
    """From `shards.loader`. Each pass over it is the next epoch. It never talks to other ranks."""

    def __init__(
        self,
        shards: "Shards",
        batch_size: int,
        seed: int,
        drop_last: bool,
        transform: Transform | None,
        **options: Any,
    ) -> None:
        nodes = shards._nodes
        local_ranks = nodes.ranks[nodes.node]
        self._shards, self._transform = shards, transform
        ranks = list(map(len, nodes.ranks))
        self._steps = _steps(shards.lengths, ranks, batch_size, drop_last)
        division = self._steps, batch_size, bool(drop_last), list(shards.lengths), ranks
        self._division: dict[str, Any] = dict(zip(_DIVISION, division, strict=True))
        self._offset = nodes.node * _SEED_STRIDE
        self._resumed: Placement | None = None  # that a loaded state is in the middle of
        self._begun: Placement | None = None  # of the latest pass
        self._local = shards.local.store.loader(
            shards.local,
            batch_size,
            seed=(seed + self._offset) % 2**64,
            rank=local_ranks.index(nodes.rank),
            world_size=len(local_ranks),
            drop_last=drop_last,
            transform=transform,
            _steps=self._steps,
            **options,
        )

    def __iter__(self) -> _Pass:
        shards = self._shards
        if self._resumed and self._resumed != shards._placement:
            raise Mismatch(
                f"the state is of an epoch after exchange({self._resumed.seed}); call that first"
            )
        if self._transform is not None:
            self._local.transform = _WithIds(self._transform, shards._placement, shards.node)
        stream, self._resumed, self._begun = iter(self._local), None, shards._placement
        return _Pass(stream, shards)

    def __len__(self) -> int:
        """The steps of a whole epoch, which are the same on every rank."""
        return self._steps

    @property
    def epoch(self) -> int:
        """The epoch that is under way, or else the one that comes next."""
        return self._local.epoch

    def set_epoch(self, epoch: int) -> None:
        """Chooses the next pass. A position that was loaded within that epoch is kept."""
        if epoch != self.epoch:
            self._resumed = None
        self._local.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """How far the batches that were taken reach. Any rank's state restores every rank."""
        state = self._local.state_dict() | self._division
        state["seed"] = (state["seed"] - self._offset) % 2**64
        left_early = self._begun if 0 < state["step"] < self._steps else None
        state["exchange"] = (self._resumed or left_early or self._shards._placement).seed
        return {key: copy(state[key]) for key in _STATE}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next pass goes on from there."""
        if missing := [key for key in _STATE if key not in state]:
            raise BadValue(f"this is not a sharded loader's state: it lacks {missing}")
        is_within = 0 < state["step"] < state["steps"]
        theirs = {key: state[key] for key in _DIVISION}
        if is_within and theirs != self._division:
            raise Mismatch(
                f"the state is from within an epoch with {theirs}, and this loader has "
                f"{self._division}; only a state from between epochs fits both"
            )
        step = self._steps if state["step"] == state["steps"] else state["step"]
        seed = (state["seed"] + self._offset) % 2**64
        self._local.load_state_dict({**state, "seed": seed, "step": step, "rows": 0, "length": 0})
        self._resumed = Placement(self._shards.lengths, state["exchange"]) if is_within else None

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise BadType("save loader.state_dict(), and make a loader in each process that needs one")
