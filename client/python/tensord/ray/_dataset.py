"""Reads a Ray Dataset into the stores, a shard on each node."""

import uuid
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import ray

from tensord._errors import BadType, BadValue, Error
from tensord._formats.contents import Parts, named
from tensord._moving import Schema, check_schemas, schema_of
from tensord._store import Store
from tensord._tensordict import TensorDict
from tensord.ray import _cluster


def _arrays(column: Any, parts: Parts) -> Any:
    """Ray gives a struct or a list as one Python object for each row."""
    if column.dtype != object:
        return column
    if isinstance(column[0], dict) and all(isinstance(row, dict) for row in column):
        return {
            key: _arrays(np.fromiter((row[key] for row in column), object), (*parts, key))
            for key in column[0]
        }
    with suppress(ValueError):
        array = np.array([row.tolist() if _is_nested(row) else row for row in column])
        if array.dtype.kind in "biufc":
            return array
    raise BadType(
        f"{named(parts)} holds strings, nulls, ragged rows or other objects, which cannot be "
        "stored; leave it out with keys="
    )


def _is_nested(row: Any) -> bool:
    return isinstance(row, np.ndarray) and row.dtype == object


def _load(name: str, shard: Any, length: int) -> Schema:
    """Runs as a task on the shard's node, one block at a time."""
    store, at = _cluster.store(), 0
    rows: TensorDict | None = None
    for block in shard.iter_batches(batch_size=None, batch_format="numpy"):
        if not (count := len(next(iter(block.values()), ()))):
            continue
        piece = store.tensordict({key: _arrays(c, (key,)) for key, c in block.items()}, [count])
        rows = store.zeros(piece[0], [length]) if rows is None else rows
        schemas = {"at first": schema_of(rows), "later on": schema_of(piece)}
        check_schemas("the dataset's blocks", schemas)
        rows[at : at + count] = piece
        at += count
    assert rows is not None
    store[name] = rows
    return schema_of(rows)


def _settle(store: Store, draft: str, name: str | None) -> None:
    if draft in store:
        if name is not None:
            store[name] = store[draft]
        del store[draft]


def from_dataset(
    name: str,
    dataset: Any,
    *,
    keys: Iterable[str] | None = None,
    nodes: Iterable[str] | None = None,
) -> dict[str, int]:
    """Gives each node's store an equal run of the rows under `name`, and returns their lengths."""
    chosen = _cluster.chosen_nodes(nodes)
    if not hasattr(dataset, "split_at_indices"):
        raise BadType(f"a {type(dataset).__name__} is no Ray Dataset")
    name in _cluster.store()  # noqa: B015, which refuses a bad name before the work
    if keys is not None:
        dataset = dataset.select_columns([keys] if isinstance(keys, str) else list(keys))
    dataset = dataset.materialize()
    if (total := dataset.count()) < len(chosen):
        raise BadValue(f"{total} rows cannot give each of {len(chosen)} nodes a shard")
    ends = [total * at // len(chosen) for at in range(len(chosen) + 1)]
    lengths = dict(zip(chosen, np.diff(ends).tolist(), strict=True))
    shards = dataset.split_at_indices(ends[1:-1]) if len(chosen) > 1 else [dataset]

    draft, final = f"loading {uuid.uuid4().hex}", None  # a failure leaves `name` as it was
    load = ray.remote(max_retries=0)(_load)
    loads = {
        node: load.options(**_cluster.pinned_to(node)).remote(draft, shard, lengths[node])
        for node, shard in zip(chosen, shards, strict=True)
    }
    try:
        ray.wait(list(loads.values()), num_returns=len(loads))
        schemas = {
            f"on {_cluster.describe(node)}": _cluster.answer(node, loaded)
            for node, loaded in loads.items()
        }
        check_schemas(f"the shards of {name!r}", schemas)
        final = name
    finally:
        settled = {n: _cluster.keeper_of(n).run.remote(_settle, draft, final) for n in chosen}
        for node, order in settled.items():
            with suppress(*(() if final else (Error,))):
                _cluster.answer(node, order)
    return lengths
