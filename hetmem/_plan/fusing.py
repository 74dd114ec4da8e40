"""Choosing which of a graph's launches become one kernel, and which temporaries its variables."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from hetmem._kernel import ir
from hetmem._kernel.contract import ScalarType
from hetmem._kernel.emit.c_checks import checks_of
from hetmem._kernel.forms import Form
from hetmem._kernel.fusion import FusedForm, Part, outline
from hetmem._memory.operand import Operand
from hetmem._options import AUTO
from hetmem._plan.flow import Flow, Use, gather
from hetmem._plan.nodes import Node
from hetmem._plan.records import Recipe, Slot
from hetmem._plan.slots import identical

_MOST_ARGUMENTS = 48
_LARGEST = 4000
"""In nodes of the IR. A larger kernel is slow to compile, and short of registers."""
_MOST_FORMS = 32

_forms: WeakKeyDictionary[Form, dict[object, FusedForm]] = WeakKeyDictionary()
"""By their first kernel, with which they are freed."""


class Group(NamedTuple):
    """Calls that run as one."""

    members: Sequence[int]
    form: FusedForm | None = None
    """None for a call on its own."""
    sources: Sequence[tuple[int, int, int]] = ()
    """For each argument: a call, a position in it, and an axis if it is a length, or else -1."""
    registers: int = 0
    """How many temporaries have become variables."""
    views: Sequence[int] = ()
    """The number of each of its arrays."""
    apart: str | None = None
    """Why the next call that meets it is not fused with it."""

    def values(self, nodes: Sequence[Node]) -> list[Any]:
        found = ((nodes[call].frame.values[at], axis) for call, at, axis in self.sources)
        return [value if axis < 0 else value.shape[axis] for value, axis in found]


def fuse(nodes: Sequence[Node], uses: Sequence[Use], flow: Flow) -> list[Group]:
    """All the calls, in an order in which they can run."""
    runs = list(gather(range(len(nodes)), uses, partial(_obstacle, nodes, uses, flow)))
    order, groups, start = [uses[call] for run, _ in runs for call in run], [], 0
    for run, why in runs:
        stop = start + len(run)
        if len(run) == 1:
            groups.append(Group(run, views=uses[run[0]].views, apart=why))
        else:
            views = {view for call in run for view in uses[call].views}
            local = {view for view in views if flow.is_local(view, order, start, stop)}
            groups.append(_group(run, nodes, uses, flow, local)._replace(apart=why))
        start = stop
    return groups


def _unfit(node: Node) -> str | None:
    """Why a call is fused with no other."""
    if (alone := node.alone()) is not None:
        return alone
    if node.recipe.kernel.group is not None:
        return f"{node.name} has work-groups"
    if node.recipe.kernel.spec.fast_math:
        return f"{node.name} has fast_math, under which fusion could change bits"
    if node.form.hidden and node.placement != AUTO:
        return f"{node.name} has a placement that is not for its outside arrays"
    for value in node.frame.values:
        if isinstance(value, Operand) and value.traits.mode not in (None, "constant"):
            return f"{node.name} is given an accessor"
    return None


def _obstacle(nodes: Sequence[Node], uses: Sequence[Use], flow: Flow, run: list[int]) -> str | None:
    first, users = nodes[run[0]], dict[int, list[tuple[Node, Slot]]]()
    for call in run:
        node = nodes[call]
        if (unfit := _unfit(node)) is not None:
            return unfit
        if node.frame.extent != first.frame.extent:
            return f"{first.name} and {node.name} differ in extent"
        if node.placement != first.placement:
            return f"{first.name} and {node.name} differ in placement"
        if node.recipe.kernel.spec.check_bounds != first.recipe.kernel.spec.check_bounds:
            return f"{first.name} and {node.name} differ in check_bounds"
        for slot, view in zip(node.recipe.slots, uses[call].views, strict=True):
            users.setdefault(view, []).append((node, slot))
    written = {view for view, found in users.items() if any(slot.writes for _, slot in found)}
    for view in written:
        for node, slot in users[view][::-1] if len(users[view]) > 1 else ():
            if (line := outline(node.recipe.kernel.spec).strays.get(slot.first)) is not None:
                return (
                    f"{node.name} has a subscript of `{slot.name}` that is not the index, "
                    f"at line {line.number}: {line.text}"
                )
    for a, b in combinations(users, 2):
        # A launch would take an array and the buffer over it for one argument.
        if flow.meets(a, b) and (written & {a, b} or identical(flow.views[a], flow.views[b])):
            ours, theirs = (
                f"`{slot.name}` of {node.name}" for node, slot in (users[a][0], users[b][0])
            )
            return f"{ours} and {theirs} are different views of the same memory"
    scalars = sum(len(nodes[call].frame.values) - len(nodes[call].operands) for call in run)
    size = sum(outline(nodes[call].recipe.kernel.spec).size for call in run)
    if len(users) + scalars > _MOST_ARGUMENTS or size > _LARGEST:
        return "one kernel would be too large"
    return None


def _in_memory(recipe: Recipe) -> set[int | None]:
    """The positions of the arrays that no variable can stand for."""
    program, checks = recipe.kernel.spec, recipe.kernel.checks
    elements = (node for node in ir.walk(*program.body) if isinstance(node, ir.Element))
    checked = {each.array.position for each in elements if not checks.isdisjoint(checks_of(each))}
    return checked | ({slot.first for slot in recipe.slots} - outline(program).scalar)


def _group(
    run: Sequence[int], nodes: Sequence[Node], uses: Sequence[Use], flow: Flow, local: set[int]
) -> Group:
    for call in run:
        recipe = nodes[call].recipe
        needed = _in_memory(recipe)
        local -= {
            v for s, v in zip(recipe.slots, uses[call].views, strict=True) if s.first in needed
        }
    sources: list[tuple[int, int, int]] = []
    registers: list[tuple[int, int]] = []
    found: dict[int, int] = {}
    parts = []
    for call in run:
        recipe, places = nodes[call].recipe, {}
        for slot, view in zip(recipe.slots, uses[call].views, strict=True):
            if view not in found and view in local:
                found[view] = ~len(registers)
                registers.append((call, slot.position))
            elif view not in found:
                found[view] = len(sources)
                sources.append((call, slot.position, -1))
            places[slot.first] = found[view]
        for position, kind in enumerate(recipe.kernel.types):
            if isinstance(kind, ScalarType):
                places[position] = len(sources)
                sources.append((call, position, -1))
        parts.append(Part(recipe.kernel.spec, places))
    form = _form(nodes[run[0]].form, parts)
    sources += [(*registers[number], axis) for number, axis in form.lengths]
    return Group(run, form, sources, len(registers), [view for view in found if found[view] >= 0])


def _form(first: Form, parts: Sequence[Part]) -> FusedForm:
    """The same kernels come to one form at any size, and so are analysed and written once."""
    key = tuple((part.program, *part.places.items()) for part in parts)
    known = _forms.setdefault(first, {})
    if key not in known and len(known) >= _MOST_FORMS:
        known.clear()
    return known.get(key) or known.setdefault(key, FusedForm(parts))
