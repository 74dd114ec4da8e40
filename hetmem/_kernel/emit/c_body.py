"""Writes a kernel's statements and expressions in C."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from math import prod
from typing import assert_never

from hetmem._kernel import ir
from hetmem._kernel.analysis.affine import Interval
from hetmem._kernel.analysis.dependence import dependence, foreseeable_guard
from hetmem._kernel.analysis.hoisting import Hoisted, hoistable
from hetmem._kernel.analysis.integers import within
from hetmem._kernel.analysis.survey import Given, Survey
from hetmem._kernel.contract import Check
from hetmem._kernel.emit import c_textures
from hetmem._kernel.emit.c_checks import FAILED, Checks
from hetmem._kernel.emit.c_groups import Groups
from hetmem._kernel.emit.c_lanes import Lanes
from hetmem._kernel.emit.c_memory import Memory, Storage
from hetmem._kernel.emit.c_numbers import INT32, Numbers, Text, fits_int32
from hetmem._kernel.emit.c_values import Values
from hetmem._kernel.emit.grid import Grid
from hetmem._kernel.ir import LIMITS
from hetmem.backend import Dialect

_BRIEF_LOOP = 1 << 20
_UNROLLED_TRIPS = range(6, 33)
_LARGEST_DRAWING = 2000
"""In nodes. A normal takes about a third of them."""

_SPANS = "return first <= last && last < length;"
_NEXT = """hm_uint64 left = (hm_uint64)stop - (hm_uint64)at, size = (hm_uint64)step;
    return (step > 0 ? left > size : 0 - left > 0 - size) ? at + step : stop;"""


class BodyWriter:
    """One pass over a kernel's body. A subclass first names the work-item's coordinates."""

    def __init__(
        self,
        program: ir.Program,
        dialect: Dialect,
        grid: Grid,
        given: Given,
        storage: dict[int, Storage],
        checks: Collection[Check],
    ) -> None:
        self._program, self._dialect, self._grid = program, dialect, grid
        self._given, self._dependence = given, dependence(program)
        # A CPU's addresses have 64 bits anyway, and its vectoriser loses track of truncated ones.
        self._narrow = not grid.cpu
        self._bounds = Survey(program, given).bounds()
        self._numbers = Numbers(dialect, program.fast_math)
        self._values = Values(self._numbers)
        self._checks = Checks(self._numbers, self._values, checks)
        self._lanes = Lanes(program, self._numbers, self._values, grid.cpu)
        self._goes_on = bool(grid.pace or checks)
        """Whether there is more to do after a `return`, from the label `hm_done`."""
        self._hoisted: set[Check] = set()
        self._has_vote = any(map(self._votes, ir.walk(*program.body)))
        self._memory = Memory(
            program,
            self._numbers,
            self._values,
            storage,
            given.shapes,
            self._narrow,
            self._has_vote,
        )
        self._groups = self._user_groups()
        self._textures = tuple(position for position, each in storage.items() if each.texture)
        self._lines: list[str] = []
        self._depth = 1
        self._coordinates: dict[tuple[str, int], Text] = {}
        self._variables = self._hold_variables()

    def _user_groups(self) -> Groups | None:
        """What writes the kernel's group functions, if it has any."""
        nodes = ir.walk(*self._program.body)
        dtypes = [node.value.dtype for node in nodes if isinstance(node, ir.Collective)]
        if not dtypes:
            return None
        group = self._grid.fixed_group
        assert group is not None
        scratch = self._memory.reserve_local(Groups.scratch_bytes(prod(group), *dtypes))
        return Groups(self._numbers, [str(length) for length in group], scratch, self._grid.cpu)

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
            elif isinstance(node, ir.Atomic | ir.Collective) and node.result is not None:
                taken[node.result].append(LIMITS[ir.INT64])
        return {variable: self._held(variable.dtype, *bounds) for variable, bounds in taken.items()}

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
                least, most = self._given.scalars.get(node, (0, 1))
                if least == most:
                    return numbers.constant(least, node.dtype)
                return self._values.argument(node)
            case ir.Coordinate():
                return self._coordinate(node)
            case ir.Length():
                return self._memory.length(node.array, node.axis)
            case ir.Cast():
                source = self._as(node.value, self._held(node.value.dtype, *bounds))
                return numbers.cast(source, self._held(node.dtype, *bounds))
            case ir.Operation():
                if (fused := self._fused(node)) is not None:
                    return fused
                held = self._held(node.operands[0].dtype, *bounds)
                operands = [self._as(operand, held) for operand in node.operands]
                dtype = held if node.dtype == ir.INT64 else node.dtype
                return numbers.operation(node.name, operands, dtype, bounds)
            case ir.Select():
                dtype = self._held(node.dtype, *bounds)
                condition = self._expression(node.condition).code
                a, b = self._as(node.then, dtype), self._as(node.otherwise, dtype)
                a = self._lanes.selected(node, a)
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

    def _fused(self, node: ir.Operation) -> Text | None:
        """With fast math, a product and a sum as one operation."""
        if node.name not in ("add", "subtract") or not self._numbers.fuses(node.dtype):
            return None
        for side, (product, other) in enumerate((node.operands, node.operands[::-1])):
            if isinstance(product, ir.Operation) and product.name == "multiply":
                a, b, c = (self._expression(part).code for part in (*product.operands, other))
                if node.name == "subtract":
                    a, c = (f"-{a}", c) if side else (a, f"-{c}")
                parts = [Text(code, node.dtype) for code in (a, b, c)]
                return self._numbers.operation("multiply_add", parts, node.dtype)
        return None

    def _length(self, element: ir.Element, axis: int) -> Text:
        array = element.array
        if axis < array.ndim:
            return self._memory.length(array, axis)
        length = element.inner[axis - array.ndim].length
        return self._numbers.constant(length, self._memory.index_type(array))

    def _positions(self, element: ir.Element) -> tuple[str | None, list[Text]]:
        """Any test that must pass first; and the subscripts, none negative."""
        dtype, bounds = self._memory.index_type(element.array), self._bounds.get(id(element))
        subscripts = (*element.indices, *(inner.position for inner in element.inner))
        tests, positions = [], []
        for axis, subscript in enumerate(subscripts):
            check, reach = (id(element), axis), bounds[axis] if bounds else LIMITS[ir.INT64]
            if check in self._checks.wanted and check not in self._hoisted:
                wide = dtype if within(reach, LIMITS[dtype]) else ir.INT64
                length = self._numbers.cast(self._length(element, axis), wide)
                test, position = self._checks.subscript(
                    element, axis, self._as(subscript, wide), length, reach[0] < 0
                )
                tests.append(test)
                position = self._numbers.cast(position, dtype)
            else:
                position = self._as(subscript, dtype)
                if reach[0] < 0 and check not in self._hoisted:
                    position = self._memory.from_end(position, self._length(element, axis))
            positions.append(position)
        return (" && ".join(tests) or None), positions

    # Statements.

    def _body(self, body: ir.Body) -> None:
        for node in body:
            self._statement(node)

    def _statement(self, node: ir.Statement) -> None:
        match node:
            case ir.Assign():
                value = self._as(node.value, self._variables[node.target])
                self._say(f"{node.target.name} = {self._lanes.assigned(node, value).code};")
            case ir.Store() | ir.Atomic():
                self._write(node)
            case ir.Collective():
                assert self._groups is not None
                value = self._as(node.value, node.value.dtype)
                total = self._groups.combine(node.operation, value, node.running)
                self._say(f"{node.result.name} = {total.code};")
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
                with self._braces(f"while ({self._test(node.condition)})"):
                    self._leave_after_a_fault(node)
                    self._body(node.body)
            case ir.Fail():
                if (id(node), 0) in self._checks.wanted:
                    values = [self._as(value, ir.INT64) for value in node.values]
                    self._say(self._checks.fail(node, values))
            case ir.Sample():
                self._sample(node)
            case ir.Block():
                with self._braces(""):
                    self._body(node.body)
                self._say(f"{node.name}:;")
            case ir.Leave():
                self._say(f"goto {node.name};")
            case ir.Return() if self._goes_on:
                self._say("goto hm_done;")
            case ir.Break() | ir.Continue() | ir.Return():
                self._say(f"{type(node).__name__.lower()};")
            case _:
                assert_never(node)

    def _sample(self, node: ir.Sample) -> None:
        if node.array.position not in self._textures:
            self._body(node.body)
            return
        point = [self._expression(node.row), self._expression(node.column)]
        with self._braces(f"if ({c_textures.within(node, point, self._numbers, self._memory)})"):
            for line in c_textures.sampling(node, point, self._numbers):
                self._say(line)
        with self._braces("else"):
            self._body(node.body)

    def _test(self, condition: ir.Expression) -> str:
        """Compilers warn about an equality in double brackets, and drivers print warnings."""
        code = self._expression(condition).code
        equality = isinstance(condition, ir.Operation) and condition.name == "equal"
        return code[1:-1] if equality else code

    def _write(self, node: ir.Store | ir.Atomic) -> None:
        dtype = node.value.dtype
        computed = {"hm_value": self._lanes.stored(node, self._as(node.value, dtype), node.value)}
        if isinstance(node, ir.Atomic) and node.expected is not None:
            computed["hm_expected"] = self._as(node.expected, dtype)
        test, positions = self._positions(node.element)
        values = [text if test is None else Text(name, dtype) for name, text in computed.items()]
        if isinstance(node, ir.Store):
            line = self._memory.store(node.element, positions, *values)
        else:
            target = "" if node.result is None else f"{node.result.name} = "
            line = f"{target}{self._memory.atomic(node, positions, *values)};"
        if test is None:
            self._say(line)
            return
        with self._braces(""):
            for name, text in computed.items():
                self._say(f"const {self._numbers.type(dtype)} {name} = {text.code};")
            self._say(f"if ({test}) {line}")

    def _leave_after_a_fault(self, node: ir.For | ir.While) -> None:
        """Start an iteration. A loop that reads zeros for its bad subscripts may never end."""
        if not self._checks.wanted:
            return
        if not self._dependence.has_barriers:
            self._say(f"if ({FAILED}) goto hm_done;")
        elif not _has_barrier(node):
            self._say(f"if ({FAILED}) break;")
        elif self._votes(node):
            # The items of a group must leave together, or the rest would wait for ever.
            barrier, exchange = self._dialect.barrier, self._dialect.compare_exchange[0]
            self._say(f"if ({FAILED}) {exchange}(hm_group_failed, 0u, 1u);")
            self._say(f"{barrier}; hm_leaves = *hm_group_failed; {barrier};")
            self._say("if (hm_leaves) break;")

    def _votes(self, node: ir.Node) -> bool:
        if not (self._checks.wanted and isinstance(node, ir.While) and _has_barrier(node)):
            return False
        loop = self._dependence.loops[id(node)]
        return loop.follows_data or loop.breaks or loop.escapes

    def _checked_loop(self, node: ir.For) -> None:
        header, loop = self._for(node), self._dependence.loops[id(node)]
        hoisted = hoistable(node, self._checks.wanted)
        if hoisted:
            with self._braces(f"if ({self._passes(node, hoisted)}) {header}"):
                self._hoisted = {(id(each.element), each.axis) for each in hoisted}
                if loop.follows_data and not any(each.moves for each in hoisted):
                    self._leave_after_a_fault(node)
                self._body(node.body)
                self._hoisted = set()
        with self._braces("else " * bool(hoisted) + header):
            if hoisted or loop.follows_data or loop.breaks or loop.escapes:
                self._leave_after_a_fault(node)
            self._body(node.body)

    def _passes(self, node: ir.For, hoisted: list[Hoisted]) -> str:
        """A test that these subscripts are in range, and not negative, in every iteration."""
        start, stop = (self._as(end, ir.INT64).code for end in (node.start, node.stop))
        # What is known of an offset holds only where the loop reaches it.
        bounds, self._bounds = self._bounds, {}
        parameters = "hm_uint64 first, hm_uint64 last, hm_uint64 length"
        test = self._numbers.define("hm_spans", "int", parameters, _SPANS)
        tests = []
        for element, axis, moves, offset in hoisted:
            first = last = f"(hm_uint64){self._as(offset, ir.INT64).code}"
            if moves:
                first, last = f"{first} + {start}", f"{last} + {stop} - 1"
            tests.append(f"{test}({first}, {last}, {self._length(element, axis).code})")
        self._bounds = bounds
        return " && ".join(dict.fromkeys(tests))

    def _loop(self, node: ir.For) -> None:
        bounds = self._bounds.get(id(node), (LIMITS[ir.INT64],) * 3)
        longest = max(bounds[1][1] - bounds[0][0], bounds[0][1] - bounds[1][0])
        # The check that has failed may be the very one that would have kept this loop short.
        skips = bool(self._checks.wanted) and longest > _BRIEF_LOOP and not _has_barrier(node)
        with self._braces(f"if (!{FAILED})") if skips else nullcontext():
            self._unskipped_loop(node)

    def _unskipped_loop(self, node: ir.For) -> None:
        if self._checks.within(*node.body):
            self._checked_loop(node)
            return
        header, guard = self._for(node), foreseeable_guard(node)
        if guard is None or self._grid.cpu or not self._unrolls(node):
            if not self._grid.cpu and _only_draws(node):
                # Four turns use whole blocks, so each turn's place in its block is then a constant.
                self._say("#pragma unroll 4")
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


def _has_barrier(node: ir.Node) -> bool:
    return any(isinstance(each, ir.Barrier) for each in ir.walk(node))


def _only_draws(loop: ir.For) -> bool:
    """Whether it is an innermost loop that does little besides drawing random numbers."""
    nodes = list(ir.walk(*loop.body))
    return (
        len(nodes) <= _LARGEST_DRAWING
        and any(isinstance(n, ir.Store) and n.element.array.label == ir.GENERATOR for n in nodes)
        and not any(isinstance(n, ir.For | ir.While | ir.Barrier | ir.Collective) for n in nodes)
    )


def _counter_bounds(start: Interval, stop: Interval, step: Interval) -> tuple[Interval, ...]:
    """Of all that a loop's header computes. The last is of the value that ends the loop."""
    return start, stop, step, (stop[0] + min(step[0] + 1, 0), stop[1] + max(step[1] - 1, 0))
