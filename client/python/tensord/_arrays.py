"""The conversions that the extension leaves to Python, because they are rare or import something.

No framework is imported before its arrays are asked for.
"""

import functools
import importlib
import operator
import sys
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np

from tensord import _native
from tensord._devices import LEGACY_STREAM, dlpack_stream, framework_stream, torch_stream
from tensord._errors import BadIndex, BadType, BadValue, Mismatch
from tensord._unbatched import UnbatchedTensor, is_unbatched, unwrap

# The extension calls these through this module.
__all__ = ["UnbatchedTensor", "framework_stream"]

FRAMEWORKS = ("numpy", "torch", "jax")
NUMPY, TORCH, JAX = range(3)


class NotAKey(BadType, KeyError, RuntimeError):
    """Keys and names are strings."""


@functools.cache
def load_framework(name: str) -> int:
    if name not in FRAMEWORKS:
        raise BadValue(f"arrays must be one of {FRAMEWORKS}, not {name!r}")
    module = importlib.import_module(name)
    if name == "torch":
        _native.use_torch(module.Tensor)
        importlib.import_module("tensord._sharing").register_tensors(module)
    return FRAMEWORKS.index(name)


def numpy_dtype(name: str) -> np.dtype[Any]:
    try:
        if not hasattr(np, name):
            importlib.import_module("ml_dtypes")  # which registers the name
    except ImportError:
        raise BadType(f"numpy has {name} only with ml_dtypes: pip install ml_dtypes") from None
    return np.dtype(name)


def torch_size(sizes: tuple[int, ...]) -> Any:
    return sys.modules["torch"].Size(sizes)


def from_leaf(leaf: _native.Leaf, framework: int) -> Any:
    stream = dlpack_stream(leaf)
    if framework == NUMPY:  # which has no arrays on a GPU
        return leaf
    if framework == TORCH:
        stream = stream and (torch_stream(leaf.__dlpack_device__()[1]) or LEGACY_STREAM)
        return sys.modules["torch"].from_dlpack(leaf.__dlpack__(stream=stream))
    jax = sys.modules["jax"]
    source: Any = leaf._compact() if stream else leaf  # jax takes no strides
    with jax.enable_x64():
        if stream or leaf.numpy().flags.c_contiguous:
            array = jax.dlpack.from_dlpack(source)
        else:
            array = jax.numpy.asarray(leaf.numpy().copy())
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)  # by default, nothing of 64 bits
    if dtype == array.dtype:
        return array
    with jax.enable_x64():
        narrow = array.astype(dtype)
        if dtype.kind in "iu" and not (narrow == array).all():
            raise Mismatch(f"these {array.dtype} values do not fit {dtype}; set jax_enable_x64")
    return narrow


def _flat(key: Any) -> tuple[str, ...]:
    return (key,) if isinstance(key, str) else tuple(part for inner in key for part in _flat(inner))


def _where(key: Any) -> str:
    if key is None:
        return ""
    parts = _flat(key)
    return f"key {parts[0] if len(parts) == 1 else parts!r}: "


def refuse_name(name: Any) -> NoReturn:
    if isinstance(name, str):
        raise BadValue(f"a key or name must be valid Unicode without NUL, not {name!r}")
    raise NotAKey(f"a key or name must be a string, not {type(name).__name__}")


def refuse_array(value: Any, key: Any) -> NoReturn:
    if getattr(value, "ndim", 0) > 32:
        raise BadValue(f"{_where(key)}{value.ndim} dimensions; the limit is 32")
    if hasattr(value, "dtype") and not isinstance(value, str):
        raise BadType(f"{_where(key)}unsupported dtype {value.dtype}")
    advice = "encode it as numbers, or leave it out"
    if isinstance(value, (list, tuple)):
        advice = "it must hold only numbers, or arrays of one shape"
    kind = type(value).__name__
    raise BadType(f"{_where(key)}a {kind} is not a tensor, and cannot be stored; {advice}")


def _from_numpy(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    if array.dtype.char not in "?bBhHiIlLqQefdFD" and not _native.use_numpy_dtype(array.dtype.name):
        return array  # and is refused
    odd_strides = any(stride % array.itemsize for stride in array.strides)
    if odd_strides or not array.dtype.isnative or not array.flags.aligned:
        return array.astype(array.dtype.newbyteorder("="), order="C")
    return array


def _from_torch(tensor: Any, key: Any) -> Any:
    load_framework("torch")
    if tensor.is_nested or tensor.is_meta or tensor.is_quantized:
        raise BadType(f"{_where(key)}a nested, quantized or meta tensor cannot be stored")
    tensor = tensor if tensor.is_cuda else tensor.cpu()
    tensor = tensor.detach().to_dense().resolve_conj().resolve_neg()
    try:
        return sys.modules["torch"].utils.dlpack.to_dlpack(tensor)
    except (BufferError, RuntimeError):
        refuse_array(tensor, key)


def one_array(value: Any, key: Any, framework: int) -> Any:
    """An ndarray, a Leaf or a DLPack capsule."""
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        return _from_torch(value, key)
    if isinstance(value, _native.Leaf):
        return value
    if stream := dlpack_stream(value):
        return value.__dlpack__(stream=stream)
    if isinstance(value, np.ma.MaskedArray):
        raise BadType(f"{_where(key)}a masked array would lose its mask; store it separately")
    if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
        return value.__dlpack__()
    try:
        array = np.asarray(memoryview(value) if type(value) is bytes else value)
    except ValueError as error:
        raise BadValue(f"{_where(key)}{error}") from None
    is_python = type(value) in (float, complex) or (
        isinstance(value, (list, tuple)) and not _holds_arrays(value)
    )
    if is_python and framework != NUMPY and array.dtype.kind in "fc":
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.complex64)
    return _from_numpy(array)


def _holds_arrays(value: Any) -> bool:
    while isinstance(value, (list, tuple)) and value:
        value = value[0]
    return hasattr(value, "dtype")


def plain(value: Any, key: Any, framework: int) -> tuple[Any, Any]:
    """One of (dict, batch size), (list of members, stack dimension), (array, is unbatched)."""
    if is_unbatched(value):
        return one_array(unwrap(value), key, framework), True
    tensordict = sys.modules.get("tensordict")
    if tensordict and tensordict.is_tensor_collection(value):
        return _from_tensordict(tensordict, value, key)
    if isinstance(value, Mapping):
        return dict(value), ()
    return one_array(value, key, framework), False


def _from_tensordict(tensordict: Any, value: Any, key: Any) -> tuple[Any, Any]:
    if tensordict.utils.is_non_tensor(value):
        raise BadType(f"{_where(key)}strings and other non-tensor entries cannot be stored")
    others = {}
    if tensordict.is_tensorclass(value):
        others = {name: v for name, v in value._non_tensordict.items() if v is not None}
        value = value._tensordict
    if isinstance(value, tensordict.LazyStackedTensorDict):
        return list(value.tensordicts), value.stack_dim
    return dict(value.items()) | others, value.batch_size


@functools.cache
def _is_boolean(dtype: Any) -> bool:
    return str(dtype).removeprefix("torch.") in ("bool", "uint8")


def batch_mask(mask: Any, td: _native.Handle) -> Any:
    """A mask as an index. It may end in sizes of 1, as a `done` flag does, and it broadcasts."""
    if not hasattr(mask, "dtype"):
        mask = np.asarray(mask)
    if not _is_boolean(mask.dtype):  # which an index would take for positions
        raise Mismatch(f"a mask must hold booleans, not {mask.dtype}")
    batch_size = td.batch_size
    if mask.shape == batch_size[: len(mask.shape)]:
        return mask
    if dlpack_stream(mask):  # it is on a GPU, and planning reads it on the host anyway
        mask = td.store.tensordict({"mask": mask}, device="cpu").leaf("mask").numpy()
    array = np.asarray(mask)
    try:
        array = array.reshape(array.shape[: len(batch_size)])
        return np.broadcast_to(array, batch_size[: array.ndim])
    except ValueError:
        return mask  # and is refused


def index_array(item: Any) -> Any:
    if isinstance(item, range):
        return np.arange(item.start, item.stop, item.step)
    if isinstance(item, (list, tuple)):
        try:
            array = np.asarray(item)
        except ValueError as error:
            raise BadIndex(f"an index must be a regular array: {error}") from None
        if array.dtype.kind in "biu" or not array.size:
            return array if array.size else array.astype(np.int64)
        if array.dtype.kind == "U":
            raise BadIndex(f"a list of keys is no index; use select(...), not {item!r:.80}")
    elif isinstance(item, (bool, np.bool_)):
        return np.asarray(item)
    elif hasattr(item, "__index__") and (isinstance(item, np.integer) or not hasattr(item, "ndim")):
        return np.asarray(max(min(operator.index(item), sys.maxsize), -sys.maxsize))
    elif hasattr(item, "__array__") or hasattr(item, "__dlpack__"):
        return one_array(item, None, NUMPY)
    raise BadIndex(
        "an index is made of integers, slices, ..., None, and arrays or lists of integers or "
        f"booleans; got {item!r:.80}"
    )


def key_layout(model: _native.Handle) -> dict[str, Any]:
    """Nested dicts with None for each leaf, and keys that are quick to look up."""
    leaves = frozenset(model._keys(False, True))
    return {
        sys.intern(key): None if key in leaves else key_layout(model[key]) for key in model._keys()
    }
