"""Options in error messages, spelled for Python or for tensorctl."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from tensord._keys import Key

KEYS_SHOWN = 20
_is_command_line = ContextVar("is_command_line", default=False)


@contextmanager
def for_command_line() -> Iterator[None]:
    token = _is_command_line.set(True)
    try:
        yield
    finally:
        _is_command_line.reset(token)


def option(name: str, value: str = "") -> str:
    if _is_command_line.get():
        return f"--{name} {value}".rstrip()
    return f'{name}="{value}"' if value else f"{name}="


def keys_option(keys: Sequence[Key]) -> str:
    shown, more = keys[:KEYS_SHOWN], ["..."] if len(keys) > KEYS_SHOWN else []
    if not _is_command_line.get():
        return f"keys=[{', '.join([*map(repr, shown), *more])}]"
    paths = (key if isinstance(key, str) else "/".join(map(str, key)) for key in shown)
    return " ".join([*(f"--keys={shlex.quote(path)}" for path in paths), *more])
