"""A declared use of a buffer or an allocation."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from hetmem._errors import AccessError, HetmemError, UnsupportedError
from hetmem._memory.lanes import Batch, Failure
from hetmem._memory.layout import as_ndarray
from hetmem._memory.pool import Block, recognise
from hetmem._memory.process import driver_call
from hetmem._options import Mode, Placement
from hetmem._runtime import checking, residency
from hetmem._runtime.engine import Engine
from hetmem._runtime.job import Job
from hetmem._runtime.operands import Operand
from hetmem._runtime.storage import Replica
from hetmem._transfer.mover import End
from hetmem.backend import DeviceArray, Span

if TYPE_CHECKING:
    from hetmem._runtime.views import View

Close = Callable[[], None]


class Accessor:
    """Made by `access`. Open it with `with`, or pass it to `parallel_for`."""

    def __init__(self, view: View, mode: Mode, engine: Engine | None, placement: Placement) -> None:
        self._view = view
        self._mode = mode
        self._engine = engine
        self._placement = placement
        self._open: tuple[Job, Close] | None = None

    def __enter__(self) -> Any:
        if self._open is not None:
            raise AccessError("this accessor is already open. Call access() again for another.")
        if self._engine is None:
            self._view._check_cpu_access(self._mode)
        operand = self._view._operand()
        if self._mode != "read":
            operand.check_writable("this buffer")
        job = Job(blocking=True)
        job.use(operand, reads=self._mode != "discard_write", writes=self._mode != "read")
        try:
            if self._engine is None:
                opened, close = self._open_on_host(job, operand)
            else:
                opened, close = self._open_on_device(job, operand, self._engine)
        except KeyboardInterrupt as interrupt:
            job.cut_short(interrupt)
            raise
        self._open = job, close
        return opened

    def __exit__(self, *_: object) -> None:
        if self._open is None:
            return
        (job, close), self._open = self._open, None
        try:
            close()
        except KeyboardInterrupt as interrupt:
            job.cut_short(interrupt)
            raise

    def _open_on_host(self, job: Job, operand: Operand) -> tuple[Any, Close]:
        storage, writes = self._view._storage, self._mode != "read"
        array = as_ndarray(operand.layout, storage.owner, writes)

        def body(job: Job) -> None:
            job.wait_for_all()
            residency.untangle(job)
            if self._mode != "discard_write":
                residency.fetch(job, operand, "the host uses it")
            if writes:
                job.wrote = self._mode == "discard_write"
                residency.commit(operand, None)
            storage.note_host_access(operand.layout, writes)

        def close() -> None:
            if writes and checking.ENABLED:
                checking.accept(operand.region)
            job.release()

        job.hold(body)
        return array, close

    def _open_on_device(self, job: Job, operand: Operand, engine: Engine) -> tuple[Any, Close]:
        storage, writes = self._view._storage, self._mode != "read"
        reason = f"an accessor on {engine.id} uses it"
        replica: Replica | None = None
        exported = None

        def export(end: End, block: Block | None) -> object:
            assert end.memory is not None
            array = DeviceArray(
                start=Span(end.memory, end.offset),
                shape=operand.layout.shape,
                strides=end.strides,
                dtype=operand.layout.dtype,
                readonly=not writes,
                owner=(block, storage.owner),
            )
            with driver_call:
                return engine.device.export_array(array)

        def export_in_place() -> object:
            try:
                return export(*residency.in_place(operand, engine))
            except UnsupportedError as error:
                if storage.residence != "follows":
                    raise
                if self._placement == "auto":
                    return None
                raise UnsupportedError(
                    f'{engine.id} cannot use this in place: {error}. Use placement="copy".'
                ) from None

        def body(job: Job) -> None:
            nonlocal replica, exported
            job.wait_for_all()
            residency.untangle(job)
            if not operand.region:
                block = engine.pool.allocate(1, "device")
                exported = export(End(block.memory, 0, operand.layout.strides), block)
                return
            replica = None
            exported = export_in_place() if self._is_in_place(operand, engine) else None
            if exported is None:
                replica = residency.replica_for(job, operand, engine)
                if self._mode != "discard_write":
                    residency.supply(job, operand, replica, reason)
                job.wait_for_sources()
                exported = export(residency.on_replica(operand.layout, replica), replica.block)
            elif self._mode != "discard_write":
                residency.fetch(job, operand, reason)
            if writes:
                residency.commit(operand, replica)

        def close() -> None:
            try:
                batch = Batch(engine.lanes.choose(), exported)
                batch.run(batch.lane.stream.follow, exported).wait()
                if writes and operand.region:
                    residency.commit(operand, replica)
                if storage.live_views:
                    residency.download(job, operand.region, "a live view mirrors it")
                    residency.commit(operand, None, marks=False)  # the view may change it unseen
                if writes and checking.ENABLED:
                    checking.accept(operand.region)
            except HetmemError as error:
                if writes:  # what the other library wrote may not have arrived
                    job.task.failure = Failure(error)
                    job.task.failure.seen = True
                raise
            finally:
                job.release()

        job.hold(body)
        return exported, close

    def _is_in_place(self, operand: Operand, engine: Engine) -> bool:
        residence = self._view._storage.residence
        if residence != "follows":
            return residence == "in_place"
        if self._placement == "stream":
            raise UnsupportedError('an open accessor cannot be streamed. Use placement="auto".')
        known = recognise(operand.region[0][0], operand.region[-1][1])
        free = engine.unified and engine.uses_in_place(known)
        return self._placement == "zero_copy" or (self._placement == "auto" and free)

    def __reduce__(self) -> NoReturn:
        raise TypeError("an Accessor cannot be pickled. Pass its Buffer, and call access() there.")

    def __repr__(self) -> str:
        where = "the host" if self._engine is None else self._engine.id
        return f"<hetmem.Accessor {self._mode} on {where} of {self._view!r}>"
