"""Optional libraries, and what to install when one is missing."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tensord._errors import Error


class MissingLibrary(Error, ModuleNotFoundError):
    """An optional library is not installed."""


@contextmanager
def needing(user: str, library: str, extra: str) -> Iterator[None]:
    """Around the imports of `library`, which the package's `extra` installs."""
    try:
        yield
    except ImportError as error:
        advice = f"{user} needs {library} ({error}): pip install 'tensord[{extra}]'"
        raise MissingLibrary(advice, name=error.name) from error


def need(module: str, extra: str) -> Any:
    """Imports a file format's library."""
    with needing("this format", module.partition(".")[0], extra):
        return importlib.import_module(module)
