"""Arrow's IPC streams."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tensord._errors import BadFile
from tensord._formats.arrow import read_batches
from tensord._formats.contents import Group

END = b"\xff\xff\xff\xff\0\0\0\0"


def _open_stream(pa: Any, source: Any, options: Any) -> tuple[Any, Iterator[Any]]:
    reader = pa.ipc.open_stream(source, options=options)
    if source[-len(END) :].to_pybytes() != END:  # pyarrow accepts a cut between two batches
        raise BadFile("it is cut short, or its writer was not closed")
    return reader.schema, iter(reader)


@contextmanager
def read(path: str) -> Iterator[Group]:
    with read_batches(path, _open_stream) as whole:
        yield whole
