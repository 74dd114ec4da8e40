"""Where work is submitted."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np

from hetmem._errors import HetmemError
from hetmem._kernel.language import Kernel
from hetmem._kernel.native import NativeKernel
from hetmem._memory.tasks import Backlog
from hetmem._options import Placement, ShapeLike
from hetmem._runtime import copying, tracing
from hetmem._runtime.accessor import Accessor
from hetmem._runtime.allocation import Allocation
from hetmem._runtime.arguments import Constant, Local
from hetmem._runtime.binding import Binding, operand_of, overlap
from hetmem._runtime.buffer import Buffer
from hetmem._runtime.event import Event
from hetmem._runtime.job import Job, Turn
from hetmem._runtime.operands import Operand, plain
from hetmem._runtime.repeats import Repeat, repeat_of
from hetmem._runtime.storage import Storage
from hetmem._runtime.views import engine_of

if TYPE_CHECKING:
    from hetmem._runtime.accelerator import Accelerator

After = Event | Iterable[Event]

_MOST_REPEATS = 1024
_MOST_VARIANTS = 4
"""Launches with one key may differ in a loop bound, say, or in whether their arrays are pinned."""
_KEYS: dict[type, Callable[[Any], object]] = {
    **dict.fromkeys((bool, int, float, complex), type),
    **{np.dtype(code).type: type for code in "?bhilqBHILQefdFD"},
    **dict.fromkeys((Buffer, Allocation), attrgetter("_key")),
    np.ndarray: attrgetter("dtype", "shape", "strides"),
    Local: attrgetter("_shape", "_dtype"),
    Constant: lambda constant: (constant._buffer._key,),
    Accessor: attrgetter("_view._key", "_mode", "_engine", "_placement"),
}
"""What a repeated launch must match of each argument. One with any other type cannot repeat."""


class Queue:
    """Work for one accelerator, ordered by the data that it touches.

    With `in_order`, it also keeps the order of submission.
    """

    def __init__(self, acc: Accelerator, in_order: bool = False) -> None:
        self._engine = engine_of(acc)
        self._backlog = Backlog()
        self._turn = Turn(self._backlog, bool(in_order))
        self._repeats: dict[object, tuple[Repeat, ...]] = {}
        self._storages: dict[object, list[Storage]] = {}
        self._sweep_at = 16

    def parallel_for(
        self,
        extent: ShapeLike,
        kernel: Kernel | NativeKernel,
        *args: Any,
        group: ShapeLike | None = None,
        placement: Placement = "auto",
        after: After = (),
    ) -> Event:
        """Run `kernel` once for each index of `extent`, the last part varying fastest."""
        parts: list[object] = [kernel, extent, type(extent), group, placement]
        try:
            for value in args:
                parts.append(_KEYS[type(value)](value))
            key: object = tuple(parts)
            repeats = self._repeats.get(key)
        except (KeyError, TypeError):
            key = repeats = None
        if repeats is not None and not after and not tracing.active:
            for repeat in repeats:
                event = repeat(args)
                if event is not None:
                    if repeat is not repeats[0]:
                        self._remember(key, repeat)
                    return event
        return self._launch(
            key, Binding(self._engine, extent, kernel, args, group, placement), after
        )

    def _launch(self, key: object, binding: Binding, after: After) -> Event:
        turn, snapshots = self._turn_after(after), list[Buffer]()
        try:
            launch = binding.launch(
                lambda operand, why: self._snapshot(turn, operand, why, snapshots)
            )
            arguments = launch.arguments.values()
            job = Job(turn, blocking=any(a.operand.storage is None for a in arguments))
            if 0 in launch.call.extent:
                return job.run(lambda _: None)
            for argument in arguments:
                job.use(argument.operand, not argument.usage.overwrites, argument.usage.writes)
            launch.check(job)
            event = job.run(launch)
        finally:
            for snapshot in snapshots:
                snapshot.close()
        if key is not None and binding.repeatable and not job.observer.forbids and job.task.issued:
            repeat = repeat_of(launch, self._turn)
            if repeat is not None:
                if len(self._repeats) >= self._sweep_at:
                    self._sweep()
                self._storages[key] = [a.operand.storage for a in arguments if a.operand.storage]
                self._remember(key, repeat)
        if job.blocking:
            self._engine.pool.collect()
        return event

    def _remember(self, key: object, repeat: Repeat) -> None:
        others = (other for other in self._repeats.get(key, ()) if other.variant != repeat.variant)
        self._repeats[key] = (repeat, *others)[:_MOST_VARIANTS]

    def _sweep(self) -> None:
        """Forget the launches on closed buffers, which cannot come again; or all, if too many."""
        storages, self._storages = self._storages.copy(), {}
        kept = {key: used for key, used in storages.items() if not any(s.closed for s in used)}
        if len(kept) >= _MOST_REPEATS:
            kept = {}
        self._repeats = {key: found for key, found in self._repeats.copy().items() if key in kept}
        self._storages, self._sweep_at = kept, 16 + 2 * len(kept)

    def copy(self, src: Any, dst: Any, after: After = ()) -> Event:
        """Copy between any two of ndarray, Allocation and Buffer, of equal shape and dtype."""
        engine, turn = self._engine, self._turn_after(after)
        source, target = operand_of(src, engine, "src"), operand_of(dst, engine, "dst")
        if source.layout.dtype != target.layout.dtype:
            raise TypeError(
                f"src is {source.layout.dtype} and dst is {target.layout.dtype}, and a copy does "
                "not convert. Use astype(), or a kernel."
            )
        if source.layout.shape != target.layout.shape:
            raise ValueError(
                f"src has shape {source.layout.shape} and dst has {target.layout.shape}. "
                "Slice or reshape one to match."
            )
        target.check_writable("dst")
        snapshots = list[Buffer]()
        try:
            apart = source.foreign and target.storage and target.storage.home not in (None, engine)
            if apart or overlap(source, target):
                source = self._snapshot(turn, source, None, snapshots, on_host=bool(apart))
            return copying.copy(engine, turn, source, target, "queue.copy")
        finally:
            for snapshot in snapshots:
                snapshot.close()

    def fill(self, dst: Any, value: Any, after: After = ()) -> Event:
        """Set every element of `dst` to one value."""
        target = operand_of(dst, self._engine, "dst")
        target.check_writable("dst")
        return copying.fill(self._engine, self._turn_after(after), target, value)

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

    def _turn_after(self, after: After) -> Turn:
        events = list(after) if isinstance(after, Iterable) else [after] if after else []
        for event in events:
            if not isinstance(event, Event):
                raise TypeError(f"after takes events, not {type(event).__name__}")
        return replace(self._turn, after=[e._task for e in events]) if events else self._turn

    def _snapshot(
        self,
        turn: Turn,
        operand: Operand,
        why: str | None,
        made: list[Buffer],
        on_host: bool = False,
    ) -> Operand:
        """A copy of an operand, taken in its turn and where it lies. `why` says it is implicit."""
        _, shape, _, dtype = operand.layout
        if why is not None:
            tracing.observer().permit("an input", "its snapshot", operand.layout.nbytes, why)
        if on_host or (operand.storage is None and operand.foreign is None):
            snapshot = plain(np.empty(shape, dtype))
        else:
            made.append(Buffer(shape=shape, dtype=dtype))
            snapshot = made[-1]._operand()
        copying.copy(self._engine, turn, operand, snapshot, f"a snapshot: {why or 'queue.copy'}")
        return snapshot

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Queue cannot be pickled. Pass its accelerator's id, and make another.")

    def __repr__(self) -> str:
        return f"<hetmem.Queue on {self._engine.id}{', in order' * self._turn.in_order}>"
