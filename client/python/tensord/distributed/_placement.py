"""Which row of the whole dataset lies where. It follows from a seed, so nothing is recorded."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensord import _native

Numbers = np.ndarray[Any, np.dtype[np.int64]]


@dataclass(frozen=True)
class Placement:
    """A place is a row of the shards laid end to end. A row's id is the place it was loaded at."""

    lengths: tuple[int, ...]
    seed: int | None = None

    @property
    def starts(self) -> list[int]:
        """Of each shard, and then the end of the last."""
        return [0, *itertools.accumulate(self.lengths)]

    def _shuffled(self, numbers: Numbers, undoes: bool) -> Numbers:
        if self.seed is not None:
            _native.Epochs.shuffle(self.seed, undoes, sum(self.lengths), numbers)
        return numbers

    def ids_at(self, node: int, rows: Any) -> Numbers:
        return self._shuffled(np.asarray(rows, np.int64) + sum(self.lengths[:node]), False)

    def places_of(self, ids: Numbers) -> Numbers:
        return self._shuffled(ids.copy(), True)
