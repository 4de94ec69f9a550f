"""Joining TensorDicts. At least one part must be a handle; the others are copied in."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from tensord import _native

if TYPE_CHECKING:
    from tensord._tensordict import TensorDict

_STACK, _CAT, _LAZY_STACK, _MAYBE_DENSE_STACK = range(4)


def stack(input: Iterable[Any], dim: int = 0) -> "TensorDict":
    """A private copy of the parts along a new batch dimension. Lazy stacks in them stay lazy."""
    return _native.join(_STACK, tuple(input), dim)


def cat(input: Iterable[Any], dim: int = 0) -> "TensorDict":
    """A private copy of the parts along one of their batch dimensions."""
    return _native.join(_CAT, tuple(input), dim)


def lazy_stack(input: Iterable[Any], dim: int = 0) -> "TensorDict":
    """Stacks without copying. The parts may differ in keys, and in shapes beyond the batch size."""
    return _native.join(_LAZY_STACK, tuple(input), dim)


def maybe_dense_stack(input: Iterable[Any], dim: int = 0) -> "TensorDict":
    """Stacks densely each level that allows it, and the others lazily."""
    return _native.join(_MAYBE_DENSE_STACK, tuple(input), dim)


def dense_stack_tds(td_list: Any, dim: int | None = None) -> "TensorDict":
    """Stacks a list, or a lazy stack's members, densely even if they contain lazy stacks."""
    if isinstance(td_list, _native.Handle):
        own_dim = td_list._describe(None).stack_dim
        return stack(td_list._unbind(own_dim), own_dim if dim is None else dim)
    return stack(td_list, dim or 0)
