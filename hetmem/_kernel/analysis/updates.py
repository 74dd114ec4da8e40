"""Finds the statements that make a global element's new value from its old one."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from functools import reduce
from math import inf
from weakref import WeakKeyDictionary

import numpy as np

from hetmem._kernel import ir
from hetmem._kernel.analysis.dependence import dependence

_FARTHEST = 64
"""How many statements before its store an old value is looked for."""
_DEEPEST = 12
"""How deep two subscripts are compared. With `_FARTHEST`, it bounds the work for each store."""
_COMMUTATIVE = frozenset({"multiply", *ir.UPDATES.values()})


@dataclass(frozen=True, eq=False)
class Update:
    """If it has an `operation`, it does no more than `element = operation(element, value)`."""

    statement: ir.Store | ir.Atomic
    loads: tuple[ir.Element, ...] = ()
    steps: tuple[ir.Assign, ...] = ()
    """The assignments that carry the old value to the store."""
    operation: str | None = None
    value: ir.Expression | None = None
    """Its dtype is the one in which the two are combined."""


_found: WeakKeyDictionary[ir.Program, tuple[Update, ...]] = WeakKeyDictionary()


def updates_of(program: ir.Program) -> tuple[Update, ...]:
    found = _found.get(program)
    return _found.setdefault(program, _find(program)) if found is None else found


def identity(operation: str, dtype: ir.DType) -> bool | int | float | complex:
    """The value that leaves every other as it is. In a sum of floats, only -0.0 does."""
    least, most = ir.LIMITS.get(dtype, (-inf, inf))
    zero = {"f": -0.0, "c": complex(-0.0, -0.0)}.get(dtype.kind, 0)
    ones = -1 if dtype.kind == "i" else most
    values = {"multiply": 1, "minimum": most, "maximum": least, "bitwise_and": ones}
    value: bool | int | float | complex = dtype.type(values.get(operation, zero)).item()
    return value


def converted(value: ir.Expression, dtype: ir.DType) -> ir.Expression:
    if value.dtype == ir.FLOAT16:
        value = ir.Cast(value, ir.FLOAT32)
    return value if value.dtype == dtype else ir.Cast(value, dtype)


def widest(*dtypes: ir.DType) -> ir.DType:
    return max(dtypes, key=lambda dtype: (dtype != ir.BOOL, dtype.itemsize))


def _find(program: ir.Program) -> tuple[Update, ...]:
    nodes = list(ir.walk(*program.body))
    uses = Counter(map(id, nodes))
    loaded = {node.element.array for node in nodes if isinstance(node, ir.Load)}
    bodies = [program.body]
    for node in nodes:
        if isinstance(node, ir.If):
            bodies += (node.then, node.otherwise)
        elif isinstance(node, ir.For | ir.While | ir.Block):
            bodies.append(node.body)
    found = []
    for body in bodies:
        for number, node in enumerate(body):
            if not isinstance(node, ir.Store | ir.Atomic) or node.element.array.space != "global":
                continue
            if isinstance(node, ir.Atomic):
                if node.result is None and node.operation in ir.UPDATES:
                    found.append(Update(node, (), (), ir.UPDATES[node.operation], node.value))
            elif node.element.array in loaded:
                before = body[max(number - _FARTHEST, 0) : number]
                found += _Matcher(program, node, before).updates(uses)
    return tuple(found)


class _Matcher:
    """Looks at one store, through the temporaries that the statements `before` it assign."""

    def __init__(self, program: ir.Program, store: ir.Store, before: ir.Body) -> None:
        self._store, sources = store, dependence(program).sources
        self._temporaries: dict[ir.Variable, ir.Assign] = {}
        """Those whose expression would still give the same value at the store."""
        changed: set[object] = set()
        for node in reversed(before):
            if isinstance(node, ir.Assign) and len(sources[node.target]) == 1:
                inputs = (n.array if isinstance(n, ir.Element) else n for n in _inputs(node.value))
                if changed.isdisjoint(inputs):
                    self._temporaries[node.target] = node
            for part in ir.walk(node):
                if isinstance(part, ir.Store | ir.Atomic):
                    changed.add(part.element.array)
                if isinstance(part, ir.Atomic | ir.Collective):
                    changed.add(part.result)
                elif isinstance(part, ir.Assign):
                    changed.add(part.target)
                elif isinstance(part, ir.Barrier):
                    changed.update(array for array in program.arrays if array.space != "private")
        self._carries: dict[ir.Variable, bool] = {}
        self._loads: dict[int, ir.Element] = {}

    def updates(self, uses: Counter[int]) -> list[Update]:
        """None or one. `uses` counts the places of each node in the kernel, by its `id`."""
        store = self._store
        if not self._has_old(store.value):
            return []
        steps = tuple(self._temporaries[name] for name, old in self._carries.items() if old)
        loads = tuple(self._loads.values())
        own = Counter(map(id, ir.walk(store, *steps)))
        private = (store.element, *loads, *(step.target for step in steps))
        found = self._match() if all(own[id(node)] == uses[id(node)] for node in private) else None
        return [Update(store, loads, steps, *(found or (None, None)))]

    def _has_old(self, value: ir.Expression) -> bool:
        found = False
        for node in _inputs(value):
            if isinstance(node, ir.Element):
                if self._is_target(node):
                    self._loads[id(node)], found = node, True
            elif node in self._temporaries:
                if node not in self._carries:
                    self._carries[node] = self._has_old(self._temporaries[node].value)
                found |= self._carries[node]
        return found

    def _is_target(self, element: ir.Element) -> bool:
        return self._same(element, self._store.element, _DEEPEST)

    def _same(self, a: ir.Node, b: ir.Node, depth: int) -> bool:
        if a is b:
            return True
        a, b = self._inlined(a), self._inlined(b)
        parts = ir.children(a), ir.children(b)
        if not (depth and parts[0]) and not isinstance(a, ir.Element):
            return a == b
        return _head(a) == _head(b) and all(
            self._same(x, y, max(depth - 1, 0)) for x, y in zip(*parts, strict=True)
        )

    def _inlined(self, node: ir.Node) -> ir.Node:
        while isinstance(node, ir.Variable) and node in self._temporaries:
            node = self._temporaries[node].value
        return node

    def _bare(self, node: ir.Node) -> ir.Node:
        """Without the casts that keep a number's kind."""
        while isinstance(node := self._inlined(node), ir.Cast):
            if _kind(node.dtype) != _kind(node.value.dtype):
                break
            node = node.value
        return node

    def _is_old(self, node: ir.Node) -> bool:
        node = self._bare(node)
        return isinstance(node, ir.Load) and id(node.element) in self._loads

    def _operands(self, node: ir.Node, name: str) -> tuple[ir.Expression, ...]:
        node = self._bare(node)
        return node.operands if isinstance(node, ir.Operation) and node.name == name else ()

    def _match(self) -> tuple[str, ir.Expression] | None:
        node = self._bare(self._store.value)
        if isinstance(node, ir.Select):
            return self._extreme(node)
        if not isinstance(node, ir.Operation):
            return None
        if node.name == "complex":
            return self._complex_sum(node) or self._complex_product(node)
        name = "add" if node.name == "subtract" else node.name
        terms = self._terms(node, name) if name in _COMMUTATIVE else None
        if not terms:
            return None
        dtype = widest(*(term.dtype for term in terms))
        terms = [converted(term, dtype) for term in terms]
        return name, reduce(lambda a, b: ir.Operation(name, (a, b), dtype), terms)

    def _terms(self, node: ir.Node, name: str) -> list[ir.Expression] | None:
        """All that a chain of one operation joins to the old value, as in `m[k] + a - b`."""
        terms: list[ir.Expression] = []
        while not self._is_old(node):
            if name == "add" and (pair := self._operands(node, "subtract")):
                node, term = pair[0], ir.Operation("negative", pair[1:], pair[1].dtype)
                terms.insert(0, term)
            elif pair := self._operands(node, name):
                node, other = pair if self._has_old(pair[0]) else pair[::-1]
                terms.insert(0, other)
            else:
                return None
        return None if any(map(self._has_old, terms)) else terms

    def _extreme(self, node: ir.Select) -> tuple[str, ir.Expression] | None:
        """Python's `min` or `max` of floats. They pass over a NaN, which compares as false."""
        sides = node.then, node.otherwise
        old, value = sides if self._is_old(node.then) else sides[::-1]
        if not self._is_old(old) or self._has_old(value) or value.dtype.kind != "f":
            return None
        for test, name in (("greater", "maximum"), ("less", "minimum")):
            pair = self._operands(node.condition, test)
            if pair and all(
                self._same(self._bare(a), self._bare(b), _DEEPEST)
                for a, b in zip(pair, sides, strict=True)
            ):
                value = converted(value, dtype := widest(value.dtype, ir.FLOAT32))
                nothing = ir.Constant(identity(name, dtype), dtype)
                return name, ir.Select(
                    ir.Operation("isnan", (value,), ir.BOOL), nothing, value, dtype
                )
        return None

    def _beside_part(self, node: ir.Node, name: str, part: str) -> ir.Expression | None:
        """The other operand, if this operation has that part of the old value for one."""
        pair = self._operands(node, name)
        for mine, other in [pair, pair[::-1]][: 1 if name == "subtract" else 2] if pair else ():
            whole = self._operands(mine, part)
            if whole and self._is_old(whole[0]) and not self._has_old(other):
                return other
        return None

    def _complex_sum(self, node: ir.Operation) -> tuple[str, ir.Expression] | None:
        for name in ("add", "subtract"):
            re = self._beside_part(node.operands[0], name, "real")
            im = self._beside_part(node.operands[1], name, "imag")
            if re is not None and im is not None:
                if name == "subtract":
                    re, im = (ir.Operation("negative", (x,), x.dtype) for x in (re, im))
                return "add", _complex(re, im)
        return None

    def _complex_product(self, node: ir.Operation) -> tuple[str, ir.Expression] | None:
        real = self._operands(node.operands[0], "subtract")
        imag = self._operands(node.operands[1], "add")
        if not (real and imag):
            return None
        re = self._beside_part(real[0], "multiply", "real")
        im = self._beside_part(real[1], "multiply", "imag")
        for first, second in (imag, imag[::-1]):
            crossed = (
                self._beside_part(first, "multiply", "real"),
                self._beside_part(second, "multiply", "imag"),
            )
            if re is not None and im is not None and crossed == (im, re):
                return "multiply", _complex(re, im)
        return None


def _complex(re: ir.Expression, im: ir.Expression) -> ir.Expression:
    part = widest(re.dtype, im.dtype)
    dtype: ir.DType = np.dtype(f"c{2 * part.itemsize}")
    return ir.Operation("complex", (converted(re, part), converted(im, part)), dtype)


def _inputs(value: ir.Expression) -> list[ir.Variable | ir.Element]:
    return [node for node in ir.walk(value) if isinstance(node, ir.Variable | ir.Element)]


def _head(node: ir.Node) -> object:
    """All of an expression or an element but its children and its line."""
    if isinstance(node, ir.Element):
        return node.array, node.stored, node.offset, [inner[1:] for inner in node.inner]
    return type(node), getattr(node, "name", ""), getattr(node, "dtype", None)


def _kind(dtype: ir.DType) -> str:
    return "i" if dtype.kind == "u" else dtype.kind
