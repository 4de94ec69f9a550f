"""Real tensordict objects over the store's memory."""

import importlib
import typing
from typing import Any

from tensord._arrays import load_framework
from tensord._native import Handle
from tensord._unbatched import UnbatchedTensor, unwrap


def _convert(tensordict: Any, value: Any) -> Any:
    if isinstance(value, UnbatchedTensor):
        return tensordict.UnbatchedTensor(unwrap(value))
    if not isinstance(value, Handle):
        return value
    if members := getattr(value, "tensordicts", None):
        converted = [_convert(tensordict, member) for member in members]
        stack_dim = value._describe(None).stack_dim
        return tensordict.LazyStackedTensorDict(*converted, stack_dim=stack_dim)
    entries = {key: _convert(tensordict, entry) for key, entry in value._items()}
    return tensordict.TensorDict(entries, batch_size=value.batch_size)


def as_tensordict(td: Handle) -> Any:
    tensordict = importlib.import_module("tensordict")
    in_torch = td._with_framework(load_framework("torch"))
    real = _convert(tensordict, in_torch)
    if in_torch._is_sample():  # as TorchRL names them
        for key, extra in {"index": "ids", "priority_weight": "weights"}.items():
            values = getattr(in_torch, extra, None)
            if values is not None and key not in real:
                trailing = (1,) * (real.batch_dims - values.ndim)
                real[key] = values.reshape(*values.shape, *trailing).expand(real.batch_size)
    return real


def as_tensorclass(real: Any, cls: Any) -> Any:
    """Fields that are annotated as TensorClasses become those too."""
    tensordict = importlib.import_module("tensordict")
    try:
        hints = typing.get_type_hints(cls)
    except NameError:  # an annotation names something local
        hints = cls.__annotations__
    for name, hint in hints.items():
        options = typing.get_args(hint) or (hint,)
        inner = [c for c in options if isinstance(c, type) and tensordict.is_tensorclass(c)]
        if inner and name in real:
            real.set(name, as_tensorclass(real.get(name), inner[0]))
    return cls.from_tensordict(real)
