"""`hm.vectorize`: a function of scalars as a function of arrays."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from math import prod
from types import FunctionType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from hetmem._api import broadcasting, labels, lazy, pinned, whole
from hetmem._api.broadcasting import Nest, Passage
from hetmem._api.buffer import Buffer, new_result
from hetmem._api.hardware import default_queue
from hetmem._api.queue import Queue
from hetmem._api.signatures import SCALARS, geometry, signature
from hetmem._api.views import View
from hetmem._api.whole import Array, Home
from hetmem._execute.submit import is_current
from hetmem._kernel.binding import PythonForm, is_compound
from hetmem._kernel.contract import ArgumentType, ArrayType
from hetmem._kernel.elementwise import Elementwise, Loops
from hetmem._kernel.frontend import source
from hetmem._kernel.frontend.results import Results
from hetmem._kernel.language import Kernel, _plain_function
from hetmem._options import AUTO, Placement, check_option
from hetmem._plan.frame import WEAK, type_of

_NUMBERS = np.number | np.bool_ | int | float | complex
_MOST_CALLS = 256
_UNKNOWN = object()
_FLAT = Passage((0,), None, None, (-1,))
_SMALL = 1 << 18
"""For a buffer of fewer bytes, making a 1-D view would cost more than a 1-D launch saves."""
_restored: WeakKeyDictionary[Kernel, Vectorized] = WeakKeyDictionary()


class _Call(NamedTuple):
    """What is left to do for arguments of known types, once they have been checked."""

    form: PythonForm
    kernel: Kernel
    dtype: np.dtype[Any]
    """Whose pool a new result comes from."""
    on_host: bool
    """Whether that is an ndarray."""
    passages: tuple[Passage | None, ...]
    """For each argument and the result, the view that the launch gets. Empty if none needs one."""
    nest: Nest | None = None
    """With None, it holds for any arrays of one shape. Else for their very shapes and strides."""


class Vectorized(source.Wrapper):
    """A function of arrays. `@hm.vectorize` makes one."""

    def __init__(self, helper: FunctionType | source.Stored) -> None:
        self._helper = helper
        self._elementwise = Elementwise(helper)
        self._calls: dict[object, Any] = {}
        self._typed: dict[object, tuple[PythonForm, Results]] = {}
        self.__name__ = self._elementwise.name

    def __call__(
        self,
        /,
        *args: Any,
        out: Any = None,
        queue: Any = None,
        placement: Placement = AUTO,
        **named: Any,
    ) -> Any:
        """Apply the function to each element of the arguments, broadcast together."""
        call = None
        key: object = None
        if not named and (found := signature(args, out)) is not None:
            queue = default_queue() if queue is None else queue
            if isinstance(queue, Queue):
                shape, key = found[0], (queue.__hetmem__.engines, found[1])
                if shape is not None:
                    call = self._calls.get(key, _UNKNOWN)
                    if call is _UNKNOWN or (call is not None and not is_current(call.form)):
                        call = self._remember(key, self._learn(args, out, queue, len(shape)))
                if call is None:
                    key = (key, whole.room(queue), *map(geometry, (*args, out)))
                    call = self._calls.get(key)
                    call = call if call is not None and is_current(call.form) else None
        if call is None:
            return self._apply([*args, *named.values()], tuple(named), out, queue, placement, key)

        _, kernel, dtype, on_host, passages, nest = call
        shape = shape if nest is None else nest.shape
        if out is not None:
            result = out
        elif nest is not None:
            home, in_place = Home.HOST if on_host else Home.DEVICE, placement == "zero_copy"
            result = whole.new_array(shape, dtype, home, queue, nest.order, in_place).value
        elif on_host:
            result = pinned.result(
                queue.__hetmem__.pinning(), shape, dtype, None, placement == "zero_copy"
            )
        else:
            result = new_result(queue, shape, dtype)
        if not passages:
            if placement is AUTO:  # a keyword would cost a dict
                queue.parallel_for(shape, kernel, *args, result)
            else:
                queue.parallel_for(shape, kernel, *args, result, placement=placement)
            return result
        given = zip((*args, result), passages, strict=True)
        views = [value if passage is None else passage.of(value) for value, passage in given]
        extent = prod(shape) if nest is None else nest.extent
        queue.parallel_for(extent, kernel, *views, placement=placement)
        return result[()] if on_host and out is None and not shape else result

    def _remember(self, key: object, call: _Call | None) -> _Call | None:
        if len(self._calls) >= _MOST_CALLS:
            self._calls = {}
        self._calls[key] = call
        return call

    def _learn(self, args: Sequence[Any], out: Any, queue: Queue, rank: int) -> _Call | None:
        """Check a call on arrays of one shape. None says that its strides must be looked at."""
        given = self._arguments(args, self._labels(len(args), ()), queue)
        moves = [isinstance(each, Array) and len(each.shape) == rank for each in given]
        others = [each for each in (*args, out) if isinstance(each, np.ndarray | View)]
        if rank != 1 and not all(map(_is_in_c_order, others)):
            return None
        small = all(isinstance(each, View) and each.nbytes < _SMALL for each in others)
        flattens = not 1 <= rank <= (3 if small else 1)
        form, results = self._results(given, (), queue)
        if results.is_tuple or form.hidden:  # an outside array can be given another dtype
            return None
        if out is not None:
            whole.output_of(out, results.dtypes[0], self.__name__, queue)
        every = (0,) if flattens else tuple(range(rank))
        inputs = tuple(
            every if moving else () if isinstance(each, Array) else None
            for each, moving in zip(given, moves, strict=True)
        )
        kernel = self._elementwise.kernel(Loops(len(every), inputs, (every,), False, ()))
        on_host = all(each.home is Home.HOST for each in given if isinstance(each, Array))
        flat = tuple(_FLAT if moving else None for moving in (*moves, True)) if flattens else ()
        return _Call(form, kernel, results.dtypes[0], on_host, flat)

    def _apply(
        self,
        values: list[Any],
        keywords: tuple[str, ...],
        out: Any,
        queue: Any,
        placement: Any,
        key: object,
    ) -> Any:
        """Any call. If it has a `key`, the next one with that key can skip the checks."""
        names = self._labels(len(values) - len(keywords), keywords)
        check_option("placement", placement, Placement)
        queue = None if queue is None else whole.resolve(queue)
        outs = [] if out is None else list(out) if isinstance(out, tuple) else [out]
        # A graph reads its arguments at each run, and a reordered copy would go stale.
        movable = 0 if whole.is_graph(queue) else len(values)
        labelled = labels.align([*values, *outs], [*names, *["out"] * len(outs)], movable)
        given = values if labelled is None else labelled.values[: len(values)]
        args = self._arguments(given, names, queue)
        arrays = [each for each in args if isinstance(each, Array)]
        home = max((array.home for array in arrays), default=Home.HOST)
        if labelled is not None and not outs:
            labels.check_shape(labelled.shape, [array.shape for array in arrays])

        if home is Home.DASK and out is None and not whole.is_graph(queue):
            _, results = self._results(args, keywords, queue)
            made = lazy.apply(self, args, keywords, results, queue, placement)
            if labelled is not None and not any(map(whole.is_dask, values)):
                made = list(map(labelled.relabel, made))  # DataArrays held them
            return tuple(made) if results.is_tuple else made[0]

        queue = whole.resolve(queue)
        form, results = self._results(args, keywords, queue)
        if out is not None and len(outs) != len(results.dtypes):
            kind = ValueError if isinstance(out, tuple) else TypeError
            raise kind(
                f"`{self.__name__}` has {len(results.dtypes)} result(s), so out must be a tuple "
                "with one entry for each."
            )
        outs = outs or [None] * len(results.dtypes)
        targets = outs if labelled is None or out is None else labelled.values[len(values) :]
        args = [
            whole.computed(each, name) if isinstance(each, Array) else each
            for each, name in zip(args, names, strict=True)
        ]
        has_tables = out is not None and not _is_tableless(form, args)
        tables = self._tables(args, keywords, queue) if has_tables else []
        outputs, launch = self._launch(args, keywords, targets, tables, results, queue, placement)
        if key is not None and launch is not None and not (results.is_tuple or form.hidden):
            kernel, passages, nest = launch
            call = _Call(form, kernel, results.dtypes[0], home is Home.HOST, passages, nest)
            self._remember(key, call)
        made = []
        for own, result in zip(outs, outputs, strict=True):
            if own is None and labelled is not None and result.home is Home.HOST:
                made.append(labelled.relabel(result.value))
            else:
                made.append(whole.returned(result) if own is None else own)
        return tuple(made) if results.is_tuple else made[0]

    def _launch(
        self,
        args: list[Any],
        keywords: tuple[str, ...],
        outs: Sequence[Any],
        tables: Sequence[Array],
        results: Results,
        queue: Any,
        placement: Placement,
    ) -> tuple[list[Array], tuple[Kernel, tuple[Passage | None, ...], Nest] | None]:
        """Gives the arrays that take the results, and what was launched, if anything.

        Where `outs` has None, a new array takes the result.
        """
        inputs = [each for each in args if isinstance(each, Array)]
        given = {
            k: whole.output_of(out, dtype, self.__name__, queue)
            for k, (out, dtype) in enumerate(zip(outs, results.dtypes, strict=True))
            if out is not None
        }
        arrays = [*inputs, *given.values()]
        shape = broadcasting.broadcast([a.shape for a in inputs], [a.shape for a in given.values()])
        nest = broadcasting.nest(shape, tuple([array.geometry for array in arrays]))
        home, in_place = max((a.home for a in arrays), default=Home.HOST), placement == "zero_copy"
        new = functools.partial(
            whole.new_array, shape, home=home, queue=queue, order=nest.order, in_place=in_place
        )
        outputs = [given.get(k) or new(dtype) for k, dtype in enumerate(results.dtypes)]
        if 0 in shape:
            return outputs, None
        # A launch takes identical views for one array, and so would read a half-written table.
        if read := [k for k, out in given.items() if any(whole.meet(out, t) for t in tables)]:
            apart = [new(o.dtype) if k in read else o for k, o in enumerate(outputs)]
            self._launch(args, keywords, [o.value for o in apart], (), results, queue, placement)
            for k in read:
                _copier()(apart[k].value, out=outputs[k].value, queue=queue, placement=placement)
            return outputs, None
        loops = whole.streamable(nest, outputs[0].dtype.itemsize, queue)
        views, passages = [], list[Passage | None]()
        for each in (*args, *outputs):
            passage = broadcasting.passage(each.geometry, loops) if type(each) is Array else None
            passages.append(passage)
            if passage is None:
                views.append(each)
            else:
                views.append(each.value if passage.is_direct else passage.of(whole.viewable(each)))
        taken = tuple(None if each is None else each.loops for each in passages[: len(args)])
        written = tuple(each.loops for each in passages[len(args) :] if each is not None)
        kernel = self._elementwise.kernel(
            Loops(len(loops.loops), taken, written, results.is_tuple, keywords)
        )
        queue.parallel_for(loops.extent, kernel, *views, placement=placement)
        return outputs, (kernel, tuple(passages), nest) if loops is nest else None

    def _labels(self, count: int, keywords: tuple[str, ...]) -> list[str]:
        return [f"`{name}`" for name in self._elementwise.names(count, keywords)]

    @staticmethod
    def _arguments(values: Sequence[Any], names: Sequence[str], queue: Any) -> list[Any]:
        """An `Array` for each argument that is broadcast. The others go whole to each call."""
        return [
            value if _goes_whole(value) else whole.input_of(value, name, queue)
            for value, name in zip(values, names, strict=True)
        ]

    def _probe(
        self, args: Sequence[Any], keywords: tuple[str, ...]
    ) -> tuple[PythonForm, list[Any]]:
        arrays = [isinstance(each, Array) for each in args]
        given = [_Elements(each.dtype) if isinstance(each, Array) else each for each in args]
        return self._elementwise.probe(given, arrays, keywords)

    def _tables(self, args: Sequence[Any], keywords: tuple[str, ...], queue: Any) -> list[Array]:
        """The arrays that go whole to each element: inside an argument, or from outside."""
        form, leaves = self._probe(args, keywords)
        pairs = zip(leaves, form.labels, strict=True)
        return [
            whole.array_of(leaf, label, queue)
            for leaf, label in pairs
            if not isinstance(leaf, _Elements | _NUMBERS)
        ]

    def _results(
        self, args: Sequence[Any], keywords: tuple[str, ...], queue: Any
    ) -> tuple[PythonForm, Results]:
        """With no `queue`, the dtypes are those of an accelerator with doubles."""
        doubles = queue is None or whole.has_doubles(queue)
        kinds = [each.dtype if isinstance(each, Array) else (type(each),) for each in args]
        key = (doubles, keywords, *kinds)
        if (known := self._typed.get(key)) is not None and known[0].is_current():
            return known
        form, leaves = self._probe(args, keywords)
        types: list[ArgumentType] = []
        shapes = {}
        for k, (leaf, label) in enumerate(zip(leaves, form.labels, strict=True)):
            if isinstance(leaf, _Elements):
                types.append(ArrayType(leaf.dtype, 1))
            elif isinstance(leaf, np.number | np.bool_) or type(leaf) in WEAK:
                types.append(type_of(leaf))
            elif isinstance(leaf, int | float | complex):
                types.append(type_of(next(kind(leaf) for kind in WEAK if isinstance(leaf, kind))))
            else:
                array = whole.array_of(leaf, label, queue)
                types.append(ArrayType(array.dtype, len(array.shape)))
                shapes[k] = array.shape
        arguments = form, tuple(types), doubles, lambda position, axis: shapes[position][axis]
        found = form, self._elementwise.results(*arguments)
        if _is_tableless(form, args):
            self._typed[key] = found
        return found

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self._elementwise.carrier,)

    def __dask_tokenize__(self) -> tuple[str, ...]:
        return "hetmem.vectorize", *self._elementwise.carrier.__dask_tokenize__()

    def __repr__(self) -> str:
        return f"<hetmem vectorized function {self.__name__}>"


class _Elements:
    """Stands for an array while the function is typed."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self.dtype = dtype


@functools.cache
def _copier() -> Vectorized:
    """Unlike `queue.copy`, it takes every kind of `out`."""

    def copy(value: Any) -> Any:
        return value

    return vectorize(copy)


def _is_tableless(form: PythonForm, args: Sequence[Any]) -> bool:
    """Whether a call has only numbers, and arrays that are broadcast."""
    return not form.hidden and all(isinstance(v, Array) or type(v) in SCALARS for v in args)


def _goes_whole(value: Any) -> bool:
    """As for a ufunc, a plain tuple is an array."""
    if type(value) in (np.ndarray, Buffer, tuple):
        return False
    return isinstance(value, _NUMBERS) or is_compound(value)


def _is_in_c_order(array: Any) -> bool:
    """The answer is the same for all arrays of one signature."""
    return bool(array.__hetmem__.order == "C" if isinstance(array, View) else array.flags["C"])


def _restore(carrier: Kernel) -> Vectorized:
    """What stored pickles call. All the tasks that carry one kernel get one function."""
    if carrier not in _restored:
        start = carrier.__hetmem__.origin.start
        assert isinstance(start, tuple)
        helpers: list[source.Stored] = []
        helpers += [source.Stored(definition, helpers, start[1]) for definition in start[0]]
        _restored[carrier] = Vectorized(helpers[1])
    return _restored[carrier]


def vectorize(function: Callable[..., object]) -> Vectorized:
    """Make a function of arrays of a function of scalars, as `f(*args, out=None, queue=None)`.

    It broadcasts and promotes as a ufunc does. Kernels can call it as a helper.
    """
    plain = _plain_function(function, "vectorize")
    source.mark(plain)
    vectorized = Vectorized(plain)
    functools.update_wrapper(vectorized, plain, updated=())
    return vectorized
