"""Arrow's IPC streams."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tensord._errors import BadFile
from tensord._formats.advice import option
from tensord._formats.arrow import read_batches
from tensord._formats.contents import Group

END = b"\xff\xff\xff\xff\0\0\0\0"


def _open_stream(pa: Any, source: Any, options: Any) -> tuple[Any, Iterator[Any]]:
    advice = f"if it is an Arrow file and no stream, pass {option('format', 'arrow')}"
    try:
        reader = pa.ipc.open_stream(source, options=options)
    except (pa.ArrowInvalid, OSError) as error:
        raise BadFile(f"{error}; {advice}") from error
    if source[-len(END) :].to_pybytes() != END:  # pyarrow accepts a cut between two batches
        raise BadFile(f"it is cut short, or its writer was not closed; {advice}")
    return reader.schema, iter(reader)


@contextmanager
def read(path: str) -> Iterator[Group]:
    with read_batches(path, _open_stream) as whole:
        yield whole
