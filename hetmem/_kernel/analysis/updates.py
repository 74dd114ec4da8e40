"""Finds the statements that make a global element's new value from its old one."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from functools import reduce
from itertools import takewhile
from math import inf
from weakref import WeakKeyDictionary

import numpy as np

from hetmem._kernel import ir
from hetmem._kernel.analysis.dependence import dependence

_MOST_STEPS = 64
"""Through how many temporaries an old value is followed."""
_DEEPEST = 12
"""How deep two subscripts are compared. With `_MOST_STEPS`, it bounds the work for each store."""
_COMMUTATIVE = frozenset({"multiply", "nat_add", "nat_maximum", *ir.UPDATES.values()})
EXTREMES = ("minimum", "maximum")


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
    between: tuple[ir.Element, ...] = ()
    """What is written to its array between its load and its store. None may be its own element."""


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
    values["nat_maximum"] = least + 1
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
    bodies = [program.body]
    for node in nodes:
        if isinstance(node, ir.If):
            bodies += (node.then, node.otherwise)
        elif isinstance(node, ir.For | ir.While | ir.Block):
            bodies.append(node.body)
    found = []
    for body in bodies:
        trail = _Trail(program)
        for node in body:
            if isinstance(node, ir.Atomic) and node.element.array.space == "global":
                if node.result is None and node.operation in ir.UPDATES:
                    found.append(Update(node, (), (), ir.UPDATES[node.operation], node.value))
            elif isinstance(node, ir.Store) and node.element.array in trail.loaded_by(node.value):
                found += _Matcher(node, trail).updates(uses)
            trail.add(node)
    return tuple(found)


class _Trail:
    """What the statements so far of one body have done. A *time* is a statement's number."""

    def __init__(self, program: ir.Program) -> None:
        self._sources = dependence(program).sources
        self._shared = [array for array in program.arrays if array.space != "private"]
        self._now = 0
        self._loaded: dict[ir.Variable, set[ir.Array]] = {}
        self.temporaries: dict[ir.Variable, tuple[int, ir.Assign]] = {}
        """The variables that have only this assignment, and its time."""
        self.changed: dict[object, int] = {}
        """The last time for each variable and array."""
        self.writes: dict[ir.Array, list[tuple[int, ir.Element]]] = {}

    def loaded_by(self, value: ir.Expression) -> set[ir.Array]:
        """The global arrays whose elements go into a value, directly or through temporaries."""
        found: set[ir.Array] = set()
        for node in _inputs(value):
            if isinstance(node, ir.Variable):
                found.update(self._loaded.get(node, ()))
            elif node.array.space == "global":
                found.add(node.array)
        return found

    def add(self, node: ir.Statement) -> None:
        self._now += 1
        if isinstance(node, ir.Assign) and len(self._sources[node.target]) == 1:
            self.temporaries[node.target] = self._now, node
            self._loaded[node.target] = self.loaded_by(node.value)
        for part in ir.walk(node):
            if isinstance(part, ir.Store | ir.Atomic):
                self.changed[part.element.array] = self._now
                self.writes.setdefault(part.element.array, []).append((self._now, part.element))
            if isinstance(part, ir.Atomic | ir.Collective):
                self.changed[part.result] = self._now
            elif isinstance(part, ir.Assign):
                self.changed[part.target] = self._now
            if isinstance(part, ir.Barrier):
                self.changed.update(dict.fromkeys(self._shared, self._now))


class _Matcher:
    """Looks at one store, through the temporaries that the statements before it assign."""

    def __init__(self, store: ir.Store, trail: _Trail) -> None:
        self._store, self._trail = store, trail
        self._fresh: dict[ir.Variable, bool] = {}
        self._carries: dict[ir.Variable, bool] = {}
        self._loads: dict[int, ir.Element] = {}

    def updates(self, uses: Counter[int]) -> list[Update]:
        """None or one. `uses` counts the places of each node in the kernel, by its `id`."""
        store, trail = self._store, self._trail
        if not self._has_old(store.value):
            return []
        timed = [trail.temporaries[name] for name, old in self._carries.items() if old]
        steps, loads = tuple(step for _, step in timed), tuple(self._loads.values())
        since = min((time for time, _ in timed), default=inf)
        writes = reversed(trail.writes.get(store.element.array, []))
        between = tuple(element for _, element in takewhile(lambda w: w[0] > since, writes))
        own = Counter(map(id, ir.walk(store, *steps)))
        private = (store.element, *loads, *(step.target for step in steps))
        found = self._match() if all(own[id(node)] == uses[id(node)] for node in private) else None
        operation, value = found or (None, None)
        return [Update(store, loads, steps, operation, value, between)]

    def _is_fresh(self, variable: ir.Variable) -> bool:
        """Whether it is a temporary whose expression, the old value aside, is the same by now."""
        trail = self._trail
        if variable in trail.temporaries and variable not in self._fresh:
            time, step = trail.temporaries[variable]
            self._fresh[variable] = False  # a subscript may lead back here
            self._fresh[variable] = all(
                trail.changed.get(node, 0) < time
                if isinstance(node, ir.Variable)
                else trail.changed.get(node.array, 0) < time or self._is_target(node)
                for node in _inputs(step.value)
            )
        return self._fresh.get(variable, False)

    def _has_old(self, value: ir.Expression) -> bool:
        found, array = False, self._store.element.array
        for node in _inputs(value):
            if isinstance(node, ir.Element):
                if self._is_target(node):
                    self._loads[id(node)], found = node, True
                continue
            new = node not in self._carries and len(self._carries) < _MOST_STEPS
            if new and array in self._trail.loaded_by(node) and self._is_fresh(node):
                self._carries[node] = False  # so that it counts, while those under it are followed
                self._carries[node] = self._has_old(self._trail.temporaries[node][1].value)
            found |= self._carries.get(node, False)
        return found

    def _is_target(self, element: ir.Element) -> bool:
        target = self._store.element
        return element.array is target.array and self._same(element, target, _DEEPEST)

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
        while isinstance(node, ir.Variable) and self._is_fresh(node):
            node = self._trail.temporaries[node][1].value
        return node

    def _bare(self, node: ir.Node) -> ir.Node:
        """Without the casts that keep a number's kind, and as many bits as the element has."""
        stored = self._store.element.stored
        while isinstance(node := self._inlined(node), ir.Cast):
            if _kind(node.dtype) != _kind(node.value.dtype) or _bits(node.dtype) < _bits(stored):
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
        stored = self._store.element.stored
        if name in EXTREMES and not all(np.can_cast(stored, term.dtype) for term in terms):
            return None  # the old value is compared as a number of the other signedness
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
        old, value = sides if self._has_old(node.then) else sides[::-1]
        if self._has_old(value) or value.dtype.kind != "f":
            return None
        for test, name in (("greater", "maximum"), ("less", "minimum")):
            pair = self._operands(node.condition, test)
            if pair and all(
                self._same(self._bare(a), self._bare(b), _DEEPEST)
                for a, b in zip(pair, sides, strict=True)
            ):
                value = converted(value, dtype := widest(value.dtype, ir.FLOAT32))
                nothing = ir.Constant(identity(name, dtype), dtype)
                value = ir.Select(ir.Operation("isnan", (value,), ir.BOOL), nothing, value, dtype)
                return self._beside_extreme(old, name, value)
        return None

    def _beside_extreme(
        self, node: ir.Node, name: str, value: ir.Expression
    ) -> tuple[str, ir.Expression] | None:
        """`node` is the old value; or `max(m[k], a)`, in `max(m[k], a, b)`."""
        if self._is_old(node):
            return name, value
        inner = self._bare(node)
        found = self._extreme(inner) if isinstance(inner, ir.Select) else None
        if found is None or found[0] != name:
            return None
        dtype = widest(found[1].dtype, value.dtype)
        both = converted(found[1], dtype), converted(value, dtype)
        return name, ir.Operation(name, both, dtype)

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


def _bits(dtype: ir.DType) -> int:
    """Of a number, or of each part of a complex one."""
    return dtype.itemsize * (4 if dtype.kind == "c" else 8)


def _kind(dtype: ir.DType) -> str:
    return "i" if dtype.kind == "u" else dtype.kind
