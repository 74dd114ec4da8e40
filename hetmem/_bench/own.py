"""The user's own work: a function of a queue and of arguments, which are put back and checked."""

import array
import copy
import dataclasses
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, nullcontext, suppress
from inspect import isroutine, signature
from types import ModuleType
from typing import Any

import numpy as np

import hetmem as hm
from hetmem._bench import arrays
from hetmem._bench.arrays import Array
from hetmem._bench.kernels import rewrite
from hetmem._bench.timing import Rival, placed
from hetmem._bench.workloads import Function, Problem

_ARRAY_MARKS = ("__array__", "__array_interface__", "__dlpack__", "__cuda_array_interface__")
_UNMARKED = bytearray, memoryview, array.array, hm.Accessor, hm.Constant
_LEFT_ALONE = int | float | str | np.generic | type | ModuleType | Problem
_UNCHANGED = "`run` changed no array, so nothing is checked. Pass it outputs that lack the results."


class ForcingQueue(hm.Queue):
    """Gives each launch one placement, in place of any that it asks for."""

    def __init__(self, acc: hm.Accelerator, placement: str) -> None:
        super().__init__(acc)
        self._forced: dict[str, Any] = {} if placement == "auto" else {"placement": placement}
        self.used = False

    def parallel_for(self, extent: Any, kernel: Any, *args: Any, **named: Any) -> hm.Event:
        self.used = True
        named.pop("placement", None)
        return super().parallel_for(extent, kernel, *args, **named | self._forced)


def _mapped(value: Any, name: str, change: Callable[[Any, str], Any], above: Any = ()) -> Any:
    """The value with each array changed, and what holds one copied. None if it holds no array."""
    if isinstance(value, _LEFT_ALONE) or id(value) in above:
        return None
    if isinstance(value, _UNMARKED) or any(hasattr(value, mark) for mark in _ARRAY_MARKS):
        labels = above and isinstance(value, np.ndarray) and value.dtype.hasobject
        return None if labels else change(value, name)
    indexed = isinstance(value, tuple | list | dict)
    found = {}
    for key, item in _members(value):
        inner = f"{name}[{key!r}]" if indexed else f"{name}.{key}"
        if (changed := _mapped(item, inner, change, (*above, id(value)))) is not None:
            found[key] = changed
    if not found:
        return None
    if isinstance(value, tuple):
        return getattr(value, "_make", type(value))(found.get(*pair) for pair in enumerate(value))
    value = copy.copy(value)
    for pair in found.items():
        (type(value).__setitem__ if indexed else object.__setattr__)(value, *pair)
    return value


def _members(value: Any) -> Iterable[tuple[Any, Any]]:
    """An object with no array of its own is not searched, nor one that a copy would finalise."""
    if isinstance(value, tuple | list | dict):
        return value.items() if isinstance(value, dict) else enumerate(value)
    if dataclasses.is_dataclass(value):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    members = (
        {} if isroutine(value) or hasattr(value, "__del__") else getattr(value, "__dict__", {})
    )
    holds = any(isinstance(v, np.ndarray | hm.Buffer | hm.Allocation) for v in members.values())
    return members.items() if holds else ()


class _Kept:
    """One array among the arguments, and what it held at the start."""

    def __init__(self, value: Any, name: str) -> None:
        if isinstance(value, hm.Accessor):
            raise TypeError(f"`{name}` is an accessor. Pass its buffer, and call access() in run.")
        self.given = value
        if isinstance(value, hm.Constant):
            value = value._buffer  # noqa: SLF001
        if not isinstance(value, hm.Buffer | hm.Allocation):
            from hetmem._execute.host_arrays import host_array, is_on_a_device

            if is_on_a_device(value):
                raise TypeError(f"`{name}` is on a device, so has no placement. Pass an ndarray.")
            value = host_array(value, f"`{name}`")
        self.value, self.name = value, name
        self.start = self.read()

    def read(self) -> Array:
        if isinstance(self.value, hm.Allocation):
            found = np.empty(self.value.shape, self.value.dtype)
            self.value.accelerator.queue.copy(self.value, found).wait()
            return found
        with self._buffer() as buffer:
            return np.array(buffer)

    def write(self, content: Array) -> None:
        if isinstance(self.value, hm.Allocation):
            self.value.accelerator.queue.copy(content, self.value).wait()
            return
        with suppress(hm.HetmemError):  # What a failed launch wrote cannot be read.
            if isinstance(self.value, np.ndarray) and arrays.same_bits(self.read(), content):
                return
        # What is read-only can change only through another argument, which is put back too.
        with self._buffer() as buffer, suppress(hm.AccessError):
            buffer[...] = content

    def _buffer(self) -> Any:
        """A buffer that `run` left open over the array would otherwise write back later."""
        return (nullcontext if isinstance(self.value, hm.Buffer) else hm.Buffer)(self.value)


class Arguments:
    """With no `expected`, the first result to be checked is what the later ones must match."""

    def __init__(self, run: Function, args: Sequence[Any], expected: Function | None) -> None:
        self._run, self._args = run, args
        self._kept: dict[int, _Kept] = {}
        if not (expected is None or callable(expected)):
            raise TypeError("expected is a function that updates copies of the arguments.")
        self._names = list(_parameters(run, len(args)))
        self._map(lambda value, name: self._kept.setdefault(id(value), _Kept(value, name)))
        self.nbytes = max((kept.start.nbytes for kept in self._kept.values()), default=0)
        self._right = None if expected is None else ("`expected`", self._worked_out(expected))
        self.changed = False
        """Whether a checked run has changed an array. If none has, the checks show nothing."""

    def _map(self, change: Callable[[Any, str], Any]) -> list[Any]:
        pairs = zip(self._args, self._names, strict=True)
        return [arg if (new := _mapped(arg, name, change)) is None else new for arg, name in pairs]

    def _worked_out(self, expected: Function) -> list[Array]:
        copies = {key: kept.start.copy() for key, kept in self._kept.items()}
        returned = expected(*self._map(lambda value, _: copies[id(value)]))
        pairs = zip(self._kept.values(), copies.values(), strict=True)
        changed = [(kept, end) for kept, end in pairs if not arrays.same_bits(kept.start, end)]
        if not changed and returned is not None and all(returned is not c for c in copies.values()):
            raise ValueError(
                "`expected` returned a value and changed no array. It must write its results "
                "into its arguments, as in `y[:] = 2 * x`."
            )
        try:  # Arguments that overlap see each other's results only in their own memory.
            for kept, end in changed:
                kept.write(end)
            return [kept.read() for kept in self._kept.values()]
        finally:
            self.restore()

    def restore(self) -> None:
        for kept in self._kept.values():
            kept.write(kept.start)

    def rivals(
        self,
        stack: ExitStack,
        acc: hm.Accelerator,
        data: str = "pageable",
        instead: hm.Queue | None = None,
    ) -> Callable[[str], Rival]:
        for kept in self._kept.values():
            if data != "pageable" and isinstance(kept.value, np.ndarray):
                pinned = hm.empty_like(kept.start, on=acc)
                pinned[...] = kept.start
                moved = stack.enter_context(hm.Buffer(pinned)) if data == "resident" else pinned
                kept.given = kept.value = moved
        args, given = list[Any](), {key: kept.given for key, kept in self._kept.items()}

        def reset() -> None:
            self.restore()
            # Each run gets its own lists, dicts and objects, since it may swap their arrays.
            args[:] = self._map(lambda value, _: given.get(id(value)))
            for kept in self._kept.values():
                if data == "resident" and kept.given is kept.value:
                    words = kept.value.ravel().view(f"u{np.gcd(kept.start.itemsize, 4)}")
                    acc.queue.parallel_for(len(words), rewrite, words, placement="copy").wait()

        def rival(placement: str) -> Rival:
            queue = instead or ForcingQueue(acc, placement)

            def run() -> None:
                with queue:
                    self._run(queue, *args)

            def check() -> str | None:
                wrong = self._check(f"{placement} on {acc.id}")
                if isinstance(queue, ForcingQueue) and not queue.used:
                    warnings.warn("`run` launched no kernel on its queue.", stacklevel=1)
                elif not (wrong or self.changed):
                    warnings.warn(_UNCHANGED, stacklevel=1)
                return wrong

            return placed(placement, run=run, reset=reset, poison=reset, check=check)

        return rival

    def _check(self, who: str) -> str | None:
        ends = {kept: kept.read() for kept in self._kept.values()}
        self.changed |= not all(arrays.same_bits(kept.start, end) for kept, end in ends.items())
        source, right = self._right = self._right or (who, [*ends.values()])
        pairs = zip(ends.items(), right, strict=True)
        found = (arrays.mismatch(kept.name, end, wanted, source) for (kept, end), wanted in pairs)
        return next(filter(None, found), None)


def _parameters(run: Function, count: int) -> Iterator[str]:
    """What `run` calls its arguments after the queue."""
    if not callable(run) or isinstance(run, type(rewrite) | hm.NativeKernel):
        raise TypeError(
            f"run must be a function of a queue and the arguments, not {run!r}. For a kernel, "
            "write: lambda queue, x, y: queue.parallel_for(x.shape, kernel, x, y)"
        )
    try:
        bound = signature(run).bind(None, *range(count))
    except TypeError as error:
        raise TypeError(f"run cannot take a queue and {count} more arguments: {error}") from None
    named = {at: name for name, at in bound.arguments.items() if isinstance(at, int)}
    return (named.get(at, f"args[{at}]") for at in range(count))
