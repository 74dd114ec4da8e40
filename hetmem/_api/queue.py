"""Where work is submitted."""

from __future__ import annotations

import importlib
import os
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn, Self

from hetmem._api.event import Event
from hetmem._api.handle import Handle, engine_of
from hetmem._errors import HetmemError
from hetmem._execute import copying
from hetmem._execute.engine import Engine
from hetmem._execute.submit import launch
from hetmem._fleet.fleet import fleet_of
from hetmem._fleet.launches import Launcher
from hetmem._kernel.language import Kernel
from hetmem._kernel.native import NativeKernel
from hetmem._memory.tasks import Backlog, Task
from hetmem._options import AUTO, Placement, ShapeLike

After = Event | Iterable[Event]
_NO_EVENTS = ()
_new = object.__new__


class Queue:
    """Work for an accelerator, ordered by the data that it touches.

    Given several, it runs each launch or graph where that is cheapest, or splits it among them.
    With `in_order`, it also keeps the order of submission.
    """

    def __init__(self, acc: Handle | Iterable[Handle], in_order: bool = False) -> None:
        several = isinstance(acc, Iterable) and not isinstance(acc, str)
        given: Any = acc if several else [acc]
        self._backlog = Backlog(bool(in_order))
        self._use(tuple(dict.fromkeys(map(engine_of, given))), ())

    def _use(self, engines: tuple[Engine, ...], reserves: tuple[Engine, ...]) -> None:
        if not engines:
            raise ValueError("a Queue needs an accelerator. Pass one, or use hm.default_queue().")
        self._engines = (*engines, *reserves)
        self._where: Engine | Launcher = engines[0]
        if len(self._engines) > 1:
            self._where = Launcher(fleet_of(engines, reserves), self._backlog)

    def _engine_for(self, *arrays: Any) -> Engine:
        where = self._where
        return where if isinstance(where, Engine) else where.engine_for(*arrays)

    def parallel_for(
        self,
        extent: ShapeLike,
        kernel: Kernel | NativeKernel,
        *args: Any,
        group: ShapeLike | None = None,
        placement: Placement = AUTO,
        after: After = (),
        **named: Any,
    ) -> Event:
        """Run `kernel` once for each index of `extent`, the last part varying fastest.

        `args` and any other keywords are the kernel's.
        """
        tasks = None if after is _NO_EVENTS else _tasks_of(after)
        event = _new(Event)  # which spares the call of `__init__`
        event.__hetmem__ = launch(
            self._where, self._backlog, extent, kernel, args, named, group, placement, tasks
        )
        return event

    def copy(self, src: Any, dst: Any, after: After = ()) -> Event:
        """Copy between any two of ndarray, Allocation and Buffer, of equal shape and dtype."""
        engine = self._engine_for(src, dst)
        return Event(copying.copy(engine, self._backlog, src, dst, _tasks_of(after)))

    def fill(self, dst: Any, value: Any, after: After = ()) -> Event:
        """Set every element of `dst` to one value."""
        tasks = None if after is _NO_EVENTS else _tasks_of(after)
        return Event(copying.fill(self._engine_for(dst), self._backlog, dst, value, tasks))

    def wait(self) -> None:
        """Wait for all work so far, and raise the first failure that nothing has raised yet."""
        self._backlog.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None and not issubclass(kind, Exception):
            return
        try:
            self.wait()
        except HetmemError:
            if kind is None:
                raise

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Queue cannot be pickled. Pass its accelerator's id, and make another.")

    def __repr__(self) -> str:
        return f"<hetmem.Queue on {', '.join(ids_of(self))}{', in order' * self._backlog.in_order}>"


_defaults: dict[str | None, Queue] = {}
"""By the value of HETMEM_ACCELERATOR."""


def default_queue() -> Queue:
    """A queue over all the hardware here, or over what HETMEM_ACCELERATOR selects.

    Functions of whole arrays use it, unless they are given another.
    """
    selector = os.environ.get("HETMEM_ACCELERATOR")
    if selector not in _defaults:
        _defaults.setdefault(selector, queue_among(_hardware().selected()))
    return _defaults[selector]


def queue_among(accelerators: Sequence[Handle]) -> Queue:
    """The default queue of a machine that has just these."""
    chosen, reserves = _hardware().one_for_each_device(accelerators)
    queue: Queue = chosen[0].queue if len(accelerators) == 1 else Queue(chosen)
    if reserves:
        queue._use(*(tuple(map(engine_of, each)) for each in (chosen, reserves)))  # noqa: SLF001
    return queue


def _hardware() -> Any:
    """Accelerators have queues, so this cannot be imported above."""
    return importlib.import_module("hetmem._api.hardware")


def engines_of(queue: Queue) -> tuple[Engine, ...]:
    """Where its work may run, best first."""
    return queue._engines  # noqa: SLF001


def latest_of(queue: Queue) -> Engine:
    """Where its next work on buffers will most likely run."""
    where = queue._where  # noqa: SLF001
    return where if isinstance(where, Engine) else where.latest


def likeliest_of(queue: Queue, arrays: Sequence[Any]) -> Engine:
    """Where light work on these arrays will most likely run."""
    where = queue._where  # noqa: SLF001
    return where if isinstance(where, Engine) else where.holder_of(arrays) or where.fleet.host


def pinning_of(queue: Queue) -> Engine:
    """For which its results on the host are pinned. No GPU is started for that."""
    where = queue._where  # noqa: SLF001
    if isinstance(where, Engine):
        return where
    engine: Engine = where.gpu if where.gpu is not None and where.gpu.started else where.fleet.host
    return engine


def ids_of(queue: Queue) -> list[str]:
    """Those of the accelerators that it chooses among."""
    where = queue._where  # noqa: SLF001
    return [engine.id for engine in ([where] if isinstance(where, Engine) else where.engines)]


def _tasks_of(after: After) -> list[Task] | None:
    events = list(after) if isinstance(after, Iterable) else [after] if after else []
    for event in events:
        if not isinstance(event, Event):
            raise TypeError(f"after takes events, not {type(event).__name__}")
    return [event.__hetmem__ for event in events] or None
