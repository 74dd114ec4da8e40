"""Writes a kernel that takes a run of neighbouring work-items, for a plain C compiler to vectorise.

Such compilers vectorise only innermost loops. The loop over the run is one, unless the kernel has
loops of its own. Then `c_lockstep` takes whole vectors of items first, and that loop has the rest.
A run lies along the grid's fastest axis, and its items go through the grid's `inner` axes.
"""

from __future__ import annotations

from collections.abc import Collection
from contextlib import ExitStack
from math import prod

from hetmem._kernel import ir
from hetmem._kernel.analysis.survey import Given
from hetmem._kernel.contract import Check
from hetmem._kernel.emit.c_kernel import Writer
from hetmem._kernel.emit.c_lanes import Lanes
from hetmem._kernel.emit.c_lockstep import LANES, LockstepWriter
from hetmem._kernel.emit.c_memory import Storage
from hetmem._kernel.emit.grid import Grid
from hetmem.backend import Dialect

_OWN_VECTOR = 8
"""An inner axis this long is vectorised itself. Clang would gather its elements across items."""
_LARGEST_UNROLLED = 1500
"""In nodes, over all of an item's inner places."""


def takes_runs(dialect: Dialect, grid: Grid) -> bool:
    return "hm_run_length" in dialect.prelude and not (grid.group or grid.folded or grid.pace)


class RunWriter(LockstepWriter, Writer):
    _two_copies = False

    def __init__(
        self,
        program: ir.Program,
        dialect: Dialect,
        grid: Grid,
        given: Given,
        storage: dict[int, Storage],
        checks: Collection[Check],
    ) -> None:
        super().__init__(program, dialect, grid, given, storage, checks)
        self._lanes = Lanes(program, self._numbers, self._values, cpu=False)
        self._goes_on = True

    def _locate_item(self, loops: ExitStack) -> None:
        *slower, fastest = self._grid.axes_of(self._program.rank)
        for axis, place in zip(slower[::-1], self._dialect.global_id[1:], strict=False):
            self._say(f"if ({place} >= {self._count(axis, ir.UINT64)}) return;")
            self._name_index(axis, place)
        self._say(f"hm_int64 hm_start = {self._dialect.global_id[0]};")
        end, count = "hm_start + hm_run_length", self._count(fastest, ir.INT64)
        self._say(f"const hm_int64 hm_stop = {end} < {count} ? {end} : {count};")

        if stepped := self._gains_from_lockstep():
            vectors = f"for (; hm_start + {LANES} <= hm_stop; hm_start += {LANES})"
            with self._braces(vectors), ExitStack() as within:
                self._enter_inner_axes(within, unrolled=False, vector=False)
                self._write_lockstep(lambda lane: self._name_index(fastest, f"hm_start + {lane}"))
        # The promise of independence would cover a private array, or a fault's record, too.
        one_by_one = stepped or self._checks.wanted or self._has_private_arrays()
        unrolls = not self._grid.inner or self._is_worth_unrolling()
        across_runs = unrolls and not one_by_one
        if not unrolls:
            self._say("#pragma clang loop vectorize(disable)")
        loops.enter_context(self._braces(_loop("hm_item", "hm_start", "hm_stop", across_runs)))
        self._name_index(fastest, "hm_item")
        self._enter_inner_axes(loops, unrolled=across_runs, vector=not (unrolls or one_by_one))

    def _is_worth_unrolling(self) -> bool:
        inner, body = self._grid.inner, self._program.body
        if inner[-1] >= _OWN_VECTOR or prod(inner) * self._size(*body) > _LARGEST_UNROLLED:
            return False
        # GCC spends many seconds on copies of float16's conversions, or of accesses by bytes.
        dtypes = {getattr(node, "dtype", None) for node in ir.walk(*body)}
        return self._memory.all_typed and ir.FLOAT16 not in dtypes

    def _enter_inner_axes(self, loops: ExitStack, unrolled: bool, vector: bool) -> None:
        """With `vector`, the last is the loop to be vectorised."""
        rank, inner = self._program.rank, self._grid.inner
        for axis, length in enumerate(inner, rank - len(inner)):
            at, independent = f"hm_inner_{axis}", vector and axis == rank - 1
            if not independent:
                self._say(f"#pragma GCC unroll {length if unrolled else 1}")
            loops.enter_context(self._braces(_loop(at, 0, length, independent)))
            self._name_index(axis, at)

    def _name_index(self, axis: int, place: str) -> None:
        first = "" if axis else f"{self._first(ir.INT64)} + "
        self._name("index", axis, ir.INT64, f"{first}(hm_int64)({place})")


def _loop(counter: str, start: object, stop: object, independent: bool) -> str:
    if independent:
        return f"hm_independent({counter}, {start}, {stop})"
    return f"for (hm_int64 {counter} = {start}; {counter} < {stop}; {counter}++)"
