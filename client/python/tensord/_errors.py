"""Each error is a `tensord.Error`, and also the built-in type that tensordict raises."""


class Error(Exception):
    """The base of all of tensord's errors."""

    def __str__(self) -> str:
        return Exception.__str__(self)  # KeyError would put quotes around the sentence


class StoreFull(Error, MemoryError):
    """The request is past the daemon's budget, or past what the machine has."""


class Disconnected(Error, ConnectionError):
    """No daemon answers, or the store has been closed."""


class Timeout(Error, TimeoutError):
    """A wait has run out."""


class Finished(Error, EOFError):
    """The queue has ended."""


class Deserted(Error, RuntimeError):
    """A producer or a worker has died, or every subscriber has gone."""


class BadFile(Error, ValueError):
    """A file is damaged, or is not what its name says."""


class BadKey(Error, KeyError):
    """A key or name is missing, or is in the way."""


class BadIndex(Error, IndexError):
    """An index or dimension is out of range."""


class BadValue(Error, ValueError):
    """An argument makes no sense."""


class BadType(Error, TypeError):
    """A dtype or kind of value is not supported."""


class Mismatch(Error, RuntimeError, ValueError):
    """Shapes or structures disagree. For a write in place, tensordict raises both types."""


class ReadOnly(Error, RuntimeError, ValueError):
    """A write through a read-only handle."""


class PastLimit(Error, RuntimeError, ValueError):
    """The request is past a stated limit."""


class OutOfMemory(Error, MemoryError):
    """A process's own heap is exhausted."""


class Denied(Error, PermissionError):
    """The socket or its folder belongs to another user."""


class SystemFailure(Error, OSError):
    """A system call has failed."""


class DeviceError(Error, RuntimeError):
    """There is no CUDA driver, the GPU cannot be seen, or the driver has failed."""


# Indexed by tensord_status.
BY_STATUS: tuple[type[Error], ...] = (
    Error,
    BadKey,
    BadIndex,
    BadValue,
    BadType,
    Mismatch,
    ReadOnly,
    PastLimit,
    StoreFull,
    OutOfMemory,
    Disconnected,
    Timeout,
    Error,
    Denied,
    Error,
    SystemFailure,
    Error,
    DeviceError,
    Finished,
    Deserted,
    BadFile,
)
