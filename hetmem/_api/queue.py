"""Where work is submitted."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NoReturn, Self

from hetmem._api.event import Event
from hetmem._api.handle import Handle, engine_of
from hetmem._errors import HetmemError
from hetmem._execute import copying
from hetmem._execute.submit import launch
from hetmem._fleet.router import Router
from hetmem._kernel.language import Kernel
from hetmem._kernel.native import NativeKernel
from hetmem._memory.tasks import Task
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
        engines = tuple(dict.fromkeys(map(engine_of, given)))
        if not engines:
            raise ValueError("a Queue needs an accelerator. Pass one, or use hm.default_queue().")
        self.__hetmem__ = Router(engines, (), bool(in_order))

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
        tasks = None if after is _NO_EVENTS else tasks_of(after)
        router, event = self.__hetmem__, _new(Event)  # which spares the call of `__init__`
        event.__hetmem__ = launch(
            router.where, router.backlog, extent, kernel, args, named, group, placement, tasks
        )
        return event

    def copy(self, src: Any, dst: Any, after: After = ()) -> Event:
        """Copy between any two of ndarray, Allocation and Buffer, of equal shape and dtype."""
        router = self.__hetmem__
        return Event(
            copying.copy(router.engine_for(src, dst), router.backlog, src, dst, tasks_of(after))
        )

    def fill(self, dst: Any, value: Any, after: After = ()) -> Event:
        """Set every element of `dst` to one value."""
        tasks = None if after is _NO_EVENTS else tasks_of(after)
        router = self.__hetmem__
        return Event(copying.fill(router.engine_for(dst), router.backlog, dst, value, tasks))

    def wait(self) -> None:
        """Wait for all work so far. Of the failures that nothing has raised yet, raise one."""
        self.__hetmem__.backlog.wait()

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
        router = self.__hetmem__
        return f"<hetmem.Queue on {', '.join(router.ids)}{', in order' * router.backlog.in_order}>"


def tasks_of(after: After) -> list[Task] | None:
    events = list(after) if isinstance(after, Iterable) else [after] if after else []
    for event in events:
        if not isinstance(event, Event):
            raise TypeError(f"after takes events, not {type(event).__name__}")
    return [event.__hetmem__ for event in events] or None
