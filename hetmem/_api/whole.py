"""What functions of whole arrays share: their arguments, their queue, and their results."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple, Self

import numpy as np

from hetmem._api import pinned
from hetmem._api.broadcasting import Geometry, Nest, Shape
from hetmem._api.buffer import Buffer, new_result
from hetmem._api.graph import Graph
from hetmem._api.hardware import default_queue
from hetmem._api.queue import Queue
from hetmem._api.views import View
from hetmem._errors import UnsupportedError
from hetmem._execute import refusals
from hetmem._execute.arrays import operand_of, plain
from hetmem._execute.engine import Engine
from hetmem._execute.host_arrays import host_array, is_on_a_device
from hetmem._fleet.router import Router
from hetmem._memory.layout import dense_strides
from hetmem._memory.operand import Operand
from hetmem._plan.slots import overlap

_CONVERTED = (list, tuple, range, int, float, complex)
_PLAIN = {bool, int, float, complex}


class Home(IntEnum):
    """Where a result belongs. Among mixed arguments, the highest decides."""

    HOST = 0
    DEVICE = 1
    DASK = 2


class Array(NamedTuple):
    value: Any
    """What a launch is given."""
    shape: Shape
    strides: Shape
    dtype: np.dtype[Any]
    writable: bool
    home: Home
    operand: Operand | None = None
    """For any but an ndarray or a Dask array."""

    @property
    def geometry(self) -> Geometry:
        return self.shape, self.strides


class _Part(View):
    """Gives views to what has none: an accessor, a constant, or another library's array."""

    def __init__(self, operand: Operand, base: Any) -> None:
        self._operand, self._base = operand, base

    @property
    def __hetmem__(self) -> Operand:  # type: ignore[override]
        """A new one each time, since a launch takes the owner out of the one that it is given."""
        traits = self._operand.traits
        return self._operand.but(traits.mode, traits.placement)

    def _view_of(self, operand: Operand) -> Self:
        whole, traits = self._operand, self._operand.traits
        use = traits.source, traits.writable, traits.mode, traits.placement
        part = Operand(*operand.layout, whole.storage, whole.owner, *use)
        part.home = whole.home
        if whole.site is not None:
            part.site, part.offset = whole.site, whole.offset + part.address - whole.address
        return type(self)(part, self._base)


def is_dask(value: Any) -> bool:
    return hasattr(type(value), "__dask_graph__") and hasattr(type(value), "numblocks")


def resolve(queue: Any) -> Any:
    """The queue or graph that a `queue=` argument stands for."""
    if queue is None:
        return default_queue()
    if not isinstance(queue, (Queue, Graph)):
        advice = " Pass its .queue." if hasattr(queue, "queue") else ""
        raise TypeError(f"queue is a Queue or a Graph, not {type(queue).__name__}.{advice}")
    return queue


def is_graph(queue: Any) -> bool:
    return isinstance(queue, Graph)


def _router(queue: Queue | Graph) -> Router:
    return queue.__hetmem__ if isinstance(queue, Queue) else queue.__hetmem__.router


def engines(queue: Queue | Graph) -> tuple[Engine, ...]:
    """Where the work may run, best first."""
    return _router(queue).engines


def likeliest(queue: Queue | Graph, arrays: Sequence[Any]) -> Engine:
    return _router(queue).likeliest(arrays)


def has_doubles(queue: Any) -> bool:
    return any(engine.info.doubles for engine in engines(queue))


def array_of(value: Any, name: str, queue: Any) -> Array:
    """Anything that NumPy or a kernel takes as an array. `queue` may be None."""
    given = value
    if type(value) is not np.ndarray:
        ours = getattr(value, "__hetmem__", None)
        if isinstance(ours, Operand):
            ours.check_open()
            return _described(value, ours, ours.traits.mode != "constant")
        if is_dask(value):
            refusals.check_nothing_is_lost(value, name)
            return Array(value, value.shape, (), value.dtype, False, Home.DASK)
        if isinstance(value, _CONVERTED):
            _check_items([value], name)
            value = np.asarray(value)
        elif not isinstance(value, np.ndarray) and is_on_a_device(value):
            return _described(value, _imported(value, name, resolve(queue)), True)
    if type(value) is not np.ndarray or value.dtype.kind not in "biufc":
        value = host_array(value, name)
    if is_graph(queue) and not isinstance(given, np.ndarray | np.generic | int | float | complex):
        queue.__hetmem__.recording.follow(value, lambda: array_of(given, name, None).value, name)
    return Array(value, value.shape, value.strides, value.dtype, value.flags.writeable, Home.HOST)


def input_of(value: Any, name: str, queue: Any) -> Array:
    """`array_of`. A graph converts the value at each run, since its array may be a snapshot."""
    array = array_of(value, name, queue)
    steady = array.operand is not None or isinstance(value, (np.ndarray, np.generic, *_CONVERTED))
    if steady or array.home is not Home.HOST or not is_graph(queue):
        return array
    fresh = new_array(array.shape, array.dtype, Home.DEVICE, queue)
    queue.copy(value, fresh.value)
    return fresh


def computed(array: Array, name: str) -> Array:
    """A Dask array's values, for a call that cannot be lazy."""
    return array_of(array.value.compute(), name, None) if array.home is Home.DASK else array


def _check_items(items: Sequence[Any], name: str, depth: int = 0) -> None:
    """`np.asarray` would drop the masks and units of arrays in a list."""
    for item in () if _PLAIN.issuperset(map(type, items)) else items:
        if isinstance(item, list | tuple) and depth < 64:
            _check_items(item, name, depth + 1)
        elif type(item) not in _PLAIN:
            refusals.check_nothing_is_lost(item, f"an item of {name}")


def _described(value: Any, operand: Operand, on_device: bool) -> Array:
    home = Home.DEVICE if on_device else Home.HOST
    layout = operand.shape, operand.strides, operand.dtype
    return Array(value, *layout, operand.writable, home, operand)


def _imported(value: Any, name: str, queue: Any) -> Operand:
    *others, last = engines(queue)
    for engine in others:
        try:
            return operand_of(value, engine, name)
        except UnsupportedError:
            continue
    return operand_of(value, last, name)


def output_of(value: Any, dtype: np.dtype[Any] | None, function: str, queue: Any) -> Array:
    """An `out` for results of this dtype, or with None of any; or the error that NumPy raises."""
    if is_dask(value) or isinstance(value, (*_CONVERTED, np.generic)):
        raise TypeError(f"out must be an array that can be written, not {type(value).__name__}")
    out = array_of(value, "out", queue)
    if not out.writable:
        raise ValueError(
            f"output array is read-only. Give an out that can be written, or assign what "
            f"`{function}` returns."
        )
    if dtype is not None and not np.can_cast(dtype, out.dtype, "same_kind"):
        raise TypeError(
            f"Cannot cast `{function}` output from {dtype!r} to {out.dtype!r} with casting rule "
            f"'same_kind'. Give an out of {dtype}."
        )
    if any(n > 1 and not step for n, step in zip(*out.geometry, strict=True)) and all(out.shape):
        raise ValueError(f"out has elements that overlap (strides {out.strides}). Pass a copy.")
    return out


def meet(a: Array, b: Array) -> bool:
    """Whether two arrays share memory."""
    if Home.DASK in (a.home, b.home):
        return False
    return overlap(a.operand or plain(a.value), b.operand or plain(b.value))


def new_array(
    shape: Shape,
    dtype: np.dtype[Any],
    home: Home,
    queue: Any,
    order: Shape | None = None,
    in_place: bool = False,
) -> Array:
    """A result, or scratch, with no contents. `order` has its axes, the slowest first.

    `in_place` says that kernels must be able to use it with no copy.
    """
    strides = _laid_out(shape, dtype.itemsize, order)[2]
    if is_graph(queue) or home is Home.DEVICE:
        value = new_buffer(queue, shape, dtype, order)
        return Array(value, shape, strides, dtype, True, Home.DEVICE, value.__hetmem__)
    array = pinned.result(queue.__hetmem__.pinning(), shape, dtype, strides, in_place)
    return Array(array, shape, strides, dtype, True, Home.HOST)


def new_buffer(
    queue: Any, shape: Shape, dtype: np.dtype[Any], order: Shape | None, fill: Any = None
) -> Buffer:
    """A buffer, or a graph's temporary."""
    lengths, back, _ = _laid_out(shape, dtype.itemsize, order)
    if isinstance(queue, Graph):
        made = queue.temporary(lengths, dtype)
    else:
        made = new_result(queue, lengths, dtype)
    if fill is not None:
        queue.fill(made, fill)
    return made if back is None else made.transpose(back)


@lru_cache(maxsize=256)
def _laid_out(
    shape: Shape, itemsize: int, order: Shape | None
) -> tuple[Shape, Shape | None, Shape]:
    """The shape in memory's order, the transposition that undoes that, and the strides."""
    axes = tuple(range(len(shape)))
    lengths = tuple(shape[axis] for axis in order or axes)
    back = tuple(sorted(axes, key=(order or axes).__getitem__))
    strides = tuple(map(dense_strides(lengths, itemsize).__getitem__, back))
    return lengths, None if back == axes else back, strides


def returned(array: Array) -> Any:
    """A new result as the caller gets it. As in NumPy, one with no axes is a scalar."""
    return array.value[()] if array.home is Home.HOST and not array.shape else array.value


def viewable(array: Array) -> Any:
    """The array as something that can be sliced, transposed and reshaped with no copy."""
    value = array.value
    return (
        value if array.operand is None or isinstance(value, View) else _Part(array.operand, value)
    )


def discarding(view: Any) -> Any:
    """An argument that a launch is sure to overwrite, though its kernel does not show that."""
    operand = plain(view) if type(view) is np.ndarray else view.__hetmem__
    return _Part(operand.but("discard_write", operand.traits.placement), view)


def room(queue: Any) -> int:
    """The bytes that a launch can count on for each array's share of a chunk."""
    return min([min(e.pool.limit, e.info.limits.max_allocation) for e in engines(queue)]) // 32


def streamable(nest: Nest, itemsize: int, queue: Any) -> Nest:
    """Chunks are cut along the first loop, so one step of that must fit the device."""
    if len(nest.loops) > 1 and prod(nest.lengths[1:]) * itemsize > room(queue):
        return nest.longest_first()
    return nest
