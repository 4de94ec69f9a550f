"""The formats' libraries, each imported when it is first needed."""

import importlib
from typing import Any

from tensord._errors import Error


class MissingLibrary(Error, ImportError):
    """A format's library is not installed."""


def need(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingLibrary(
            f"this format needs {module.partition('.')[0]} ({error}): "
            f"pip install 'tensord[{extra}]'"
        ) from error
