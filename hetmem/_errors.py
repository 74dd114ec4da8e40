"""The errors that hetmem raises."""


class HetmemError(Exception):
    """The base of every hetmem error."""


class AcceleratorNotFoundError(HetmemError):
    """No accelerator matches. The message says why each backend found nothing."""


class UnsupportedError(HetmemError):
    """The accelerator cannot do what was asked."""


class AccessError(HetmemError):
    """Memory was used in a way that its state or its declared access forbids."""


class KernelError(HetmemError):
    """A kernel is outside the language, does not build, or faulted while it ran."""


class OutOfMemoryError(HetmemError, MemoryError):
    """The accelerator has too little memory. No data was lost."""


class DeviceError(HetmemError):
    """The driver reported a failure."""


def typed(error: Exception) -> HetmemError:
    """A driver's exception as one of ours."""
    if isinstance(error, HetmemError):
        return error
    kind = OutOfMemoryError if isinstance(error, MemoryError) else DeviceError
    return kind(f"{type(error).__name__}: {error}")
