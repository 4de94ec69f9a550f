"""Saving and loading: snapshots go to libtensord, and other formats to their own libraries."""

import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from tensord import _formats
from tensord._devices import device_number
from tensord._errors import BadKey
from tensord._keys import Key, key_tuple
from tensord._waiting import within

if TYPE_CHECKING:
    from tensord._store import Store

Path = str | os.PathLike[str]


def save(
    store: "Store",
    name: Any,
    path: Path,
    format: str | None = None,
    *,
    timeout: float | None = None,
) -> None:
    """Writes what has the name, or a handle. The old file is replaced atomically.

    The format is `format`, else that of the extension. What it cannot hold is refused.
    """
    path = os.fsdecode(path)
    format = _formats.choose(path, format)
    data = within(timeout, store.__getitem__, name) if isinstance(name, str) else name
    if format == _formats.SNAPSHOT:
        within(timeout, store._save, data, os.fsencode(path))
    else:
        within(timeout, _formats.save, data, path, format)


def load(
    store: "Store",
    name: str | None,
    path: Path,
    format: str | None = None,
    *,
    batch_size: int | Sequence[int] | None = None,
    keys: Iterable[Key] | None = None,
    device: Any = None,
    progress: bool = True,
    timeout: float | None = None,
) -> Any:
    """Replaces `name` once the whole file has been read, and returns it. None leaves it unnamed.

    The format is `format`, else that of the extension. With `keys`, only those are read.
    """
    path = os.fsdecode(path)
    format = _formats.choose_to_load(path, format)
    options = batch_size, key_tuple(keys), device_number(device)
    if format == _formats.SNAPSHOT:
        return within(timeout, store._load, name, os.fsencode(path), *options)
    td = within(timeout, _formats.load, store, path, format, *options, progress)
    if name is None:
        return td
    within(timeout, store.__setitem__, name, td)
    try:
        return within(timeout, store.__getitem__, name)
    except BadKey:  # another client has deleted it already
        return td
