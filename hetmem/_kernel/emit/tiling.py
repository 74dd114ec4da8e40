"""Shares out a launch that has reductions, so that no two work-items update one place.

The index space is cut into *tiles*, one for each work-group. A tile is `lanes` wide on one axis.
On the axes that a reduction leaves out it is many steps deep, and each lane loops over those.
Tiles that may update the same element get a *copy* each, in scratch memory, and a second launch
combines the copies. If one copy would do, the array itself is that copy, and one launch does all.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from hetmem._errors import UnsupportedError
from hetmem._kernel import ir
from hetmem._kernel.analysis.dependence import dependence
from hetmem._kernel.analysis.reductions import Reduction, Window, is_serial, windows
from hetmem._kernel.contract import SCRATCH_BYTES, Call, Shape
from hetmem._kernel.emit.c_groups import Groups
from hetmem._kernel.emit.grid import ceil_quotient, floor_power
from hetmem._kernel.symbolic import value_of
from hetmem._units import size_text
from hetmem.backend import DeviceInfo, Triple

_DEEPEST = 128
"""A lane adds its values one after another, so more steps would cost a sum its accuracy."""
_BUSY_GPU, _BUSY_CPU = 1 << 18, 1 << 14
"""So many lanes keep a device busy. A launch with more items has deeper tiles."""
_LONG_RUN = 2048
"""Lanes that are never joined cost little, and a CPU prefetches long runs of a row better."""
_LEAST_GPU_DEPTH = 16
"""For a kernel with no loops. A few more steps cost less than a second launch."""
_MOST_PARTIALS = 8192
"""A GPU reads shallow tiles fastest. One wide group combines this many totals in a single round."""


class Part(NamedTuple):
    """How one reduction's values reach its array."""

    reduction: Reduction
    held: bool
    """Whether each lane has one element, whose total it holds in a variable until its end."""
    joined: bool
    """Whether the lanes of a tile then combine their totals."""
    direct: bool
    """Whether it needs no copies."""

    @property
    def fills(self) -> bool:
        """Whether it writes the whole of each copy, which then need not be cleared first."""
        return self.held and not self.reduction.kept


class Scheme(NamedTuple):
    """What the code of a tiled launch relies on."""

    parts: tuple[Part, ...]
    looped: frozenset[int]
    """The axes on which a tile may be more than one step deep."""
    lane_axis: int | None
    """None in a kernel that uses its groups. A step is then a group, and a lane is its item."""
    lanes: int
    serial: bool
    """Whether a single work-item runs all the lanes, in a loop that a compiler can vectorise."""
    combiners: int
    """The size of a group in the second launch."""

    @property
    def group_size(self) -> int:
        return 1 if self.serial else self.lanes

    @property
    def targets(self) -> tuple[ir.Array, ...]:
        """The arrays that the second launch updates, in order of position."""
        arrays = {part.reduction.element.array for part in self.parts if not part.direct}
        return tuple(sorted(arrays, key=lambda array: array.position or 0))

    @property
    def needs_clearing(self) -> bool:
        return not all(part.direct or part.fills for part in self.parts)


class Copies(NamedTuple):
    """One reduction's, which lie end to end from `offset` in the scratch memory."""

    window: Window
    number: int
    offset: int

    @property
    def size(self) -> int:
        """The elements in each."""
        return prod(self.window.shape)


class Tiling(NamedTuple):
    scheme: Scheme
    tiles: Shape
    """How many there are, on each axis."""
    depths: Shape
    copies: tuple[Copies, ...]
    scratch_bytes: int
    clears: bool = False
    """Whether the launch is the one that readies the copies, and not the one that combines them."""


def slot_bytes(dtype: ir.DType) -> int:
    """What a value takes in a copy. C holds a bool as an int."""
    return 4 if dtype == ir.BOOL else dtype.itemsize


def spread(count: int, max_groups: Triple) -> Triple:
    """A grid of at least `count` groups, which are numbered along its rows."""
    across = min(count, max_groups[0], 1 << 22)
    down = min(ceil_quotient(count, across), max_groups[1])
    return across, down, ceil_quotient(count, across * down)


def tile(
    program: ir.Program,
    info: DeviceInfo,
    call: Call,
    reductions: Sequence[Reduction],
    first: int,
    rows: int,
    most_lanes: int,
) -> Tiling:
    """For the items whose index starts in `range(first, first + rows)`.

    The order of a sum follows from it, so it depends on nothing but the launch and the device.
    """
    extent, cpu = (rows, *call.extent[1:]), info.type == "cpu"
    group = call.group if program.uses_groups else None
    light = not dependence(program).loops
    widest = floor_power(min(most_lanes, (info.max_group or (most_lanes,))[0]))
    serial = cpu and is_serial(program)
    whole = not cpu and all(each.fixed and not each.kept for each in reductions)
    if group is not None:
        lane_axis, lanes, depth = None, prod(group), 1
    else:
        lane_axis, lanes = _lanes(extent, cpu, serial)
        lanes = lanes if serial else min(lanes, widest)
        if serial and lanes == 256 and lane_axis not in _left_out(reductions, len(extent), None):
            lanes = _LONG_RUN
        least = 1 if not light else _DEEPEST if cpu else _LEAST_GPU_DEPTH
        busy = _BUSY_CPU if cpu else _BUSY_GPU
        if whole and light and all(each.dtype.kind != "c" for each in reductions):
            busy = max(busy, _MOST_PARTIALS * lanes)
        depth = ceil_quotient(prod(extent), busy)
        depth = _DEEPEST if least == _DEEPEST else min(max(depth, least), _DEEPEST)
    combiners = min(64 if cpu else 1024 if whole else 256, widest)
    scheme = Scheme((), frozenset(), lane_axis, lanes, serial, combiners)
    found = windows(program, call, reductions, first, rows)
    # On a CPU, a barrier in a kernel that has none costs more than the copies that it saves.
    joins = not cpu if group is None else _has_room_to_join(program, info, call, lanes)
    while True:
        tiling = _tiling(scheme, extent, group, joins, depth, reductions, found)
        if (nbytes := tiling.scratch_bytes) <= SCRATCH_BYTES:
            return tiling
        if any(tiling.tiles[axis] > 1 for axis in _left_out(reductions, len(extent), group)):
            depth *= 2
        elif group is None:
            scheme = scheme._replace(lanes=scheme.lanes // 2)
        else:
            part = next(part for part in tiling.scheme.parts if not part.direct)
            element, most = part.reduction.element, size_text(SCRATCH_BYTES)
            raise UnsupportedError(
                f"kernel `{program.name}` needs {size_text(value_of(nbytes))} for its work-items' "
                f"shares of `{element.array.label}`, and reductions have {most}. Add up within the "
                f"group first, with hm.group_sum.\n  {element.line}"
            )


def _has_room_to_join(program: ir.Program, info: DeviceInfo, call: Call, lanes: int) -> bool:
    """Whether the kernel's own arrays leave local memory for that, and for any group functions."""
    used = program.static_local_bytes
    for array in program.arrays:
        if array.space == "local" and array.position is not None:
            used += ceil_quotient(prod(call.shapes[array.position]) * array.dtype.itemsize, 16) * 16
    return used + 2 * (Groups.scratch_bytes(lanes, ir.INT64) + 32) <= info.limits.local_memory


def _lanes(extent: Shape, cpu: bool, serial: bool) -> tuple[int, int]:
    """The last axis that is long enough for lanes, and how many it is to have."""
    axis = next((a for a in range(len(extent) - 1, 0, -1) if extent[a] >= 32), 0)
    if cpu and not serial:
        return axis, 32
    return axis, 256 if not axis or extent[axis] >= 1024 else 32


def _left_out(reductions: Sequence[Reduction], rank: int, group: Shape | None) -> list[int]:
    """The axes on which different tiles may update the same element."""
    kind = "index" if group is None else "group_id"
    return [
        axis
        for axis in range(rank)
        if any(ir.Coordinate(kind, axis) not in each.kept for each in reductions)  # type: ignore[arg-type]
    ]


def shared_lanes(reduction: Reduction, scheme: Scheme, group: Shape | None) -> list[int]:
    """The axes on which a tile has several lanes that may update the same element."""
    if scheme.lane_axis is not None:
        kept = ir.Coordinate("index", scheme.lane_axis) in reduction.kept
        return [] if kept or scheme.lanes == 1 else [scheme.lane_axis]
    return [
        axis
        for axis, size in enumerate(group or ())
        if size > 1 and ir.Coordinate("local_id", axis) not in reduction.kept
    ]


def shared_tiles(reduction: Reduction, rank: int, group: Shape | None) -> list[int]:
    return _left_out([reduction], rank, group)


def _tiling(
    scheme: Scheme,
    extent: Shape,
    group: Shape | None,
    joins: bool,
    depth: int,
    reductions: Sequence[Reduction],
    found: Sequence[Window],
) -> Tiling:
    """With tiles of at most `depth` steps in all. With `joins`, a group may combine its totals."""
    rank = len(extent)
    widths = group or [scheme.lanes if axis == scheme.lane_axis else 1 for axis in range(rank)]
    steps = [ceil_quotient(length, width) for length, width in zip(extent, widths, strict=True)]
    looped = _left_out(reductions, rank, group) if group is None or depth > 1 else []
    tiles, depths = list(steps), [1] * rank
    for axis in reversed(looped):
        if steps[axis] <= depth:
            tiles[axis], depths[axis], depth = 1, steps[axis], depth // steps[axis]
        else:
            tiles[axis], depths[axis], depth = ceil_quotient(steps[axis], depth), depth, 1

    parts, copies, nbytes = [], [], 0
    for reduction, window in zip(reductions, found, strict=True):
        across, lanes = shared_tiles(reduction, rank, group), shared_lanes(reduction, scheme, group)
        held = reduction.fixed and set(looped) <= set(across)
        width = prod(widths[axis] for axis in lanes)
        by_group = joins and reduction.dtype.kind != "c"
        joined = held and width == scheme.lanes > 1 and (scheme.serial or by_group)
        number = prod(tiles[axis] for axis in across) * (1 if joined or scheme.serial else width)
        parts.append(Part(reduction, held, joined, bool(number == 1)))
        copies.append(Copies(window, number, nbytes))
        if not parts[-1].direct:
            nbytes += ceil_quotient(number * copies[-1].size * slot_bytes(reduction.dtype), 64) * 64
    scheme = scheme._replace(parts=tuple(parts), looped=frozenset(looped))
    return Tiling(scheme, tuple(tiles), tuple(depths), tuple(copies), nbytes)
