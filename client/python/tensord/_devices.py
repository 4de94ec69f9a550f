"""Device names, and whose CUDA stream a call runs on."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tensord import _native
from tensord._errors import DeviceError

ANY, CPU = -1, 0
LEGACY_STREAM = 1
DLPACK_ON_GPU = (2, 13)


def _torch_cuda() -> Any:
    """`torch.cuda`, if the program is using it."""
    torch = sys.modules.get("torch")
    return torch.cuda if torch and torch.cuda.is_initialized() else None


def device_number(device: Any) -> int:
    """libtensord's number for "cpu", "cuda", "cuda:1", an ordinal or a torch.device."""
    if device is None:
        return ANY
    name = f"cuda:{device}" if isinstance(device, int) else str(device)
    if name in ("cpu", "cpu:0"):
        return CPU
    if name == "cuda":
        cuda = _torch_cuda()
        return 1 + (cuda.current_device() if cuda else 0)
    if not re.fullmatch(r"cuda:\d{1,4}", name):
        raise DeviceError(f"a device is 'cpu', 'cuda' or 'cuda:N', not {name!r}")
    return 1 + int(name.removeprefix("cuda:"))


def destination(device: Any, pin_memory: bool) -> tuple[bool, bool, int]:
    """Whether batches move, whether they are pinned, and the device for that."""
    number = device_number(device)
    if pin_memory and number in (ANY, CPU):
        return number == CPU, True, device_number("cuda")
    return number != ANY, False, max(number, CPU)


def device_name(number: int) -> str | None:
    return {ANY: None, CPU: "cpu"}.get(number, f"cuda:{number - 1}")


def torch_stream(ordinal: int) -> int:
    return int(sys.modules["torch"]._C._cuda_getCurrentRawStream(ordinal)) if _torch_cuda() else 0


def framework_stream(ordinal: int) -> int:
    """Torch's current stream if that is not the default one, else CuPy's."""
    handle = torch_stream(ordinal)
    cupy = sys.modules.get("cupy")
    return int(cupy.cuda.get_current_stream(ordinal).ptr if cupy and not handle else handle)


def dlpack_stream(array: Any) -> int | None:
    """What to pass to `array.__dlpack__`, so that it is ready for this thread's work."""
    kind, ordinal = getattr(array, "__dlpack_device__", lambda: (1, 0))()
    return (_native.get_stream(ordinal) or LEGACY_STREAM) if kind in DLPACK_ON_GPU else None


@contextmanager
def stream(handle: int) -> Iterator[None]:
    """Runs this thread's GPU copies on a CUDA stream, given by its handle."""
    before = _native.set_stream(handle or LEGACY_STREAM)
    try:
        yield
    finally:
        _native.set_stream(before)
