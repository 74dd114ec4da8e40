"""One call of a function: its arguments, its scratch arrays, and its result."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from hetmem._api import whole
from hetmem._api.allocation import Allocation
from hetmem._api.broadcasting import Shape
from hetmem._api.buffer import Buffer
from hetmem._api.graph import Graph
from hetmem._api.vectorized import Vectorized, vectorize
from hetmem._api.whole import Home
from hetmem._errors import UnsupportedError
from hetmem._kernel.language import function
from hetmem.backend import DeviceInfo
from hetmem.ops import _views
from hetmem.ops._views import DType

Step = Callable[[Any, Any], Any]
NUMBERS, TIMES = "biufc", "mM"
INDEX = np.dtype(np.intp)
_FLOAT32 = np.dtype(np.float32)


@function
def same(v: Any, _: Any) -> Any:
    return v


class Call:
    """Its methods are used in this order: the checks, `expect`, those that queue work, `finish`."""

    _home = Home.HOST
    _out: Any = None
    _result: Any = None

    def __init__(self, name: str, queue: Any) -> None:
        self.name, self.queue = name, whole.resolve(queue)
        self.is_graph = isinstance(self.queue, Graph)
        self._inputs: list[Any] = []

    @property
    def info(self) -> DeviceInfo:
        """Of the device for which its kernels are shaped. Any other can run them too."""
        return whole.likeliest(self.queue, self._inputs).info

    def array(self, value: Any, label: str, kinds: str = NUMBERS) -> Any:
        """An argument as a view."""
        if type(value) is Buffer:  # which needs no converting
            value.__hetmem__.check_open()
            self._home = Home.DEVICE
        else:
            array = whole.computed(whole.input_of(value, label, self.queue), label)
            value, self._home = whole.viewable(array), max(self._home, array.home)
        dtype = value.dtype
        if dtype.kind not in kinds or dtype.char in "gG":
            raise TypeError(
                f"`{self.name}` cannot take {label} of dtype {dtype}. Convert it first."
            )
        self._inputs.append(value)
        return value

    def refuse_graph(self) -> None:
        if self.is_graph:
            raise UnsupportedError(
                f"the length of `{self.name}`'s result depends on the data, so a graph cannot "
                "record it. Run the graph first, and then call it with a queue."
            )

    def take_out(self, out: Any) -> DType | None:
        """Check that `out`, if there is one, can be written. Gives its dtype."""
        if out is None:
            return None
        out = out[0] if isinstance(out, tuple) and len(out) == 1 else out
        self._out = out
        self._result = whole.viewable(whole.output_of(out, None, self.name, self.queue))
        dtype: DType = self._result.dtype
        return native(dtype)

    def refuse_out(self, dtype: DType, rule: str) -> TypeError:
        return TypeError(
            f"Cannot cast between `{self.name}`'s result of {dtype!r} and an out of "
            f"{self._result.dtype!r} according to the rule '{rule}'. Give an out of {dtype}."
        )

    def common(self, dtype: DType, out: Any) -> DType:
        """The dtype to compute in. As in a reduction of NumPy's, an `out` may widen it."""
        if out is None or (wanted := self.take_out(out)) is None or wanted == dtype:
            return dtype
        numbers = {dtype.kind, wanted.kind} <= set(NUMBERS) and dtype.kind != "c"
        if not numbers and not np.can_cast(dtype, wanted, "same_kind"):
            raise self.refuse_out(dtype, "same_kind")
        # Integers wrap alike in any dtype, and NumPy would promote uint64 and int64 to a float.
        widens = wanted.kind in "fc" or (wanted.kind in NUMBERS and dtype.kind in "fc")
        return np.promote_types(dtype, wanted) if widens else dtype

    def widest_float(self) -> DType:
        return np.dtype(np.float64 if whole.has_doubles(self.queue) else np.float32)

    def expect(self, shape: Shape, dtype: DType, order: Shape | None = None) -> None:
        """Say what the result is like. `order` has its axes, the slowest first."""
        if self._result is not None and self._result.shape != shape:
            raise ValueError(
                f"output array does not match result of `{self.name}`: out has shape "
                f"{self._result.shape}, and the result has {shape}."
            )
        self._like = shape, dtype, tuple(range(len(shape))) if order is None else order

    def target(self, dtype: DType, fill: Any = None) -> Any:
        """Where kernels are to put values of `dtype` for `finish`: if it can be, the result itself.

        Its axes can be viewed as one, in the order that was expected.
        """
        shape, final, order = self._like
        if self._out is None and dtype == final:
            if self.is_graph or self._home is Home.DEVICE:
                self._result = whole.new_buffer(self.queue, shape, dtype, order, fill)
            else:
                self._result = whole.new_array(shape, dtype, Home.HOST, self.queue, order).value
                if fill is not None:
                    self._result[...] = fill
            return self._result
        if (
            isinstance(self._out, np.ndarray | Buffer | Allocation)
            and self._result.dtype == dtype
            and _views.is_one_run(_views.geometry(self._result), order)
            and not any(_views.overlap(self._result, each) for each in self._inputs)
        ):
            if fill is not None:
                self.queue.fill(self._result, fill)
            return self._result
        return self.scratch(shape, dtype, order, fill)

    def scratch(
        self, shape: Shape, dtype: DType, order: Shape | None = None, fill: Any = None
    ) -> Any:
        return whole.new_buffer(self.queue, shape, dtype, order, fill)

    def totals(self, dtype: DType, fill: Any) -> Any:
        """Scratch with the shape and the order of the result."""
        return self.scratch(self._like[0], dtype, self._like[2], fill)

    def dense(self, view: Any, order: Shape) -> Any:
        """A copy whose axes lie in this order."""
        return self.apply(same, view, 0, self.scratch(view.shape, view.dtype, order))

    def apply(self, step: Step, values: Any, other: Any, into: Any) -> Any:
        """Put `step(value, other)` in each element of `into`, and return that."""
        if into.dtype.kind == "V":  # a record is only ever moved
            self.queue.copy(values, into)
            return into
        return stepping(step, into.dtype)(values, other, out=into, queue=self.queue)

    def flat(self, view: Any) -> Any:
        """In C order. It is copied only if NumPy's `reshape` would copy it."""
        if view.ndim == 1:
            return view
        order = tuple(range(view.ndim))
        fits = _views.is_one_run(_views.geometry(view), order)
        return (view if fits else self.dense(view, order)).reshape(view.size)

    def finish(self, values: Any, step: Step = same, other: Any = 0) -> Any:
        """The result as the caller gets it. Its elements are `step(value, other)`."""
        shape, dtype, order = self._like
        if self._result is None:
            self._result = whole.new_array(shape, dtype, self._home, self.queue, order).value
        result = self._result
        if values is not result or step is not same:
            self.apply(step, values, other, result)
        if self._out is not None:
            return self._out
        return result[()] if type(result) is np.ndarray and not shape else result


@cache
def stepping(step: Step, dtype: DType) -> Vectorized:
    """`step` as a function of arrays, whose result has this dtype."""
    dtype = native(dtype)
    casts = dtype.kind in NUMBERS

    @vectorize
    def finish(value: Any, other: Any) -> Any:
        if casts:
            return dtype.type(step(value, other))
        else:
            return step(value, other)

    return finish


def native(dtype: DType) -> DType:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def accumulator(dtype: DType) -> DType:
    """float16 is added up in float32, and rounded once."""
    return _FLOAT32 if dtype.char == "e" else dtype


@cache
def dtype_of_sum(dtype: DType) -> DType:
    return np.add.reduce(np.zeros(1, dtype), keepdims=True).dtype


def one_axis(axis: Any, rank: int) -> int:
    if isinstance(axis, bool):
        raise TypeError("an integer is required for the axis")
    return normalize_axis_index(operator.index(axis), rank)


def axes_of(axis: Any, rank: int) -> Shape:
    """The axes that a reduction goes over, in order. A 0-d array takes 0 and -1, as in NumPy."""
    if axis is None:
        return tuple(range(rank))
    if not isinstance(axis, tuple):
        return (one_axis(axis, rank or 1),)[:rank]
    axes = sorted(one_axis(each, rank) for each in axis)
    if len(set(axes)) < len(axes):
        raise ValueError(f"duplicate value in 'axis': {axis}")
    return tuple(axes)
