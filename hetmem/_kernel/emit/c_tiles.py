"""Writes a kernel that has reductions, so that each work-group goes through one tile."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from math import prod
from typing import Any

from hetmem._kernel import ir
from hetmem._kernel.analysis.survey import Given
from hetmem._kernel.analysis.updates import Update, converted
from hetmem._kernel.contract import Check
from hetmem._kernel.emit.c_groups import Groups
from hetmem._kernel.emit.c_kernel import Writer
from hetmem._kernel.emit.c_memory import Storage
from hetmem._kernel.emit.c_numbers import UINT32, Text
from hetmem._kernel.emit.c_totals import Totals, scratch_parameter
from hetmem._kernel.emit.c_values import Values
from hetmem._kernel.emit.grid import Grid
from hetmem._kernel.emit.tiling import Scheme, shared_lanes, shared_tiles, spread
from hetmem.backend import Dialect, Triple


def group_number(dialect: Dialect, values: Values, grid: Grid, count: Any) -> str:
    """The number of a work-item's group, in the grid that `spread` gives for `count(call)`."""
    most = grid.max_groups
    across = values.field("across", UINT32, lambda call, *_: spread(count(call), most)[0]).code
    down = values.field("down", UINT32, lambda call, *_: spread(count(call), most)[1]).code
    x, y, z = (f"(hm_uint32){part}" for part in dialect.group_id)
    return f"{x} + {across} * ({y} + {down} * {z})"


class TiledWriter(Writer):
    _two_copies = False

    def __init__(
        self,
        program: ir.Program,
        dialect: Dialect,
        grid: Grid,
        given: Given,
        storage: dict[int, Storage],
        checks: Collection[Check],
        scheme: Scheme,
    ) -> None:
        super().__init__(program, dialect, grid, given, storage, checks)
        self._scheme, self._goes_on = scheme, True
        self._totals = [
            Totals(number, part, self._numbers, self._values, self._memory)
            for number, part in enumerate(scheme.parts)
        ]
        pairs = [(each, update) for each in self._totals for update in each.part.reduction.updates]
        self._updates = {id(update.statement): (each, update) for each, update in pairs}
        self._skipped = {id(step) for _, update in pairs for step in update.steps}
        joined = [each.dtype for each in self._totals if each.part.joined and not scheme.serial]
        if joined:
            room = self._memory.reserve_local(Groups.scratch_bytes(scheme.lanes, *joined))
            self._joiner = Groups(self._numbers, [str(scheme.lanes)], room, grid.cpu)

    def _further_parameters(self) -> list[str]:
        scratch = [scratch_parameter(self._numbers)] if self._scheme.targets else []
        return super()._further_parameters() + scratch

    @property
    def _fixed_group(self) -> Triple:
        return self._scheme.group_size, 1, 1

    # Going through the tile.

    def _locate_item(self, loops: ExitStack) -> None:
        loops.enter_context(self._each_item())

    @contextmanager
    def _each_item(self) -> Iterator[None]:
        scheme, rank, group = self._scheme, self._program.rank, self._grid.group
        self._locate_tile()
        for totals in self._totals:
            self._begin(totals)
        with ExitStack() as loops:
            for axis in range(rank):
                loops.enter_context(self._braces(self._steps(axis)))
            if scheme.serial:
                left, most = (
                    f"hm_stop_{scheme.lane_axis} - hm_step_{scheme.lane_axis}",
                    scheme.lanes,
                )
                self._say(f"const hm_int64 hm_lanes = {left} < {most} ? {left} : {most};")
                loops.enter_context(self._each_lane("hm_lanes"))
            for axis in range(rank):
                dtype, place = self._index_type(axis), f"hm_step_{axis}"
                if group is not None:
                    outer = self._name("group_id", axis, dtype, place)
                    inner = self._name("local_id", axis, dtype, self._lane(axis))
                    place = f"{outer} * {group[axis]} + {inner}"
                elif scheme.serial and axis == scheme.lane_axis:
                    place += " + hm_each"
                self._name("index", axis, dtype, place)
            yield
            if group is not None and scheme.looped:  # the next group uses the same local memory
                self._say(f"{self._dialect.barrier};")
        for totals in self._totals:
            if totals.part.held:
                self._end(totals)

    def _index_type(self, axis: int) -> ir.DType:
        """It also holds a step past the end."""
        return self._held(ir.INT64, self._given.extent[axis])

    def _lane(self, axis: int) -> str:
        """The work-item's place in its tile, along one axis."""
        group, own = self._grid.group, f"(hm_int32){self._dialect.local_id[0]}"
        if group is not None:
            return f"({own} / {prod(group[axis + 1 :])} % {group[axis]})"
        return own if axis == self._scheme.lane_axis and not self._scheme.serial else "0"

    def _each_lane(self, count: object) -> Any:
        return self._braces(f"for (hm_int64 hm_each = 0; hm_each < {count}; hm_each++)")

    def _tiles(self, axis: int) -> str:
        return self._values.field(f"tiles_{axis}", UINT32, lambda c, *_: c.tiling.tiles[axis]).code

    def _locate_tile(self) -> None:
        """Name the tile's number on each axis, and where the work-item's steps start and stop."""
        grid, values, rank = self._grid, self._values, self._program.rank
        number = group_number(self._dialect, values, grid, lambda call: prod(call.tiling.tiles))
        self._say(f"hm_uint32 hm_tile_0 = {number};")
        for axis in range(rank - 1, 0, -1):
            self._say(f"const hm_uint32 hm_tile_{axis} = hm_tile_0 % {self._tiles(axis)};")
            self._say(f"hm_tile_0 /= {self._tiles(axis)};")
        self._say(f"if (hm_tile_0 >= {self._tiles(0)}) return;")
        for axis in range(rank):
            self._locate_steps(axis)

    def _locate_steps(self, axis: int) -> None:
        values, group = self._values, self._grid.group
        size, width = group[axis] if group else 1, self._width(axis)
        end = values.field(
            f"end_{axis}",
            ir.INT64,
            lambda call, first, rows, _: (call.extent[axis] if axis else first + rows) // size,
        ).code
        length = values.field(
            f"tile_{axis}", ir.INT64, lambda call, *_: call.tiling.depths[axis] * width
        ).code
        start, held = f"hm_from_{axis}", self._numbers.type(self._index_type(axis))
        first = "" if axis else f"{self._first(ir.INT64)} + "
        self._say(f"const hm_int64 {start} = {first}(hm_int64)hm_tile_{axis} * {length};")
        lane = "0" if group else self._lane(axis)
        self._say(f"const {held} hm_start_{axis} = ({held}){start} + {lane};")
        stop = f"{end} - {start} < {length} ? {end} : {start} + {length}"
        self._say(f"const {held} hm_stop_{axis} = ({held})({stop});")

    def _width(self, axis: int) -> int:
        return self._scheme.lanes if axis == self._scheme.lane_axis else 1

    def _steps(self, axis: int) -> str:
        """What opens the braces round an axis's steps."""
        scheme, step = self._scheme, f"hm_step_{axis}"
        start = f"{self._numbers.type(self._index_type(axis))} {step} = hm_start_{axis}"
        if axis not in scheme.looped:
            self._say(f"const {start};")
            return f"if ({step} < hm_stop_{axis})" if self._width(axis) > 1 else ""
        light = not (self._grid.cpu or self._grid.group or self._dependence.loops)
        if light and axis == max(scheme.looped):
            self._say("#pragma unroll 8")  # a GPU needs several loads in flight for each lane
        return f"for ({start}; {step} < hm_stop_{axis}; {step} += {self._width(axis)})"

    # Totals.

    def _total(self, totals: Totals, lane: str = "hm_each") -> str:
        return f"hm_total_{totals.number}" + f"[{lane}]" * self._scheme.serial

    def _begin(self, totals: Totals) -> None:
        scheme, part, group = self._scheme, totals.part, self._grid.group
        if not part.direct:
            copy = "0"
            for axis in shared_tiles(part.reduction, self._program.rank, group):
                copy = f"({copy}) * {self._tiles(axis)} + hm_tile_{axis}"
            if not (part.joined or scheme.serial):
                for axis in shared_lanes(part.reduction, scheme, group):
                    copy = (
                        f"({copy}) * {group[axis] if group else scheme.lanes} + {self._lane(axis)}"
                    )
            self._say(
                f"const hm_int32 hm_copy_{totals.number} = (hm_int32)({copy}) * {totals.size()};"
            )
        if part.held and scheme.serial:
            self._say(f"{totals.type} {self._total(totals, str(scheme.lanes))};")
            with self._each_lane(scheme.lanes):
                self._say(f"{self._total(totals)} = {totals.identity.code};")
        elif part.held:
            nothing = self._lanes.disguised(totals.identity).code
            self._say(f"{totals.type} {self._total(totals)} = {nothing};")

    def _statement(self, node: ir.Statement) -> None:
        if id(node) in self._updates:
            self._update(*self._updates[id(node)])
        elif id(node) not in self._skipped:
            super()._statement(node)

    def _update(self, totals: Totals, update: Update) -> None:
        assert update.value is not None
        value = self._as(converted(update.value, totals.dtype), totals.dtype)
        if not self._scheme.serial:
            value = self._lanes.stored(update.statement, value, update.value)
        test, positions = self._positions(update.statement.element)
        if totals.part.held:
            line = f"{self._total(totals)} = {totals.combined(self._total(totals), 'hm_value')};"
        elif totals.part.direct:
            line = totals.into_array(positions, "hm_value")
        else:
            slot = self._slot(totals, totals.place(positions))
            line = f"{slot} = {totals.combined(slot, 'hm_value')};"
        with self._braces(""):
            self._say(f"const {totals.type} hm_value = {value.code};")
            self._say(line if test is None else f"if ({test}) {line}")

    def _slot(self, totals: Totals, place: str) -> str:
        return f"{totals.copies()}[hm_copy_{totals.number} + {place}]"

    def _end(self, totals: Totals) -> None:
        """Take the totals that the lanes hold to the tile's copy, or to the array."""
        scheme, part, total = self._scheme, totals.part, self._total(totals)
        where: Any = nullcontext()
        if part.joined and scheme.serial:
            half = scheme.lanes
            while half := half // 2:
                with self._each_lane(half):
                    other = self._total(totals, f"hm_each + {half}")
                    self._say(f"{total} = {totals.combined(total, other)};")
            where = self._each_lane(1)
        elif part.joined:
            joined = self._joiner.combine(part.reduction.operation, Text(total, totals.dtype))
            self._say(f"{total} = {joined.code};")
            where = self._braces(f"if ({self._dialect.local_id[0]} == 0)")
        elif scheme.serial:
            where = self._each_lane(scheme.lanes)
        with where:
            if part.fills and not part.direct:
                self._say(f"{self._slot(totals, '0')} = {total};")
                return
            positions = [self._position(totals, axis) for axis in totals.axes]
            with self._braces(f"if ({totals.counts(total)})"):
                if part.direct:
                    self._say(totals.into_array(positions, total))
                else:
                    self._say(f"{self._slot(totals, totals.place(positions))} = {total};")

    def _position(self, totals: Totals, axis: int) -> Text:
        """One subscript of the element whose total a lane holds."""
        terms = [totals.field(f"origin_of_{axis}", lambda c: c.window.origin[axis], ir.INT64)]
        for name in sorted(totals.part.reduction.kept, key=lambda name: (name.kind, name.axis)):
            place = self._lane(name.axis) if name.kind == "local_id" else f"hm_start_{name.axis}"
            if self._scheme.serial and name.axis == self._scheme.lane_axis:
                place = f"({place} + hm_each)"
            step = totals.field(
                f"{name.kind}_{name.axis}_in_{axis}",
                lambda c, name=name: c.window.steps[axis].get(name, 0),  # type: ignore[misc]
                ir.INT64,
            )
            terms.append(f"{step} * {place}")
        return Text(f"({' + '.join(terms)})", ir.INT64)
