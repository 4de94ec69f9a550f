"""Saving and loading."""

import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from tensord._devices import device_number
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
    """Writes what has the name, or a handle, as it is now. The old file is replaced atomically."""
    data = store[name] if isinstance(name, str) else name
    within(timeout, store._save, data, os.fsencode(path))


def load(
    store: "Store",
    name: str | None,
    path: Path,
    format: str | None = None,
    *,
    batch_size: int | Sequence[int] | None = None,
    keys: Iterable[Key] | None = None,
    device: Any = None,
    timeout: float | None = None,
) -> Any:
    """Replaces `name` once the whole file has been read, and returns it. None leaves it unnamed."""
    options = batch_size, key_tuple(keys), device_number(device)
    return within(timeout, store._load, name, os.fsencode(path), *options)
