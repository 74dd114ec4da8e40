"""Proves that two work-items of a launch touch one element.

It works on plain numbers, and so adds no guard to the launch's trace.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import product
from math import prod

from hetmem._kernel.analysis.affine import Facts, Form, Interval, Symbol, Terms, meet
from hetmem._kernel.analysis.coverage import Region
from hetmem._kernel.analysis.integers import SCATTERED
from hetmem._kernel.analysis.survey import Access
from hetmem._kernel.symbolic import value_of

_Point = dict[int, int]
"""A value for each free symbol: one work-item, in one turn of each loop."""


def plain(form: Form) -> Form:
    """The same sum, which can be compared without a guard."""
    return Form(tuple((s, value_of(step)) for s, step in form.terms), value_of(form.constant))


def span(facts: Facts, form: Form) -> int:
    """At most how many values a sum takes."""
    count = 1
    for symbol, step in form.terms:
        low, high = _numbers(facts.known.get(((symbol, 1),)) or facts.symbols[symbol].bounds)
        count += abs(value_of(step)) * (high - low)
    return count


def is_data(symbol: Symbol) -> bool:
    return not symbol.free and symbol.pace >= SCATTERED


def is_data_or_choice(symbol: Symbol) -> bool:
    """A choice is between constants, as that of one array or another is."""
    return is_data(symbol) or not (symbol.free or symbol.pace)


def crowds(
    access: Access,
    lengths: Sequence[int],
    coordinates: Collection[int],
    ignored: Callable[[Symbol], bool] | None,
) -> bool:
    """Whether more work-items surely get here than there are elements that they can name.

    Those count too that only a test of `ignored` symbols may keep away.
    """
    facts = access.path.facts
    elements = 1
    for form, length in zip(access.subscripts, lengths, strict=True):
        # A sum of coordinates that outruns its axis is a fault, and not a race.
        known = all(facts.symbols[symbol].free for symbol, _ in form.terms)
        elements *= span(facts, form) if known else min(span(facts, form), value_of(length))
    for region in access.path.regions:
        if ignored is not None:
            tests = region.items()
            region = {t: b for t, b in tests if not all(ignored(facts.symbols[s]) for s, _ in t)}
        if all(len(terms) == 1 for terms in region) and (box := _box(facts, region, coordinates)):
            items = prod(box[symbol][1] - box[symbol][0] + 1 for symbol in coordinates)
            if items > elements:
                return True
    return False


def neighbours_meet(a: Access, b: Access, coordinates: Collection[int]) -> bool:
    """Whether the element that an item in the middle has at `a` is another's at `b`.

    So it is with `s[i]` and `s[i + 1]`, or with `s[i + k]` in a loop and itself.
    """
    symbols = {*coordinates, *(s for form in (*a.subscripts, *b.subscripts) for s, _ in form.terms)}
    for mine, theirs in product(a.path.regions, b.path.regions):
        boxes = _box(a.path.facts, mine, symbols), _box(b.path.facts, theirs, symbols)
        if not (boxes[0] and boxes[1]):
            continue
        middle = {symbol: (low + high) // 2 for symbol, (low, high) in boxes[0].items()}
        if not _holds(mine, boxes[0], middle):
            continue
        element = _at(a.subscripts, middle)
        start = {s: min(max(middle.get(s, low), low), high) for s, (low, high) in boxes[1].items()}
        for point in _moves(start, b.subscripts, element, coordinates):
            other = any(point[symbol] != middle[symbol] for symbol in coordinates)
            if other and _at(b.subscripts, point) == element and _holds(theirs, boxes[1], point):
                return True
    return False


def _moves(
    start: _Point, forms: Sequence[Form], element: list[int], coordinates: Collection[int]
) -> Iterator[_Point]:
    """At most one step along a coordinate, and then each subscript put right by one symbol."""
    steps = [{symbol: start[symbol] + step} for symbol in coordinates for step in (1, -1)]
    choices = list(product(*(form.terms or [None] for form in forms)))
    for step, chosen in product([{}, *steps], choices):
        point = start | step
        for form, wanted, term in zip(forms, element, chosen, strict=True):
            if term and value_of(term[1]):
                point[term[0]] += (wanted - _at([form], point)[0]) // value_of(term[1])
        yield point


def _box(facts: Facts, region: Region, symbols: Collection[int]) -> dict[int, Interval] | None:
    """Each symbol's range within a region. None if one is empty, or may not all be taken."""
    box = {}
    for symbol in {*symbols, *(symbol for terms in region for symbol, _ in terms)}:
        own = _numbers(facts.symbols[symbol].bounds)
        limits = [_numbers(b) for t, b in region.items() if len(t) == 1 and t[0][0] == symbol]
        box[symbol] = low, high = meet(own, limits[0] if limits else own)
        if low > high or not facts.symbols[symbol].free:
            return None
    return box


def _holds(region: Region, box: dict[int, Interval], point: _Point) -> bool:
    return all(low <= point[symbol] <= high for symbol, (low, high) in box.items()) and all(
        value_of(low) <= _sum(terms, point) <= value_of(high)
        for terms, (low, high) in region.items()
    )


def _at(forms: Sequence[Form], point: _Point) -> list[int]:
    return [_sum(form.terms, point) + value_of(form.constant) for form in forms]


def _sum(terms: Terms, point: _Point) -> int:
    return sum(value_of(step) * point[symbol] for symbol, step in terms)


def _numbers(bounds: Interval) -> Interval:
    return value_of(bounds[0]), value_of(bounds[1])
