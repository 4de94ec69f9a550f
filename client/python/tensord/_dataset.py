"""Reads a map-style dataset straight into a store's memory."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tensord._checks import integer
from tensord._errors import BadType, BadValue
from tensord._progress import Progress
from tensord._seeding import generators_kept, seed_all
from tensord._tensordict import TensorDict
from tensord._workers import Workers

if TYPE_CHECKING:
    from tensord._store import Store

# A piece of work. The dataset's length alone decides it, since each piece is seeded on its own.
MOST_ROWS, FEWEST_PIECES = 256, 256
_NOTE = "in item {} of the dataset"


def _entries(item: Any, keys: Sequence[str] | None) -> Any:
    if isinstance(item, Mapping) or hasattr(item, "batch_size"):
        if keys is not None:
            raise BadValue("keys= names the parts of a tuple, and these items have their own")
        return item
    parts = item if isinstance(item, (tuple, list)) else (item,)
    names = keys or getattr(item, "_fields", None) or [str(at) for at in range(len(parts))]
    if len(names) != len(parts):
        raise BadValue(f"{len(names)} keys for an item of {len(parts)} parts")
    return {name: _nested(part) for name, part in zip(names, parts, strict=True)}


def _nested(part: Any) -> Any:
    """A tuple of arrays, such as two views of an image, keeps each dtype under its own key."""
    has_arrays = isinstance(part, tuple) and any(not isinstance(x, (int, float)) for x in part)
    return _entries(part, None) if has_arrays else part


@dataclass
class Reading:
    dataset: Any
    keys: Sequence[str] | None
    seed: int
    target: TensorDict

    def __call__(self, bounds: Any) -> None:
        first, end = map(int, bounds)
        seed_all([self.seed, first])
        for at in range(first, end):
            try:
                self.target._write_row(at, _entries(self.dataset[at], self.keys))
            except Exception as error:
                error.add_note(_NOTE.format(at))
                raise


def _read(reading: Reading, num_workers: int, context: Any, timeout: float | None) -> Iterator[int]:
    """Yields the number of rows that are in."""
    length = len(reading.target)
    size = min(MOST_ROWS, length // FEWEST_PIECES + 1)
    pieces = [(first, min(first + size, length)) for first in range(0, length, size)]
    if not num_workers:
        for piece in pieces:
            reading(piece)
            yield piece[1]
        return
    with closing(Workers(reading.target.store, num_workers, reading, context)) as workers:
        lead = 8 * num_workers
        for serial in range(-lead, len(pieces)):
            if serial + lead < len(pieces):
                workers.order(serial + lead, pieces[serial + lead])
            if serial >= 0:
                workers.result(serial, timeout)
                yield pieces[serial][1]


def from_dataset(
    store: "Store",
    dataset: Any,
    num_workers: int = 0,
    *,
    keys: Sequence[str] | None = None,
    seed: int = 0,
    progress: bool = True,
    timeout: float | None = None,
    multiprocessing_context: Any = None,
) -> TensorDict:
    """Unnamed rows, one for each `dataset[i]`. The first fixes keys, shapes and dtypes.

    The parts of a tuple are named by `keys`, else "0", "1" and so on.
    """
    num_workers, seed = integer("num_workers", num_workers, 0), integer("seed", seed) % 2**64
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise BadType(f"a {type(dataset).__name__} is no map-style dataset; use a queue to stream")
    length = len(dataset)
    if not length:
        raise BadValue("the dataset is empty, so its keys and shapes are not known")
    keys = [keys] if isinstance(keys, str) else keys
    if keys and len(set(keys)) < len(keys):
        raise BadValue(f"keys={keys} has a name twice")
    bar = Progress("tensord: reading", length, "rows") if progress else None
    with generators_kept():
        seed_all([seed, 0])
        try:
            first = _entries(dataset[0], keys)
        except Exception as error:
            error.add_note(_NOTE.format(0))
            raise
        target = store.zeros(first, [length], "cpu", timeout=timeout)
        reading = Reading(dataset, keys, seed, target)
        for done in _read(reading, num_workers, multiprocessing_context, timeout):
            if bar:
                bar.show(done)
    return target
