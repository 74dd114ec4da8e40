"""Works out what one launch of a kernel does with each of its arrays."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from math import isfinite, prod
from typing import NamedTuple

from hetmem._kernel import ir
from hetmem._kernel.analysis.affine import Facts, Form, Interval, Reach
from hetmem._kernel.analysis.bounds import examine
from hetmem._kernel.analysis.coverage import Region, covers
from hetmem._kernel.analysis.dependence import dependence
from hetmem._kernel.analysis.reductions import Reduction, Sharing
from hetmem._kernel.analysis.survey import Access, Given, Survey
from hetmem._kernel.contract import Analysis, Call, Shape, Specialisation, Usage

# A halo that spans its array says nothing. But a stencil stays one when its array is tiny.
_WIDEST_STENCIL = 64


class _Rows(NamedTuple):
    """`Usage` explains the fields."""

    halo: Interval | None = None
    wraps: bool = True
    axis: int = 0
    rate: int = 1


def analyse(spec: Specialisation, call: Call, cpu: bool = False) -> Analysis:
    """`cpu` says that the launch is compiled for a CPU."""
    assert isinstance(spec, ir.Program)
    survey = Survey(spec, Given.exactly(spec, call))
    sharing = Sharing(spec, survey, call, cpu)
    arrays = {a.position: a for a in spec.arrays if a.position is not None and a.space != "local"}
    rows = {p: _rows(survey, array, call.shapes[p], call.extent) for p, array in arrays.items()}
    if any(each.halo is None for each in rows.values()):
        # What is clamped is known only by its distance from one multiple of the index.
        for rate in _rates(survey, survey.integers.clamped)[:1]:
            scaled = Survey(spec, Given.exactly(spec, call), rate)
            for p in [p for p, each in rows.items() if each.halo is None]:
                rows[p] = _rows(scaled, arrays[p], call.shapes[p], call.extent)._replace(rate=rate)
    usages = {
        p: _usage(survey, array, call.shapes[p], call.extent, sharing.reductions, rows[p])
        for p, array in arrays.items()
    }
    checks, fault = examine(spec, survey, call)
    return Analysis(
        usages,
        _estimate(survey.operations),
        depends_on=frozenset(argument.position for argument in dependence(spec).steering),
        checks=checks,
        fault=fault,
        obstacles=_obstacles(survey, usages),
        reductions=sharing.reductions,
        warnings=sharing.warnings(),
    )


def _estimate(count: float) -> float | None:
    return count if isfinite(count) else None


def _usage(
    survey: Survey,
    array: ir.Array,
    shape: Shape,
    extent: Shape,
    reductions: Sequence[Reduction],
    rows: _Rows,
) -> Usage:
    accesses = [access for access in survey.accesses if access.element.array is array]
    stores = [access for access in accesses if access.use == "store"]
    atomic = any(access.use == "atomic" for access in accesses)
    reads = atomic or any(access.use == "load" and not access.own for access in accesses)
    reduced = {id(element) for reduction in reductions for element in reduction.elements}
    others = [access for access in accesses if id(access.element) not in reduced]
    touches = sum(access.path.weight * (1 + (access.use == "atomic")) for access in others)
    if len(others) < len(accesses):  # only the totals reach it
        touches += 2 * min(float(prod(shape)), float(prod(extent)))
    return Usage(
        reads=reads,
        writes=atomic or bool(stores),
        atomic=any(access.use == "atomic" for access in others),
        overwrites=not reads
        and bool(stores)
        and all(extent + shape)
        and _overwritten(survey, stores, array, shape),
        halo=rows.halo,
        touches=_estimate(touches),
        sequential=all(map(_sequential, others)),
        wraps=rows.wraps,
        axis=rows.axis,
        rate=1 if rows.halo is None else rows.rate,
    )


def _overwritten(survey: Survey, stores: Sequence[Access], array: ir.Array, shape: Shape) -> bool:
    fields: dict[tuple[int, int, Shape, Shape], list[tuple[tuple[Form, ...], list[Region]]]] = {}
    for store in stores:
        element = store.element
        lengths = tuple(inner.length for inner in element.inner)
        strides = tuple(inner.stride for inner in element.inner)
        field = element.offset, element.stored.itemsize, lengths, strides
        fields.setdefault(field, []).append((store.subscripts, store.path.regions))

    written = 0  # one bit for each byte of an element
    for (offset, size, lengths, strides), made in fields.items():
        if all(lengths) and covers(made, shape + lengths, survey.integers.symbols):
            bits = ((1 << size) - 1) << offset
            for length, stride in zip(lengths, strides, strict=True):
                done = 1
                while done < length:  # each step doubles the number of copies
                    bits |= bits << min(done, length - done) * stride
                    done *= 2
            written |= bits
    return bool(written) and written == (1 << array.dtype.itemsize) - 1


def _rates(survey: Survey, forms: Iterable[Form]) -> list[int]:
    """The multiples of the index, above 1, that these values are made from."""
    symbol, unit = survey.index[0].terms[0]
    factors = (factor for form in forms for each, factor in form.terms if each == symbol)
    return [factor // unit for factor in factors if factor > unit and not factor % unit]


def _rows(survey: Survey, array: ir.Array, shape: Shape, extent: Shape) -> _Rows:
    """On the first axis whose subscripts follow the index."""
    accesses = [access for access in survey.accesses if access.element.array is array]
    index = survey.integers.index
    for axis, length in enumerate(shape if all(extent + shape) else ()):
        forms = [(access.path.facts, access.subscripts[axis]) for access in accesses]
        reaches, rate = [facts.reach(form, index) for facts, form in forms], 1
        if index == survey.index[0] and not any(reach.follows for reach in reaches):
            rate = next(iter(_rates(survey, (form for _, form in forms))), 1)
            scaled = index.times(rate)
            reaches = [
                Reach(*facts.bounds(form.plus(scaled, -1)), 0, scaled.terms[0] in form.terms)
                for facts, form in (forms if rate > 1 else ())
            ]
        if any(reach.follows for reach in reaches):
            halo, wraps = _halo(forms, reaches, length, extent[0])
            if halo is not None:
                return _Rows(halo, wraps, axis, rate)
    return _Rows()


def _halo(
    forms: Sequence[tuple[Facts, Form]], reaches: Sequence[Reach], length: int, items: int
) -> tuple[Interval | None, bool]:
    """The halo, and whether a row may be reached by going round the array's end."""
    for reach in reaches:
        # A fixed row is near the index only under a guard that pins the index, as at an edge.
        unrelated = not reach.follows and reach.high - reach.low + 1 >= max(items, 2)
        if unrelated or (reach.modulus and reach.modulus % length):
            return None, True
    wraps = any(reach.modulus for reach in reaches) or any(
        facts.bounds(form)[0] < 0 for facts, form in forms
    )
    low, high = _span([reach.wrapped(length) if reach.modulus else reach for reach in reaches])
    if wraps or high - low > _WIDEST_STENCIL:
        least, most = _span([reach.wrapped(length) for reach in reaches])
        if (most - least, abs(least)) < (high - low, abs(low)):
            low, high, wraps = least, most, True
    if not (0 <= high - low < _WIDEST_STENCIL or 0 <= high - low < length - 1):
        return None, True
    return (low, high), wraps


def _obstacles(survey: Survey, usages: Mapping[int, Usage]) -> dict[int, ir.Line]:
    """For each array, the first access that has the index in no subscript, or else the last."""
    last: dict[int, ir.Line] = {}
    first: dict[int, ir.Line] = {}
    uncut = {position for position, usage in usages.items() if usage.halo is None}
    moved = survey.index[0].terms[0][0]
    for access in survey.accesses:
        position, line = access.element.array.position, access.element.line
        if position is not None and position in uncut and access.element.indices:
            last[position] = line
            if not any(dict(form.terms).get(moved, 0) > 0 for form in access.subscripts):
                first.setdefault(position, line)
    return last | first


def _span(reaches: Sequence[Reach]) -> Interval:
    return min(reach.low for reach in reaches), max(reach.high for reach in reaches)


def _sequential(access: Access) -> bool:
    paces = [
        access.path.facts.pace(form) for form in access.subscripts[: access.element.array.ndim]
    ]
    return all(pace < 1 for pace in paces[:-1]) and all(pace <= 1 for pace in paces[-1:])
