"""Bounds on waiting."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from tensord import _native
from tensord._errors import BadValue

T = TypeVar("T")


def native_timeout(seconds: float | None) -> float:
    if seconds is not None and not seconds >= 0:
        raise BadValue(f"a timeout cannot be {seconds}")
    return -1 if seconds is None else seconds


def current_timeout() -> float | None:
    seconds = _native.set_timeout(-1)
    _native.set_timeout(seconds)
    return seconds if seconds >= 0 else None


@contextmanager
def timeout(seconds: float) -> Iterator[None]:
    """Bounds each of this thread's waits, also in indexing and other calls without `timeout=`."""
    before = _native.set_timeout(native_timeout(seconds))
    try:
        yield
    finally:
        _native.set_timeout(before)


def within(seconds: float | None, call: Callable[..., T], *arguments: Any) -> T:
    if seconds is None:
        return call(*arguments)
    before = _native.set_timeout(native_timeout(seconds))
    try:
        return call(*arguments)
    finally:
        _native.set_timeout(before)
