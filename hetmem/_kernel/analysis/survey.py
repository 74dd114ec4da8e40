"""Runs a kernel on ranges of integers, and notes each access to memory and each value's bounds."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial, reduce
from math import log2, nan, prod
from typing import Any, Literal, NamedTuple, assert_never

from hetmem._kernel import ir
from hetmem._kernel.analysis.affine import Facts, Form, Interval, Symbol, hull
from hetmem._kernel.analysis.dependence import COMPARISONS, dependence
from hetmem._kernel.analysis.integers import SCATTERED, Integers, within
from hetmem._kernel.analysis.paths import Choice, Condition, Path, Test, choice, join, split
from hetmem._kernel.contract import Call, Shape
from hetmem._kernel.ir import LIMITS

Use = Literal["load", "store", "atomic"]
Value = Form | Condition | None
"""An integer, a bool, or a float or complex number, of which nothing is ever known."""

Note = tuple[ir.Node, Facts, tuple[Form, ...]]

_LARGEST_CONDITION = 48
_MOST_STORED = 256
# A loop that carries integers is walked several times, so the work grows with the power of this.
_DEEPEST_SEARCH = 3
_SCALINGS = frozenset({"multiply", "floor_divide", "left_shift", "right_shift"})


@dataclass(frozen=True)
class Given:
    """What is known of a launch, or of a whole class of launches."""

    extent: tuple[Interval, ...]
    group: Shape | None
    shapes: Mapping[int, tuple[Interval, ...]]
    scalars: Mapping[ir.Argument, Interval]

    @classmethod
    def exactly(cls, program: ir.Program, call: Call) -> Given:
        steering = dependence(program).steering
        values = {a: ir.integer(program, a, call.scalars[a.position]) for a in steering}
        return cls(
            extent=tuple((n, n) for n in call.extent),
            group=call.group if program.uses_groups else None,
            shapes={k: tuple((n, n) for n in shape) for k, shape in call.shapes.items()},
            scalars={argument: (value, value) for argument, value in values.items()},
        )


class Access(NamedTuple):
    use: Use
    element: ir.Element
    subscripts: tuple[Form, ...]
    """The array's, and then those of the field."""
    path: Path
    own: bool
    """Whether it loads an element that the same work-item has surely written before."""


class Survey:
    """One walk over a kernel. All that it finds is true of every launch that fits `given`.

    It follows the values that stay near `rate` times the index.
    """

    def __init__(self, program: ir.Program, given: Given, rate: int = 1) -> None:
        self.accesses: list[Access] = []
        self.failures: list[tuple[ir.Fail, int]] = []
        """The faults that may happen, each with the number of accesses before it."""
        self.operations = 0.0
        self.coordinates: dict[ir.Coordinate, Form] = {}
        """Those that together name a work-item. Each is one free symbol."""
        self._seen: list[Note] = []
        self._given = given
        self._loops = dependence(program).loops
        self._last_uses = dependence(program).last_uses
        self._depth = 0
        self._jumps: dict[ir.Jump, list[Path]] = {}
        self._has_barriers = dependence(program).has_barriers
        lengths = [shape[0][0] for shape in given.shapes.values() if shape]
        self.integers = Integers(lengths)
        self._inputs: dict[ir.Expression, Form] = {}
        items = float(prod(most for _, most in given.extent))
        self._place_items()
        self.integers.index = self.index[0].times(rate)
        facts = Facts(self.integers.symbols, {})
        self._body(program.body, Path(facts, {}, [{}], (), items))

    def bounds(self) -> dict[int, tuple[Interval, ...]]:
        """The bounds of integers, by the `id` of each node that may run.

        They are an `Operation`'s operands and then any integer result, which is all of its
        dtype's range if it may wrap; a `Select`'s result; the value of an `Assign` or a `Cast`;
        an `Element`'s subscripts; and the start, stop and step of a `For`.
        """
        found: dict[int, tuple[Interval, ...]] = {}
        for node, facts, forms in self._seen:
            intervals = tuple(map(facts.bounds, forms))
            found[id(node)] = tuple(map(hull, found.get(id(node), intervals), intervals))
        return found

    def _place_items(self) -> None:
        integers, extent, group = self.integers, self._given.extent, self._given.group
        fastest = max((axis for axis, (_, most) in enumerate(extent) if most > 1), default=0)

        def free(count: int, pace: float) -> Form:
            return integers.new(Symbol((0, max(count - 1, 0)), pace, free=True))

        for axis, (least, most) in enumerate(extent):
            pace = float(axis == fastest)
            if group is None:
                index = self.coordinates[ir.Coordinate("index", axis)] = free(most, pace)
            else:
                size = group[axis]
                outer, inner = free(most // size, pace * (size == 1)), free(size, pace * (size > 1))
                index = inner.plus(outer, size)
                self.coordinates |= {
                    ir.Coordinate("group_id", axis): outer,
                    ir.Coordinate("local_id", axis): inner,
                }
                self._inputs |= {
                    ir.Coordinate("group_size", axis): Form((), size),
                    ir.Coordinate("num_groups", axis): integers.between(
                        (max(least // size, 1), max(most // size, 1))
                    ),
                }
            self._inputs[ir.Coordinate("index", axis)] = index
        self._inputs.update(self.coordinates.items())
        self.index = [self._inputs[ir.Coordinate("index", axis)] for axis in range(len(extent))]

    # Expressions.

    def _integer(self, node: ir.Expression, path: Path) -> Form:
        value = self._value(node, path)
        assert isinstance(value, Form)
        return value

    def _condition(self, node: ir.Expression, path: Path) -> Condition:
        value = self._value(node, path)
        assert isinstance(value, bool | Test | Choice)
        return value

    def _unknown(self, dtype: ir.DType, pace: float = SCATTERED) -> Value:
        return (
            self._typed(self.integers.between(LIMITS[dtype], pace), dtype)
            if dtype in LIMITS
            else None
        )

    @staticmethod
    def _typed(form: Form, dtype: ir.DType) -> Value:
        return Test(form, low=1) if dtype.kind == "b" else form

    def _value(self, node: ir.Expression, path: Path) -> Value:
        value = self._evaluate(node, path)
        if isinstance(value, Choice) and value.size > _LARGEST_CONDITION:
            return self._unknown(ir.BOOL)
        return value

    def _evaluate(self, node: ir.Expression, path: Path) -> Value:
        kind = node.dtype.kind
        match node:
            case ir.Operation():
                return self._operation(node, path)
            case ir.Load():
                subscripts = self._access("load", node.element, path)
                return self._unknown(node.dtype, SCATTERED * sum(map(path.facts.pace, subscripts)))
            case ir.Select():
                return self._select(node, path)
            case ir.Cast():
                value = self._value(node.value, path)
                if isinstance(value, Form):
                    self._seen.append((node, path.facts, (value,)))
                if isinstance(value, Form) and kind in "iu":
                    return self.integers.fit(path.facts, value, node.dtype)
                if isinstance(value, Form) and kind == "b":
                    return choice(Test(value, 0, 0), False, True)
                if value is not None and kind in "iu":
                    return self.integers.between((0, 1), 1.0)
                return self._unknown(node.dtype)
            case ir.Variable():
                known = path.values.get(node)
                return self._unknown(node.dtype) if known is None else known
            case ir.Constant():
                if kind in "fc":
                    return None
                number = int(node.value.real)
                return bool(number) if kind == "b" else Form((), number)
            case ir.Argument() | ir.Coordinate() | ir.Length():
                return None if kind in "fc" else self._input(node)
            case _:
                assert_never(node)

    def _input(self, node: ir.Argument | ir.Coordinate | ir.Length) -> Value:
        if node not in self._inputs:
            bounds = LIMITS[node.dtype]
            if isinstance(node, ir.Argument):
                bounds = self._given.scalars.get(node, bounds)
            elif isinstance(node, ir.Length) and node.array.position is not None:
                bounds = self._given.shapes[node.array.position][node.axis]
            self._inputs[node] = self.integers.between(bounds)
        return self._typed(self._inputs[node], node.dtype)

    def _operation(self, node: ir.Operation, path: Path) -> Value:
        self.operations += path.weight
        name, kind = node.name, node.operands[0].dtype.kind
        if kind in "iu" and name != "from_bits":
            forms = [self._integer(operand, path) for operand in node.operands]
            if name not in COMPARISONS:
                result = self.integers.apply(path.facts, name, forms, node.dtype)
                self._seen.append((node, path.facts, (*forms, result)))
                return result
            self._seen.append((node, path.facts, tuple(forms)))
            difference = forms[0].plus(forms[1], -1)
            if name.startswith("less"):
                return Test(difference, high=-(name == "less"))
            if name.startswith("greater"):
                return Test(difference, low=int(name == "greater"))
            return choice(Test(difference, 0, 0), name == "equal", name != "equal")
        if kind == "b" and name in ("invert", "bitwise_and", "bitwise_or"):
            a, *rest = (self._condition(operand, path) for operand in node.operands)
            if name == "invert":
                return choice(a, False, True)
            return choice(a, rest[0], False) if name == "bitwise_and" else choice(a, True, rest[0])
        for operand in node.operands:
            self._value(operand, path)
        return self._unknown(node.dtype)

    def _select(self, node: ir.Select, path: Path) -> Value:
        condition = self._condition(node.condition, path)
        yes, no = split(self.integers, path, condition)
        a = None if yes is None else self._value(node.then, yes)
        b = None if no is None else self._value(node.otherwise, no)
        value: Value = None
        if yes is None or no is None:
            value = b if yes is None else a
        elif isinstance(a, Form) and isinstance(b, Form):
            value = self.integers.either(a, yes.facts, b, no.facts)
        elif isinstance(a, bool | Test | Choice) and isinstance(b, bool | Test | Choice):
            value = choice(condition, a, b)
        if value is None:
            value = self._unknown(node.dtype)
        if isinstance(value, Form):
            self._seen.append((node, path.facts, (value,)))
        return value

    def _access(self, use: Use, element: ir.Element, path: Path) -> tuple[Form, ...]:
        positions = (*element.indices, *(inner.position for inner in element.inner))
        subscripts = tuple(self._integer(position, path) for position in positions)
        self._seen.append((element, path.facts, subscripts))
        own = use == "load" and _identity(element, subscripts) in path.stored
        self.accesses.append(Access(use, element, subscripts, path, own))
        return subscripts

    # Statements. Each gives the path after it, or None if nothing gets there.

    def _body(self, body: ir.Body, path: Path | None) -> Path | None:
        for node in body:
            if path is None:
                break
            path = self._statement(node, path)
            if path is not None and (dead := self._last_uses.get(id(node))):
                path = path._replace(values={k: v for k, v in path.values.items() if k not in dead})
        return path

    def _statement(self, node: ir.Statement, path: Path) -> Path | None:
        match node:
            case ir.Assign():
                value = self._value(node.value, path)
                if isinstance(value, Form):
                    self._seen.append((node, path.facts, (value,)))
                return _assigned(path, node.target, value)
            case ir.Store():
                self._value(node.value, path)
                subscripts = self._access("store", node.element, path)
                stored = (*path.stored[-_MOST_STORED:], _identity(node.element, subscripts))
                return path._replace(stored=stored)
            case ir.Atomic():
                if node.expected is not None:
                    self._value(node.expected, path)
                self._value(node.value, path)
                self._access("atomic", node.element, path)
                if node.result is None:
                    return path
                return _assigned(path, node.result, self._unknown(node.result.dtype))
            case ir.Collective():
                self._value(node.value, path)
                self.operations += path.weight
                return _assigned(path, node.result, self._unknown(node.result.dtype))
            case ir.Barrier():
                return path
            case ir.Fail():
                for value_node in node.values:
                    self._value(value_node, path)
                self.failures.append((node, len(self.accesses)))
                return path
            case ir.If():
                yes, no = split(self.integers, path, self._condition(node.condition, path))
                return self._join(self._body(node.then, yes), self._body(node.otherwise, no))
            case ir.For():
                return self._for(node, path)
            case ir.While():
                return self._loop(node, path, partial(self._enter_while, node))
            case ir.Block():
                end, left = self._catch(ir.Leave(node.name), lambda: self._body(node.body, path))
                return self._join(end, *left)
            case ir.Break() | ir.Continue() | ir.Return() | ir.Leave():
                self._jumps.get(node, []).append(path)
                return None
            case _:
                assert_never(node)

    def _join(self, *paths: Path | None) -> Path | None:
        return reduce(partial(join, self.integers), paths)

    def _catch(
        self, jump: ir.Jump, walk: Callable[[], Path | None]
    ) -> tuple[Path | None, list[Path]]:
        """The path at the end of `walk`, and those that made this jump within it."""
        outer = self._jumps
        caught: list[Path] = []
        self._jumps = {**outer, jump: caught}
        end = walk()
        self._jumps = outer
        return end, caught

    def _for(self, node: ir.For, path: Path) -> Path | None:
        start, stop, step = (
            self._integer(part, path) for part in (node.start, node.stop, node.step)
        )
        facts, integers = path.facts, self.integers
        self._seen.append((node, facts, (start, stop, step)))
        distance = stop.plus(start, -1)
        inside: Path | None
        if step.terms or not step.constant:
            (least, most), first, last = facts.bounds(step), facts.bounds(start), facts.bounds(stop)
            low = first[0] if least >= 0 else min(first[0], last[0] + 1)
            high = first[1] if most <= 0 else max(first[1], last[1] - 1)
            counter = integers.between((low, high), facts.pace(start) + facts.pace(step))
            inside, trips = path._replace(regions=[]), nan
        elif (window := integers.window(facts, start, stop, step.constant)) is not None:
            counter, trips = window
            inside = path._replace(regions=[])
        else:
            size, sign = abs(step.constant), 1 if step.constant > 0 else -1
            least, most = (max(-(-end // size), 0) for end in facts.bounds(distance.times(sign)))
            if not most:
                return path
            count = integers.new(Symbol((0, most - 1), free=True))
            counter = start.plus(count, step.constant)
            inside, _ = split(integers, path, Test(stop.plus(counter, -1).times(sign), low=1))
            trips = (least + most) / 2 if most < 1 << 62 else nan
        if inside is None:
            return path
        entered = inside

        def enter(head: Path) -> tuple[Path | None, Path | None, float]:
            body = head._replace(facts=entered.facts, regions=entered.regions)
            return _assigned(body, node.counter, counter), head, trips

        return self._loop(node, path, enter)

    def _enter_while(self, node: ir.While, head: Path) -> tuple[Path | None, Path | None, float]:
        yes, no = split(self.integers, head, self._condition(node.condition, head))
        if yes is None:
            return None, no, 0.0
        # A work-item that has faulted leaves the loop, and must then go on to its barriers.
        past = head if self._has_barriers else no
        return yes._replace(regions=[]), past, self._estimate_trips(node, yes)

    def _estimate_trips(self, node: ir.While, path: Path) -> float:
        """From the range of a tested variable that each iteration scales, or steps evenly."""
        tested = [part for part in ir.walk(node.condition) if isinstance(part, ir.Variable)]
        for change in node.body:
            if not (isinstance(change, ir.Assign) and change.target in tested):
                continue
            form, value = path.values.get(change.target), change.value
            if not (isinstance(form, Form) and isinstance(value, ir.Operation)):
                continue
            low, high = path.facts.bounds(form)
            if high - low < 1 << 62 and value.name in _SCALINGS:
                return log2(max(high - low, 0) + 1) + 1
            if high - low < 1 << 62 and value.name in ("add", "subtract"):
                step = self._aside(partial(self._integer, value, path)).plus(form, -1)
                if step.constant and not step.terms:
                    return (high - low + 1) / abs(step.constant)
        return nan

    def _aside(self, evaluate: Callable[[], Form]) -> Form:
        undo = self._checkpoint()
        value = evaluate()
        undo()
        return value

    def _checkpoint(self) -> Callable[[], None]:
        """A function that forgets all that is noted from now on."""
        lists: list[list[Any]] = [self.accesses, self.failures, self._seen, *self._jumps.values()]
        sizes, operations = [len(notes) for notes in lists], self.operations

        def undo() -> None:
            self.operations = operations
            for notes, size in zip(lists, sizes, strict=True):
                del notes[size:]

        return undo

    def _loop(
        self,
        node: ir.For | ir.While,
        path: Path,
        enter: Callable[[Path], tuple[Path | None, Path | None, float]],
    ) -> Path | None:
        """Walk a loop with bounds that hold in every iteration for the integers that it carries.

        `enter` gives the paths into the body and past it, and a guess at the number of trips.
        """
        loop = self._loops[id(node)]
        cut_short = loop.breaks or loop.escapes
        kept = {name: value for name, value in path.values.items() if name not in loop.assigned}
        carried = {
            name: value
            for name in loop.assigned
            if isinstance(value := path.values.get(name), Form)
        }
        first = {name: path.facts.bounds(form) for name, form in carried.items()}

        def walk(
            assumed: dict[ir.Variable, Interval],
        ) -> tuple[Path | None, dict[ir.Variable, Interval]]:
            values = dict(kept)
            for name, bounds in assumed.items():
                values[name] = self.integers.between(bounds, path.facts.pace(carried[name]))
            weight = nan if cut_short or loop.follows_data else path.weight
            inside, past, trips = enter(path._replace(values=values, weight=weight))
            if inside is not None:
                regions = [] if cut_short else inside.regions
                inside = inside._replace(weight=weight * trips, regions=regions)

            def iterate() -> Path | None:
                end, continued = self._catch(ir.Continue(), lambda: self._body(node.body, inside))
                return self._join(end, *continued)

            end, broken = self._catch(ir.Break(), iterate)
            found = dict(first)
            for name in carried if end is not None else ():
                assert end is not None
                value = end.values.get(name)
                last = end.facts.bounds(value) if isinstance(value, Form) else LIMITS[name.dtype]
                found[name] = hull(first[name], last)
            return self._join(past, *broken), found

        self._depth += bool(carried)
        undo = self._checkpoint()
        search = self._depth <= _DEEPEST_SEARCH
        assumed = first if search else {name: LIMITS[name.dtype] for name in carried}
        after, found = walk(assumed)
        rounds = 0
        while not all(within(found[name], assumed[name]) for name in carried):
            rounds += 1
            assumed = {name: _widen(assumed[name], found[name], name, rounds) for name in carried}
            undo()
            after, found = walk(assumed)
        if rounds and found != assumed:
            # What one more iteration can give, from bounds that always hold, always holds too.
            undo()
            after, _ = walk(found)
        self._depth -= bool(carried)
        if after is None:
            return None
        return after._replace(regions=[] if loop.escapes else path.regions, weight=path.weight)


def _widen(old: Interval, new: Interval, variable: ir.Variable, rounds: int) -> Interval:
    least, most = LIMITS[variable.dtype]
    if rounds > 2:
        return least, most
    low = old[0] if new[0] >= old[0] else 0 if new[0] >= 0 else least
    return low, old[1] if new[1] <= old[1] else most


def _assigned(path: Path, variable: ir.Variable, value: Value) -> Path:
    return path if value is None else path._replace(values={**path.values, variable: value})


def _identity(element: ir.Element, subscripts: tuple[Form, ...]) -> object:
    strides = tuple(inner.stride for inner in element.inner)
    return element.array, element.offset, element.stored.itemsize, strides, subscripts
