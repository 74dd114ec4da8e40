"""Writes a kernel as one C-family function, for one class of launches."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from math import prod
from typing import NamedTuple, assert_never

from hetmem._kernel import ir
from hetmem._kernel.analysis.affine import Interval
from hetmem._kernel.analysis.dependence import foreseeable_guard
from hetmem._kernel.analysis.survey import Given, Survey
from hetmem._kernel.contract import Shape
from hetmem._kernel.emit.c_memory import Memory, Storage, spaced
from hetmem._kernel.emit.c_numbers import INT32, UINT32, Numbers, Text, fits_int32
from hetmem._kernel.emit.c_values import Packer, Values
from hetmem._kernel.emit.grid import Grid
from hetmem._kernel.ir import LIMITS
from hetmem.backend import Dialect, Source

FAULT_FORMAT = "<I4xqq3q"
"""The site's number from 1, or 0 for no fault; the subscript; the length; the work-item's index."""

_LARGEST_COPIED = 200
"""In nodes. A larger kernel spends its time on arithmetic, and a second copy slows its build."""

_UNROLLED_TRIPS = range(6, 33)

_CHECK = """if (at >= -length && at < length) return at < 0 ? at + length : at;
    item[3] = 1;
    if ({exchange}(({space}hm_uint32 *)fault, 0u, site) == 0) {{
        fault[1] = at;
        fault[2] = length;
        for (int k = 0; k < 3; k++) fault[3 + k] = item[k];
    }}
    return -1;"""

_NEXT = """hm_uint64 left = (hm_uint64)stop - (hm_uint64)at, size = (hm_uint64)step;
    return (step > 0 ? left > size : 0 - left > 0 - size) ? at + step : stop;"""


class Site(NamedTuple):
    """A subscript that checked code tests. Axes beyond the array's are those of a field."""

    label: str
    line: ir.Line
    axis: int
    ndim: int


class Emitted(NamedTuple):
    source: Source
    packer: Packer
    local_bytes: int
    sites: tuple[Site, ...]


class Writer:
    """One pass over a kernel. `finish` gives the result."""

    def __init__(
        self,
        program: ir.Program,
        dialect: Dialect,
        grid: Grid,
        given: Given,
        storage: dict[int, Storage],
        local_shapes: dict[int, Shape],
        checked: bool,
    ) -> None:
        self._program, self._dialect, self._grid = program, dialect, grid
        self._given, self._checked = given, checked
        # A CPU's addresses have 64 bits anyway, and its vectoriser loses track of truncated ones.
        self._narrow = not grid.cpu
        self._bounds = Survey(program, given).bounds()
        self._numbers = Numbers(dialect)
        self._values = Values(self._numbers)
        self._memory = Memory(
            program, self._numbers, self._values, storage, local_shapes, self._narrow
        )
        self._lines: list[str] = []
        self._depth = 1
        self._sites: list[Site] = []
        self._coordinates: dict[tuple[str, int], Text] = {}
        self._variables = self._hold_variables()
        nodes = list(ir.walk(*program.body))
        self._two_copies = (
            grid.cpu
            and not (grid.group or grid.folded or checked)
            and len(nodes) <= _LARGEST_COPIED
            and not any(isinstance(node, ir.Block) for node in nodes)
        )

    def finish(self) -> Emitted:
        dialect, memory, numbers = self._dialect, self._memory, self._numbers
        with ExitStack() as loops:
            self._locate_item(loops)
            for line in memory.declarations:
                self._say(line)
            for variable, dtype in self._variables.items():
                zero = numbers.constant(0, dtype).code
                self._say(f"{numbers.type(dtype)} {variable.name} = {zero};")
            opening = len(self._lines)
            if self._two_copies:
                self._spare_full_groups()
            else:
                self._body(self._program.body)

        kinds, parameters = list(memory.kinds), list(memory.parameters)
        if self._checked:
            kinds.append("global")
            parameters.append(f"{spaced(dialect.global_space)}hm_int64 *hm_fault")
            index = [self._coordinates["index", axis].code for axis in range(self._program.rank)]
            names = "".join(f", hm_at_{n}" for n in range(len(self._sites)))
            self._lines.insert(opening, f"    hm_int64 hm_item[4] = {{{', '.join(index)}}}{names};")
        header = dialect.kernel
        if (group := self._grid.fixed_group) is not None:
            x, y, z = group
            header += " " + dialect.fixed_group.format(x=x, y=y, z=z, size=x * y * z)
        declaration, packer = self._values.finish()
        signature = ",\n    ".join((*parameters, "const hm_values hm_v"))
        parts = [dialect.prelude, *numbers.definitions.values(), declaration]
        parts += [f"{header} {self._program.symbol}(\n    {signature}\n) {{", *self._lines, "}\n"]
        source = Source(
            name=self._program.symbol,
            language=dialect.language,
            parameters=(*kinds, "value"),
            text="\n".join(parts),
        )
        return Emitted(source, packer, memory.local_bytes, tuple(self._sites))

    def _say(self, line: str) -> None:
        self._lines.append("    " * self._depth + line)

    @contextmanager
    def _braces(self, opening: str) -> Iterator[None]:
        self._say(f"{opening} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self._say("}")

    def _held(self, dtype: ir.DType, *bounds: Interval) -> ir.DType:
        """The dtype in which to hold values with these bounds. With none, nothing is known."""
        narrow = self._narrow and dtype == ir.INT64 and bounds and fits_int32(*bounds)
        return INT32 if narrow else dtype

    def _hold_variables(self) -> dict[ir.Variable, ir.DType]:
        taken: dict[ir.Variable, list[Interval]] = {v: [(0, 0)] for v in self._program.variables}
        for node in ir.walk(*self._program.body):
            if isinstance(node, ir.Assign):
                taken[node.target] += self._bounds.get(id(node), ())
            elif isinstance(node, ir.For) and id(node) in self._bounds:
                taken[node.counter] += _counter_bounds(*self._bounds[id(node)])
            elif isinstance(node, ir.Atomic) and node.result is not None:
                taken[node.result].append(LIMITS[ir.INT64])
        return {variable: self._held(variable.dtype, *bounds) for variable, bounds in taken.items()}

    # Where the work-item is.

    def _locate_item(self, loops: ExitStack) -> None:
        """End the work-items that only pad the grid, and name the coordinates of the others."""
        dialect, grid, rank = self._dialect, self._grid, self._program.rank
        ids = dialect.global_id if grid.group is None else dialect.group_id
        places, local_ids = list(ids[:rank][::-1]), list(dialect.local_id[:rank][::-1])
        if grid.folded:
            places = self._unfold(ids[0])
            for axis, size in enumerate(group := grid.group or ()):
                local_ids[axis] = f"({dialect.local_id[0]} / {prod(group[axis + 1 :])} % {size})"
        elif grid.group is None:
            word = UINT32 if self._narrow else ir.UINT64
            tests = [f"{at} >= {self._count(axis, word)}" for axis, at in enumerate(places)]
            if tests := tests[:-1] if self._two_copies else tests:
                self._say(f"if ({' || '.join(tests)}) return;")
            if grid.pace:
                places[0] = loops.enter_context(self._each_row(places[0]))

        for axis, place in enumerate(places):
            dtype = self._held(ir.INT64, self._given.extent[axis])
            held, size = self._numbers.type(dtype), grid.group[axis] if grid.group else 1
            place = f"({held}){place}"
            if axis == 0:
                place = f"{self._first(dtype)} + {place}"
            if grid.group is not None:
                outer = self._name("group_id", axis, dtype, place)
                inner = self._name("local_id", axis, dtype, f"({held}){local_ids[axis]}")
                place = f"{outer} * {size} + {inner}"
            self._name("index", axis, dtype, place)

    @contextmanager
    def _each_row(self, first: str) -> Iterator[str]:
        """The loop of a paced work-item over its rows. Gives the row's name."""
        rows = self._values.field("rows", UINT32, lambda call, first, rows, _: rows).code
        step = self._count(0, UINT32)
        self._say("#pragma unroll 1")  # or it would read several rows at once after all
        with self._braces(f"for (hm_uint32 hm_row = {first}; hm_row < {rows}; hm_row += {step})"):
            with self._braces(""):
                yield "hm_row"
            self._say("hm_row_done:;")

    def _spare_full_groups(self) -> None:
        """Write the body twice, and guard the fastest axis only in the groups that are padded.

        A CPU's vectoriser turns a guard into masked stores, which can be several times slower.
        """
        grid, dialect = self._grid, self._dialect
        full = self._values.field(
            "full_groups", ir.UINT64, lambda call, f, rows, _: grid.full_groups(call, rows)
        )
        with self._braces(f"if ({dialect.group_id[0]} < {full.code})"):
            self._body(self._program.body)
        # This runs once at most. As an `if`, it would be merged back into the copy above.
        count = self._count(self._program.rank - 1, ir.UINT64)
        once = f"hm_uint64 hm_at = {dialect.global_id[0]}; hm_at < {count}; hm_at += {count}"
        with self._braces(f"else for ({once})"):
            self._body(self._program.body)

    def _name(self, kind: str, axis: int, dtype: ir.DType, code: str) -> str:
        name = f"hm_{kind}_{axis}"
        self._say(f"const {self._numbers.type(dtype)} {name} = {code};")
        self._coordinates[kind, axis] = Text(name, dtype)
        return name

    def _first(self, dtype: ir.DType) -> str:
        size = self._grid.group[0] if self._grid.group else 1
        return self._values.field("first", dtype, lambda call, first, *_: first // size).code

    def _count(self, axis: int, dtype: ir.DType) -> str:
        counts = self._grid.counts
        return self._values.field(
            f"count_{axis}", dtype, lambda call, first, rows, _: counts(call, rows)[axis]
        ).code

    def _unfold(self, across: str) -> list[str]:
        grid, (_, y, z) = self._grid, self._dialect.group_id
        line = self._values.field(
            "line", ir.UINT64, lambda call, f, rows, _: grid.line(prod(grid.counts(call, rows)))
        )
        total = self._values.field(
            "total", ir.UINT64, lambda call, f, rows, _: prod(grid.counts(call, rows))
        )
        lines = f"({y} + (hm_uint64){z} * {grid.lines_per_layer})"
        self._say(f"const hm_uint64 hm_place = {across} + {line.code} * {lines};")
        self._say(f"if (hm_place >= {total.code}) return;")
        if self._program.rank == 1:
            return ["hm_place"]
        # A 64-bit division is several times slower, so a place that fits 32 bits avoids it.
        quotient = self._numbers.define(
            "hm_quotient",
            "hm_uint64",
            "hm_uint64 a, hm_uint64 b",
            "return (a | b) >> 32 ? a / b : (hm_uint32)a / (hm_uint32)b;",
        )
        places, rest = [], "hm_place"
        for axis in range(self._program.rank - 1, 0, -1):
            count, outer = self._count(axis, ir.UINT64), f"hm_outer_{axis}"
            self._say(f"const hm_uint64 {outer} = {quotient}({rest}, {count});")
            places.append(f"({rest} - {outer} * {count})")
            rest = outer
        return [rest, *places[::-1]]

    def _coordinate(self, node: ir.Coordinate) -> Text:
        axis = node.axis
        if (node.kind, axis) in self._coordinates:
            return self._coordinates[node.kind, axis]
        assert self._grid.group is not None
        size, dtype = self._grid.group[axis], self._coordinates["index", axis].dtype
        if node.kind == "group_size":
            return self._numbers.constant(size, dtype)
        return self._values.field(f"groups_{axis}", dtype, lambda c, *_: c.extent[axis] // size)

    # Expressions.

    def _as(self, node: ir.Expression, dtype: ir.DType) -> Text:
        """The value, held in its own dtype or in one that the caller knows to be wide enough."""
        if isinstance(node, ir.Constant) and (dtype == node.dtype or abs(node.value) < 1 << 31):
            return self._numbers.constant(node.value, dtype)
        return self._numbers.cast(self._expression(node), dtype)

    def _expression(self, node: ir.Expression) -> Text:
        numbers, bounds = self._numbers, self._bounds.get(id(node), ())
        match node:
            case ir.Variable():
                return Text(node.name, self._variables[node])
            case ir.Constant():
                return numbers.constant(node.value, node.dtype)
            case ir.Argument():
                return self._values.argument(node)
            case ir.Coordinate():
                return self._coordinate(node)
            case ir.Length():
                return self._memory.length(node.array, node.axis)
            case ir.Cast():
                source = self._as(node.value, self._held(node.value.dtype, *bounds))
                return numbers.cast(source, self._held(node.dtype, *bounds))
            case ir.Operation():
                held = self._held(node.operands[0].dtype, *bounds)
                operands = [self._as(operand, held) for operand in node.operands]
                dtype = held if node.dtype == ir.INT64 else node.dtype
                return numbers.operation(node.name, operands, dtype, bounds)
            case ir.Select():
                dtype = self._held(node.dtype, *bounds)
                condition = self._expression(node.condition).code
                a, b = self._as(node.then, dtype), self._as(node.otherwise, dtype)
                return Text(f"({condition} ? {a.code} : {b.code})", dtype)
            case ir.Load():
                test, positions = self._positions(node.element)
                value = self._memory.load(node.element, positions)
                if test is None:
                    return value
                zero = numbers.constant(0, node.dtype)
                return Text(f"({test} ? {value.code} : {zero.code})", node.dtype)
            case _:
                assert_never(node)

    def _positions(self, element: ir.Element) -> tuple[str | None, list[Text]]:
        """In checked code, a test that must pass first; and the subscripts, none negative."""
        array, numbers, memory = element.array, self._numbers, self._memory
        dtype, bounds = memory.index_type(array), self._bounds.get(id(element))
        subscripts = (*element.indices, *(inner.position for inner in element.inner))
        tests, positions = [], []
        for axis, subscript in enumerate(subscripts):
            position = self._as(subscript, ir.INT64 if self._checked else dtype)
            if self._checked or bounds is None or bounds[axis][0] < 0:
                if axis < array.ndim:
                    length = memory.length(array, axis)
                else:
                    length = numbers.constant(element.inner[axis - array.ndim].length, dtype)
                if self._checked:
                    name = f"hm_at_{len(self._sites)}"
                    self._sites.append(Site(array.label, element.line, axis, array.ndim))
                    arguments = f"{len(self._sites)}u, {position.code}, {length.code}"
                    tests.append(f"({name} = {self._check()}(hm_fault, hm_item, {arguments})) >= 0")
                    position = numbers.cast(Text(name, ir.INT64), dtype)
                else:
                    position = memory.from_end(position, length)
            positions.append(position)
        return (" && ".join(tests) or None), positions

    def _check(self) -> str:
        space, exchange = spaced(self._dialect.global_space), self._dialect.compare_exchange[0]
        return self._numbers.define(
            "hm_check",
            "hm_int64",
            f"{space}hm_int64 *fault, hm_int64 *item, hm_uint32 site, hm_int64 at, hm_int64 length",
            _CHECK.format(space=space, exchange=exchange),
        )

    # Statements.

    def _body(self, body: ir.Body) -> None:
        for node in body:
            self._statement(node)

    def _statement(self, node: ir.Statement) -> None:
        match node:
            case ir.Assign():
                value = self._as(node.value, self._variables[node.target])
                self._say(f"{node.target.name} = {value.code};")
            case ir.Store() | ir.Atomic():
                self._write(node)
            case ir.Barrier():
                self._say(f"{self._dialect.barrier};")
            case ir.If():
                with self._braces(f"if ({self._test(node.condition)})"):
                    self._body(node.then)
                if node.otherwise:
                    with self._braces("else"):
                        self._body(node.otherwise)
            case ir.For():
                self._loop(node)
            case ir.While():
                test = self._test(node.condition)
                # A search that runs off an array would read zeros for ever. But a work-item
                # that left a loop with a barrier would hang the rest of its group.
                if self._checked and not any(isinstance(n, ir.Barrier) for n in ir.walk(node)):
                    test = f"!hm_item[3] && ({test})"
                with self._braces(f"while ({test})"):
                    self._body(node.body)
            case ir.Block():
                with self._braces(""):
                    self._body(node.body)
                self._say(f"{node.name}:;")
            case ir.Leave():
                self._say(f"goto {node.name};")
            case ir.Return() if self._grid.pace:
                self._say("goto hm_row_done;")
            case ir.Break() | ir.Continue() | ir.Return():
                self._say(f"{type(node).__name__.lower()};")
            case _:
                assert_never(node)

    def _test(self, condition: ir.Expression) -> str:
        """Compilers warn about an equality in double brackets, and drivers print warnings."""
        code = self._expression(condition).code
        equality = isinstance(condition, ir.Operation) and condition.name == "equal"
        return code[1:-1] if equality else code

    def _write(self, node: ir.Store | ir.Atomic) -> None:
        value = self._as(node.value, node.value.dtype)
        test, positions = self._positions(node.element)
        computed, value = value, value if test is None else Text("hm_value", value.dtype)
        if isinstance(node, ir.Store):
            line = self._memory.store(node.element, positions, value)
        else:
            target = "" if node.result is None else f"{node.result.name} = "
            line = f"{target}{self._memory.atomic(node, positions, value)};"
        if test is None:
            self._say(line)
            return
        with self._braces(""):
            self._say(f"const {self._numbers.type(value.dtype)} {value.code} = {computed.code};")
            self._say(f"if ({test}) {line}")

    def _loop(self, node: ir.For) -> None:
        header, guard = self._for(node), foreseeable_guard(node)
        if guard is None or self._grid.cpu or self._checked or not self._unrolls(node):
            with self._braces(header):
                self._body(node.body)
            return
        # A GPU keeps only a few guarded loads in flight, so items clear of the edge go unguarded.
        opening = node.body[:-1]
        with self._braces(""):
            self._say("int hm_always = 1;")
            with self._braces(header):
                self._body(opening)
                self._say(f"hm_always &= {self._expression(guard.condition).code};")
            with self._braces(f"if (hm_always) {header}"):
                self._body(opening + guard.then)
            with self._braces(f"else {header}"):
                self._body(node.body)

    def _unrolls(self, node: ir.For) -> bool:
        fixed = [least for least, most in self._bounds.get(id(node), ()) if least == most]
        if len(fixed) < 3 or not fixed[2]:
            return False
        return (fixed[1] - fixed[0]) // fixed[2] in _UNROLLED_TRIPS

    def _for(self, node: ir.For) -> str:
        counter, dtype = node.counter.name, self._variables[node.counter]
        start, stop, step = (self._as(n, dtype).code for n in (node.start, node.stop, node.step))
        bounds = self._bounds.get(id(node), (LIMITS[ir.INT64],) * 3)
        least, most = bounds[2]
        up, down = f"{counter} < {stop}", f"{counter} > {stop}"
        test = up if least > 0 else down if most < 0 else f"{step} > 0 ? {up} : {step} && {down}"
        advance = f"{counter} += {step}"
        if not all(-1 << 63 <= end < 1 << 63 for end in _counter_bounds(*bounds)[-1]):
            parameters = "hm_int64 at, hm_int64 stop, hm_int64 step"
            after = self._numbers.define("hm_next", "hm_int64", parameters, _NEXT)
            advance = f"{counter} = {after}({counter}, {stop}, {step})"
        return f"for ({counter} = {start}; {test}; {advance})"


def _counter_bounds(start: Interval, stop: Interval, step: Interval) -> tuple[Interval, ...]:
    """Of all that a loop's header computes. The last is of the value that ends the loop."""
    return start, stop, step, (stop[0] + min(step[0] + 1, 0), stop[1] + max(step[1] - 1, 0))
