"""Which places hold the newest copy of each byte, by its host address.

A place is `HOST`, a replica on a device, or the `Fill` that a buffer started with. Bytes that
nothing is known of are on the host; bytes that are in no place have no contents yet, or were
discarded. Call under `LOCK`.
"""

from __future__ import annotations

from hetmem._memory import regions
from hetmem._memory.fills import Fill
from hetmem._memory.regions import Region

HOST: object = "host"
_ON_HOST = frozenset({HOST})

Places = frozenset[object]

_places: list[regions.Segment] = []


def _read(value: Places | None) -> Places:
    return _ON_HOST if value is None else value


def _stored(places: Places) -> Places | None:
    return None if places == _ON_HOST else places


def states(region: Region, *, bounded: bool = False) -> list[Places]:
    return [_read(value) for value in regions.values(_places, region, bounded=bounded)]


def few_states(start: int, stop: int, most: int) -> list[Places]:
    """The states in a range, or none if it has more than `most` segments."""
    return (
        states(regions.span(start, stop)) if regions.is_simple(_places, start, stop, most) else []
    )


def missing(region: Region, place: object) -> Region:
    """The bytes that have contents, but not in this place."""

    def lacks(value: Places | None) -> bool | None:
        places = _read(value)
        return True if places and place not in places else None

    return regions.select(_places, region, lacks)


def to_transfer(region: Region, place: object) -> Region:
    """The missing bytes that must come from another memory, since no fill gives them."""

    def lacks(value: Places | None) -> bool | None:
        places = _read(value)
        return True if places and place not in places and fill_among([places]) is None else None

    return regions.select(_places, region, lacks)


def fill_among(found: list[Places]) -> Fill | None:
    for places in found:
        for place in places:
            if isinstance(place, Fill):
                return place
    return None


def held(region: Region, place: object, *, alone: bool = False) -> Region:
    """The bytes that this place holds; with `alone`, that no other does."""

    def holds(value: Places | None) -> bool | None:
        places = _read(value)
        return True if place in places and not (alone and len(places) > 1) else None

    return regions.select(_places, region, holds)


def empty(region: Region) -> Region:
    """The bytes that have no contents."""
    return regions.select(_places, region, lambda value: None if _read(value) else True)


def add(region: Region, place: object) -> None:
    regions.paint(_places, region, lambda value: _stored(_read(value) | {place}))


def write(region: Region, place: object) -> None:
    """This place alone holds the bytes; with None, no place does."""
    value = _stored(frozenset(() if place is None else (place,)))
    regions.paint(_places, region, lambda _: value)


def drop(region: Region, place: object, *, keep_last: bool = False) -> None:
    """Take a place's copies away. What no other place holds falls to the host, or stays."""

    def without(value: Places | None) -> Places | None:
        if value is None or place not in value:
            return value
        rest = value - {place}
        return _stored(rest) if rest else value if keep_last else None

    regions.paint(_places, region, without)
