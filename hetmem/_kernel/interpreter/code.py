"""The interpreter as a `contract.Code`: a Python callable, and the values that it is given."""

from __future__ import annotations

import marshal
import math
from collections.abc import Mapping, Sequence
from contextvars import copy_context
from copy import copy
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from hetmem._errors import KernelError
from hetmem._kernel import ir
from hetmem._kernel.contract import ArrayLayout, Call, Code, Options, Specialisation
from hetmem._kernel.interpreter.batch import Launch
from hetmem._kernel.interpreter.machine import Machine
from hetmem._kernel.interpreter.memory import Storage
from hetmem.backend import Source, Triple
from hetmem.backend._records import Parameter


def generate(spec: Specialisation, call: Call, options: Options) -> Code:
    """The code of a launch. Layouts travel in its values, so it serves nearly all launches."""
    assert isinstance(spec, ir.Program)
    positions = tuple(sorted(options.layouts))
    # The cache holds a copy of the program, or it would keep its own key alive.
    program, machines = _cache.get(spec) or _cache.setdefault(spec, (copy(spec), {}))
    machine, codes = machines.get(options.reductions) or machines.setdefault(
        options.reductions, (Machine(spec, options.reductions), {})
    )
    if options.checked and options.written:
        return _Interpreted(program, machine, positions, options.spilled, options.written)
    key = positions, options.spilled, options.checked
    return codes.get(key) or codes.setdefault(
        key, _Interpreted(program, machine, *key[:2], {} if options.checked else None)
    )


_Machines = dict[object, tuple[Machine, dict[object, Code]]]
"""For each set of reductions that the program's launches have had."""
_cache: WeakKeyDictionary[ir.Program, tuple[ir.Program, _Machines]] = WeakKeyDictionary()


class _Interpreted:
    reports_faults = False  # the callable raises
    combiner = None
    left_to_combiner: frozenset[int] = frozenset()
    textures: tuple[int, ...] = ()

    def __init__(
        self,
        program: ir.Program,
        machine: Machine,
        positions: tuple[int, ...],
        spilled: frozenset[int],
        written: Mapping[int, np.ndarray[Any, Any]] | None,
    ) -> None:
        self._program = program
        self._positions = positions
        self._written = written
        self._machine = machine
        self._arrays = {a.position: a for a in program.arrays if a.position is not None}
        self._local = {p: a for p, a in self._arrays.items() if a.space == "local"}
        constant = {p for p, a in self._arrays.items() if a.space == "constant"} - spilled
        parameters: list[Parameter] = ["constant" if p in constant else "global" for p in positions]
        parameters += ["local", "value"] if self._local else ["value"]
        self.source = Source(
            name=program.symbol, language="python", parameters=tuple(parameters), function=self._run
        )

    def local_bytes(self, call: Call) -> int:
        sizes = (math.prod(call.shapes[p]) * a.dtype.itemsize for p, a in self._local.items())
        return sum(max(1, -(-size // 16)) * 16 for size in sizes)

    def grid(self, call: Call, rows: int, max_group_size: int) -> tuple[Triple, Triple]:
        """One call runs all the work-items that its values name."""
        return (1, 1, 1), (1, 1, 1)

    def fields(
        self, call: Call, first: int, rows: int, layouts: Mapping[int, ArrayLayout]
    ) -> tuple[Any, ...]:
        program = self._program
        return (
            call.extent,
            call.group if program.uses_groups and call.group else (1,) * program.rank,
            (first, first + rows),
            tuple([call.shapes[position] for position in self._arrays]),
            tuple([(*layouts[p][:3], layouts[p].axis) for p in self._positions]),
            tuple([argument.taken_from(call.scalars) for argument in program.arguments]),
        )

    def encode(self, *fields: Any) -> bytes:
        extent, group, span, shapes, layouts, scalars = fields
        places = [
            (int(offset), _ints(strides), None if origin is None else int(origin), axis)
            for offset, strides, origin, axis in layouts
        ]
        packed = [
            ir.convert(argument.dtype, value).tobytes()
            for argument, value in zip(self._program.arguments, scalars, strict=True)
        ]
        shapes = list(map(_ints, shapes))
        return marshal.dumps((_ints(extent), _ints(group), _ints(span), shapes, places, packed))

    def fault(self, report: bytes) -> KernelError | None:
        return None

    def _run(self, groups: Triple, group: Triple, arguments: Sequence[Any]) -> None:
        program = self._program
        extent, sizes, span, given, places, packed = marshal.loads(arguments[-1])
        shapes = {array: array.shape for array in program.arrays if array.shape is not None}
        shapes.update(zip(self._arrays.values(), given, strict=True))
        storages = {
            array: Storage(block, shapes[array], *place)
            for position, block, place in zip(self._positions, arguments, places, strict=False)
            if (array := self._arrays.get(position)) is not None
        }
        scalars = {
            argument: np.frombuffer(raw, argument.dtype)[0]
            for argument, raw in zip(program.arguments, packed, strict=True)
        }
        launch = Launch(program, extent, sizes, range(*span), shapes, storages, scalars)
        copy_context().run(self._machine.run, launch, self._written)  # it sets NumPy's error state


def _ints(values: Sequence[int]) -> tuple[int, ...]:
    return tuple(map(int, values))
