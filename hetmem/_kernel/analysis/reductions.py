"""Sorts the updates that a launch's work-items share: reductions, and races to warn of."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from math import prod
from typing import NamedTuple

import numpy as np

from hetmem._kernel import ir
from hetmem._kernel.analysis.affine import Facts, Form, Interval, Symbol, hull, meet
from hetmem._kernel.analysis.bounds import lengths_of
from hetmem._kernel.analysis.collisions import (
    crowds,
    is_data,
    is_data_or_choice,
    neighbours_meet,
    plain,
    span,
)
from hetmem._kernel.analysis.dependence import dependence
from hetmem._kernel.analysis.survey import Access, Given, Survey
from hetmem._kernel.analysis.updates import EXTREMES, Update, updates_of, widest
from hetmem._kernel.contract import SCRATCH_BYTES, Call, Shape
from hetmem._kernel.symbolic import gcd

_MOST_FOR_ATOMICS = 64
"""Atomics that move about among more elements seldom collide, so copies would only cost."""
_MOST_BINS = 4096
"""A thread with a copy of its own clears and combines so many in less time than atomics take."""
_ROUNDING = 64
"""What aligning one reduction's copies may add, in bytes."""
_MOST_RIVALS = 4
"""With how many updates of its array each is compared, so that long kernels stay quick."""
_MEMORY = "memory"
_OWN = ("local", "private")
"""The spaces in which one subscript can name different elements for different work-items."""

_FROM_DATA = (
    "the data chooses which element of `{0}` is updated, so two work-items may choose the same "
    "one and lose an update. Use an atomic, such as hm.atomic_add({0}, index, value)."
)
_SHARED = (
    "several work-items update one element of `{0}`, so some updates are lost. Use an atomic, such "
    "as hm.atomic_add({0}, index, value). Or make it a reduction: one of +=, *=, &=, |=, ^=, min "
    "and max, with a subscript that leaves out a part of the index, a value of the element's "
    "kind, and no other use of the element."
)


class Reduction(NamedTuple):
    """Updates that combine values in one way, into elements that nothing else touches."""

    updates: tuple[Update, ...]
    operation: str
    dtype: ir.DType
    """In which values are combined."""
    kept: frozenset[ir.Coordinate]
    """Work-items that differ in one of these never update the same element."""
    fixed: bool
    """Whether the `kept` coordinates alone say which element a work-item updates."""

    @property
    def element(self) -> ir.Element:
        """But for its subscripts, that of each update."""
        return self.updates[0].statement.element

    @property
    def elements(self) -> list[ir.Element]:
        """All its loads and stores."""
        return [each for u in self.updates for each in (u.statement.element, *u.loads)]

    @property
    def rounds(self) -> bool:
        """Whether its result depends on the order of the values."""
        return self.dtype.kind in "fc" and self.operation in ("add", "multiply")


class Window(NamedTuple):
    """The box of a reduction's array that some rows of a launch may update."""

    corner: Shape
    shape: Shape
    origin: Shape
    steps: tuple[dict[ir.Coordinate, int], ...]
    """In a fixed reduction, a subscript is its `origin` plus each coordinate times its step."""


class Sharing:
    """How the work-items of one launch share the elements that they update."""

    def __init__(self, program: ir.Program, survey: Survey, call: Call, cpu: bool = False) -> None:
        """`cpu` says that the launch is compiled for a CPU."""
        self._program, self._survey, self._call = program, survey, call
        self._serial = cpu and is_serial(program)
        self._writes = writes = {id(a.element): a for a in survey.accesses if a.use != "load"}
        self._accesses = {
            update: writes[id(update.statement.element)]
            for update in updates_of(program)
            if id(update.statement.element) in writes
        }
        self._symbols = {form.terms[0][0]: name for name, form in survey.coordinates.items()}

    @cached_property
    def reductions(self) -> tuple[Reduction, ...]:
        found: list[Reduction] = []
        seen: set[Update] = set()
        for update, access in self._accesses.items():
            if update.operation is None or update in seen:
                continue
            if self._omitted(access) or self._is_histogram([update]):
                updates, alone = self._gather(update)
                seen.update(updates)
                if alone and (self._is_shared(updates) or self._is_histogram(updates)):
                    found += self._reduction(updates)
        return tuple(each for each in found if not self._stays_atomic(each, found))

    def warnings(self) -> tuple[tuple[str, ir.Line], ...]:
        """These hold for the very launch, and add no guard to its trace."""
        reduced = {update for reduction in self.reductions for update in reduction.updates}
        rest = [a for u, a in self._accesses.items() if a.use != "atomic" and u not in reduced]
        found = []
        for access in rest:
            if self._follows_data(access):
                found.append((_FROM_DATA, access.element))
            elif self._is_raced(access, rest):
                found.append((_SHARED, access.element))
        known = {id(access.element) for access in self._accesses.values()}
        for access in self._survey.accesses:
            element = access.element
            if access.use == "store" and element.array.space == "global":
                roundabout = id(element) not in known and self._crowds(access, is_data_or_choice)
                if roundabout and self._carries_old(self._stores[id(element)], access):
                    found.append((_SHARED, element))
        return tuple((text.format(each.array.label), each.line) for text, each in found)

    def window(self, reduction: Reduction, first: int, rows: int) -> Window:
        accesses = [self._accesses[update] for update in reduction.updates]
        lengths = lengths_of(reduction.element, self._call.shapes)
        boxes = []
        for access in accesses:
            facts: Facts | None = access.path.facts
            if facts is not None and rows < self._call.extent[0]:
                facts = facts.given(self._survey.index[0], first, first + rows - 1)
            boxes += [] if facts is None else [self._box(access, facts)]
        box = [_hull(each) for each in zip(*boxes, strict=True)] or [(0, 0)] * len(lengths)
        origin, steps = [], []
        for form, length in zip(accesses[0].subscripts, lengths, strict=True):
            if reduction.fixed:
                origin.append(form.constant + length * (accesses[0].path.facts.bounds(form)[1] < 0))
                steps.append({self._symbols[symbol]: step for symbol, step in form.terms})
        shape = tuple(max(high - low + 1, 1) for low, high in box)
        return Window(tuple(low for low, _ in box), shape, tuple(origin), tuple(steps))

    # Reductions.

    def _gather(self, update: Update) -> tuple[list[Update], bool]:
        """The like updates that may meet this one, and whether no other access may meet them."""
        element, updates, alone = update.statement.element, [update], True
        like = {
            id(part): other
            for other in self._accesses
            if other.operation == update.operation
            and _field(other.statement.element) == _field(element)
            for part in (other.statement.element, *other.loads)
        }
        accesses = [a for a in self._survey.accesses if a.element.array is element.array]
        for each in updates:  # which grows
            between = (self._writes[id(e)] for e in each.between if id(e) in self._writes)
            alone &= not any(self._may_meet(self._accesses[each], other) for other in between)
            for access in accesses:
                other = like.get(id(access.element))
                if other not in updates and self._may_meet(self._accesses[each], access):
                    alone &= other is not None
                    updates += [] if other is None else [other]
        return updates, alone

    def _may_meet(self, a: Access, b: Access) -> bool:
        x, y = a.element, b.element
        first, last = meet(_bytes(x), _bytes(y))
        if first > last:
            return False
        axes = len(a.subscripts) if _field(x) == _field(y) else x.array.ndim
        boxes = zip(self._box(a, a.path.facts)[:axes], self._box(b, b.path.facts), strict=False)
        if not all(low <= high for low, high in (meet(*pair) for pair in boxes)):
            return False
        return not any(_interleave(a, b, axis) for axis in range(axes))

    def _box(self, access: Access, facts: Facts) -> list[Interval]:
        """The subscripts' bounds, counted from the start, and within the array."""
        box = []
        lengths = lengths_of(access.element, self._call.shapes)
        for form, length in zip(access.subscripts, lengths, strict=True):
            low, high = facts.bounds(form)
            if low < 0:
                low, high = (low + length, high + length) if high < 0 else (0, length - 1)
            box.append(meet((low, high), (0, length - 1)))
        return box

    def _is_shared(self, updates: Sequence[Update]) -> bool:
        """Whether a coordinate that a subscript leaves out is not pinned by guards either."""
        accesses, forms = [self._accesses[u] for u in updates], self._survey.coordinates

        def varies(form: Form) -> bool:
            low, high = _hull(access.path.facts.bounds(form) for access in accesses)
            return low < high

        for access in accesses:
            omitted = self._omitted(access)
            used = [form for name, form in forms.items() if name not in omitted]
            for name in omitted:
                ties = (forms[name].plus(other, sign) for other in used for sign in (1, -1))
                if varies(forms[name]) and all(map(varies, ties)):
                    return True
        return False

    def _is_histogram(self, updates: Sequence[Update]) -> bool:
        """Whether they are many atomics on a CPU, into few elements that data chooses."""
        accesses = [self._accesses[update] for update in updates]
        chosen = self._serial and all(a.use == "atomic" and self._follows_data(a) for a in accesses)
        return chosen and self._size(accesses) <= _MOST_BINS < prod(self._call.extent)

    def _reduction(self, updates: Sequence[Update]) -> list[Reduction]:
        accesses = [self._accesses[update] for update in updates]
        kept: set[ir.Coordinate] = set()
        fixed = True
        for axis, form in enumerate(accesses[0].subscripts):
            common = all(access.subscripts[axis] == form for access in accesses)
            tells = common and _tells_apart(form, [access.path.facts for access in accesses])
            names = [self._symbols[symbol] for symbol, _ in form.terms if symbol in self._symbols]
            kept.update(names if tells else ())
            fixed &= tells and len(names) == len(form.terms)
        atomic = all(access.use == "atomic" for access in accesses)
        spread = not fixed and atomic and self._size(accesses) > _MOST_FOR_ATOMICS
        if spread and not self._is_histogram(updates):
            return []
        if any(name.kind == "local_id" for name in kept):
            kept.update(self._pinned_lanes(accesses))
        operation = updates[0].operation
        dtypes = [update.value.dtype for update in updates if update.value is not None]
        dtype = widest(*dtypes)
        if operation in EXTREMES and not all(np.can_cast(each, dtype) for each in dtypes):
            return []  # signed and unsigned values have no order in common
        assert operation is not None
        return [Reduction(tuple(updates), operation, dtype, frozenset(kept), fixed)]

    def _pinned_lanes(self, accesses: Sequence[Access]) -> Iterator[ir.Coordinate]:
        """Under `if hm.local_id(0) == 0:`, the group's other rows need no copies."""
        for name, form in self._survey.coordinates.items():
            low, high = _hull(access.path.facts.bounds(form) for access in accesses)
            if name.kind == "local_id" and low == high:
                yield name

    def _stays_atomic(self, reduction: Reduction, among: Sequence[Reduction]) -> bool:
        """Whether it is atomics, and a copy for each item of a group would not fit in scratch."""
        accesses, group = [self._accesses[u] for u in reduction.updates], self._call.group
        if not (self._program.uses_groups and group and all(a.use == "atomic" for a in accesses)):
            return False
        lanes = (ir.Coordinate("local_id", axis) for axis in range(len(group)))
        copies = prod(n for n, lane in zip(group, lanes, strict=True) if lane not in reduction.kept)
        alike = all(each.kept == reduction.kept for each in among)
        if copies == 1 or (copies == prod(group) and reduction.fixed and alike):
            return False
        nbytes = copies * self._size(accesses) * reduction.dtype.itemsize
        return nbytes > SCRATCH_BYTES // len(among) - _ROUNDING

    def _size(self, accesses: Sequence[Access]) -> int:
        """The elements in the box round all that these may touch."""
        boxes = zip(*(self._box(a, a.path.facts) for a in accesses), strict=True)
        return prod(high - low + 1 for low, high in map(_hull, boxes))

    # What subscripts are made from.

    def _omitted(self, access: Access) -> list[ir.Coordinate]:
        """The coordinates that go into none of its subscripts."""
        used: set[object] = set()
        for form, node in zip(access.subscripts, ir.children(access.element), strict=True):
            used.update(self._symbols.get(symbol) for symbol, _ in form.terms)
            if not all(self._survey.integers.symbols[symbol].free for symbol, _ in form.terms):
                used |= self._made_from(node)
        return [name for name in self._survey.coordinates if name not in used]

    def _made_from(self, value: ir.Node, counters: bool = True) -> set[object]:
        """Coordinates, and `_MEMORY` if it loads. With `counters`, it looks into loops' bounds."""
        sources, names = dependence(self._program).sources, self._survey.coordinates
        found: set[object] = set()
        pending = [value]
        while pending:
            for node in ir.walk(pending.pop()):
                if isinstance(node, ir.Coordinate):
                    kinds = ("group_id", "local_id") if node.kind == "index" else ()
                    found.update(
                        [node], (n for n in names if n.axis == node.axis and n.kind in kinds)
                    )
                elif isinstance(node, ir.Element):
                    found.update([_MEMORY], names if node.array.space in _OWN else ())
                elif isinstance(node, ir.Variable) and node not in found:
                    found.update([node], names if node in self._results else ())
                    if counters or node not in self._counters:
                        pending += sources.get(node, ())
        return found

    @cached_property
    def _counters(self) -> set[ir.Variable]:
        return {node.counter for node in ir.walk(*self._program.body) if isinstance(node, ir.For)}

    @cached_property
    def _stores(self) -> dict[int, ir.Store]:
        nodes = ir.walk(*self._program.body)
        return {id(node.element): node for node in nodes if isinstance(node, ir.Store)}

    @cached_property
    def _results(self) -> set[ir.Variable | None]:
        nodes = ir.walk(*self._program.body)
        return {node.result for node in nodes if isinstance(node, ir.Atomic | ir.Collective)}

    # Races.

    def _follows_data(self, access: Access) -> bool:
        """Whether data picks the element, and the other subscripts do not keep items apart."""
        used: set[int] = set()
        data = False
        for form, node in zip(access.subscripts, ir.children(access.element), strict=True):
            free = all(self._survey.integers.symbols[symbol].free for symbol, _ in form.terms)
            data |= not free and _MEMORY in self._made_from(node, counters=False)
            used.update(symbol for symbol, _ in form.terms)
        others = Form(tuple((symbol, 1) for symbol in self._symbols if symbol not in used))
        return data and span(access.path.facts, others) > 1

    def _is_raced(self, access: Access, rivals: Sequence[Access]) -> bool:
        """Whether work-items surely share its element, with nothing to order them."""
        if self._crowds(access, is_data):
            return True
        field = _field(access.element)
        like = [other for other in rivals if _field(other.element) == field][:_MOST_RIVALS]
        return self._unordered and any(neighbours_meet(access, b, self._symbols) for b in like)

    def _crowds(self, access: Access, ignored: Callable[[Symbol], bool]) -> bool:
        """An element that is the same for all items is shared, whichever of them data lets by."""
        single = all(span(access.path.facts, form) == 1 for form in access.subscripts)
        lengths = lengths_of(access.element, self._call.shapes)
        passed = ignored if single and self._unordered else None
        return crowds(access, lengths, self._symbols, passed)

    @cached_property
    def _unordered(self) -> bool:
        """Whether no barrier, and no result of an atomic, lets work-items take turns."""
        return not (dependence(self._program).has_barriers or self._results - {None})

    def _carries_old(self, store: ir.Store, access: Access) -> bool:
        """Whether a load of its element goes into its value, by way of any loops and branches."""
        found = set(map(id, dependence(self._program).origins(store.value)))
        field = _field(access.element)
        return any(
            id(load.element) in found
            and _field(load.element) == field
            and list(map(plain, load.subscripts)) == list(map(plain, access.subscripts))
            for load in self._survey.accesses
        )


def is_serial(program: ir.Program) -> bool:
    """Whether on a CPU one thread takes a whole tile, and so needs only one copy for it."""
    return not (dependence(program).loops or program.uses_groups)


def windows(
    program: ir.Program, call: Call, reductions: Sequence[Reduction], first: int, rows: int
) -> tuple[Window, ...]:
    """For the items of a launch whose index starts in `range(first, first + rows)`."""
    sharing = Sharing(program, Survey(program, Given.exactly(program, call)), call)
    return tuple(sharing.window(reduction, first, rows) for reduction in reductions)


def _tells_apart(form: Form, paths: Sequence[Facts]) -> bool:
    """Whether the element gives away each symbol, as a number does its digits."""
    low, high = _hull(facts.bounds(form) for facts in paths)
    reach = 0
    for symbol, step in sorted(form.terms, key=lambda term: abs(term[1])):
        if abs(step) <= reach:
            return False
        least, most = _hull(facts.bounds(Form(((symbol, 1),))) for facts in paths)
        reach += abs(step) * (most - least)
    return low >= 0 or high < 0


def _interleave(a: Access, b: Access, axis: int) -> bool:
    """Whether their subscripts leave different remainders, as `2 * r` and `2 * r + 1` do."""
    x, y = a.subscripts[axis], b.subscripts[axis]
    if not (x.terms or y.terms) or a.path.facts.bounds(x)[0] < 0 or b.path.facts.bounds(y)[0] < 0:
        return False
    return (x.constant - y.constant) % gcd(*(step for _, step in (*x.terms, *y.terms))) != 0


def _hull(intervals: Iterable[Interval]) -> Interval:
    found, *rest = intervals
    for interval in rest:
        found = hull(found, interval)
    return found


def _bytes(element: ir.Element) -> Interval:
    """The first and the last that it may touch, within its record."""
    first, last = element.offset, element.offset + element.stored.itemsize - 1
    for _, length, stride in element.inner:
        reach = (length - 1) * stride
        first, last = first + min(reach, 0), last + max(reach, 0)
    return first, last


def _field(element: ir.Element) -> object:
    return element.array, element.offset, element.stored, [inner[1:] for inner in element.inner]
