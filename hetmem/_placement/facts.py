"""Where an array's data is, in few enough classes that plans can be cached by them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from hetmem._options import Placement
from hetmem._placement import model
from hetmem._placement.model import Array, Problem, Route
from hetmem._placement.profile import Profile
from hetmem._placement.tuning import MOVING, WORTH_CALIBRATING

OWES_LITTLE, OWES_TRANSFERS, OWES_ALL = 1, 2, 3
"""How a buffer's rent compares with the price of its transfers, and with that plus `MOVING`."""

NO_HOST_ATOMICS = "the kernel updates it atomically, and the device has no atomics in host memory"


@dataclass(frozen=True, eq=False)
class Situation:
    """`Array` explains most fields. A size is the power of two by which it exceeds the array's."""

    placement: Placement = "auto"
    settled: Route | None = None
    keeps: bool = False
    """Whether a copy of it on the device is a replica, and not temporary."""
    stays: bool = False
    direct: bool = False
    not_in_place: str | None = None
    to_share: int | None = None
    off_device: int | None = None
    off_host: int | None = None
    owes: int = 0
    """0 unless it is a buffer that pays rent for being left on the host."""


situation = lru_cache(4096)(Situation)
"""Gives one object for equal fields, which is then quick to hash."""

ON_DEVICE = Situation(settled="copy", keeps=True, stays=True, off_host=0)
IN_PLACE = Situation(settled="zero_copy", keeps=True, stays=True, direct=True, off_device=0)
SCRATCH = Situation(settled="copy", direct=True)
"""A chain's temporary that is whole on the device. One that is `PASSING` is cut into chunks."""
PASSING = Situation(settled="relayed", direct=True)


def situated(array: Array, where: Situation) -> Array:
    def size(exponent: int | None) -> int:
        return 0 if exponent is None else max(1, int(array.nbytes * 2.0**exponent))

    return array._replace(
        placement=array.placement if where.settled else where.placement,
        settled=where.settled,
        stays=where.stays,
        direct=where.direct,
        not_in_place=where.not_in_place,
        to_share=size(where.to_share),
        off_device=size(where.off_device),
        off_host=size(where.off_host),
    )


def debt(array: Array, rent: float, launches: int, profile: Profile) -> int:
    """What a buffer will owe once it has been used in place this many more times."""
    left = model.price(array, profile) - rent - model.rent(array, False, profile) * launches
    if left + (0.0 if array.to_share else MOVING) <= 0:
        return OWES_ALL
    return OWES_TRANSFERS if left <= MOVING * array.writes else OWES_LITTLE


def priced(arrays: Sequence[Array], debts: Sequence[int], room: int) -> tuple[Array, ...]:
    """Say which buffers have paid for their move."""
    pairs = list(zip(arrays, debts, strict=True))
    # With other data on the device this is likely a loop there, whose next launch would spend the
    # host's time on moving this one's outputs anyway.
    loops = sum(array.device_bytes for array in arrays) <= room and any(
        owes == OWES_ALL or (array.stays and not array.off_device) for array, owes in pairs
    )
    return tuple(
        array._replace(
            has_paid=owes >= (OWES_TRANSFERS if loops else OWES_ALL),
            setup=0.0 if loops or array.to_share else MOVING,
        )
        if owes
        else array
        for array, owes in pairs
    )


def is_weighty(problem: Problem) -> bool:
    """Whether a measured profile could change the choice by more than it costs to get."""
    free = [a for a in problem.arrays if a.placement in ("auto", "stream") and not a.settled]
    if problem.unified and all(a.placement == "auto" and not a.not_in_place for a in free):
        return False
    return sum(a.off_device for a in free if a.row_bytes or not a.not_in_place) >= WORTH_CALIBRATING
