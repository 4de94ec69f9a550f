"""A TensorDict's keys, as a set."""

from collections.abc import Iterable, Iterator, Set
from typing import Any

from tensord._native import Handle

Key = str | tuple[Any, ...]


def key_tuple(keys: Iterable[Key] | None) -> tuple[Key, ...] | None:
    """A lone string is one key, not its letters."""
    return None if keys is None else (keys,) if isinstance(keys, str) else tuple(keys)


class KeysView(Set[Key]):
    """The keys of a TensorDict as they are now. `in` takes constant time."""

    __slots__ = ("_include_nested", "_leaves_only", "_td")

    def __init__(self, td: Handle, include_nested: bool, leaves_only: bool) -> None:
        self._td = td
        self._include_nested = include_nested
        self._leaves_only = leaves_only

    @classmethod
    def _from_iterable(cls, keys: Iterable[Any]) -> set[Any]:
        return set(keys)

    def __iter__(self) -> Iterator[Key]:
        return iter(self._td._keys(self._include_nested, self._leaves_only))

    def __len__(self) -> int:
        return len(self._td._keys(self._include_nested, self._leaves_only))

    def __contains__(self, key: object) -> bool:
        if isinstance(key, tuple) and len(key) > 1 and not self._include_nested:
            return False
        return key in self._td and not (self._leaves_only and self._td._describe(key).dtype is None)

    def __repr__(self) -> str:
        return f"KeysView({list(self)})"
