"""A vectorized function of Dask arrays, as a Dask array."""

from __future__ import annotations

import importlib
import operator
import pickle
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from hetmem._api.broadcasting import broadcast
from hetmem._api.discovery import accelerator
from hetmem._api.hardware import default_queue
from hetmem._api.queue import Queue
from hetmem._api.views import View
from hetmem._api.whole import Array, Home
from hetmem._kernel.frontend.results import Results

PLUGIN_NAME = "hetmem"


class _Task:
    """What runs on each block. `given` has the arguments, with `...` for each array."""

    def __init__(
        self,
        function: Any,
        given: list[Any],
        keywords: tuple[str, ...],
        results: Results,
        queue: Queue | None,
        placement: str,
    ) -> None:
        self.function, self.given, self.keywords = function, given, keywords
        self.results, self.placement, self.queue = results, placement, queue
        self.ids = [] if queue is None else queue.__hetmem__.ids

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "queue": None}  # another process finds the accelerator by its id

    def __dask_tokenize__(self) -> object:
        tokenize = importlib.import_module("dask.base").tokenize
        return tokenize(self.function, self.given, self.keywords, self.placement, self.ids)

    def __call__(self, *blocks: Any) -> Any:
        rest, count = iter(blocks), len(self.given) - len(self.keywords)
        args = [next(rest) if value is ... else value for value in self.given]
        named = dict(zip(self.keywords, args[count:], strict=True))
        made = self.function(*args[:count], queue=self._queue(), placement=self.placement, **named)
        # An accelerator without doubles gives float32 where Dask was promised float64.
        dtypes, is_tuple = self.results
        return tuple(map(np.asarray, made, dtypes)) if is_tuple else np.asarray(made, dtypes[0])

    def _queue(self) -> Queue:
        if self.ids:
            found = [] if self.queue else [accelerator(each) for each in self.ids]
            return self.queue or (Queue(found) if found[1:] else found[0].queue)
        chosen = assigned()
        return default_queue() if chosen is None else accelerator(chosen).queue


def assigned() -> str | None:
    """In a task, the id of the accelerator that `hetmem.dask.AcceleratorPlugin` gave its worker."""
    if "distributed" not in sys.modules:
        return None
    try:
        plugin = importlib.import_module("distributed").get_worker().plugins.get(PLUGIN_NAME)
    except ValueError:  # this is no worker
        return None
    return None if plugin is None else plugin.__hetmem__


def apply(
    function: Any,
    args: Sequence[Any],
    keywords: tuple[str, ...],
    results: Results,
    queue: Queue | None,
    placement: str,
) -> list[Any]:
    """One lazy array for each result. The arrays among `args` are `Array`s."""
    da = importlib.import_module("dask.array")
    arrays = [_as_dask(da, each) for each in args if isinstance(each, Array)]
    known = [tuple(1 if n != n else n for n in array.shape) for array in arrays]  # NaN is unknown
    axes = tuple(range(len(broadcast(known, ()))))
    given = [... if isinstance(each, Array) else each for each in args]
    # Dask names the result after the function now, so its globals must not change before it runs.
    fixed = pickle.loads(pickle.dumps(function))
    metas = [np.empty((0,) * len(axes), dtype) for dtype in results.dtypes]
    blocks = da.blockwise(
        _Task(fixed, given, keywords, results, queue, placement),
        axes,
        *(part for array in arrays for part in (array, axes[len(axes) - array.ndim :])),
        token=function.__name__,
        dtype=metas[0].dtype,
        meta=metas[0],
    )
    if not results.is_tuple:
        return [blocks]
    return [
        da.blockwise(operator.getitem, axes, blocks, axes, k, None, dtype=meta.dtype, meta=meta)
        for k, meta in enumerate(metas)
    ]


def _as_dask(da: Any, array: Array) -> Any:
    if array.home is Home.DASK:
        return array.value
    if not isinstance(array.value, np.ndarray | View):
        raise TypeError(
            f"a {type(array.value).__name__} cannot go to Dask's workers. Pass an ndarray."
        )
    value = np.array(array.value) if isinstance(array.value, View) else array.value
    return da.from_array(value, chunks=-1)
