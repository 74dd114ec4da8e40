"""Where kernels report their faults: a few bytes for each launch that is in flight.

A report lies in host memory if kernels can write that, so a launch that has no fault costs no
command and no wait. Otherwise a small copy follows the launch.
"""

from __future__ import annotations

import ctypes
from typing import Any, Final

from hetmem._kernel.contract import REPORT_BYTES
from hetmem._memory.pool import Pool, Site
from hetmem._memory.process import call_driver
from hetmem._memory.tasks import Task
from hetmem.backend import Device, Span

_BLOCK_BYTES: Final = 256 * REPORT_BYTES
_Bytes: Final[Any] = ctypes.c_char * REPORT_BYTES
_ZEROS: Final[Any] = _Bytes()


class Report(Site):
    """Its `span` and `locks` are whole blocks, in which it has the bytes at `offset`."""

    code: Any = None
    """What can read it: the code of the launch that has it."""
    used: bool = True
    """Whether its lock may be taken, or its bytes on the device not be zeros."""

    def __init__(self, pool: Pool, reports: Any, locks: Any, offset: int, on_host: Any) -> None:
        super().__init__(pool, Span(reports), 0, on_host)
        self.locks = Span(locks)
        self.offset = offset
        self.on_device = reports.address is None
        self.address: int = (reports.address or _address_of(on_host)) + offset
        self.words: Any = memoryview(_Bytes.from_address(self.address)).cast("B").cast("q")

    def prepare(self, task: Task, code: Any) -> None:
        """Call before each launch, on the same task."""
        assert task.timeline is not None
        if self.used and self.code is None:
            self.words[0] = 0
            for block in [self.locks, self.span] if self.on_device else [self.locks]:
                target = Span(block.memory, self.offset)
                task.call(task.timeline.stream.copy, ctypes.addressof(_ZEROS), target, REPORT_BYTES)
        self.code, self.used = code, True

    def follow(self, task: Task) -> None:
        """Call after the launch. It can be read once the task's commands have ended."""
        assert task.timeline is not None
        if self.on_device:
            source = Span(self.span.memory, self.offset)
            task.call(task.timeline.stream.copy, source, self.address, REPORT_BYTES)
        self.used = False

    def fault(self) -> Any:
        """The `KernelError` that it holds, if any."""
        if self.code is None or not self.words[0]:
            return None
        self.used = True
        return self.code.fault(bytes(self.words))

    def release(self) -> None:
        self.code = None


class _Several(Report):
    """One report for each kernel of a chain that makes checks. Its `code` is a tuple of theirs."""

    def __init__(self, parts: list[Report]) -> None:
        first = parts[0]
        super().__init__(
            first.pool, first.span.memory, first.locks.memory, first.offset, first.keep
        )
        self.parts = parts
        self.used = False

    def prepare(self, task: Task, code: Any) -> None:
        for k, part in enumerate(self.parts):
            if code[k] is not None:  # else it has no items in this chunk
                part.prepare(task, code[k])

    def follow(self, task: Task) -> None:
        for part in self.parts:
            if part.code is not None:
                part.follow(task)

    def fault(self) -> Any:
        """The first kernel's, since later ones may have faulted on its output."""
        faults = [part.fault() for part in self.parts]
        return next((each for each in faults if each is not None), None)

    def release(self) -> None:
        for part in self.parts:
            part.used |= self.used
            part.release()
        self.used = False


class Reports:
    """One device's. Their blocks are small, last as long as it does, and are not the pool's."""

    def __init__(self, device: Device, pool: Pool) -> None:
        self._device = device
        self._pool = pool
        self._free: list[Report] = []
        self._several: dict[int, list[Report]] = {}

    def take(self, count: int) -> Report:
        """For a launch of which so many kernels make checks."""
        if count > 1:
            try:
                return self._several.setdefault(count, []).pop()
            except IndexError:
                return _Several([self.take(1) for _ in range(count)])
        while True:
            try:
                return self._free.pop()
            except IndexError:
                self._grow()

    def give_back(self, report: Report) -> None:
        report.release()
        if isinstance(report, _Several):
            self._several[len(report.parts)].append(report)
        else:
            self._free.append(report)

    def _grow(self) -> None:
        kinds: Any = self._device.info.kinds

        def allocate(kind: str) -> Any:
            return call_driver(self._device.allocate, _BLOCK_BYTES, kind, False)

        reports, on_host = allocate("host" if "host" in kinds else "device"), None
        if "host" not in kinds:
            on_host = allocate("pinned") if "pinned" in kinds else (ctypes.c_char * _BLOCK_BYTES)()
        locks, offsets = allocate("device"), range(0, _BLOCK_BYTES, REPORT_BYTES)
        self._free += [Report(self._pool, reports, locks, at, on_host) for at in offsets]


def _address_of(block: Any) -> int:
    address: int = ctypes.addressof(block) if isinstance(block, ctypes.Array) else block.address
    return address
