"""The handle of queued work."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import suppress
from typing import Any, NoReturn

from hetmem._locks import gate
from hetmem._memory.tasks import Task, current_holder, refuse_endless_wait
from hetmem._threads import Helpers

_awaiters = Helpers(256)


class Event:
    """Queued work. Wait for it, poll it, `await` it, or pass it to later work in `after`."""

    __slots__ = ("__hetmem__",)

    def __init__(self, task: Task) -> None:
        self.__hetmem__ = task

    def wait(self) -> None:
        """Block until the work has ended, and raise its failure if it has one."""
        self.__hetmem__.join()

    def done(self) -> bool:
        """Whether the work has ended, in success or failure."""
        with gate():
            return self.__hetmem__.poll()

    def __await__(self) -> Generator[Any, None, None]:
        if not self.done():
            import asyncio

            task, me = self.__hetmem__, current_holder()
            refuse_endless_wait([task], lambda holder: holder in (me, (me[0], None)))
            loop, ended = asyncio.get_running_loop(), asyncio.Event()

            def watch() -> None:
                with suppress(Exception, SystemExit):  # `wait` raises it below
                    task.settle()
                with suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(ended.set)

            _awaiters.submit(watch)
            yield from ended.wait().__await__()
        self.wait()

    def __reduce__(self) -> NoReturn:
        raise TypeError("an Event cannot be pickled. Wait for it, and pass on the data.")

    def __repr__(self) -> str:
        state = "pending" if not self.done() else "failed" if self.__hetmem__.failure else "done"
        return f"<hetmem.Event {state}>"
