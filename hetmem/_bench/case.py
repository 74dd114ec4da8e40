"""A problem laid out in pageable, pinned or device memory, ready to run, reset and check."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any, Literal, get_args

import numpy as np

import hetmem as hm
from hetmem._bench import arrays, kernels
from hetmem._bench.arrays import Array
from hetmem._bench.own import Arguments
from hetmem._bench.timing import Rival, placed
from hetmem._bench.workloads import BuiltIn, Problem, Workload

Data = Literal["pageable", "pinned", "resident"]
Placement = Literal["copy", "zero_copy", "stream", "auto"]
DATA: tuple[Data, ...] = get_args(Data)
PLACEMENTS: tuple[Placement, ...] = get_args(Placement)


class Arena:
    """What one case after another reuses, since pinning, first touches and NumPy are slow."""

    def __init__(self, acc: hm.Accelerator, values: Array | None = None) -> None:
        self.acc = acc
        self._values = np.empty(0, np.float32) if values is None else values
        self._blocks: dict[tuple[str, bool], Array] = {}
        self._posed: dict[tuple[BuiltIn, int], Problem] = {}

    def values(self, nbytes: int) -> Array:
        if self._values.nbytes < nbytes:
            self._values = arrays.seeded(nbytes)
        return self._values[: nbytes // 4]

    def problem(self, workload: BuiltIn, nbytes: int) -> Problem:
        if (workload, nbytes) not in self._posed:
            self._posed.clear()
            self._posed[workload, nbytes] = workload.pose(self.values(nbytes))
        return self._posed[workload, nbytes]

    def like(self, model: Array, role: str, pinned: bool) -> Array:
        block = self._blocks.pop((role, pinned), None)
        if block is None or block.nbytes < model.nbytes:
            del block
            size = model.nbytes
            block = hm.empty(size, np.uint8, on=self.acc) if pinned else np.empty(size, np.uint8)
            arrays.fill(block, 0)
        self._blocks[role, pinned] = block
        return block[: model.nbytes].view(model.dtype).reshape(model.shape)


class Case(AbstractContextManager["Case"]):
    """Only `run` is to be timed. Call `reset` before each run, or `poison` before a checked one.

    Pageable and pinned data starts and ends in host arrays. Resident data is in buffers whose only
    current copy is in device memory, and the result stays wherever the launch leaves it.
    """

    def __init__(
        self, arena: Arena, problem: Problem, data: Data = "pageable", queue: hm.Queue | None = None
    ) -> None:
        self._home = arena.acc.queue
        self._queue = queue or self._home
        self._problem = problem
        pinned = data != "pageable"
        self._arrays = list(problem.inputs)
        if pinned:
            for k, source in enumerate(problem.inputs):
                self._arrays[k] = arena.like(source, f"input {k}", pinned)
                arrays.copy(source, self._arrays[k])
        self._output = arena.like(problem.expected, "output", pinned)
        self._arrays.append(self._output)
        if problem.iterates:
            self._arrays.append(arena.like(problem.expected, "scratch", pinned))
        self._buffers = [hm.Buffer(array) for array in self._arrays if data == "resident"]
        self._launches = problem.launches(*(self._buffers or self._arrays))

    def __exit__(self, *_: object) -> None:
        while self._buffers:
            buffer = self._buffers.pop()
            buffer.discard()
            buffer.close()

    def run(self, placement: Placement) -> None:
        """Do the work, and wait for it."""
        if self._buffers or not self._problem.iterates:
            self._launch(self._launches, placement)
            return
        with ExitStack() as stack:
            buffers = [stack.enter_context(hm.Buffer(array)) for array in self._arrays]
            self._launch(self._problem.launches(*buffers), placement)
            buffers[-1].discard()

    def rival(self, placement: Placement) -> Rival:
        """It has nothing round a single launch on plain arrays, which needs no wait."""
        run: Callable[[], object] = partial(self.run, placement)
        if not (self._buffers or self._problem.iterates):
            run = partial(self._queue.parallel_for, *self._launches[0], placement=placement)
        return placed(placement, run=run, reset=self.reset, poison=self.poison, check=self.check)

    def reset(self) -> None:
        """Put the data back where it starts."""
        accumulates = self._problem.accumulates
        if not self._buffers:
            if accumulates:
                self._output.fill(0)
            return
        inputs = len(self._problem.inputs)
        start = self._output.dtype.type(0 if accumulates else arrays.POISON)
        self._launch(
            [(b.shape, kernels.rewrite, b) for b in self._buffers[:inputs]]
            + [(b.shape, kernels.assign, b, start) for b in self._buffers[inputs:]],
            "copy",
            self._home,
        )

    def poison(self) -> None:
        """Reset, and wipe out the results of earlier runs, so that they cannot pass a check."""
        for k in range(len(self._problem.inputs), len(self._arrays)):
            arrays.fill(self._arrays[k], -1 if self._problem.accumulates else arrays.POISON)
            if self._buffers:
                self._buffers[k].refresh()
        self.reset()

    def check(self) -> str | None:
        """Say how the last run's result differs from NumPy's, if it does."""
        if self._buffers:
            self._buffers[len(self._problem.inputs)].synchronize()
        return arrays.difference(self._output, self._problem.expected, self._problem.tolerance)

    def _launch(self, launches: Any, placement: Placement, queue: hm.Queue | None = None) -> None:
        queue = queue or self._queue
        try:
            for launch in launches:
                queue.parallel_for(*launch, placement=placement)
        finally:
            queue.wait()


def placements(
    stack: ExitStack,
    arena: Arena,
    size: int,
    workload: Workload,
    data: Data = "pageable",
    queue: hm.Queue | None = None,
) -> Callable[[Any], Rival]:
    """The scenario of a workload under each placement, on the arena's own queue or another."""
    if isinstance(workload, BuiltIn):
        return stack.enter_context(Case(arena, arena.problem(workload, size), data, queue)).rival
    made = workload.make(size)
    args = made if isinstance(made, tuple | list) else [made]
    return Arguments(workload.run, args, workload.expected).rivals(stack, arena.acc, data, queue)
