"""Lays an extent out as work-groups, within a device's limits."""

from __future__ import annotations

from math import prod
from operator import index
from typing import NamedTuple

from hetmem._errors import UnsupportedError
from hetmem._kernel.contract import Call, Shape
from hetmem.backend import DeviceInfo, Triple

LONGEST_AXIS = 1 << 30
"""The most work-items on one axis of a grid. With its padding, an id fits 31 bits."""

_GPU_GROUP = 256
# On a CPU a group is one task for a thread: large ones cost less, small ones share out better.
_CPU_GROUP, _SMALL_CPU_GROUP, _SMALL_CPU_LAUNCH = 1024, 64, 1 << 16
_WARP = 32
_TILE = 16


class Grid(NamedTuple):
    """The way in which a class of launches meets a device.

    As a rule the extent's axes are the grid's, reversed. Where that would break a limit, the grid
    is *folded*: it is lines of equal length, laid end to end, whose places count the work-items
    (or with a `group`, the groups) in C order.

    A *paced* grid has only about `pace` work-items, each of which goes on to later rows.
    """

    group: Shape | None
    folded: bool
    cpu: bool
    max_groups: Triple
    max_group: Triple
    pace: int = 0
    square: bool = False
    """Whether its groups are tiles, for a kernel that goes down the columns of an array."""
    axes: Shape = ()
    """The extent's axes that it has, the fastest last, if those are not just all in their order."""
    inner: Shape = ()
    """The lengths of the extent's last axes, if it leaves them to each work-item."""

    @classmethod
    def choose(cls, info: DeviceInfo, call: Call, pace: int) -> Grid:
        widest = info.max_group or (info.limits.group_size,) * 3
        group = call.group or (1,) * len(call.extent)
        folded = any(
            length > min(most * size, LONGEST_AXIS) or size > wide
            for length, size, most, wide in zip(
                call.extent[::-1], group[::-1], info.max_groups, widest, strict=False
            )
        )
        cpu = info.type == "cpu"
        pace = 0 if call.group or folded or cpu else index(pace)
        return cls(call.group, folded, cpu, info.max_groups, widest, pace)

    @classmethod
    def of_tiles(cls, info: DeviceInfo, group: Shape | None) -> Grid:
        """For a launch with reductions, whose `Tiling` lays out the groups. They have one axis."""
        widest = info.max_group or (info.limits.group_size,) * 3
        return cls(group, True, info.type == "cpu", info.max_groups, widest)

    @property
    def fixed_group(self) -> Triple | None:
        """The group that the device is given, if the user chose it."""
        if self.group is None:
            return None
        return (prod(self.group), 1, 1) if self.folded else _triple(self.group[::-1])

    @property
    def lines_per_layer(self) -> int:
        return min(self.max_groups[1], 1 << 15)

    def axes_of(self, rank: int) -> Shape:
        return self.axes or tuple(range(rank))

    def counts(self, call: Call, rows: int) -> Shape:
        """The work-items, or with a `group` the groups, on each axis of the extent."""
        if self.pace:
            rows = min(rows, ceil_quotient(self.pace, prod(call.extent[1:])))
        extent = (rows, *call.extent[1:])
        if self.group is None:
            return extent
        return tuple(length // size for length, size in zip(extent, self.group, strict=True))

    def line(self, count: int) -> int:
        """The length of the lines of a folded grid with `count` places."""
        if self.group is None:
            longest = floor_power(min(self.max_groups[0], LONGEST_AXIS))
            unit = min(longest, _CPU_GROUP)
        else:
            longest, unit = min(self.max_groups[0], LONGEST_AXIS // prod(self.group)), 1
        return ceil_quotient(count, max(ceil_quotient(count, longest), 1) * unit) * unit

    def full_groups(self, call: Call, rows: int) -> int:
        """How many groups on the fastest axis surely hold no padding, if there is no `group`."""
        lengths = _triple(self.counts(call, rows)[::-1])
        # A kernel's own limit can only make the groups narrower than this.
        return lengths[0] // self._default_group(lengths, _CPU_GROUP)[0]

    def shape(self, call: Call, rows: int, max_group_size: int) -> tuple[Triple, Triple]:
        """The groups and the group, fastest axis first."""
        counts, group = self.counts(call, rows), self.fixed_group
        if not self.folded:
            if group is not None:
                return _triple(counts[::-1]), group
            laid = tuple(counts[axis] for axis in self.axes) or counts
            x, y, z = lengths = _triple(laid[::-1])
            group = self._default_group(lengths, max_group_size)
            return (
                ceil_quotient(x, group[0]),
                ceil_quotient(y, group[1]),
                ceil_quotient(z, group[2]),
            ), group

        count = prod(counts)
        across = line = self.line(count)
        if group is None:
            most = min(_CPU_GROUP if self.cpu else _GPU_GROUP, max_group_size, self.max_group[0])
            group = min(floor_power(most), line & -line), 1, 1
            across //= group[0]
        lines = ceil_quotient(count, line)
        layers = ceil_quotient(lines, self.lines_per_layer)
        if layers > self.max_groups[2]:
            raise UnsupportedError(
                f"an extent of {call.extent} needs more work-groups than the device allows in one "
                f"launch, {self.max_groups}. Do more work in each item."
            )
        return (across, min(lines, self.lines_per_layer), layers), group

    def _default_group(self, lengths: Triple, max_group_size: int) -> Triple:
        """One of few shapes, because some drivers compile a kernel again for each."""
        x, y, z = lengths
        size = _GPU_GROUP
        if self.cpu:
            size = _CPU_GROUP if x * y * z >= _SMALL_CPU_LAUNCH else _SMALL_CPU_GROUP
        size = floor_power(min(size, max_group_size))
        width = floor_power(min(size, self.max_group[0]))
        if self.square and min(x, y) >= _TILE and min(size, *self.max_group[:2]) >= _TILE**2:
            return _TILE, _TILE, 1
        if y * z > 1:
            if not self.cpu and y * z >= 4:
                # Rows that share a group share their neighbours' data in its cache.
                width = min(width, 2 * _WARP)
            # A GPU loses the padding's share of its time; a CPU is slow in all of a padded group.
            while width > _WARP and x < 8 * width and (x if self.cpu else -x) % width > x // 8:
                width //= 2
            if x < width:
                # Short rows are taken whole, so that a warp runs on into the next ones.
                width = index(x) if x <= 8 else _ceil_power(x)
        if self.cpu and x > width:
            # Pieces of several rows would break the run of addresses that a CPU prefetches.
            return width, 1, 1
        height = _ceil_power(min(floor_power(min(size // width, self.max_group[1])), y))
        depth = _ceil_power(min(floor_power(min(size // (width * height), self.max_group[2])), z))
        return width, height, depth


def _triple(numbers: Shape) -> Triple:
    x, y, z = (*numbers, 1, 1)[:3]
    return x, y, z


def ceil_quotient(a: int, b: int) -> int:
    return (a + b - 1) // b


def floor_power(n: int) -> int:
    return 1 << n.bit_length() - 1


def _ceil_power(n: int) -> int:
    return 1 << (n - 1).bit_length()
