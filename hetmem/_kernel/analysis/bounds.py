"""Sorts a launch's subscripts: surely in range, surely not, or to be checked by the kernel."""

from __future__ import annotations

from collections.abc import Mapping
from operator import index

from hetmem._kernel import ir
from hetmem._kernel.analysis.affine import Form, Symbol, meet
from hetmem._kernel.analysis.coverage import Region
from hetmem._kernel.analysis.survey import Access, Survey
from hetmem._kernel.contract import Call, Check, Shape


def lengths_of(element: ir.Element, shapes: Mapping[int, Shape]) -> Shape:
    array = element.array
    own = (array.shape or ()) if array.position is None else shapes[array.position]
    return (*own, *(inner.length for inner in element.inner))


def examine(program: ir.Program, survey: Survey, call: Call) -> tuple[frozenset[Check], str | None]:
    """The checks that the kernel must make; and the message of a fault that is certain."""
    checks = {
        (id(fail), 0) for fail, _ in survey.failures if program.check_bounds or not fail.bounds
    }
    # Past an assertion that may fail, it is no longer certain which fault comes first.
    clear = min((reached for _, reached in survey.failures), default=len(survey.accesses))
    for number, access in enumerate(survey.accesses):
        lengths = lengths_of(access.element, call.shapes)
        for axis, (form, length) in enumerate(zip(access.subscripts, lengths, strict=True)):
            low, high = access.path.facts.bounds(form)
            if -length <= low and high < length:
                continue
            first = number < clear and all(call.extent)
            if first and (fault := _certain_fault(program, survey, access, axis, length)):
                return frozenset(), fault
            if program.check_bounds:
                checks.add((id(access.element), axis))
    return frozenset(checks), None


def _certain_fault(
    program: ir.Program, survey: Survey, access: Access, axis: int, length: int
) -> str | None:
    form, symbols = access.subscripts[axis], survey.integers.symbols
    for region in access.path.regions:
        for sign, least in ((1, length), (-1, length + 1)):
            values = _first_reaching(form.times(sign), least, region, symbols)
            if values is not None:
                item = [index(_at(part, values)) for part in survey.index]
                fail = ir.out_of_bounds(access.element, axis)
                return fail.message(program.name, item, (index(_at(form, values)), index(length)))
    return None


def _at(form: Form, values: Mapping[int, int]) -> int:
    return form.constant + sum(factor * values.get(symbol, 0) for symbol, factor in form.terms)


def _first_reaching(
    form: Form, least: int, region: Region, symbols: list[Symbol]
) -> dict[int, int] | None:
    """The symbols' values for the first work-item of a region in which `form >= least`."""
    used = sorted({symbol for terms in (form.terms, *region) for symbol, _ in terms})
    if not all(symbols[symbol].free for symbol in used):
        return None
    box = {s: meet(symbols[s].bounds, region.get(((s, 1),), symbols[s].bounds)) for s in used}
    if any(low > high for low, high in box.values()):
        return None
    factors = dict(form.terms)
    values = {symbol: box[symbol][factors.get(symbol, 0) > 0] for symbol in used}
    if _at(form, values) < least:
        return None
    for symbol, factor in form.terms:
        if factor > 0:
            spare = (_at(form, values) - least) // factor
            values[symbol] = max(box[symbol][0], values[symbol] - spare)
    inside = all(low <= _at(Form(terms), values) <= high for terms, (low, high) in region.items())
    return values if inside else None
