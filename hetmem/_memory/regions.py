"""Maps from byte addresses to values, in which a strided set stays a few nested segments.

A map is a sorted sequence of disjoint segments `(start, stop, value)`, and a gap holds None. A
value is a leaf, or a `Repeat` of a smaller map. A region is a map whose leaves are all True.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from math import lcm
from operator import itemgetter
from typing import Any, NamedTuple

Segment = tuple[int, int, Any]
Region = Sequence[Segment]
Change = Callable[[Any], Any]

_start = itemgetter(0)
_stop = itemgetter(1)
_INTRICATE = 512
_SEVERAL = object()


class Repeat(NamedTuple):
    """The value at x is that of `inner` at `(x - phase) % period`."""

    period: int
    phase: int
    inner: tuple[Segment, ...]


class TooIntricateError(Exception):
    """Strides with no small common multiple have met, so an exact answer would be a long list."""


def span(start: int, stop: int) -> Region:
    return ((start, stop, True),) if start < stop else ()


def hull(region: Region) -> Region:
    return span(region[0][0], region[-1][1]) if region else ()


def paint(segments: list[Segment], region: Region, change: Change) -> None:
    """Replace each value inside `region` by `change` of it, in place."""
    if (value := _sole(segments, region)) is not _SEVERAL:
        (low, high, _), changed = region[0], change(value)
        if changed is not value:
            _splice(segments, low, high, [] if changed is None else [(low, high, changed)])
        return
    for low, high, value, mask in list(_pieces(segments, region)):
        _splice(segments, low, high, _combine(value, mask, low, high, change, True, None))


def select(segments: Region, region: Region, change: Change) -> list[Segment]:
    """A new map: `change` of each value inside `region`, and None elsewhere."""
    return _select(segments, region, change, None)


def values(segments: Region, region: Region, *, bounded: bool = False) -> list[Any]:
    """The distinct values inside `region`. If `bounded`, may raise `TooIntricateError`."""
    if (value := _sole(segments, region)) is not _SEVERAL:
        return [value]
    found: dict[Any, None] = {}
    _select(segments, region, found.setdefault, [_INTRICATE] if bounded else None)
    return list(found)


def touches(segments: Region, start: int, stop: int) -> bool:
    """Whether any segment reaches into this range."""
    at, end = 0, len(segments)
    while at < end:  # compiled, this is quicker than `bisect`
        middle = (at + end) >> 1
        low, high, _ = segments[middle]
        if low < stop and start < high:
            return True
        at, end = (at, middle) if start < high else (middle + 1, end)
    return False


def is_simple(segments: Region, start: int, stop: int, most: int) -> bool:
    """Whether at most so many segments, none of which repeats, reach into this range."""
    first, last = bisect_right(segments, start, key=_stop), bisect_left(segments, stop, key=_start)
    return last - first <= most and not any(
        type(part[2]) is Repeat for part in segments[first:last]
    )


def intersect(first: Region, second: Region) -> bool:
    return True in values(first, second)


def size(region: Region) -> int:
    total = 0
    for low, high, value in region:
        if type(value) is Repeat:
            whole, rest = divmod(high - low, value.period)
            total += whole * size(value.inner) + size(unroll(value, high - rest, high))
        else:
            total += high - low
    return total


def unroll(repeat: Repeat, low: int, high: int, shift: int = 0) -> list[Segment]:
    """Spell out one level of `repeat` over a range, moved by `shift`."""
    period, phase, inner = repeat
    if high - low == period and low + shift == 0 and (low - phase) % period == 0:
        return list(inner)
    out: list[Segment] = []
    for base in range(low - (low - phase) % period, high, period):
        first = bisect_right(inner, low - base, key=_stop)
        last = bisect_left(inner, high - base, key=_start)
        for start, stop, value in inner[first:last]:
            start, stop = max(start + base, low), min(stop + base, high)
            if start < stop:
                _append(out, (start + shift, stop + shift, _moved(value, base + shift)))
    return out


def _sole(segments: Region, region: Region) -> Any:
    """In the usual case, of a dense array in one state, that value; else `_SEVERAL`."""
    if len(region) != 1 or region[0][2] is not True:
        return _SEVERAL
    low, high, _ = region[0]
    at = bisect_right(segments, low, key=_stop)
    if at == len(segments):
        return None
    start, stop, value = segments[at]
    if start >= high:
        return None
    return value if start <= low and high <= stop and type(value) is not Repeat else _SEVERAL


def _select(
    segments: Region, region: Region, change: Change, budget: list[int] | None
) -> list[Segment]:
    if (value := _sole(segments, region)) is not _SEVERAL:
        changed = change(value)
        return [] if changed is None else [(region[0][0], region[0][1], changed)]
    out: list[Segment] = []
    for low, high, value, mask in _pieces(segments, region):
        for segment in _combine(value, mask, low, high, change, False, budget):
            _append(out, segment)
    return out


def _pieces(segments: Region, region: Region) -> Iterator[tuple[int, int, Any, Any]]:
    """Cut `region` into ranges on which the map and the region each have one value.

    A repeating part of the region is spelt out where the map is finer than it, and is otherwise
    cut only at multiples of its period. So the columns of a matrix do not each add a cut that
    all the others must then walk over.
    """
    for at, high, mask in region:
        while at < high:
            index = bisect_right(segments, at, key=_stop)
            if index == len(segments):
                end, value = high, None
            elif segments[index][0] > at:
                end, value = min(high, segments[index][0]), None
            else:
                end, value = min(high, segments[index][1]), segments[index][2]
            if mask is not True and (at % mask.period or end - at < mask.period):
                end = min(high, at - at % mask.period + mask.period)
                yield from _pieces(segments, unroll(mask, at, end))
            else:
                end -= 0 if mask is True else end % mask.period
                yield at, end, value, mask
            at = end


def _combine(
    value: Any, mask: Any, low: int, high: int, change: Change, keep: bool, budget: list[int] | None
) -> list[Segment]:
    """The segments of one piece: changed under the mask, and elsewhere kept or dropped."""
    value_period = value.period if type(value) is Repeat else 0
    mask_period = 0 if mask is True else mask.period
    longest = max(value_period, mask_period)
    if not longest:
        changed = change(value)
        return [] if changed is None else [(low, high, changed)]

    period = lcm(value_period or 1, mask_period or 1)
    repeats = high - low >= period
    phase = (value if value_period == longest else mask).phase
    first, last, shift = (phase, phase + period, -phase) if repeats else (low, high, 0)

    def level(item: Any, item_period: int) -> list[Segment]:
        if item_period < longest:
            return [] if item is None else [(first + shift, last + shift, _moved(item, shift))]
        if budget is not None:
            budget[0] -= max(0, (last - first) // longest - 1) * len(item.inner)
            if budget[0] < 0:
                raise TooIntricateError
        return unroll(item, first, last, shift)

    out, region = level(value, value_period), level(mask, mask_period)
    if keep:
        paint(out, region, change)
    else:
        out = _select(out, region, change, budget)
    if not repeats or not out:
        return out
    only = out[0][2]
    if out[0][:2] == (0, period) and (type(only) is not Repeat or period % only.period == 0):
        return [(low, high, _moved(only, phase))]
    return [(low, high, Repeat(period, phase, tuple(out)))]


def _moved(value: Any, shift: int) -> Any:
    if type(value) is Repeat:
        return Repeat(value.period, (value.phase + shift) % value.period, value.inner)
    return value


def _append(out: list[Segment], segment: Segment) -> None:
    if out and out[-1][1] == segment[0] and out[-1][2] == segment[2]:
        out[-1] = (out[-1][0], segment[1], segment[2])
    else:
        out.append(segment)


def _splice(segments: list[Segment], low: int, high: int, new: list[Segment]) -> None:
    first = bisect_left(segments, low, key=_stop)
    last = bisect_right(segments, high, key=_start)
    alone = first == last or (last - first == 1 and segments[first][:2] == (low, high))
    if alone and len(new) < 2:
        segments[first:last] = new  # nothing to cut, and no neighbour to join
        return
    out: list[Segment] = []
    if first < last and segments[first][0] < low:
        out.append((segments[first][0], low, segments[first][2]))
    for segment in new:
        _append(out, segment)
    if first < last and segments[last - 1][1] > high:
        _append(out, (high, *segments[last - 1][1:]))
    segments[first:last] = out
