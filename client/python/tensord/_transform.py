"""Makers, which libtensord's loader asks for batches in the daemon's place."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from tensord._errors import BadType, StoreFull
from tensord._seeding import generators_kept, seed_all
from tensord._tensordict import TensorDict
from tensord._waiting import current_timeout
from tensord._workers import Workers

Transform = Callable[[TensorDict], Any]
Numbers = np.ndarray[Any, Any]


def _has_unbatched(td: TensorDict) -> bool:
    if (members := getattr(td, "tensordicts", None)) is not None:
        return any(map(_has_unbatched, members))
    leaves = frozenset(td._keys(False, True))
    return any(
        td._describe(key).is_unbatched if key in leaves else _has_unbatched(td[key])
        for key in td._keys()
    )


@dataclass
class Recipe:
    transform: Transform
    rank: int
    source: TensorDict  # last, so that it has not been sent if the transform cannot be pickled

    def __call__(self, numbers: Numbers) -> TensorDict:
        """The numbers are the seed, epoch and step, and then the rows."""
        rows = numbers[3:]
        batch = self.source[rows]
        if _has_unbatched(batch):  # which a gather shares with its source
            batch = batch.clone()
        batch._set_ids(rows)
        seed_all([*numbers[:3].view(np.uint64).tolist(), self.rank])
        try:
            made = self.transform(batch)
        except StopIteration as error:  # which would end the epoch without a word
            raise RuntimeError("transform raised StopIteration") from error
        if isinstance(made, TensorDict):
            return cast("TensorDict", made)
        if not isinstance(made, Mapping) and not hasattr(made, "batch_size"):
            raise BadType(
                f"transform must return the batch or a dict of arrays, not {type(made).__name__}"
            )
        copy: TensorDict = self.source.store.tensordict(made)
        return copy if copy.batch_size else copy.auto_batch_size_(batch.batch_dims)


def _numbers(position: tuple[int, ...], rows: Numbers) -> Numbers:
    return np.concatenate([np.array(position, np.uint64).view(np.int64), rows])


class InProcess:
    ahead = 0

    def __init__(self, transform: Transform, rank: int) -> None:
        self._rest = transform, rank

    def order(
        self, serial: int, source: TensorDict, rows: Numbers, position: tuple[int, ...]
    ) -> None:
        self._order = Recipe(*self._rest, source), _numbers(position, rows)

    def collect(self, serial: int, waits: bool) -> TensorDict:
        recipe, numbers = self._order
        with generators_kept():
            return recipe(numbers)


class InWorkers:
    """They start with each pass, so that they see the transform as it is then."""

    def __init__(self, transform: Transform, rank: int, count: int, context: Any) -> None:
        self._rest = transform, rank
        self._count, self._context = count, context
        self._workers: Workers | None = None
        self._orders = 0  # that these workers have had
        self.ahead = 2 * count

    def order(
        self, serial: int, source: TensorDict, rows: Numbers, position: tuple[int, ...]
    ) -> None:
        if not self._workers or self._workers.owner != os.getpid():
            recipe = Recipe(*self._rest, source)
            self._workers = Workers(source.store, self._count, recipe, self._context)
            self._orders = 0
        self._workers.order(serial, _numbers(position, rows))
        self._orders += 1

    def collect(self, serial: int, waits: bool) -> TensorDict | None:
        assert self._workers
        if not waits and not self._workers.has_made(serial):
            return None
        try:
            return self._workers.result(serial, current_timeout())
        except BaseException as error:
            self._workers.close()  # now, since a traceback keeps this alive; a retry starts anew
            self._workers = None
            if isinstance(error, StoreFull) and self._orders > 1:  # perhaps only of those ahead
                return None
            raise
