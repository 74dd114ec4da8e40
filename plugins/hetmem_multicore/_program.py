"""A compiled kernel, and its launches as tasks for the host's cores."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from math import gcd, prod
from typing import Any

from hetmem.backend import (
    Argument,
    HostStream,
    KernelError,
    LocalBytes,
    Program,
    Source,
    Span,
    Triple,
    is_interrupt,
)
from hetmem_multicore._compiler import Compiler, Library
from hetmem_multicore._source import ENTRY, FIBER_BYTES, Traits, whole_source

_MOST_TIMINGS = 256
_LANES, _VECTOR_RUN = 16, 64
"""How many items go in lockstep, and the most that any vector loop takes at once."""


class MulticoreProgram(Program):
    max_group_size = 1024

    def __init__(self, compiler: Compiler, source: Source, binary: bytes | None) -> None:
        self._traits = Traits.of(source)
        self._pack = struct.Struct(f"{7 + len(source.parameters) - 1}Q").pack
        self._timings: dict[object, bytearray] = {}
        if binary is not None:
            try:
                self._load(binary)
                return
            except (OSError, ValueError) as error:
                if is_interrupt(error):
                    raise
        try:
            text = whole_source(source, self._traits, compiler)
            self.binary = compiler.build(text, self._traits.fuses)
            self._load(self.binary)
        except (KernelError, OSError) as error:
            if is_interrupt(error):
                raise
            raise KernelError(f"kernel `{source.name}` does not build:\n{error}") from None

    def _load(self, binary: bytes) -> None:
        self._library = Library(binary)
        self._entry = self._library.address(ENTRY)

    def bind(self, groups: Triple, group: Triple, arguments: Sequence[Argument]) -> Any:
        *blocks, values = arguments
        assert isinstance(values, bytes)
        traits, places, size = self._traits, [], prod(group)
        unit, items = size, prod(groups) * size
        scratch = size * FIBER_BYTES if traits.barriers else 0
        for block in blocks:
            if isinstance(block, Span):
                places.append(block.memory.handle + block.offset)
            else:
                assert isinstance(block, LocalBytes)
                places.append(scratch)
                scratch += block.nbytes + -block.nbytes % 64
        if not scratch:
            # A vector function's last bits may differ from the scalar one's. So that no result
            # depends on how the threads share a launch, they never cut a vector's items apart.
            unit = gcd(group[0], _VECTOR_RUN) if group[0] % _LANES == 0 else group[0]
            if traits.lockstep and items > _VECTOR_RUN:
                unit = gcd(group[0], _LANES)
            elif traits.loops and not traits.math:
                unit = 1
            if traits.rows and group[0] == size:
                groups, group = (1, *groups[1:]), (groups[0] * size, 1, 1)
        data = self._pack(*groups, *group, unit, *places) + values
        timing = self._timing(unit, values)
        return HostStream.task(
            self._entry,
            data,
            items // unit,
            scratch=scratch,
            timing=timing,
            owner=self._library,
            bounded=traits.bounded,
        )

    def _timing(self, unit: int, values: bytes) -> bytearray:
        """Any of the values may bound a loop, so alike launches have values of like size."""
        key: object = unit
        if self._traits.loops:
            words = memoryview(values + bytes(-len(values) % 4)).cast("I")
            key = unit, *map(int.bit_length, words)
        if (timing := self._timings.get(key)) is None:
            if len(self._timings) >= _MOST_TIMINGS:
                self._timings.clear()
            timing = self._timings[key] = bytearray(8)
        return timing
