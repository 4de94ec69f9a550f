"""Arrow's columns as leaves: a struct nests, and a list of one length adds a dimension."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tensord._errors import BadFile
from tensord._formats.contents import Array, Entry, Foreign, Group, NDArray, Parts, Shape, refusal
from tensord._libraries import need

# Gives the top-level column that has a key, in runs of rows. It is told a row's size, if known.
Reader = Callable[[Parts, int | None], Iterator[Any]]


def _is_list(types: Any, kind: Any) -> bool:
    return any(
        is_a(kind) for is_a in (types.is_list, types.is_large_list, types.is_fixed_size_list)
    )


def _values(column: Any, parts: Parts) -> tuple[Any, Shape]:
    """The numbers under a key, flat, and the lengths of the lists that they were in."""
    pa = need("pyarrow", "arrow")
    fields, sizes = list(parts[1:]), []
    while True:
        if column.null_count:
            raise refusal(parts, "nulls")
        if isinstance(column.type, pa.BaseExtensionType):
            column = column.storage
        elif pa.types.is_dictionary(column.type):
            column = column.dictionary_decode()
        elif pa.types.is_struct(column.type):
            column = column.field(fields.pop(0))
        elif pa.types.is_fixed_size_list(column.type):
            sizes.append(column.type.list_size)
            column = column.flatten()
        elif _is_list(pa.types, column.type):
            lengths = np.diff(column.offsets.to_numpy()) if len(column) else np.zeros(1)
            if lengths.min() != lengths.max():
                raise refusal(parts, "ragged lists")
            sizes.append(int(lengths[0]))
            column = column.flatten()
        else:
            return column, tuple(sizes)


class _Leaf:
    """Where the schema lacks a list's length, the first row gives it once the key is chosen."""

    def __init__(self, reader: Reader, parts: Parts, rows: int, dims: list[Shape | None]) -> None:
        self._reader, self._parts, self._rows, self._dims = reader, parts, rows, dims

    def shape(self) -> Shape:
        sizes = tuple(math.prod(dim or (0,)) for dim in self._dims)
        if None in self._dims and self._rows:
            first = next(run for run in self._reader(self._parts, None) if len(run))
            sizes = _values(first[:1], self._parts)[1]
        self._sizes = sizes
        known = (dim or (size,) for dim, size in zip(self._dims, sizes, strict=True))
        shape = (self._rows, *(size for dim in known for size in dim))
        if self._rows and not math.prod(sizes):  # nothing will be filled, so check it now
            list(self.fill(np.empty(shape)))
        return shape

    def fill(self, target: NDArray) -> Iterator[int]:
        at = 0
        for run in filter(len, self._reader(self._parts, target[:1].nbytes)):
            values, sizes = _values(run, self._parts)
            if sizes != self._sizes:
                raise refusal(self._parts, "ragged lists")
            rows = target[at : at + len(run)]
            rows[...] = values.to_numpy(zero_copy_only=False).reshape(rows.shape)
            at += len(run)
            yield rows.nbytes
        if at != len(target):
            raise BadFile(f"it has {at} rows instead of {len(target)}")


def contents_of(schema: Any, rows: int, reader: Reader) -> Group:
    pa = need("pyarrow", "arrow")

    def group(fields: Any, parts: Parts, dims: list[Shape | None]) -> Group:
        result = Group()
        for field in fields:
            result.add((field.name,), entry(field.type, (*parts, field.name), dims))
        return result

    def entry(kind: Any, parts: Parts, dims: list[Shape | None]) -> Entry:
        if isinstance(kind, pa.FixedShapeTensorType):
            if kind.permutation and kind.permutation != sorted(kind.permutation):
                return Foreign("tensors with permuted dimensions")
            return entry(kind.value_type, parts, [*dims, tuple(kind.shape) or (1,)])
        if isinstance(kind, pa.BaseExtensionType):
            return Foreign(f"the type {kind}")
        if pa.types.is_dictionary(kind):
            return entry(kind.value_type, parts, dims)
        if pa.types.is_struct(kind):
            return group(kind, parts, dims)
        if _is_list(pa.types, kind):
            size = (kind.list_size,) if pa.types.is_fixed_size_list(kind) else None
            return entry(kind.value_type, parts, [*dims, size])
        if pa.types.is_boolean(kind):
            dtype = "bool"
        elif pa.types.is_floating(kind):
            dtype = f"float{kind.bit_width}"
        elif pa.types.is_integer(kind):
            dtype = str(kind)
        else:
            return Foreign(f"the type {kind}")
        leaf = _Leaf(reader, parts, rows, dims)
        return Array(dtype, leaf.shape, leaf.fill)

    whole = group(schema, (), [])
    whole.batch_size = (rows,)
    return whole
