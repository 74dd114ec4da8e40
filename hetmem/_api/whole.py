"""What functions of whole arrays share: their arguments, their queue, and their results."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from enum import IntEnum
from math import prod
from typing import Any, NamedTuple

import numpy as np

from hetmem._api import pinned
from hetmem._api.broadcasting import Geometry, Nest, Shape, steps
from hetmem._api.buffer import new_buffer
from hetmem._api.graph import Graph
from hetmem._api.queue import Queue, default_queue, engines_of
from hetmem._api.views import View
from hetmem._errors import UnsupportedError
from hetmem._execute import refusals
from hetmem._execute.arrays import operand_of
from hetmem._execute.engine import Engine
from hetmem._execute.host_arrays import host_array, is_on_a_device
from hetmem._kernel.elementwise import Subscript
from hetmem._memory.layout import dense_strides
from hetmem._memory.operand import Operand

_CONVERTED = list | tuple | range | int | float | complex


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

    @property
    def geometry(self) -> Geometry:
        return self.shape, self.strides

    @property
    def has_views(self) -> bool:
        """Accessors, constants and other libraries' arrays can only be subscripted as they are."""
        return isinstance(self.value, np.ndarray | View)


def is_dask(value: Any) -> bool:
    return hasattr(type(value), "__dask_graph__") and hasattr(type(value), "numblocks")


def resolve(queue: Any) -> Any:
    """The queue or graph that a `queue=` argument stands for."""
    if queue is None:
        return default_queue()
    if not isinstance(queue, Queue | Graph):
        advice = " Pass its .queue." if hasattr(queue, "queue") else ""
        raise TypeError(f"queue is a Queue or a Graph, not {type(queue).__name__}.{advice}")
    return queue


def is_graph(queue: Any) -> bool:
    return isinstance(queue, Graph)


def engines(queue: Any) -> tuple[Engine, ...]:
    """Where the work may run, best first. This is all that is asked of a queue's private side."""
    return (queue.__hetmem__.engine,) if is_graph(queue) else engines_of(queue)


def has_doubles(queue: Any) -> bool:
    return any(engine.info.doubles for engine in engines(queue))


def array_of(value: Any, name: str, queue: Any) -> Array:
    """Anything that NumPy or a kernel takes as an array. `queue` may be None."""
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
    return Array(value, value.shape, value.strides, value.dtype, value.flags.writeable, Home.HOST)


def computed(array: Array, name: str) -> Array:
    """A Dask array's values, for a call that cannot be lazy."""
    return array_of(array.value.compute(), name, None) if array.home is Home.DASK else array


def _check_items(items: Iterable[Any], name: str, depth: int = 0) -> None:
    """`np.asarray` would drop the masks and units of arrays in a list."""
    for item in items:
        if isinstance(item, list | tuple) and depth < 64:
            _check_items(item, name, depth + 1)
        elif type(item) not in (int, float):
            refusals.check_nothing_is_lost(item, f"an item of {name}")


def _described(value: Any, operand: Operand, on_device: bool) -> Array:
    home = Home.DEVICE if on_device else Home.HOST
    return Array(value, operand.shape, operand.strides, operand.dtype, operand.writable, home)


def _imported(value: Any, name: str, queue: Any) -> Operand:
    *others, last = engines(queue)
    for engine in others:
        try:
            return operand_of(value, engine, name)
        except UnsupportedError:
            continue
    return operand_of(value, last, name)


def output_of(value: Any, dtype: np.dtype[Any], function: str, queue: Any) -> Array:
    """An `out` that is to take results of this dtype, or the error that NumPy raises."""
    if is_dask(value) or isinstance(value, _CONVERTED | np.generic):
        raise TypeError(f"out must be an array that can be written, not {type(value).__name__}")
    out = array_of(value, "out", queue)
    if not out.writable:
        raise ValueError("output array is read-only")
    if not np.can_cast(dtype, out.dtype, "same_kind"):
        raise TypeError(
            f"Cannot cast `{function}` output from {dtype!r} to {out.dtype!r} with casting rule "
            f"'same_kind'. Give an out of {dtype}."
        )
    if any(n > 1 and not step for n, step in zip(*out.geometry, strict=True)) and prod(out.shape):
        raise ValueError(f"out has elements that overlap (strides {out.strides}). Pass a copy.")
    return out


def new_array(
    shape: Shape,
    dtype: np.dtype[Any],
    home: Home,
    queue: Any,
    order: Sequence[int] | None = None,
    in_place: bool = False,
) -> Array:
    """A result, or scratch, with no contents. `order` has its axes, the slowest first.

    `in_place` says that kernels must be able to use it with no copy.
    """
    axes = range(len(shape))
    order = axes if order is None else order
    lengths = tuple(shape[axis] for axis in order)
    back = sorted(axes, key=order.__getitem__)
    strides = tuple(map(dense_strides(lengths, dtype.itemsize).__getitem__, back))
    if is_graph(queue) or home is Home.DEVICE:
        value = queue.temporary(lengths, dtype) if is_graph(queue) else new_buffer(lengths, dtype)
        value = value if back == list(axes) else value.transpose(back)
        return Array(value, shape, strides, dtype, True, Home.DEVICE)
    value = pinned.result(engines(queue)[0], shape, dtype, strides, in_place)
    return Array(value, shape, strides, dtype, True, Home.HOST)


def returned(array: Array) -> Any:
    """A new result as the caller gets it. As in NumPy, one with no axes is a scalar."""
    return array.value[()] if array.home is Home.HOST and not array.shape else array.value


def along(array: Array, nest: Nest) -> tuple[Any, Subscript]:
    """The array with an axis for each loop that moves through it, where it has such a view."""
    value, rank = array.value, len(nest.shape)
    moves, shift = steps(array.geometry, rank), rank - len(array.shape)
    used = [k for k, loop in enumerate(nest.loops) if all(moves[axis] for axis in loop)]
    if not array.has_views:
        loops = {axis: k for k in used for axis in nest.loops[k]}
        return value, tuple(loops.get(axis) for axis in range(shift, rank))
    if any(n > 1 and not step for n, step in zip(array.shape, moves[shift:], strict=True)):
        value = value[tuple(slice(None if step else 1) for step in moves[shift:])]
    axes = [axis - shift for k in used for axis in nest.loops[k]]
    if axes != sorted(axes):
        value = value.transpose([*axes, *(k for k in range(rank - shift) if k not in axes)])
    lengths = tuple(nest.lengths[k] for k in used)
    return (value if value.shape == lengths else value.reshape(lengths)), tuple(used)
