"""Reads a Ray Dataset into the stores, a shard on each node."""

import uuid
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import ray

from tensord._errors import BadType, BadValue, Error
from tensord._formats.contents import Parts, Shape, refusal
from tensord._libraries import need
from tensord._moving import Schema, check_schemas, schema_of
from tensord._store import Store
from tensord._tensordict import TensorDict
from tensord.ray import _cluster


def _stacked(rows: Any, parts: Parts, shape: Shape) -> Any:
    """What Arrow has no type for, such as a dict of arrays, Ray keeps as an object in each row."""
    if rows.dtype == object and len(rows) and isinstance(rows[0], dict):
        if not all(isinstance(row, dict) and row.keys() == rows[0].keys() for row in rows):
            raise refusal(parts, "rows with different keys")
        return {
            key: _stacked(np.fromiter((row[key] for row in rows), object), (*parts, key), shape)
            for key in rows[0]
        }
    with suppress(ValueError):
        array = np.array(list(rows)) if rows.dtype == object else rows
        if array.dtype.kind in "biufc":
            return array.reshape(shape + array.shape[1:])
    raise refusal(parts, "strings, ragged rows or other objects")


def _arrays(column: Any, parts: Parts, shape: Shape) -> Any:
    """Ray's own conversion would turn integers beside a null into floats, and widen a struct's."""
    pa, kind = need("pyarrow", "ray"), column.type
    if column.null_count and not pa.types.is_floating(kind):  # pandas has no null but NaN
        raise refusal(parts, "nulls")
    if pa.types.is_struct(kind):
        fields = zip(kind.names, column.flatten(), strict=True)
        return {key: _arrays(field, (*parts, key), shape) for key, field in fields}
    if pa.types.is_dictionary(kind):
        return _arrays(column.dictionary_decode(), parts, shape)
    if isinstance(column, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        sizes = column.value_lengths().unique().to_pylist() or [0]
        if len(sizes) > 1:
            raise refusal(parts, "ragged rows")
        return _arrays(column.flatten(), parts, (*shape, *sizes))
    if isinstance(kind, pa.FixedShapeTensorType):
        if kind.permutation and kind.permutation != sorted(kind.permutation):
            raise refusal(parts, "tensors with permuted dimensions")
        return _arrays(column.storage.flatten(), parts, (*shape, *kind.shape))
    return _stacked(column.to_numpy(zero_copy_only=False), parts, shape)


def _load(name: str, shard: Any, length: int) -> Schema:
    """Runs as a task on the shard's node, one block at a time."""
    store, at = _cluster.store(), 0
    rows: TensorDict | None = None
    tables = shard.iter_batches(batch_size=None, batch_format="pyarrow")
    for block in (block for table in tables for block in table.to_batches() if len(block)):
        count = len(block)
        piece = store.tensordict(_arrays(block.to_struct_array(), (), (count,)), [count])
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
