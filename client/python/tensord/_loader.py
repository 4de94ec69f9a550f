"""Epochs of batches from one stored TensorDict."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn, Self

from tensord import _native
from tensord._errors import BadType, BadValue, Mismatch
from tensord._transform import InProcess, InWorkers, Transform
from tensord._waiting import native_timeout, within

_POSITION = ("seed", "epoch", "step", "rows", "length")


@dataclass(eq=False)
class Loader:
    """From `store.loader`. Each pass over it is the next epoch."""

    _epochs: _native.Epochs = field(repr=False)
    order: str
    batch_size: int
    rank: int
    world_size: int
    transform: Transform | None
    num_workers: int
    _timeout: float | None = field(repr=False)
    _context: Any = field(repr=False)

    def __new__(cls, epochs: Any = None, *arguments: Any, **keywords: Any) -> Self:
        if not isinstance(epochs, _native.Epochs):
            raise BadType("a loader comes from a store: use store.loader(source, batch_size)")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        if self.transform is not None and not callable(self.transform):
            raise BadType(f"transform must be callable, not {type(self.transform).__name__}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("order", "batch_size", "rank", "world_size") and name in vars(self):
            raise AttributeError(f"{name} is fixed: make a new loader, and load this one's state")
        super().__setattr__(name, value)

    def __iter__(self) -> "_native.Stream":
        arguments: list[Any] = [native_timeout(self._timeout)]
        if self.transform is not None:
            maker = (
                InWorkers(self.transform, self.rank, self.num_workers, self._context)
                if self.num_workers
                else InProcess(self.transform, self.rank)
            )
            arguments += [maker, maker.ahead]
        return within(self._timeout, self._epochs.begin, *arguments)

    def __len__(self) -> int:
        """The steps of a whole epoch, which are the same on every rank."""
        return within(self._timeout, self._epochs.steps)

    @property
    def epoch(self) -> int:
        """The epoch that is under way, or else the one that comes next."""
        return self._epochs.tell()[1]

    def set_epoch(self, epoch: int) -> None:
        """Chooses the next pass. A position that was loaded within that epoch is kept."""
        self._epochs.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """How far the batches that were taken reach. Any rank's state restores every rank."""
        return {**dict(zip(_POSITION, self._epochs.tell(), strict=True)), "order": self.order}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next pass goes on from there, with any batch size and number of ranks."""
        if missing := [key for key in (*_POSITION, "order") if key not in state]:
            raise BadValue(f"this is not a loader's state: it lacks {missing}")
        if state["order"] != self.order:
            raise Mismatch(f"the state is a {state['order']!r} loader's, and this is {self.order}")
        within(self._timeout, self._epochs.seek, *(int(state[key]) for key in _POSITION))

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise BadType("save loader.state_dict(), and make a loader in each process that needs one")
