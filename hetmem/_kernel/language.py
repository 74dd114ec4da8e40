"""The names that users write kernels with. The compiler is imported only when it is needed."""

from __future__ import annotations

import functools
import hashlib
import importlib
import pickle
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any, TypeVar, overload

from hetmem._errors import KernelError
from hetmem._kernel.intrinsics import (
    Launched,
    atomic_add,
    atomic_and,
    atomic_cas,
    atomic_exchange,
    atomic_max,
    atomic_min,
    atomic_or,
    atomic_xor,
    barrier,
    group_cumsum,
    group_id,
    group_max,
    group_min,
    group_size,
    group_sum,
    local,
    local_id,
    num_groups,
    private,
    rng,
)

__all__ = [
    "Kernel",
    "atomic_add",
    "atomic_and",
    "atomic_cas",
    "atomic_exchange",
    "atomic_max",
    "atomic_min",
    "atomic_or",
    "atomic_xor",
    "barrier",
    "function",
    "group_cumsum",
    "group_id",
    "group_max",
    "group_min",
    "group_size",
    "group_sum",
    "kernel",
    "local",
    "local_id",
    "num_groups",
    "private",
    "rng",
]

_Function = TypeVar("_Function", bound=Callable[..., Any])
_PICKLE_VERSION = 1
State = tuple[tuple[Any, ...], ...]


class Kernel(Launched):
    """A function that runs once for each index of an extent. `@hm.kernel` makes one."""

    def __init__(self, function: Callable[..., object], **settings: bool) -> None:
        from hetmem._kernel.frontend import capture, owners, source

        checked = _plain_function(function, "kernel")
        start = capture.Function.of(checked, source.find(checked))
        self._start(start, owners.never_rebound(checked), settings)
        self.__doc__ = checked.__doc__

    def _start(self, start: Any, steady: set[str], settings: dict[str, bool]) -> None:
        from hetmem._kernel import binding
        from hetmem._kernel.frontend.definitions import Settings

        self.__hetmem__ = binding.PythonBinder(binding.Origin(start, steady), Settings(**settings))
        self.__name__ = self.__hetmem__.name

    @property
    def __wrapped__(self) -> FunctionType:
        """The function, to run as plain Python."""
        start = self.__hetmem__.origin.start
        if isinstance(start, tuple):
            raise AttributeError("an unpickled kernel has only its source")
        return start.rebuilt()

    def explain(self, extent: Any, /, *args: Any, on: Any = None, **named: Any) -> str:
        """What `parallel_for` would make of these arguments, as text. Nothing runs.

        It has each variable's types, each array's mode and whether it streams, the checks that
        remain, and the generated source. `on` is an accelerator; by default, the best.
        """
        # Accelerators are a layer above kernels, so this is not imported until it is called.
        text: str = importlib.import_module("hetmem._api.explain").explain(
            self, extent, args, on, named
        )
        return text

    def _definitions(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Its definitions, and all else that differs from a plain kernel's."""
        binder = self.__hetmem__
        with binder.origin.lock:
            found = binder.origin.capture()
            definitions = found.definitions()
        more: dict[str, Any] = {}
        if binder.settings != type(binder.settings)():
            more["settings"] = binder.settings._asdict()
        if found.arrays:
            more["arrays"] = [(held.label, held.seen) for held in found.arrays]
        return definitions, more

    def __repr__(self) -> str:
        own = self._definitions()[0][0]
        return f"<hetmem kernel {own.name}({', '.join(own.parameters)}) at {own.file}:{own.line}>"

    def __reduce__(self) -> tuple[Any, ...]:
        definitions, more = self._definitions()
        return _restore, (_PICKLE_VERSION, tuple(map(tuple, definitions)), *[more] * bool(more))

    def __setstate__(self, state: tuple[State, dict[str, Any]]) -> None:
        from hetmem._kernel.frontend.capture import Held
        from hetmem._kernel.frontend.definitions import Definition

        definitions, more = [Definition(*fields) for fields in state[0]], state[1]
        arrays = [Held(*pair) for pair in more.get("arrays", ())]
        self._start((definitions, arrays), set(), more.get("settings", {}))

    def __dask_tokenize__(self) -> tuple[str, ...]:
        definitions, more = self._definitions()
        # A notebook names its cells anew in each run, so the place is no part of the identity.
        token = "hetmem.Kernel", repr([d._replace(file="", line=0) for d in definitions])
        return (*token, hashlib.sha256(pickle.dumps(more)).hexdigest()) if more else token


def _restore(version: int, state: State, more: dict[str, Any] | None = None) -> Kernel:
    """What stored pickles call, so its name and module are part of their format."""
    if version != _PICKLE_VERSION:
        raise KernelError(
            f"this kernel was pickled in format {version}, and this hetmem reads format "
            f"{_PICKLE_VERSION}. Install the same version of hetmem on both sides."
        )
    if more and "arrays" in more:
        return _restored(state, more)
    settings = tuple((more or {}).get("settings", {}).items())
    return _shared_kernel(state, settings, repr(state))


@functools.lru_cache(maxsize=128)
def _shared_kernel(state: State, settings: tuple[tuple[str, bool], ...], spelling: str) -> Kernel:
    """One kernel for all the tasks that carry it. Equal states may differ, as 1 and 1.0 do."""
    return _restored(state, {"settings": dict(settings)})


def _restored(state: State, more: dict[str, Any]) -> Kernel:
    restored = Kernel.__new__(Kernel)
    restored.__setstate__((state, more))
    return restored


@overload
def kernel(
    function: Callable[..., object], *, check_bounds: bool = True, fast_math: bool = False
) -> Kernel: ...
@overload
def kernel(
    *, check_bounds: bool = True, fast_math: bool = False
) -> Callable[[Callable[..., object]], Kernel]: ...
def kernel(
    function: Callable[..., object] | None = None,
    *,
    check_bounds: bool = True,
    fast_math: bool = False,
) -> Any:
    """Make a kernel of a function whose first parameter is the index.

    `check_bounds=False` drops the checks of subscripts inside the kernel. `fast_math=True` allows
    fused multiply-add and the hardware's approximate functions.
    """
    settings = {"check_bounds": check_bounds, "fast_math": fast_math}
    for name, value in settings.items():
        if value not in (True, False):
            raise TypeError(f"{name} is True or False, not {value!r}")
    make = functools.partial(Kernel, check_bounds=bool(check_bounds), fast_math=bool(fast_math))
    return make if function is None else make(function)


def function(function: _Function) -> _Function:
    """Let kernels call this helper. It stays an ordinary Python function too."""
    from hetmem._kernel.frontend import source

    source.mark(_plain_function(function, "function"))
    return function


def _plain_function(function: object, decorator: str) -> FunctionType:
    if isinstance(function, MethodType):
        from hetmem._kernel.frontend.source import NO_METHODS

        raise TypeError(f"@hm.{decorator} was given the method `{function.__name__}`. {NO_METHODS}")
    if not isinstance(function, FunctionType):
        raise TypeError(
            f"@hm.{decorator} takes a function made by `def`, not a {type(function).__name__}"
        )
    return function
