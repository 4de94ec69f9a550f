"""Parquet, read a column at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tensord._formats.columns import contents_of
from tensord._formats.contents import Group, Parts
from tensord._formats.pieces import PIECE_BYTES
from tensord._libraries import need

RUN_BYTES = PIECE_BYTES // 4  # decoding takes several times the size of the result


@contextmanager
def read(path: str) -> Iterator[Group]:
    pa, parquet = need("pyarrow", "arrow"), need("pyarrow.parquet", "arrow")
    # By default a whole row group is buffered, and that may be the whole file.
    options = {"pre_buffer": False, "buffer_size": RUN_BYTES, "page_checksum_verification": True}
    with pa.OSFile(path) as source, parquet.ParquetFile(source, **options) as file:
        schema = file.schema_arrow

        def runs(parts: Parts, row_bytes: int | None) -> Iterator[Any]:
            depth, kind = 1, schema.field(parts[0]).type
            while pa.types.is_struct(kind):  # as far as a dotted name can narrow what is read
                depth, kind = depth + 1, kind.field(parts[depth]).type
            rows = 1 if row_bytes is None else RUN_BYTES // max(row_bytes, 8) + 1
            name = ".".join(parts[:depth])
            for batch in file.iter_batches(rows, columns=[name], use_threads=False):
                yield batch.column(parts[0])

        yield contents_of(schema, file.metadata.num_rows, runs)
