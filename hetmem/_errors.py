"""The errors that hetmem raises, and how they are told from interrupts."""

import signal
import traceback
from types import FrameType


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


class KernelWarning(UserWarning):
    """A kernel is legal, but probably wrong."""


def is_interrupt(error: BaseException) -> bool:
    """Whether an exception came from a signal handler, and not from the code that it stopped."""
    return not isinstance(error, Exception) or is_from_a_handler(error)


def is_from_a_handler(error: BaseException) -> bool:
    """`is_interrupt`, for code that may raise `SystemExit` itself. Ctrl-C's handler is not seen."""
    handlers = map(signal.getsignal, signal.valid_signals())
    installed = {getattr(handler, "__code__", None) for handler in handlers}
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    next(frames, None)  # the one that caught it, which may itself be a handler
    return any(frame.f_code in installed or _was_given_its_caller(frame) for frame in frames)


def _was_given_its_caller(frame: FrameType) -> bool:
    """Python passes a handler the frame that it stopped. This finds one that is since replaced."""
    names = frame.f_code.co_varnames[: frame.f_code.co_argcount + 1]
    values = [frame.f_locals.get(name) for name in names]
    values += [item for value in values if type(value) is tuple for item in value]
    return frame.f_back is not None and any(value is frame.f_back for value in values)


def typed(error: Exception) -> Exception:
    """A driver's exception as one of ours. An interrupt stays as it is."""
    if isinstance(error, HetmemError) or is_interrupt(error):
        return error
    kind = OutOfMemoryError if isinstance(error, MemoryError) else DeviceError
    return kind(f"{type(error).__name__}: {error}")
