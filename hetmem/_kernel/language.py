"""The names that users write kernels with. The compiler is imported only when it is needed."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from contextvars import copy_context
from types import FunctionType
from typing import TYPE_CHECKING, Any, TypeVar

from hetmem._errors import KernelError
from hetmem._kernel.intrinsics import (
    Launched,
    atomic_add,
    atomic_max,
    atomic_min,
    barrier,
    group_id,
    group_size,
    local,
    local_id,
    num_groups,
    private,
)

if TYPE_CHECKING:
    from hetmem._kernel.contract import ArgumentType
    from hetmem._kernel.frontend.capture import Definition
    from hetmem._kernel.ir import Program

__all__ = [
    "Kernel",
    "atomic_add",
    "atomic_max",
    "atomic_min",
    "barrier",
    "function",
    "group_id",
    "group_size",
    "kernel",
    "local",
    "local_id",
    "num_groups",
    "private",
]

_Function = TypeVar("_Function", bound=Callable[..., Any])
_PICKLE_VERSION = 1


class Kernel(Launched):
    """A function that runs once for each index of an extent. `@hm.kernel` makes one."""

    def __init__(self, function: Callable[..., object]) -> None:
        from hetmem._kernel.frontend import capture, source

        checked = _plain_function(function, "kernel")
        text = source.find(checked)
        self._start(checked.__code__.co_name, lambda: capture.capture(checked, text))
        self.__doc__ = checked.__doc__
        self.__wrapped__ = checked

    def _start(self, name: str, capture: Callable[[], tuple[Definition, ...]]) -> None:
        self.__name__ = name
        self._capture = capture
        self._programs: dict[object, Program] = {}
        self._lock = threading.RLock()  # guards additions to _programs, and the fixing of _capture

    def __hetmem__(self, rank: int, types: tuple[ArgumentType, ...], doubles: bool) -> Program:
        """The kernel typed for these arguments, on a device with doubles or not."""
        key = (rank, types, doubles)
        if (program := self._programs.get(key)) is not None:
            return program
        from hetmem._kernel.frontend.program import build

        with self._lock:
            if key not in self._programs:
                definitions = self._capture()
                # In a context of its own, an interrupt cannot leave NumPy's error state changed.
                program = copy_context().run(build, definitions, rank, types, doubles)
                # Only success fixes the globals, so a missing one can still be defined.
                self._capture = lambda: definitions
                self._programs[key] = program
            return self._programs[key]

    def __repr__(self) -> str:
        own = self._capture()[0]
        return f"<hetmem kernel {own.name}({', '.join(own.parameters)}) at {own.file}:{own.line}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (_PICKLE_VERSION, tuple(map(tuple, self._capture())))

    def __setstate__(self, definitions: tuple[Definition, ...]) -> None:
        self._start(definitions[0].name, lambda: definitions)

    def __dask_tokenize__(self) -> tuple[str, str]:
        # A notebook names its cells anew in each run, so the place is no part of the identity.
        return "hetmem.Kernel", repr([d._replace(file="", line=0) for d in self._capture()])


def _restore(version: int, state: tuple[tuple[Any, ...], ...]) -> Kernel:
    """What stored pickles call, so its name and module are part of their format."""
    if version != _PICKLE_VERSION:
        raise KernelError(
            f"this kernel was pickled in format {version}, and this hetmem reads format "
            f"{_PICKLE_VERSION}. Install the same version of hetmem on both sides."
        )
    return _shared_kernel(state, repr(state))


@functools.lru_cache(maxsize=128)
def _shared_kernel(state: tuple[tuple[Any, ...], ...], spelling: str) -> Kernel:
    """One kernel for all the tasks that carry it. Equal states may differ, as 1 and 1.0 do."""
    from hetmem._kernel.frontend.capture import Definition

    definitions = tuple(Definition(*fields) for fields in state)
    restored = Kernel.__new__(Kernel)
    restored.__setstate__(definitions)
    return restored


def kernel(function: Callable[..., object]) -> Kernel:
    """Make a kernel of a function whose first parameter is the index."""
    return Kernel(function)


def function(function: _Function) -> _Function:
    """Let kernels call this helper. It stays an ordinary Python function too."""
    from hetmem._kernel.frontend import source

    source.mark(_plain_function(function, "function"))
    return function


def _plain_function(function: object, decorator: str) -> FunctionType:
    if not isinstance(function, FunctionType):
        raise TypeError(
            f"@hm.{decorator} takes a function made by `def`, not a {type(function).__name__}"
        )
    return function
