"""The user's own GPU code, through ctypes: the same on the stand-in and on a real driver.

No context stays current between calls, so tensord cannot lean on one.
"""

import ctypes
import functools
from contextlib import contextmanager
from ctypes import POINTER, byref, c_int, c_int32, c_int64, c_size_t, c_uint64, c_void_p

import numpy as np

LEGACY_STREAM = 1
DLPACK_CUDA = 2


class DriverError(Exception):
    pass


def _check(name, result):
    if result:
        raise DriverError(f"{name} gave error {result}")


@functools.cache
def library():
    driver = ctypes.CDLL("libcuda.so.1")
    _check("cuInit", driver.cuInit(0))
    return driver


def is_standin():
    return hasattr(library(), "standin_launches")


@functools.cache
def _context():
    device, context = c_int(), c_void_p()
    _check("cuDeviceGet", library().cuDeviceGet(byref(device), 0))
    _check("retain", library().cuDevicePrimaryCtxRetain(byref(context), device))
    return context


def call(name, *arguments):
    _check("push", library().cuCtxPushCurrent_v2(_context()))
    try:
        _check(name, getattr(library(), name)(*arguments))
    finally:
        _check("pop", library().cuCtxPopCurrent_v2(byref(c_void_p())))


def device_count():
    count = c_int()
    call("cuDeviceGetCount", byref(count))
    return count.value


def current_context():
    context = c_void_p()
    _check("cuCtxGetCurrent", library().cuCtxGetCurrent(byref(context)))
    return context.value


def is_pinned(array):
    memory_type, attribute, host = c_int(), 2, 1
    try:
        call("cuPointerGetAttribute", byref(memory_type), attribute, c_uint64(array.ctypes.data))
    except DriverError:
        return False
    return memory_type.value == host


class Stream:
    def __enter__(self):
        handle, non_blocking = c_void_p(), 1
        call("cuStreamCreate", byref(handle), non_blocking)
        self.handle = handle.value
        return self

    def __exit__(self, *exception):
        call("cuStreamDestroy_v2", c_void_p(self.handle))

    def stall(self):
        """Queues what stands for a 200 ms kernel."""
        usleep = ctypes.cast(ctypes.CDLL(None).usleep, c_void_p)
        call("cuLaunchHostFunc", c_void_p(self.handle), usleep, c_void_p(200_000))

    @contextmanager
    def held_up(self):
        """Nothing that is queued inside the block runs before its end."""
        libc, semaphore = ctypes.CDLL(None), (c_uint64 * 4)()
        libc.sem_init(semaphore, 0, 0)
        call(
            "cuLaunchHostFunc",
            c_void_p(self.handle),
            ctypes.cast(libc.sem_wait, c_void_p),
            semaphore,
        )
        try:
            yield
        finally:
            libc.sem_post(semaphore)
            self.synchronize()

    def copy(self, to, source, size, kind="DtoD"):
        _copy(kind, to, source, size, self.handle)

    def synchronize(self):
        call("cuStreamSynchronize", c_void_p(self.handle))


def _copy(kind, to, source, size, stream):
    arguments = c_uint64(to), c_uint64(source), c_size_t(size), c_void_p(stream)
    call(f"cuMemcpy{kind}Async_v2", *arguments)


class _Tensor(ctypes.Structure):
    """A DLManagedTensor."""

    _fields_ = (
        ("data", c_uint64),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
        ("manager", c_void_p),
        ("deleter", c_void_p),
    )


_KINDS = {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}
_NAME = b"dltensor"
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, ctypes.c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_open_capsule = ctypes.PYFUNCTYPE(POINTER(_Tensor), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Borrowed:
    """A device array, taken through DLPack for use on `stream`."""

    def __init__(self, array, stream=None):
        self.stream = stream.handle if stream else LEGACY_STREAM
        self._capsule = array.__dlpack__(stream=self.stream)
        tensor = _open_capsule(self._capsule, _NAME).contents
        assert tensor.device_type == DLPACK_CUDA
        self.address = tensor.data + tensor.byte_offset
        self.dtype = np.dtype(f"{_KINDS[tensor.code]}{tensor.bits // 8}")
        self.shape, self.strides = tensor.shape[: tensor.ndim], tensor.strides[: tensor.ndim]


def download(array, stream=None):
    """Reads as another library would, with no help from tensord's copies."""
    view = Borrowed(array, stream)
    if 0 in view.shape:
        return np.empty(view.shape, view.dtype)
    last = sum((size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True))
    flat = np.empty(last + 1, view.dtype)
    _copy("DtoH", flat.ctypes.data, view.address, flat.nbytes, view.stream)
    call("cuStreamSynchronize", c_void_p(view.stream))
    strides = [stride * flat.itemsize for stride in view.strides]
    return np.lib.stride_tricks.as_strided(flat, view.shape, strides).copy()


class DeviceArray:
    """Another library's array. Whatever is queued on `stream` comes before a consumer's work."""

    def __init__(self, values, stream=None):
        values = np.ascontiguousarray(values)
        self.nbytes, self.stream = values.nbytes, stream
        address = c_uint64()
        call("cuMemAlloc_v2", byref(address), c_size_t(self.nbytes))
        self.address = address.value
        _copy("HtoD", self.address, values.ctypes.data, self.nbytes, LEGACY_STREAM)
        call("cuStreamSynchronize", c_void_p(LEGACY_STREAM))
        code = next(code for code, kind in _KINDS.items() if kind == values.dtype.kind)
        vector = c_int64 * values.ndim
        strides = vector(*(stride // values.itemsize for stride in values.strides))
        layout = values.ndim, code, 8 * values.itemsize, 1, vector(*values.shape), strides
        self._tensor = _Tensor(self.address, DLPACK_CUDA, 0, *layout)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        call("cuMemFree_v2", c_uint64(self.address))

    def __dlpack_device__(self):
        return DLPACK_CUDA, 0

    def __dlpack__(self, *, stream=None, **_):
        if self.stream and stream != -1:
            event, no_timing = c_void_p(), 2
            call("cuEventCreate", byref(event), no_timing)
            call("cuEventRecord", event, c_void_p(self.stream.handle))
            call("cuStreamWaitEvent", c_void_p(stream), event, 0)
            call("cuEventDestroy_v2", event)
        return _new_capsule(ctypes.addressof(self._tensor), _NAME, None)
