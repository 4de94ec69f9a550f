"""Arrow's IPC files, also called Feather."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from tensord._errors import BadFile
from tensord._formats.advice import option
from tensord._formats.columns import contents_of
from tensord._formats.contents import Group, Parts
from tensord._formats.pieces import PIECE_BYTES
from tensord._libraries import need

# From pyarrow, a source and options to the schema and the record batches.
Opener = Callable[[Any, Any, Any], tuple[Any, Iterator[Any]]]


@contextmanager
def read_batches(path: str, opener: Opener) -> Iterator[Group]:
    pa = need("pyarrow", "arrow")
    with pa.memory_map(path) as file:
        mapped = file.read_buffer()
        schema, _ = opener(pa, mapped, None)

        def batches(field: int) -> Iterator[Any]:
            options = pa.ipc.IpcReadOptions(included_fields=[field], use_threads=False)
            return opener(pa, mapped, options)[1]

        def runs(parts: Parts, row_bytes: int | None) -> Iterator[Any]:
            rows = PIECE_BYTES // max(row_bytes or 0, 8) + 1
            for batch in batches(schema.get_field_index(parts[0])):
                column = batch.column(0)
                column.validate(full=True)  # or damaged offsets would be followed
                yield from (column[at : at + rows] for at in range(0, len(column), rows))

        count = sum(map(len, batches(0))) if len(schema) else 0
        yield contents_of(schema, count, runs)


def _open_file(pa: Any, source: Any, options: Any) -> tuple[Any, Iterator[Any]]:
    try:
        reader = pa.ipc.open_file(source, options=options)
    except pa.ArrowInvalid as error:
        raise BadFile(
            f"{error}; if it is an Arrow stream, as Hugging Face's data-*.arrow are, "
            f"pass {option('format', 'arrows')}"
        ) from error
    return reader.schema, map(reader.get_batch, range(reader.num_record_batches))


def read(path: str) -> AbstractContextManager[Group]:
    return read_batches(path, _open_file)
