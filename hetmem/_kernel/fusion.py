"""Joins kernels that meet element by element into one, whose items run their bodies in turn.

An array that is needed only between them becomes a variable of its dtype, so no bit changes.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from hetmem._kernel import ir
from hetmem._kernel.analysis.dependence import dependence
from hetmem._kernel.contract import ArgumentType, ArrayType, ScalarType, Shape
from hetmem._kernel.forms import Form
from hetmem._kernel.frontend import flow
from hetmem._kernel.frontend.builder import identifier


class Outline(NamedTuple):
    """What fusion needs to know of a kernel. Arrays are given by position."""

    strays: Mapping[int, ir.Line]
    """For each array in which an item may touch what is not its own: the first such line.

    An item owns the elements whose subscripts start with its index.
    """
    scalar: frozenset[int]
    """The arrays of which an item only loads and stores its one element, as a whole."""
    size: int


class Part(NamedTuple):
    program: ir.Program
    places: Mapping[int, int]
    """For each of its arguments, the position in the fused kernel; or ~n for the nth variable."""


_outlines: WeakKeyDictionary[ir.Program, Outline] = WeakKeyDictionary()


def outline(program: ir.Program) -> Outline:
    return _outlines.get(program) or _outlines.setdefault(program, _outline(program))


def _outline(program: ir.Program) -> Outline:
    sources, names = dependence(program).sources, dict[ir.Expression, ir.Expression]()
    for each in program.body:
        if isinstance(each, ir.Assign) and len(sources[each.target]) == 1:
            names[each.target] = names.get(each.value, each.value)
    index = [ir.Coordinate("index", axis) for axis in range(program.rank)]
    nodes = list(ir.walk(*program.body))
    plain = {id(node.element) for node in nodes if isinstance(node, ir.Load | ir.Store)}
    plain -= {id(node.element) for node in nodes if isinstance(node, ir.Atomic)}
    strays: dict[int, ir.Line] = {}
    scalar = {a.position for a in program.arrays if a.position is not None and a.ndim == len(index)}
    for node in nodes:
        if isinstance(node, ir.Element) and (position := node.array.position) is not None:
            if [names.get(part, part) for part in node.indices[: len(index)]] != index:
                strays.setdefault(position, node.line)
            if id(node) not in plain or node.stored != node.array.dtype or not node.stored.isnative:
                scalar.discard(position)
    return Outline(strays, frozenset(scalar - strays.keys()), len(nodes))


class FusedForm(Form):
    """Its arguments are those that its parts' `places` name, and then the `lengths`."""

    def __init__(self, parts: Sequence[Part]) -> None:
        joiner = _Joiner(parts)
        self.program = joiner.program
        self.lengths = list(joiner.lengths)
        """The variable's number and the axis, for each length of one that a kernel asks for."""
        super().__init__(tuple(f"`{name}`" for name in self.program.parameters))

    def specialise(
        self, rank: int, types: tuple[ArgumentType, ...], doubles: bool, shapes: Mapping[int, Shape]
    ) -> ir.Program:
        assert types == self.program.types
        return self.program


class _Joiner:
    def __init__(self, parts: Sequence[Part]) -> None:
        self._types: dict[int, ArgumentType] = {}
        self._names: dict[int, str] = {}
        self._arrays: dict[int, ir.Array] = {}
        self._registers: dict[int, ir.Variable] = {}
        self.lengths: dict[tuple[int, int], ir.Argument] = {}
        for part in parts:
            self._declare(part)
        body: ir.Body = ()
        declared: list[ir.Array] = []
        variables = list(self._registers.values())
        for number, part in enumerate(parts):
            self._part, self._prefix, self._done = part, f"f{number}_", dict[int, Any]()
            body += flow.enclose(self._copy(part.program.body), f"{self._prefix}end")
            declared += [self._copy(a) for a in part.program.arrays if a.position is None]
            variables += map(self._copy, part.program.variables)
        first, positions = parts[0].program, range(len(self._types))
        name = " + ".join(part.program.name for part in parts)
        arguments = (node for node in ir.walk(*body) if isinstance(node, ir.Argument))
        self.program = replace(
            first,
            name=name,
            symbol=identifier("k", name) + "_fused",
            parameters=tuple(self._names[position] for position in positions),
            types=tuple(self._types[position] for position in positions),
            arrays=(*(self._arrays[position] for position in sorted(self._arrays)), *declared),
            arguments=tuple(dict.fromkeys(arguments)),
            variables=tuple(variables),
            body=body,
            warnings=(),
            names=(),
        )

    def _declare(self, part: Part) -> None:
        program = part.program
        arrays = {array.position: array for array in program.arrays}
        for position, place in part.places.items():
            kind, name = program.types[position], program.parameters[position]
            if place < 0:
                held = ir.Variable(identifier(f"t{~place}", name), arrays[position].dtype)
                self._registers.setdefault(~place, held)
            elif place not in self._types:
                self._types[place], self._names[place] = kind, name
                if isinstance(kind, ArrayType):
                    symbol = identifier(f"a{place}", name)
                    self._arrays[place] = replace(arrays[position], name=symbol, position=place)

    def _register(self, array: ir.Array) -> int | None:
        place = 0 if array.position is None else self._part.places[array.position]
        return ~place if place < 0 else None

    def _length(self, register: int, axis: int) -> ir.Argument:
        if (register, axis) not in self.lengths:
            position = len(self._types)
            self._types[position] = ScalarType(ir.INT64, True)
            self._names[position] = "a temporary's length"
            self.lengths[register, axis] = ir.Argument(position, ir.INT64)
        return self.lengths[register, axis]

    def _copy(self, node: Any) -> Any:
        """Any piece of the present part, as the fused kernel has it. What is shared stays so."""
        if isinstance(node, ir.Line):
            return node._replace(kernel=node.kernel or self._part.program.name)
        if isinstance(node, tuple):
            items = map(self._copy, node)
            return tuple(items) if type(node) is tuple else type(node)(*items)
        if not is_dataclass(node):
            return node
        if id(node) not in self._done:
            self._done[id(node)] = self._rewrite(node)
        return self._done[id(node)]

    def _rewrite(self, node: Any) -> Any:
        if isinstance(node, ir.Array) and node.position is not None:
            return self._arrays[self._part.places[node.position]]
        if isinstance(node, ir.Argument):
            return ir.Argument(self._part.places[node.position], node.dtype)
        if isinstance(node, ir.Return):
            return ir.Leave(f"{self._prefix}end")
        if isinstance(node, ir.Length) and (number := self._register(node.array)) is not None:
            return self._length(number, node.axis)
        array = node.element.array if isinstance(node, ir.Load | ir.Store) else None
        if array is not None and (number := self._register(array)) is not None:
            held = self._registers[number]
            return held if isinstance(node, ir.Load) else ir.Assign(held, self._copy(node.value))
        changed = {field.name: self._copy(getattr(node, field.name)) for field in fields(node)}
        if isinstance(node, ir.Variable | ir.Array | ir.Block | ir.Leave):
            changed["name"] = self._prefix + node.name
        elif isinstance(node, ir.Element):
            changed["alias"] = node.label
        return replace(node, **changed)
