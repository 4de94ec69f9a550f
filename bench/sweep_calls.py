"""Each operation of the sweep, as tensord, tensordict and a dict of numpy arrays do it.

An operation takes one side's inputs and gives a call, which takes a number to pick fresh inputs by.
A call that reads returns its leaves. One that writes returns a function that reads them back.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import chain, repeat
from typing import Any

import numpy as np
import tensordict
import torch

import tensord
from sweep_cases import OTHER_SIDE, Case
from workloads import RANDOM

Call = Callable[[int], Any]
PARTS = PIECES = 16  # of a stack; slices that are made beforehand
FIRST = "leaf0"


class Inputs:
    """What all sides of a case share."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self.dim = int(case.layout == "inner")
        self.shape = [OTHER_SIDE] * case.has_two_dims + [case.rows]
        if case.layout == "strided":
            self.shape[0] *= 2
        self.arrays = {f"leaf{number}": self._random() for number in range(case.leaves)}
        self.starts = RANDOM.integers(0, case.rows - case.batch, PIECES).tolist()
        # No index repeats a row, since torch does not say which of two writes wins.
        draws = min(case.rows // case.batch, 4096)
        self.indices = RANDOM.permutation(case.rows)[: draws * case.batch].reshape(draws, -1)

    def _random(self) -> Any:
        size = int(np.prod(self.shape)) * self.case.width
        words = RANDOM.integers(0, 1 << 63, size // 8 + 1)
        flat = words.view(np.uint8)[:size].view(np.uint8 if self.case.width % 4 else np.int32)
        return flat.reshape(*self.shape, -1)

    @cached_property
    def masks(self) -> Any:
        return RANDOM.random((2, self.case.rows), np.float32) < self.case.density

    def at(self, index: Any) -> Any:
        return (slice(None), index) if self.dim else index

    def piece(self, number: int, length: int | None = None) -> Any:
        start = self.starts[number % PIECES]
        return self.at(slice(start, start + (length or self.case.batch)))


class Side:
    """Handles of tensord or tensordict."""

    def __init__(self, inputs: Inputs, whole: Any, uses_torch: bool) -> None:
        self.inputs, self.case, self.dim = inputs, inputs.case, inputs.dim
        self.leaf: Any = torch.from_numpy if uses_torch else np.asarray
        self.indices = [self.leaf(index) for index in inputs.indices]
        self.td = self.laid_out(whole)

    def laid_out(self, whole: Any) -> Any:
        if self.case.layout == "permuted":
            return whole.transpose(0, 1) if hasattr(whole, "batch_size") else whole.swapaxes(0, 1)
        return whole[::2] if self.case.layout == "strided" else whole

    def outside(self, number: int) -> dict[str, Any]:
        arrays, piece = self.inputs.arrays, self.inputs.piece(number)
        return {key: self.leaf(self.laid_out(array)[piece]) for key, array in arrays.items()}

    def fresh(self, dtype: Any = None) -> dict[str, Any]:
        """Rows to write, the same on every side."""
        shape, own = self.outside(0)[FIRST].shape, self.inputs.arrays[FIRST].dtype
        random = np.random.default_rng(self.leaf is np.asarray)
        return {
            key: self.leaf(random.integers(0, 256, shape, np.uint8).astype(dtype or own))
            for key in self.inputs.arrays
        }


class Handles(Side):
    """What tensord and tensordict spell alike."""

    library: Any

    def take_in(self, leaves: dict[str, Any]) -> Any:
        raise NotImplementedError

    def batch_size(self, leaves: dict[str, Any]) -> list[int]:
        return list(leaves[FIRST].shape[:-1])

    def _index(self, indices: list[Any]) -> Call:
        td, picks = self.td, [self.inputs.at(index) for index in indices]
        return lambda n: list(td[picks[n % len(picks)]].values())

    def _pieces(self, length: int | None = None) -> list[Any]:
        return [self.td[self.inputs.piece(number, length)] for number in range(PIECES)]

    def gather(self) -> Call:
        return self._index(self.indices)

    def mask(self) -> Call:
        return self._index([self.leaf(mask) for mask in self.inputs.masks])

    def gather_along(self) -> Call:
        index = self.leaf(np.resize(self.inputs.indices, (OTHER_SIDE, self.case.batch)))
        return lambda n: list(self.td.gather(1, index).values())

    def slice(self) -> Call:
        return self._index([self.inputs.piece(number) for number in range(PIECES)])

    def split(self) -> Call:
        return lambda n: [list(part.values()) for part in self.td.tensor_split(PARTS)]

    def _join(self, join: Any) -> Call:
        parts = self._pieces(-(-self.case.batch // PARTS))[: self.case.batch]
        return lambda n: list(join(parts, self.dim).values())

    def stack(self) -> Call:
        return self._join(self.library.stack)

    def cat(self) -> Call:
        return self._join(self.library.cat)

    def clone(self) -> Call:
        pieces = self._pieces()
        return lambda n: list(pieces[n % PIECES].clone().values())

    def contiguous(self) -> Call:
        pieces = self._pieces()
        return lambda n: list(pieces[n % PIECES].contiguous().values())

    def put(self) -> Call:
        sources = [self.outside(number) for number in range(PIECES)]
        return lambda n: list(self.take_in(sources[n % PIECES]).values())

    def _assign(self, picks: list[Any], source: Any) -> Call:
        def call(n: int) -> Any:
            self.td[picks[n % len(picks)]] = source
            return lambda: list(self.td[picks[n % len(picks)]].values())

        return call

    def assign_rows(self) -> Call:
        return self._assign(list(map(self.inputs.at, self.indices)), self.take_in(self.fresh()))

    def assign_slice(self, dtype: Any = None) -> Call:
        picks = list(map(self.inputs.piece, range(PIECES)))
        return self._assign(picks, self.take_in(self.fresh(dtype)))

    def assign_converting(self) -> Call:
        return self.assign_slice(np.float64)

    def assign_outside(self) -> Call:
        return self._assign(list(map(self.inputs.piece, range(PIECES))), self.fresh())

    def fill(self) -> Call:
        pieces = self._pieces()

        def call(n: int) -> Any:
            pieces[n % PIECES].fill_(FIRST, 1 + n % 100)
            return lambda: pieces[n % PIECES][FIRST]

        return call

    def masked_fill(self) -> Call:
        pieces, mask = self._pieces(), self.leaf(self.inputs.masks[0, : self.case.batch])

        def call(n: int) -> Any:
            pieces[n % PIECES].masked_fill_(mask, 1 + n % 100)
            return lambda: list(pieces[n % PIECES][mask].values())

        return call


class Ours(Handles):
    library = tensord

    def __init__(self, inputs: Inputs, store: tensord.Store, uses_torch: bool) -> None:
        super().__init__(inputs, store["data"], uses_torch)
        self.store = store

    def take_in(self, leaves: dict[str, Any]) -> Any:
        return self.store.tensordict(leaves, self.batch_size(leaves))

    @cached_property
    def buffer(self) -> Any:
        """A row's id is its place in the source, until rows are added."""
        name = f"replay {self.leaf.__name__}"
        buffer = self.store.replay_buffer(name, self.case.rows, exist_ok=True)
        if not len(buffer):
            buffer.extend(self.td)
        return buffer

    def epoch(self) -> Call:
        loader = self.store.loader(self.td, self.case.batch, shuffle=True, drop_last=True)
        batches: Iterator[Any] = chain.from_iterable(repeat(loader))

        def call(n: int) -> Any:
            batch = next(batches)
            return batch, list(batch.values())

        return call

    def sample(self) -> Call:
        buffer = self.buffer

        def call(n: int) -> Any:
            batch = buffer.sample(self.case.batch)
            return batch, list(batch.values())

        return call

    def add(self) -> Call:
        add, row = self.buffer.add, {key: leaf[0] for key, leaf in self.fresh().items()}
        return lambda n: add(row)

    def extend(self) -> Call:
        extend, rows = self.buffer.extend, self.fresh()
        return lambda n: extend(rows)


class Tensordict(Handles):
    """Its replay buffer is a ring of rows, which is the least that one can do."""

    library = torch

    def __init__(self, inputs: Inputs) -> None:
        tensors = {key: torch.from_numpy(array) for key, array in inputs.arrays.items()}
        super().__init__(inputs, tensordict.TensorDict(tensors, inputs.shape), True)

    def take_in(self, leaves: dict[str, Any]) -> Any:
        """A copy with contiguous rows, as tensord's is. A clone would stay permuted."""
        td = tensordict.TensorDict(leaves, self.batch_size(leaves))
        return td.contiguous() if self.case.layout == "permuted" else td.clone()

    def epoch(self) -> Call:
        return self.gather()

    def sample(self) -> Call:
        size = (self.case.batch,)
        return lambda n: list(self.td[torch.randint(self.case.rows, size)].values())

    def add(self) -> Call:
        return self._assign(self.inputs.indices[:, 0].tolist(), self.take_in(self.fresh())[0])

    def extend(self) -> Call:
        batch = self.case.batch
        picks = [slice(at * batch, (at + 1) * batch) for at in range(len(self.indices))]
        return self._assign(picks, self.take_in(self.fresh()))


class Numpy(Side):
    def __init__(self, inputs: Inputs) -> None:
        super().__init__(inputs, inputs.arrays[FIRST], False)
        self.arrays = [self.laid_out(array) for array in inputs.arrays.values()]

    def _take(self, rows: Any) -> list[Any]:
        if self.case.layout in ("strided", "permuted"):  # `take` would copy the whole source first
            return [array[rows] for array in self.arrays]
        return [array.take(rows, self.dim) for array in self.arrays]

    def _pieces(self, length: int | None = None) -> list[list[Any]]:
        pieces = [self.inputs.piece(number, length) for number in range(PIECES)]
        return [[array[piece] for array in self.arrays] for piece in pieces]

    def gather(self) -> Call:
        return lambda n: self._take(self.indices[n % len(self.indices)])

    epoch = gather

    def sample(self) -> Call:
        return lambda n: self._take(RANDOM.integers(0, self.case.rows, self.case.batch))

    def mask(self) -> Call:
        return lambda n: self._take(np.flatnonzero(self.inputs.masks[n % 2]))

    def gather_along(self) -> Call:
        index = np.resize(self.inputs.indices, (OTHER_SIDE, self.case.batch))
        return lambda n: [array[np.arange(OTHER_SIDE)[:, None], index] for array in self.arrays]

    def slice(self) -> Call:
        pieces = [self.inputs.piece(number) for number in range(PIECES)]
        return lambda n: [array[pieces[n % PIECES]] for array in self.arrays]

    def split(self) -> Call:
        ends = np.cumsum([len(part) for part in np.array_split(self.td, PARTS)]).tolist()
        parts = list(map(slice, [0, *ends], ends))
        return lambda n: [[array[part] for array in self.arrays] for part in parts]

    def _join(self, join: Any) -> Call:
        columns = list(
            zip(*self._pieces(-(-self.case.batch // PARTS))[: self.case.batch], strict=True)
        )
        return lambda n: [join(column, self.dim) for column in columns]

    def stack(self) -> Call:
        return self._join(np.stack)

    def cat(self) -> Call:
        return self._join(np.concatenate)

    def clone(self, order: str = "K") -> Call:
        pieces = self._pieces()
        return lambda n: [array.copy(order) for array in pieces[n % PIECES]]

    def contiguous(self) -> Call:
        return self.clone("C")

    put = contiguous

    def _assign(self, picks: list[Any], sources: Any) -> Call:
        pairs = list(zip(self.arrays, sources, strict=True))

        def call(n: int) -> Any:
            pick = picks[n % len(picks)]
            for array, source in pairs:
                array[pick] = source
            return lambda: [array[pick] for array in self.arrays]

        return call

    def assign_rows(self) -> Call:
        return self._assign(list(map(self.inputs.at, self.indices)), self.fresh().values())

    def assign_slice(self, dtype: Any = None) -> Call:
        return self._assign(list(map(self.inputs.piece, range(PIECES))), self.fresh(dtype).values())

    assign_outside = assign_slice

    def assign_converting(self) -> Call:
        return self.assign_slice(np.float64)

    def add(self) -> Call:
        row = [leaf[0] for leaf in self.fresh().values()]
        return self._assign(self.inputs.indices[:, 0].tolist(), row)

    def extend(self) -> Call:
        batch = self.case.batch
        picks = [slice(at * batch, (at + 1) * batch) for at in range(len(self.indices))]
        return self._assign(picks, self.fresh().values())

    def fill(self) -> Call:
        pieces = self._pieces()

        def call(n: int) -> Any:
            pieces[n % PIECES][0].fill(1 + n % 100)
            return lambda: pieces[n % PIECES][0]

        return call

    def masked_fill(self) -> Call:
        pieces, mask = self._pieces(), self.inputs.masks[0, : self.case.batch]

        def call(n: int) -> Any:
            for array in pieces[n % PIECES]:
                array[mask] = 1 + n % 100
            return lambda: [array[mask] for array in pieces[n % PIECES]]

        return call
