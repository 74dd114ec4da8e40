"""Writes a kernel with loops for a vector of work-items at once, so that its loops are outermost.

Each item is a *lane*. The statements between two loop headers are a *segment*, and become one
innermost loop over the lanes. A variable that outlives its segment is an array with an element
for each lane. So is `hm_waits`: 0 for a lane that is running, and else the number of the place
where it joins in again, such as the end of a loop that it has left.

Each item still makes its own operations in their own order, so its results keep their bits.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import count
from typing import NamedTuple

from hetmem._kernel import ir
from hetmem._kernel.analysis.divergence import Divergence
from hetmem._kernel.emit.c_body import BodyWriter

LANES = 16
_MOST_TRIPS, _LARGEST_UNROLLED = 16, 400
"""A loop of fixed length is unrolled, up to this many iterations and this many nodes in all."""
_LARGEST = 2000
"""In nodes. A larger kernel is too slow to build in two forms."""
_GATHER = 8
"""Loading from each lane's own row costs what vectorising this many operations saves."""
_SCALAR = frozenset({"floor_divide", "remainder", "fmod", "tgamma", "lgamma", "nextafter"})
"""Operations that have no vector form, and that may trap on values which no lane has."""
_RUNNING = f"hm_count_zeros(hm_waits_of, {LANES})"

_Line = Callable[[], str]
_Step = ir.Statement | tuple[_Line, tuple[ir.Node, ...]]
"""A statement; or a line of C that runs in waiting lanes too, and the nodes that it uses."""


class _Exits(NamedTuple):
    """The numbers of the places to which jumps lead."""

    blocks: dict[str, int]
    loop: int = 0
    """The next iteration's number is one more."""


def _variables(*nodes: ir.Node) -> Iterator[ir.Variable]:
    for node in ir.walk(*nodes):
        if isinstance(node, ir.Variable):
            yield node
        elif isinstance(node, ir.Assign):
            yield node.target
        elif isinstance(node, ir.For):
            yield node.counter


def _has(kind: type | tuple[type, ...], *nodes: ir.Node) -> bool:
    return any(isinstance(node, kind) for node in ir.walk(*nodes))


def _is_scalar(*nodes: ir.Node) -> bool:
    return any(isinstance(n, ir.Operation) and n.name in _SCALAR for n in ir.walk(*nodes))


def _escapes(*body: ir.Statement) -> set[ir.Statement]:
    """The jumps that lead out of these statements."""
    found: set[ir.Statement] = set()
    for node in body:
        if isinstance(node, ir.Jump):
            found.add(node)
        elif isinstance(node, ir.If):
            found |= _escapes(*node.then, *node.otherwise)
        elif isinstance(node, ir.For | ir.While):
            found |= _escapes(*node.body) - {ir.Break(), ir.Continue()}
        elif isinstance(node, ir.Block):
            found |= _escapes(*node.body) - {ir.Leave(node.name)}
    return found


class LockstepWriter(BodyWriter):
    _segment: int | None = None
    """The number of the segment that is being written."""

    @property
    def _fastest(self) -> ir.Coordinate:
        """The one part of the index in which lanes differ."""
        return ir.Coordinate("index", self._grid.axes_of(self._program.rank)[-1])

    def _has_private_arrays(self) -> bool:
        return any(
            array.space != "global" and array.position is None for array in self._program.arrays
        )

    def _trips(self, node: ir.Node) -> int:
        """How often a loop is to be unrolled, or 0."""
        if not isinstance(node, ir.For) or _escapes(*node.body) - {ir.Continue()}:
            return 0
        fixed = [least for least, most in self._bounds.get(id(node), ()) if least == most]
        if len(fixed) < 3 or not fixed[2] or self._has_loop(*node.body):
            return 0
        trips = max(-((fixed[0] - fixed[1]) // fixed[2]), 1)
        fits = trips <= _MOST_TRIPS and trips * self._size(*node.body) <= _LARGEST_UNROLLED
        return trips if fits else 0

    def _size(self, *nodes: ir.Node) -> int:
        return sum((self._trips(n) or 1) * (1 + self._size(*ir.children(n))) for n in nodes)

    def _has_loop(self, *body: ir.Statement) -> bool:
        """Apart from those that are unrolled."""
        return any(
            not self._trips(node)
            if isinstance(node, ir.For | ir.While)
            else self._has_loop(*(n for n in ir.children(node) if isinstance(n, ir.Statement)))
            for node in body
        )

    def _gains_from_lockstep(self) -> bool:
        """Lanes that go their own ways through memory would only be slowed by one another."""
        body = self._program.body
        nodes = list(ir.walk(*body))
        if len(nodes) > _LARGEST or self._checks.wanted or self._has_private_arrays():
            return False
        if _has((ir.Atomic, ir.Barrier), *body) or not self._has_loop(*body):
            return False
        self._find_common_variables()
        loops = [n for n in nodes if isinstance(n, ir.For | ir.While) and not self._trips(n)]
        if any(
            _is_scalar(*loop.body) or (_has(ir.Element, loop) and not self._is_common(loop))
            for loop in loops
        ):
            return False
        innermost = [loop for loop in loops if not self._has_loop(*loop.body)]
        return not all(map(self._only_walks_rows, innermost))

    def _only_walks_rows(self, loop: ir.For | ir.While) -> bool:
        """Whether it does little but go along a row for each lane, which one item does faster."""
        if not isinstance(loop, ir.For):
            return False
        fastest, nodes = self._fastest, list(ir.walk(*loop.body))
        origins, walked = self._dependence.origins, set()
        for element in (node for node in nodes if isinstance(node, ir.Element)):
            axis, indices = self._memory.unit_axis(element.array), element.indices
            if axis is not None and loop.counter in origins(indices[axis]):
                others = (*indices[:axis], *indices[axis + 1 :])
                if fastest in origins(*others):
                    walked.add(element.array)
        return sum(isinstance(node, ir.Operation) for node in nodes) < _GATHER * len(walked)

    def _find_common_variables(self) -> None:
        """The counters, and the integers that go into their bounds, that all lanes can share."""
        self._common: set[ir.Variable] = set()
        sources, merged = self._dependence.sources, Divergence(self._program).merged

        def visit(body: ir.Body) -> None:
            for node in body:
                if isinstance(node, ir.Assign):
                    target = node.target
                    once = len(sources[target]) == 1 and target not in merged
                    if once and first[target] is node and self._is_same(node.value):
                        self._common.add(target)
                elif self._has_loop(node):
                    if isinstance(node, ir.For) and self._is_same(node.start, node.stop, node.step):
                        self._common.add(node.counter)
                    if isinstance(node, ir.If):
                        branches = [node.then, node.otherwise]
                    else:
                        assert isinstance(node, ir.For | ir.While | ir.Block)
                        branches = [node.body]
                    for branch in branches:
                        visit(branch)

        first: dict[ir.Variable, ir.Node] = {}
        for node in ir.walk(*self._program.body):
            if isinstance(node, ir.Variable | ir.Assign):
                first.setdefault(node.target if isinstance(node, ir.Assign) else node, node)
        visit(self._program.body)

    def _is_same(self, *values: ir.Expression) -> bool:
        """Whether all lanes get the same, and it is safe to work out even if none is running."""
        fastest = self._fastest
        return not any(
            isinstance(node, ir.Load)
            or node == fastest
            or (isinstance(node, ir.Variable) and node not in self._common)
            or (
                isinstance(node, ir.Operation)
                and node.name in _SCALAR
                and not isinstance(node.operands[-1], ir.Constant)
            )
            for node in ir.walk(*values)
        )

    def _is_common(self, loop: ir.For | ir.While) -> bool:
        return isinstance(loop, ir.For) and loop.counter in self._common

    # Writing.

    def _write_lockstep(self, name_lane: Callable[[str], None]) -> None:
        """`name_lane` declares the index of a lane's item. Ask `_gains_from_lockstep` first."""
        self._name_lane, self._places = name_lane, count(1)
        self._mentions = Counter(_variables(*self._program.body))
        self._steps: list[_Step] = []
        self._exits, self._masked = _Exits({}), False
        self._segment_masked = False
        for line in self._memory.declarations:
            self._say(line)
        self._say(f"int hm_waits_of[{LANES}] = {{0}};")
        for variable, dtype in self._variables.items():
            if variable in self._common:
                zero = self._numbers.constant(0, dtype).code
                self._say(f"{self._numbers.type(dtype)} {variable.name} = {zero};")
            else:
                self._say(f"{self._numbers.type(dtype)} {variable.name}_of[{LANES}] = {{0}};")
        self._step_through(self._program.body, in_loop=False)
        self._flush()

    def _step_through(self, body: ir.Body, in_loop: bool) -> None:
        for node in body:
            if isinstance(node, ir.Assign) and node.target in self._common:
                self._statement(node)
            elif isinstance(node, ir.For | ir.While) and self._has_loop(node):
                self._step_loop(node)
            elif isinstance(node, ir.Block) and self._has_loop(node):
                self._step_block(node, in_loop)
            elif isinstance(node, ir.If) and (
                self._has_loop(node) or (in_loop and _has(ir.Load, *node.then, *node.otherwise))
            ):
                self._step_branches(node, in_loop)
            else:
                # Masked loads seldom vectorise, so they start a segment, which may find no mask.
                jumped = _escapes(*(s for s in self._steps if not isinstance(s, tuple)))
                if jumped and _has(ir.Load, node):
                    self._flush()
                self._add(node)
                self._masked |= bool(_escapes(node))

    def _add(self, step: _Step) -> None:
        if not self._steps:
            self._segment_masked = self._masked
        self._steps.append(step)

    def _wait_unless(self, condition: _Line, place: int, *used: ir.Node) -> None:
        self._add((lambda: f"if (!hm_waits && !({condition()})) hm_waits = {place};", used))
        self._masked = True

    def _rejoin(self, place: int, masked: bool) -> None:
        """Afterwards some lanes may still wait if `masked`."""
        self._add((lambda: f"hm_waits = hm_waits == {place} ? 0 : hm_waits;", ()))
        self._masked = masked

    def _any_runs(self) -> str:
        self._flush()
        return _RUNNING

    @contextmanager
    def _exiting(self, exits: _Exits) -> Iterator[None]:
        """A segment's jumps are written with it, so none may be pending as the exits change."""
        self._flush_jumps()
        outer, self._exits = self._exits, exits
        yield
        self._flush_jumps()
        self._exits = outer

    def _flush_jumps(self) -> None:
        if _escapes(*(step for step in self._steps if not isinstance(step, tuple))):
            self._flush()

    def _step_block(self, node: ir.Block, in_loop: bool) -> None:
        place, masked = next(self._places), self._masked
        with self._exiting(self._exits._replace(blocks=self._exits.blocks | {node.name: place})):
            self._step_through(node.body, in_loop)
        self._rejoin(place, masked or bool(_escapes(node)))

    def _step_branches(self, node: ir.If, in_loop: bool) -> None:
        masked, test = self._masked, node.condition
        if self._is_same(test):
            self._flush()
            for opening, branch in (
                (f"if ({self._test(test)})", node.then),
                ("else", node.otherwise),
            ):
                with self._braces(opening):
                    self._masked = masked
                    self._step_through(branch, in_loop)
                    self._flush()
            self._masked = masked or bool(_escapes(node))
            return
        otherwise, end = next(self._places), next(self._places)
        self._wait_unless(lambda: self._expression(test).code, otherwise, test)
        self._step_if_any(node.then, in_loop)
        if node.otherwise:
            self._add((lambda: f"hm_waits = hm_waits ? hm_waits : {end};", ()))
            self._rejoin(otherwise, True)
            self._step_if_any(node.otherwise, in_loop)
        self._rejoin(end if node.otherwise else otherwise, masked or bool(_escapes(node)))

    def _step_if_any(self, body: ir.Body, in_loop: bool) -> None:
        with self._braces(f"if ({self._any_runs()})"):
            self._step_through(body, in_loop)
            self._flush()

    def _step_loop(self, node: ir.For | ir.While) -> None:
        masked, jumps, end = self._masked, _escapes(*node.body), next(self._places)
        again, common = next(self._places), self._is_common(node)
        leaves = not common or bool(jumps - {ir.Continue()})
        header, controls = "for (;;)", ir.children(node)[: -len(node.body) or None]
        if common:
            assert isinstance(node, ir.For)
            header = self._for(node)
        elif isinstance(node, ir.For):
            controls = (*controls, node)
            self._add((lambda: f"if (!hm_waits) {self._for_part(node, 0)};", controls))
        if not common:
            self._wait_unless(lambda: self._continues(node), end, *controls)
        self._flush()
        guard = self._braces(f"if ({self._any_runs()})") if masked else nullcontext()
        with guard, self._braces(header), self._exiting(self._exits._replace(loop=end)):
            self._masked = masked or leaves
            if leaves:
                self._say(f"if (!{self._any_runs()}) break;")
            self._step_through(node.body, in_loop=True)
            if ir.Continue() in jumps:
                self._rejoin(again, masked or leaves)
            if isinstance(node, ir.For) and not common:
                self._add((lambda: f"if (!hm_waits) {self._for_part(node, 2)};", controls))
            if not common:
                self._wait_unless(lambda: self._continues(node), end, *controls)
            self._flush()
        self._masked = masked or leaves
        if leaves:
            self._rejoin(end, masked or bool(_escapes(node)))

    def _for_part(self, node: ir.For, part: int) -> str:
        return self._for(node).removeprefix("for (")[:-1].split("; ")[part]

    def _continues(self, loop: ir.For | ir.While) -> str:
        if isinstance(loop, ir.For):
            return self._for_part(loop, 1)
        return self._expression(loop.condition).code

    def _flush(self) -> None:
        """Write the steps so far as a segment."""
        steps, self._steps = self._steps, []
        if not steps:
            return
        statements = [step for step in steps if not isinstance(step, tuple)]
        if (
            self._segment_masked
            and not isinstance(steps[0], tuple)
            and _has(ir.Element, *statements)
        ):
            with self._braces(f"if ({_RUNNING} == {LANES})"):
                self._write_segment(steps, masked=False)
            with self._braces("else"):
                self._write_segment(steps, masked=True)
        else:
            self._write_segment(steps, self._segment_masked)

    def _write_segment(self, steps: Sequence[_Step], masked: bool) -> None:
        own, kept = self._sort_variables(steps)
        with self._braces(f"hm_independent(hm_lane, 0, {LANES})"):
            self._name_lane("hm_lane")
            self._say(f"int hm_waits = {'hm_waits_of[hm_lane]' if masked else '0'};")
            for variable in (*own, *kept):
                held, name = self._numbers.type(self._variables[variable]), variable.name
                self._say(f"{held} {name}{f' = {name}_of[hm_lane]' * (variable in kept)};")
            for step in steps:
                if isinstance(step, tuple):
                    self._end_guard()
                    self._say(step[0]())
                    continue
                if self._segment is None:
                    self._segment = next(self._places)
                    self._say(f"if (hm_waits) goto hm_skip_{self._segment};")
                self._statement(step)
            self._end_guard()
            statements = [step for step in steps if not isinstance(step, tuple)]
            changed = {n.target for n in ir.walk(*statements) if isinstance(n, ir.Assign)}
            changed |= {
                n.counter
                for s in steps
                if isinstance(s, tuple)
                for n in s[1]
                if isinstance(n, ir.For)
            }
            for variable in kept:
                if variable in changed:
                    self._say(f"{variable.name}_of[hm_lane] = {variable.name};")
            if len(statements) < len(steps) or _escapes(*statements):
                self._say("hm_waits_of[hm_lane] = hm_waits;")

    def _end_guard(self) -> None:
        if self._segment is not None:
            self._say(f"hm_skip_{self._segment}:;")
            self._segment = None

    def _sort_variables(
        self, steps: Sequence[_Step]
    ) -> tuple[list[ir.Variable], list[ir.Variable]]:
        """Those that a segment sets first and has to itself; and those that it must keep."""
        mentions, fresh = Counter[ir.Variable](), set()
        used: list[ir.Variable] = []
        for step in steps:
            if isinstance(step, tuple):
                for node in step[1]:
                    used += [node.counter] if isinstance(node, ir.For) else _variables(node)
                continue
            if isinstance(step, ir.Assign) and step.target not in (
                *mentions,
                *_variables(step.value),
            ):
                fresh.add(step.target)
            mentions.update(_variables(step))
        found = [v for v in dict.fromkeys([*mentions, *used]) if v not in self._common]
        own = [v for v in found if v in fresh and mentions[v] == self._mentions[v]]
        return own, [variable for variable in found if variable not in own]

    def _statement(self, node: ir.Statement) -> None:
        if trips := self._trips(node):
            self._say(f"#pragma GCC unroll {trips}")
        if self._segment is None:
            super()._statement(node)
        elif isinstance(node, ir.For):
            outer, self._exits = self._exits, self._exits._replace(loop=0)
            super()._statement(node)
            self._exits = outer
        elif isinstance(node, ir.Block):
            with self._braces(""):
                self._body(node.body)
            self._say(f"{node.name}_{self._segment}:;")
        elif isinstance(node, ir.Leave) and node.name not in self._exits.blocks:
            self._say(f"goto {node.name}_{self._segment};")
        elif isinstance(node, ir.Jump) and (place := self._destination(node)):
            self._say(f"hm_waits = {place}; goto hm_skip_{self._segment};")
        else:
            super()._statement(node)

    def _destination(self, jump: ir.Jump) -> int:
        """0 for a `continue` in an unrolled loop."""
        if isinstance(jump, ir.Leave):
            return self._exits.blocks[jump.name]
        if isinstance(jump, ir.Return):
            return -1
        return self._exits.loop and self._exits.loop + isinstance(jump, ir.Continue)
