"""Work that is recorded first, and then planned and run as a whole."""

from __future__ import annotations

from typing import Any, NamedTuple, NoReturn, Self

from numpy.typing import DTypeLike

from hetmem import _terminal
from hetmem._api.buffer import Buffer
from hetmem._api.event import Event
from hetmem._api.graph_text import explain
from hetmem._api.queue import After, Queue, tasks_of
from hetmem._execute.engine import Engine
from hetmem._execute.graphs import Runner
from hetmem._fleet.graphs import FleetRunner
from hetmem._fleet.router import Router
from hetmem._kernel.language import Kernel
from hetmem._kernel.native import NativeKernel
from hetmem._options import AUTO, Mode, Placement, ShapeLike, as_dtype, as_shape

_NO_EVENTS = ()
_new = object.__new__


class _Temporary(Buffer):
    """A buffer that exists only while its graph runs. Its storage refuses all other work."""

    def _check_cpu_access(self, mode: Mode) -> None:
        self._storage.check_open()

    def __repr__(self) -> str:
        return f"<hetmem.Buffer {self._describe()}, a graph's temporary>"


class _Parts(NamedTuple):
    router: Router
    recording: Any


class Graph:
    """A queue's calls, recorded so that they can be fused and streamed together.

    The result of `run` is that of the same calls on the queue, in order.
    """

    def __init__(self, queue: Queue) -> None:
        if not isinstance(queue, Queue):
            raise TypeError(
                f"Graph takes a Queue, not {type(queue).__name__}. "
                "For an accelerator, pass acc.queue."
            )
        router = queue.__hetmem__
        where, backlog = router.where, router.backlog
        self._runner = Runner(where, backlog) if isinstance(where, Engine) else FleetRunner(where)
        self._recording = self._runner.recording
        self.__hetmem__ = _Parts(router, self._recording)

    def parallel_for(
        self,
        extent: ShapeLike,
        kernel: Kernel | NativeKernel,
        *args: Any,
        group: ShapeLike | None = None,
        placement: Placement = AUTO,
        **named: Any,
    ) -> None:
        """Record a launch. Its arguments are checked now, and its scalars are fixed."""
        self._recording.launch(extent, kernel, args, named, group, placement)

    def copy(self, src: Any, dst: Any) -> None:
        """Record a copy between arrays of equal shape and dtype."""
        self._recording.copy(src, dst)

    def fill(self, dst: Any, value: Any) -> None:
        """Record the setting of every element of `dst` to one value."""
        self._recording.fill(dst, value)

    def temporary(self, shape: ShapeLike, dtype: DTypeLike) -> Buffer:
        """A buffer for this graph's calls alone. It starts each run with no contents."""
        made = _new(_Temporary)
        made.__hetmem__ = self._recording.temporary(as_shape(shape), as_dtype(dtype))
        return made

    def run(self, after: After = (), progress: bool = False) -> Event:
        """Run the calls on the present contents of their arrays.

        Plain arrays hold their results on return. With `progress`, it shows a bar and waits.
        """
        tasks = None if after is _NO_EVENTS else tasks_of(after)
        if not progress:
            return Event(self._runner.run(tasks, None))
        with _terminal.share_done("graph") as show:
            return Event(self._runner.run(tasks, show))

    def explain(self) -> str:
        """What is fused, what streams together, and what forces each break. Nothing runs."""
        runner = self._runner
        if isinstance(runner, FleetRunner):
            return runner.explain(explain)
        return explain(runner.schedule(), runner.engine.id)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.run()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Graph cannot be pickled. Pass the function that records it.")

    def __repr__(self) -> str:
        where = ", ".join(self.__hetmem__.router.ids)
        return f"<hetmem.Graph of {len(self._recording.calls)} calls on {where}>"
