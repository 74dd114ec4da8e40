"""The accelerator under test, with the few moves that rules make on its device."""

from __future__ import annotations

import mmap
import struct
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

import hetmem as hm
from hetmem.backend import Device, Location, Memory, MemoryKind, Program, Span, Stream, host_bytes
from hetmem.testing import _kernels
from hetmem.testing._kernels import GROUP
from hetmem.testing._probe_kernels import probe_source
from hetmem.testing._rule import needs

SLOW_SECONDS = 0.08
_Array = NDArray[Any]


def noise(count: int, dtype: Any = np.uint8, seed: int = 0) -> _Array:
    """Seeded values from 1 to 250, so that misplaced data shows and float32 sums are exact."""
    return np.random.default_rng(seed).integers(1, 251, count).astype(dtype)


def values(a: int = 0, b: int = 0, c: int = 0) -> bytes:
    return struct.pack("<4I", a, b, c, 0)


def in_threads(count: int, work: Callable[[int], object]) -> None:
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(work, range(count)))


def rounds_to_be_slow(run: Callable[[int], object]) -> int:
    """How many rounds of its delay keep a kernel busy for SLOW_SECONDS."""

    def seconds(rounds: int) -> float:
        start = time.perf_counter()
        run(rounds)
        return time.perf_counter() - start

    rounds = 16
    run(rounds)
    # The best of three, since a busy machine can only make a run look longer.
    while rounds < 1 << 27:
        took = seconds(rounds)
        if took > SLOW_SECONDS / 8:
            took = min(took, seconds(rounds), seconds(rounds))
        if took > SLOW_SECONDS / 8:
            return max(1, int(rounds * SLOW_SECONDS / took))
        rounds *= 4
    return rounds


class Subject:
    def __init__(self, accelerator: hm.Accelerator) -> None:
        self.acc = accelerator
        self.queue = accelerator.queue
        self.device: Device = accelerator.__hetmem__.device
        self.info = self.device.info
        self._programs: dict[str, Program] = {}
        self._blocks: list[Memory] = []
        self._held: list[object] = []
        self._abandoned: list[object] = []

    def finish(self, *, passed: bool) -> None:
        """Free what a rule used. After a failure commands may still be running, so keep it."""
        blocks, held, self._blocks, self._held = self._blocks, self._held, [], []
        if passed:
            for block in reversed(blocks):
                self.device.free(block)
        else:
            self._abandoned += blocks, held, vars(self).pop("stream", None)

    def twin(self) -> hm.Accelerator:
        """An unused accelerator on the same device, for rules that change its settings."""
        return hm.Accelerator(self.acc.backend, int(self.acc.id.rpartition(":")[2]), self.device)

    @cached_property
    def stream(self) -> Stream:
        return self.device.create_stream()

    def drain(self) -> None:
        self.stream.fence().wait()

    def address(self, array: _Array) -> int:
        """Where an array starts. It is kept until the rule ends."""
        self._held.append(array)
        return array.ctypes.data

    def pages(self, count: int) -> _Array:
        """Zeroed bytes of ordinary host memory, in whole pages."""
        array = np.frombuffer(mmap.mmap(-1, count * mmap.PAGESIZE, access=mmap.ACCESS_COPY), "u1")
        self._held.append(array)
        return array

    def allocate(self, nbytes: int, kind: MemoryKind = "device", combined: bool = False) -> Memory:
        self._blocks.append(block := self.device.allocate(nbytes, kind, combined))
        return block

    def share(self, array: _Array, writable: bool = True) -> Memory:
        self._blocks.append(block := self.device.share(self.address(array), array.nbytes, writable))
        return block

    def view(self, block: Memory) -> _Array:
        assert block.address is not None
        return host_bytes(block.address, block.nbytes)

    def put(self, data: _Array, kind: MemoryKind = "device") -> Memory:
        block = self.allocate(data.nbytes, kind)
        self.stream.copy(self.address(data), Span(block), data.nbytes)
        self.drain()
        return block

    def get(self, block: Memory, count: int, dtype: Any = np.uint8) -> _Array:
        data = np.zeros(count, dtype)
        self.stream.copy(Span(block), self.address(data), data.nbytes)
        self.drain()
        return data

    def mailbox(self) -> tuple[Location, _Array]:
        """A zero word that the host can watch. It is pinned if possible: other copies may block."""
        for kind in ("pinned", "host"):
            if kind in self.info.kinds:
                block = self.allocate(64, kind)
                word = self.view(block)[:4].view(np.uint32)
                word[0] = 0
                return Span(block), word
        word = np.zeros(1, np.uint32)
        return self.address(word), word

    def program(self, name: str) -> Program:
        if name not in self._programs:
            self._programs[name] = self.device.compile(probe_source(self.info.dialect, name), None)
        return self._programs[name]

    def add(self, source: Span, target: Span, amount: int, count: int = 1, rounds: int = 0) -> Any:
        """Bind `target[i] = source[i] + amount` over `count` words, after `rounds` of delay."""
        arguments = (source, target, values(amount, rounds))
        return self.program("add").bind((count, 1, 1), (1, 1, 1), arguments)

    @cached_property
    def slow(self) -> int:
        """The rounds that keep a probe kernel busy long enough to catch a command out of turn."""
        word = Span(self.put(np.zeros(16, np.uint32)))

        def run(rounds: int) -> None:
            self.stream.launch(self.add(word, word, 1, rounds=rounds))
            self.drain()

        return rounds_to_be_slow(run)

    def run(self, extent: Any, kernel: Any, *arguments: Any, **options: Any) -> None:
        options.setdefault("placement", "copy")
        self.queue.parallel_for(extent, kernel, *arguments, **options).wait()

    def in_groups(self, check: Callable[[int], object], size: int = GROUP) -> None:
        """Check with groups of `size` items. If a kernel allows fewer, try a quarter of that."""
        small = GROUP // 4
        needs(self.info.limits.group_size >= small, f"groups of {small} are beyond the device")
        try:
            check(size)
        except hm.UnsupportedError as error:
            refusals = (f"group of {size} ", f"group ({size},) is too wide")
            if size == small or not any(words in str(error) for words in refusals):
                raise
            self.in_groups(check, size // 4)

    def slow_affine(self, queue: hm.Queue, x: Any, y: Any, **options: Any) -> hm.Event:
        """Queue `y = 2x + 1` so that it is still running when the rule takes its next step."""
        return queue.parallel_for(len(x), _kernels.slow_affine, x, y, self._slow_affine, **options)

    @cached_property
    def _slow_affine(self) -> int:
        with hm.Buffer(noise(32, np.float32)) as x, hm.Buffer(noise(32, np.float32)) as y:
            return rounds_to_be_slow(
                lambda rounds: self.queue.parallel_for(
                    32, _kernels.slow_affine, x, y, rounds, placement="copy"
                ).wait()
            )

    def affine(self, x: Any, y: Any, **options: Any) -> hm.Event:
        """Queue `y = 2x + 1`."""
        return self.queue.parallel_for(len(x), _kernels.affine, x, y, **options)

    @property
    def placements(self) -> list[Any]:
        """Those that must work for a plain array."""
        in_place = ["zero_copy"] if self.info.shares_host_memory else []
        return ["copy", *in_place, "stream", "auto"]
