"""Kernels on Dask arrays, for data beyond one machine. Dask does all the scheduling."""

from __future__ import annotations

import asyncio
import os
import pickle
from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from hetmem._api import discovery
from hetmem._api.accelerator import Accelerator
from hetmem._api.accessor import Accessor
from hetmem._api.allocation import Allocation
from hetmem._api.buffer import Buffer
from hetmem._api.lazy import PLUGIN_NAME, assigned
from hetmem._kernel.language import Kernel
from hetmem._kernel.native import NativeKernel
from hetmem._options import as_dtype

try:
    import dask.array as da
    from distributed import WorkerPlugin
except ImportError as error:
    raise ImportError(
        f'hetmem.dask needs Dask ({error}). Install it: pip install "dask[array,distributed]"'
    ) from error

__all__ = ["AcceleratorPlugin", "current_accelerator", "map_blocks"]


def map_blocks(kernel: Kernel | NativeKernel, *args: Any, dtype: DTypeLike | None = None) -> Any:
    """Call `kernel(i, *args, out)` on each block of the Dask arrays among `args`.

    Returns the `out` blocks as a Dask array with the first one's shape and chunks, and by default
    its dtype. `i` counts within the block, and `out` starts as zeros. Other arguments go whole to
    every block. The kernel may write only to `out`, since Dask can run a task twice.
    """
    if not isinstance(kernel, Kernel | NativeKernel):
        raise TypeError(f"map_blocks takes a function marked @hm.kernel, not {kernel!r}")
    first = next((value for value in args if isinstance(value, da.Array)), None)
    if first is None:
        raise TypeError("map_blocks needs a Dask array. For NumPy arrays, use queue.parallel_for.")
    if not 1 <= first.ndim <= 3:
        raise ValueError(f"a kernel's index has 1 to 3 parts, but the array has {first.ndim} axes")
    element = as_dtype(first.dtype if dtype is None else dtype)
    axes = tuple(range(first.ndim))
    # Dask names the result after the kernel now, so its globals must not change before it runs.
    fixed = pickle.loads(pickle.dumps(kernel))
    pairs = [fixed, None, element, None]
    for value in args:
        if isinstance(value, da.Array):
            pairs += [_cut_like(first, value), axes]
        else:
            pairs += [_whole(value), None]
    return da.blockwise(
        _run_block,
        axes,
        *pairs,
        leader=next(k for k, value in enumerate(args) if value is first),
        token=kernel.__name__ if isinstance(kernel, Kernel) else kernel.__hetmem__.name,
        align_arrays=False,
        dtype=element,
        meta=np.empty((0,) * first.ndim, element),
    )


def _cut_like(first: Any, array: Any) -> Any:
    if not np.array_equal(array.shape, first.shape, equal_nan=True):
        raise ValueError(
            f"Dask arrays must have one shape, not {first.shape} and {array.shape}. Broadcast "
            "them, or pass a NumPy array, which goes whole to every block."
        )
    return array.rechunk(first.chunks)


def _whole(value: Any) -> Any:
    if isinstance(value, Allocation | Accessor):
        raise TypeError(
            f"an {type(value).__name__} cannot go to another process. Pass a Buffer or an ndarray."
        )
    return np.array(value) if isinstance(value, Buffer) else value


def _run_block(
    kernel: Kernel | NativeKernel, dtype: np.dtype[Any], *args: Any, leader: int
) -> np.ndarray[Any, Any]:
    out = np.zeros(args[leader].shape, dtype)
    current_accelerator().queue.parallel_for(out.shape, kernel, *map(_read_only, args), out)
    return out


def _read_only(value: Any) -> Any:
    """Dask shares a block among the tasks that use it."""
    if isinstance(value, np.ndarray):
        value = value.view()
        value.flags.writeable = False
    return value


def current_accelerator() -> Accelerator:
    """In a task, the accelerator that `AcceleratorPlugin` gave its worker; else the default."""
    return discovery.accelerator(assigned())


class AcceleratorPlugin(WorkerPlugin):  # type: ignore[misc]
    """Gives each worker the accelerator that the fewest workers on its host have.

    A selector is an accelerator's id, or a backend's name, which stands for its best accelerator
    and any other GPUs of that type. The default is `HETMEM_ACCELERATOR`, else the best backend.
    """

    name = PLUGIN_NAME
    __hetmem__: str | None = None
    """The id of its worker's accelerator."""

    def __init__(self, *selectors: str) -> None:
        for selector in selectors:
            if not isinstance(selector, str):
                raise TypeError(f'a selector is a string such as "cuda:0", not {selector!r}')
        self._selectors = selectors

    async def setup(self, worker: Any) -> None:
        # Starting a driver takes seconds, in which the worker must keep answering the scheduler.
        offered = await asyncio.to_thread(_candidates, self._selectors)
        reply = await worker.scheduler.run_function(
            function=pickle.dumps(_claim), args=pickle.dumps((worker.address, offered))
        )
        if reply["status"] != "OK":
            raise RuntimeError(f"the scheduler gave no accelerator: {reply['exception_text']}")
        self.__hetmem__ = reply["result"]

    def __repr__(self) -> str:
        return f"hetmem.dask.AcceleratorPlugin({', '.join(map(repr, self._selectors))})"


def _candidates(selectors: tuple[str, ...]) -> list[str]:
    default = os.environ.get("HETMEM_ACCELERATOR", "").strip()
    ids = []
    for selector in selectors or (default or discovery.accelerator().backend,):
        best = discovery.accelerator(selector)
        if ":" in selector or best.type == "cpu":  # CPU runtimes all use the same cores.
            ids.append(best.id)
        else:
            peers = discovery.find(best.backend).accelerators
            ids += [acc.id for acc in peers if acc.type == best.type]
    return ids


def _claim(address: str, offered: list[str], dask_scheduler: Any) -> str:
    """Runs on the scheduler, so claims are made one at a time, and each ends with its worker."""
    me = dask_scheduler.workers[address]
    others = [w for w in dask_scheduler.workers.values() if w.host == me.host and w is not me]
    taken = Counter(worker.extra.get(PLUGIN_NAME) for worker in others)
    me.extra[PLUGIN_NAME] = chosen = min(offered, key=taken.__getitem__)
    return chosen
