"""tensordict's names and arguments for the operations of libtensord."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, Self, TypeVar

from tensord import _interop, _join, _native, _repr
from tensord._arrays import TORCH, batch_mask
from tensord._devices import ANY, device_name, device_number
from tensord._errors import BadType, BadValue, Mismatch
from tensord._keys import Key, KeysView

T = TypeVar("T")
_MISSING: Any = object()


def _listed(sizes: tuple[Any, ...], keyword: Any) -> Any:
    """Takes `f(2, 3)`, `f((2, 3))` and `f(size=(2, 3))` alike."""
    if keyword is not None:
        return keyword
    return sizes[0] if len(sizes) == 1 else sizes


def _is_number(value: Any) -> bool:
    return hasattr(value, "__index__") and not getattr(value, "ndim", 0)


class TensorDict(_native.Handle):
    """Nested arrays that share their leading dimensions, in a store's memory.

    Handles come from a store: `store.put`, `store.tensordict`, `store[name]`.
    """

    __slots__ = ("__weakref__",)

    def __new__(cls, *arguments: Any, **keywords: Any) -> NoReturn:
        raise BadType("a TensorDict lives in a store: use store.tensordict(data, batch_size)")

    @property
    def batch_dims(self) -> int:
        return len(self.batch_size)

    ndim = batch_dims

    @property
    def device(self) -> Any:
        """The device that all leaves are on, or None."""
        name = device_name(self._describe(None).device)
        return sys.modules["torch"].device(name) if name and self._framework == TORCH else name

    def numel(self) -> int:
        return math.prod(self.batch_size)

    def __iter__(self) -> Iterator["TensorDict"]:
        if not self.batch_size:
            raise BadType("iteration over a TensorDict with no batch dimensions; use keys()")
        return map(self.__getitem__, range(len(self)))

    def __getitems__(self, rows: Any) -> Any:
        """Lets torch's DataLoader fetch a batch in one request."""
        return self[rows]

    def __bool__(self) -> bool:
        raise Mismatch("a TensorDict has no truth value; compare with None, or use len()")

    def __repr__(self) -> str:
        return _repr.describe(self)

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise BadType(
            "a handle refers to a daemon's memory, so a pickle of it would not hold the data: "
            "use store.save(td, path), or save td.as_tensordict() or td.to_dict() instead. "
            "multiprocessing does pass handles"
        )

    # Keys

    def get(self, key: Key, default: Any = None) -> Any:
        return self._get(key, default)

    def set(self, key: Key, item: Any, inplace: bool = False) -> Self:
        """Shares an array that is in the store and copies in any other.

        With `inplace`, an entry that exists keeps its memory.
        """
        if inplace and key in self:
            try:
                self._write(key, item)
            except KeyError:  # a nested TensorDict gains the keys that it lacks
                self[key].update(item, inplace=True)
        elif type(key) is str:
            self[key] = item
        else:  # which a subscript might take for an index
            self._update(key, item)
        return self

    def set_(self, key: Key, item: Any) -> Self:
        """Writes into an entry that exists."""
        self._write(key, item)
        return self

    def setdefault(self, key: Key, default: Any, inplace: bool = False) -> Any:
        if key not in self:
            self._set_default(key, default)
        return self[key]

    def del_(self, key: Key) -> Self:
        del self[key]
        return self

    def pop(self, key: Key, default: Any = _MISSING) -> Any:
        if key not in self and default is not _MISSING:
            return default
        value = self[key]
        del self[key]
        return value

    def rename_key_(self, old_key: Key, new_key: Key, safe: bool = False) -> Self:
        self._rename(old_key, new_key, safe)
        return self

    def update(self, input_dict_or_td: Any, clone: bool = False, inplace: bool = False) -> Self:
        """Sets each entry, level by level. With `inplace`, entries that exist keep their memory."""
        if inplace:
            self[()] = input_dict_or_td
        else:
            source = self.store.tensordict(input_dict_or_td) if clone else input_dict_or_td
            self._update(..., source)
        return self

    def update_(self, input_dict_or_td: Any, clone: bool = False) -> Self:
        """Writes into entries that exist."""
        self._write(..., input_dict_or_td)
        return self

    def keys(self, include_nested: bool = False, leaves_only: bool = False) -> KeysView:
        return KeysView(self, include_nested, leaves_only)

    def values(self, include_nested: bool = False, leaves_only: bool = False) -> list[Any]:
        return self._values(include_nested, leaves_only)

    def items(
        self, include_nested: bool = False, leaves_only: bool = False
    ) -> list[tuple[Any, Any]]:
        return self._items(include_nested, leaves_only)

    def _maybe_in_place(self, result: "TensorDict", inplace: bool) -> "TensorDict":
        if not inplace:
            return result
        self._replace(result)
        return self

    def select(self, *keys: Key, inplace: bool = False, strict: bool = True) -> "TensorDict":
        return self._maybe_in_place(self._select(keys, bool(strict)), inplace)

    def exclude(self, *keys: Key, inplace: bool = False) -> "TensorDict":
        return self._maybe_in_place(self._select(keys, None), inplace)

    def flatten_keys(self, separator: str = ".", inplace: bool = False) -> "TensorDict":
        return self._maybe_in_place(self._flatten_keys(separator), inplace)

    def unflatten_keys(self, separator: str = ".", inplace: bool = False) -> "TensorDict":
        return self._maybe_in_place(self._unflatten_keys(separator), inplace)

    # Index

    def gather(self, dim: int, index: Any) -> "TensorDict":
        return self._gather(dim, index)

    def masked_select(self, mask: Any) -> "TensorDict":
        result: TensorDict = self[batch_mask(mask, self)]
        return result

    def masked_fill_(self, mask: Any, value: Any) -> Self:
        self[batch_mask(mask, self)] = value
        return self

    def fill_(self, key: Key, value: Any) -> Self:
        self._fill(key, value)
        return self

    def zero_(self) -> Self:
        self[()] = 0
        return self

    # Shape

    def reshape(self, *sizes: Any, shape: Sequence[int] | None = None) -> "TensorDict":
        return self._reshape(_listed(sizes, shape))

    def view(self, *shape: Any, size: Sequence[int] | None = None) -> "TensorDict":
        return self._view(_listed(shape, size))

    def expand(self, *sizes: Any, shape: Sequence[int] | None = None) -> "TensorDict":
        return self._expand(_listed(sizes, shape))

    def permute(self, *order: Any, dims: Sequence[int] | None = None) -> "TensorDict":
        return self._permute(_listed(order, dims))

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> "TensorDict":
        return self._flatten(start_dim, end_dim)

    def unflatten(self, dim: int, unflattened_size: Sequence[int]) -> "TensorDict":
        return self._unflatten(dim, unflattened_size)

    def squeeze(self, dim: int | None = None) -> "TensorDict":
        return self._squeeze(() if dim is None else dim)

    def unsqueeze(self, dim: int) -> "TensorDict":
        return self._unsqueeze(dim)

    def transpose(self, dim0: int, dim1: int) -> "TensorDict":
        return self._transpose(dim0, dim1)

    def auto_batch_size_(self, batch_dims: int | None = None) -> Self:
        """Takes the longest batch size, of at most `batch_dims`, that the entries allow."""
        self._auto_batch_size(32 if batch_dims is None else batch_dims)
        return self

    # Split

    def split(self, split_size: Any, dim: int = 0) -> tuple["TensorDict", ...]:
        if _is_number(split_size):
            return self._split(split_size, dim)
        return self._split_with_sizes(split_size, dim)

    def chunk(self, chunks: int, dim: int = 0) -> tuple["TensorDict", ...]:
        """As in torch, this may give fewer than `chunks` parts. `tensor_split` never does."""
        return self._chunk(chunks, dim)

    def tensor_split(self, indices_or_sections: Any, dim: int = 0) -> tuple["TensorDict", ...]:
        if _is_number(indices_or_sections):
            return self._tensor_split(indices_or_sections, dim)
        return self._tensor_split_at(indices_or_sections, dim)

    def unbind(self, dim: int = 0) -> tuple["TensorDict", ...]:
        return self._unbind(dim)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        joins: dict[str, Callable[..., Any]] = {
            "stack": _join.stack,
            "cat": _join.cat,
            "concat": _join.cat,
        }
        if func.__name__ not in joins:
            return NotImplemented
        keywords = dict(kwargs or {})
        if keywords.pop("out", None) is not None:
            raise BadValue("out= is not supported; assign the result with out[...] = result")
        if "tensors" in keywords:
            keywords["input"] = keywords.pop("tensors")
        return joins[func.__name__](*args, **keywords)

    # Copy

    def clone(self, recurse: bool = True) -> "TensorDict":
        """A private copy; without `recurse`, a new key tree on the same leaves."""
        return self._clone() if recurse else self._select((), None)

    def __copy__(self) -> "TensorDict":
        return self.clone(False)

    def __deepcopy__(self, memo: object) -> "TensorDict":
        return self._clone()

    def contiguous(self) -> "TensorDict":
        """Copies the leaves that are not contiguous, and makes lazy stacks dense."""
        return self._contiguous()

    def to(self, device: Any, *, non_blocking: bool = False, copy: bool = False) -> "TensorDict":
        """Copies the leaves that are not on `device`, or with `copy` all of them."""
        number = device_number(device)
        if copy:
            return self.store._put(self, None, number)
        return self if number in (ANY, self._describe(None).device) else self._to(number)

    def pin_memory(self, device: Any = "cuda") -> "TensorDict":
        """Pins the host leaves in place. Read-only and very small ones are copied first."""
        return self._pin_memory(device_number(device))

    def cpu(self) -> "TensorDict":
        return self.to("cpu")

    def cuda(self, device: Any = None) -> "TensorDict":
        return self.to("cuda" if device is None else device)

    # Leave

    def to_dict(self) -> dict[str, Any]:
        """Nested dicts of the same arrays. A lazy stack's leaves are stacked."""
        return {
            key: value.to_dict() if isinstance(value, TensorDict) else value
            for key, value in self._items()
        }

    def as_tensordict(self) -> Any:
        """A `tensordict.TensorDict` over the same memory, with a key tree of its own."""
        return _interop.as_tensordict(self)

    def as_tensorclass(self, cls: type[T]) -> T:
        """An instance of a TensorClass over the same memory."""
        instance: T = _interop.as_tensorclass(self.as_tensordict(), cls)
        return instance


class LazyStackedTensorDict(TensorDict):
    """TensorDicts stacked without a copy. Getting a leaf stacks the members' leaves."""

    __slots__ = ()

    @property
    def stack_dim(self) -> int:
        return self._describe(None).stack_dim

    @property
    def tensordicts(self) -> list[TensorDict]:
        """The members."""
        return list(self._unbind(self.stack_dim))

    def to_dict(self) -> dict[str, Any]:
        return self._contiguous().to_dict()
