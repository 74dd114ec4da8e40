"""Decides whether the stores that surely happen leave no element of an array unwritten."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import lcm
from typing import NamedTuple

from hetmem._kernel.analysis.affine import (
    ENDLESS,
    Facts,
    Form,
    Interval,
    Symbol,
    Terms,
    meet,
    restate,
)
from hetmem._kernel.contract import Shape

Region = dict[Terms, Interval]
"""The work-items and loop iterations for which all these bounds hold."""

_ANY = (-ENDLESS, ENDLESS)
# Forgetting a region or giving up only ever loses an overwrite, so these may bound the work.
_MOST_REGIONS = 16
_MOST_BOUNDS = 16
_LONGEST_PERIOD = 64


class _Run(NamedTuple):
    """A `range` that includes its end. A real one would fix the values of traced integers."""

    first: int
    last: int
    step: int

    def holds(self, row: int) -> bool:
        return self.first <= row <= self.last and (row - self.first) % self.step == 0


def restrict(regions: Iterable[Region], form: Form, low: int, high: int) -> list[Region]:
    """The parts of the regions where `low <= form <= high`."""
    terms, interval = restate(form, low, high)
    parts = []
    for region in regions:
        least, most = meet(region.get(terms, _ANY), interval)
        if least <= most and (terms in region or len(region) < _MOST_BOUNDS):
            parts.append({**region, terms: (least, most)})
    return parts


def unite(regions: Iterable[Region]) -> list[Region]:
    """The same set in fewer regions, so that both sides of a condition cancel it."""
    united: list[Region] = []
    for region in regions:
        at = len(united)
        while at:
            at -= 1
            both = _union(united[at], region)
            if both is not None:
                del united[at]
                region, at = both, len(united)
        united.append(region)
        del united[_MOST_REGIONS:]
    return united


def _union(a: Region, b: Region) -> Region | None:
    differing = [terms for terms in a.keys() | b.keys() if a.get(terms) != b.get(terms)]
    if len(differing) != 1:
        return None if differing else a
    (terms,) = differing
    first, second = sorted((a.get(terms, _ANY), b.get(terms, _ANY)))
    if second[0] > first[1] + 1:
        return None
    both = {**a, terms: (first[0], max(first[1], second[1]))}
    if both[terms] == _ANY:
        del both[terms]
    return both


def covers(
    stores: Iterable[tuple[tuple[Form, ...], list[Region]]], shape: Shape, symbols: list[Symbol]
) -> bool:
    """Whether stores at these subscripts, each made all over its regions, fill the shape."""
    by_subscripts: list[tuple[tuple[Form, ...], list[Region]]] = []
    for subscripts, regions in stores:
        same = next((found for key, found in by_subscripts if key == subscripts), None)
        if same is None:
            by_subscripts.append((subscripts, list(regions)))
        else:
            same.extend(regions)
    images = (
        _image(subscripts, region, symbols)
        for subscripts, regions in by_subscripts
        for region in unite(regions)
    )
    return _fills([image for image in images if image is not None], shape)


def _image(
    subscripts: tuple[Form, ...], region: Region, symbols: list[Symbol]
) -> tuple[_Run, ...] | None:
    """A product of ranges that is surely written, if there is an evident one."""
    limits = [(Form(terms), interval) for terms, interval in region.items()]
    used = {s for form in (*subscripts, *(form for form, _ in limits)) for s, _ in form.terms}
    if not all(symbols[s].free for s in used):
        return None
    box = {s: symbols[s].bounds for s in used}

    def settled(form: Form) -> Form:
        fixed = sum(c * box[s][0] for s, c in form.terms if box[s][0] == box[s][1])
        return Form(
            tuple(t for t in form.terms if box[t[0]][0] != box[t[0]][1]), form.constant + fixed
        )

    # Pinning one symbol can turn a bound on a sum into a bound on another symbol.
    while simple := [limit for limit in limits if len(settled(limit[0]).terms) < 2]:
        limits.remove(simple[0])
        form, (low, high) = settled(simple[0][0]), simple[0][1]
        if form.terms:
            ((symbol, _),), interval = restate(form, low, high)
            box[symbol] = low, high = meet(box[symbol], interval)
            if low > high:
                return None
        elif not low <= form.constant <= high:
            return None

    facts = Facts(symbols, {((s, 1),): interval for s, interval in box.items()})
    clips: Region = {}
    for form, interval in limits:
        if meet(interval, bounds := facts.bounds(form)) != bounds:
            terms, interval = restate(settled(form), *interval)
            clips[terms] = meet(clips.get(terms, _ANY), interval)

    axes = [settled(form) for form in subscripts]
    moving = [s for form in axes for s, _ in form.terms]
    if len(moving) != len(set(moving)):
        return None
    image = []
    for form in axes:
        if not form.terms:
            image.append(_Run(form.constant, form.constant, 1))
            continue
        terms, _ = restate(form, *_ANY)
        span = 0
        for size, symbol in sorted((abs(c), s) for s, c in terms):
            if size > span + 1:
                return None
            span += size * (box[symbol][1] - box[symbol][0])
        low, high = meet(facts.bounds(Form(terms)), clips.pop(terms, _ANY))
        if low > high:
            return None
        scale = form.terms[0][1] // terms[0][1]
        first, last = sorted((form.constant + scale * low, form.constant + scale * high))
        image.append(_Run(first, last, abs(scale)))
    return None if clips else tuple(image)


def _fills(images: Sequence[tuple[_Run, ...]], shape: Shape) -> bool:
    if not shape or not images:
        return bool(images)
    length = shape[0]
    runs = [image[0] for image in images]
    if sum((run.last - run.first) // run.step + 1 for run in runs) < length:
        return False
    if any(run.step > _LONGEST_PERIOD for run in runs):
        return False
    period = lcm(*(run.step for run in runs))
    if period > _LONGEST_PERIOD:
        return False
    # Between the ends of the runs, which of them hold a row repeats with the period.
    ends = {0, *(end % length for run in runs for end in (run.first, run.last + 1))}
    rows = {end + k for end in ends for k in range(period) if end + k < length}
    holders = {
        tuple(at for at, run in enumerate(runs) if run.holds(row) or run.holds(row - length))
        for row in rows
    }
    return all(_fills([images[at][1:] for at in held], shape[1:]) for held in holders)
