"""Turns IR into Python closures that each advance all the active lanes of a batch by one node."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, assert_never

import numpy as np

from hetmem._errors import KernelError
from hetmem._kernel import arithmetic, ir
from hetmem._kernel.analysis.reductions import Reduction
from hetmem._kernel.analysis.updates import Update, converted
from hetmem._kernel.interpreter.batch import Batch, Launch, batches
from hetmem._kernel.interpreter.checks import Checker
from hetmem._kernel.interpreter.groups import combine, require_whole_groups
from hetmem._kernel.interpreter.lanes import NOBODY, Affine, Box, Lanes, Slot, Value, as_affine
from hetmem._kernel.interpreter.memory import Field
from hetmem._kernel.interpreter.races import Access
from hetmem._kernel.interpreter.shortcuts import SHORTCUTS
from hetmem._kernel.interpreter.totals import Totals
from hetmem._kernel.interrupts import raise_if_interrupt

Evaluate = Callable[[Batch, Lanes], Value]
Execute = Callable[[Batch, Lanes], Lanes]
"""Runs a statement, and gives the lanes that go on to the next."""


class Machine:
    """One program, ready to run. It keeps nothing of a launch, so threads can share it."""

    def __init__(self, program: ir.Program, reductions: Sequence[Reduction] = ()) -> None:
        stores = (n for n in ir.walk(*program.body) if isinstance(n, ir.Store | ir.Atomic))
        self._changed = frozenset(store.element.array for store in stores)
        self._sites: list[ir.Element] = []
        pairs = [(each, update) for each in reductions for update in each.updates]
        self._updates = {id(update.statement): (each, update) for each, update in pairs}
        self._skipped = {id(step) for _, update in pairs for step in update.steps}
        self._body = self._block(program.body)

    def run(self, launch: Launch, written: Mapping[int, np.ndarray[Any, Any]] | None) -> None:
        """Run a launch: in checked mode, unless `written` is None."""
        checker = None if written is None else Checker(self._sites, self._changed, written)
        with np.errstate(all="ignore"):
            for batch in batches(launch):
                if checker is not None:
                    checker.start(batch)
                batch.checker = checker
                self._body(batch, None)
            for totals in launch.totals.values():
                totals.finish()

    def _dense(self, node: ir.Expression) -> Evaluate:
        evaluate = self._expression(node)
        if node.dtype != ir.INT64 or isinstance(node, ir.Constant | ir.Argument | ir.Load):
            return evaluate
        return lambda batch, lanes: batch.box.dense(evaluate(batch, lanes), lanes)

    def _expression(self, node: ir.Expression) -> Evaluate:
        match node:
            case ir.Constant():
                constant = node.dtype.type(node.value)
                return lambda batch, lanes: constant
            case ir.Variable():
                return lambda batch, lanes: batch.slots[node].get(lanes)
            case ir.Argument():
                return lambda batch, lanes: batch.launch.scalars[node]
            case ir.Coordinate(kind=kind, axis=axis):
                return lambda batch, lanes: batch.coordinate(kind, axis)
            case ir.Length(array=array, axis=axis):
                return lambda batch, lanes: np.int64(batch.launch.shapes[array][axis])
            case ir.Cast(dtype=dtype):
                value = self._dense(node.value)
                return lambda batch, lanes: arithmetic.cast(value(batch, lanes), dtype)
            case ir.Operation():
                return self._operation(node)
            case ir.Select():
                return self._select(node)
            case ir.Load():
                return self._access("reads", node.element, Field.load)
            case _:
                assert_never(node)

    def _operation(self, node: ir.Operation) -> Evaluate:
        function, shortcut = arithmetic.FUNCTIONS[node.name], SHORTCUTS.get(node.name)
        if len(node.operands) == 1:
            only = self._dense(node.operands[0])
            return lambda batch, lanes: function(only(batch, lanes))
        if len(node.operands) == 3:
            a, b, c = map(self._dense, node.operands)
            return lambda batch, lanes: function(a(batch, lanes), b(batch, lanes), c(batch, lanes))
        if shortcut is None or node.operands[0].dtype != ir.INT64:
            left, right = map(self._dense, node.operands)
            return lambda batch, lanes: function(left(batch, lanes), right(batch, lanes))
        left, right = map(self._expression, node.operands)

        def evaluate(batch: Batch, lanes: Lanes) -> Value:
            a, b, box = left(batch, lanes), right(batch, lanes), batch.box
            kinds = (type(a), type(b))
            if Affine not in kinds:
                return function(a, b)
            if np.ndarray not in kinds:
                result = shortcut(box, as_affine(box, a), as_affine(box, b))
                if result is not None:
                    return result
            return function(box.dense(a, lanes), box.dense(b, lanes))

        return evaluate

    def _select(self, node: ir.Select) -> Evaluate:
        condition = self._expression(node.condition)
        then, otherwise = self._expression(node.then), self._expression(node.otherwise)
        guarded = any(isinstance(each, ir.Load) for each in ir.walk(node.then, node.otherwise))

        def evaluate(batch: Batch, lanes: Lanes) -> Value:
            mask, box = condition(batch, lanes), batch.box
            hits = np.count_nonzero(mask)
            if hits in (0, mask.size):
                return (then if hits else otherwise)(batch, lanes)
            if not guarded:
                a, b = (box.dense(side(batch, lanes), lanes) for side in (then, otherwise))
                return (mask & a) | (~mask & b) if node.dtype == ir.BOOL else np.where(mask, a, b)
            result = np.empty(len(mask), node.dtype)
            for side, places in ((then, np.flatnonzero(mask)), (otherwise, np.flatnonzero(~mask))):
                part = places if lanes is None else lanes[places]
                result[places] = box.dense(side(batch, part), part)
            return result

        return evaluate

    def _access(
        self, access: Access, element: ir.Element, perform: Callable[..., Value]
    ) -> Callable[..., Value]:
        """`perform` is a method of `Field`, which also gets the closure's further arguments."""
        site, space = len(self._sites), element.array.space
        self._sites.append(element)
        nodes = (*element.indices, *(subscript.position for subscript in element.inner))
        subscripts = [self._expression(node) for node in nodes]
        if space in ("local", "private"):
            subscripts.insert(0, lambda batch, lanes: batch.owners[space])

        def run(batch: Batch, lanes: Lanes, *rest: object) -> Value:
            indices = [subscript(batch, lanes) for subscript in subscripts]
            field = batch.field(site, element)
            try:
                if batch.checker is not None:
                    batch.checker.access(access, site, field, lanes, indices)
                return perform(field, batch.box, lanes, indices, *rest)
            except (IndexError, OverflowError) as error:
                raise_if_interrupt(error)
                raise batch.out_of_bounds(field, element, indices, lanes) from None

        return run

    def _block(self, body: ir.Body) -> Execute:
        statements = [self._statement(node) for node in body if id(node) not in self._skipped]

        def execute(batch: Batch, lanes: Lanes) -> Lanes:
            for statement in statements:
                if lanes is NOBODY:
                    break
                lanes = statement(batch, lanes)
            return lanes

        return execute

    def _statement(self, node: ir.Statement) -> Execute:
        if id(node) in self._updates:
            return self._update(*self._updates[id(node)])
        match node:
            case ir.Assign():
                return self._assign(node)
            case ir.Store():
                return self._store(node)
            case ir.Atomic():
                return self._atomic(node)
            case ir.Collective():
                return self._collective(node)
            case ir.Barrier():
                return lambda batch, lanes: _barrier(batch, lanes, node)
            case ir.Fail():
                return self._fail(node)
            case ir.If():
                return self._if(node)
            case ir.For():
                return self._for(node)
            case ir.While():
                return self._while(node)
            case ir.Block():
                return self._labelled(node)
            case ir.Break():
                return lambda batch, lanes: _jump(batch.broken, lanes)
            case ir.Continue():
                return lambda batch, lanes: _jump(batch.continued, lanes)
            case ir.Leave(name=name):
                return lambda batch, lanes: _jump(batch.left[name], lanes)
            case ir.Return():
                return lambda batch, lanes: NOBODY
            case _:
                assert_never(node)

    def _assign(self, node: ir.Assign) -> Execute:
        evaluate, target = self._expression(node.value), node.target
        loads = (each for each in ir.walk(node.value) if isinstance(each, ir.Load))
        volatile = any(load.element.array in self._changed for load in loads)

        def execute(batch: Batch, lanes: Lanes) -> Lanes:
            value = evaluate(batch, lanes)
            if volatile and type(value) is np.ndarray and value.base is not None:
                value = value.copy()  # a view would follow later stores
            batch.slots[target].set(lanes, value)
            return lanes

        return execute

    def _store(self, node: ir.Store) -> Execute:
        value, store = self._dense(node.value), self._access("writes", node.element, Field.store)

        def execute(batch: Batch, lanes: Lanes) -> Lanes:
            store(batch, lanes, value(batch, lanes))
            return lanes

        return execute

    def _atomic(self, node: ir.Atomic) -> Execute:
        values = [self._dense(each) for each in (node.value, node.expected) if each is not None]
        update = self._access("atomically updates", node.element, Field.atomic)

        def execute(batch: Batch, lanes: Lanes) -> Lanes:
            old = update(batch, lanes, node, *(value(batch, lanes) for value in values))
            if node.result is not None:
                batch.slots[node.result].set(lanes, old)
            return lanes

        return execute

    def _update(self, reduction: Reduction, update: Update) -> Execute:
        assert update.value is not None
        value = self._dense(converted(update.value, reduction.dtype))

        def add(field: Field, box: Box, lanes: Lanes, indices: Any, batch: Batch, new: Any) -> None:
            totals = batch.launch.totals
            if reduction not in totals:
                totals[reduction] = Totals(reduction, field)
            totals[reduction].update(box, lanes, indices, new)

        access = self._access("reduces into", update.statement.element, add)

        def execute(batch: Batch, lanes: Lanes) -> Lanes:
            access(batch, lanes, batch, value(batch, lanes))
            return lanes

        return execute

    def _collective(self, node: ir.Collective) -> Execute:
        value = self._dense(node.value)

        def execute(batch: Batch, lanes: Lanes) -> Lanes:
            values = batch.box.spread(value(batch, lanes), lanes)
            _barrier(batch, lanes, node)
            batch.slots[node.result].set(lanes, combine(node, values, batch.launch.group_size))
            return lanes

        return execute

    def _fail(self, node: ir.Fail) -> Execute:
        values = [self._expression(value) for value in node.values]

        def execute(batch: Batch, lanes: Lanes) -> Lanes:
            seen = batch.pick([value(batch, lanes) for value in values], lanes, 0)
            raise KernelError(node.message(batch.launch.program.name, batch.item(lanes, 0), seen))

        return execute

    def _if(self, node: ir.If) -> Execute:
        condition = self._expression(node.condition)
        then, otherwise = self._block(node.then), self._block(node.otherwise)

        def execute(batch: Batch, lanes: Lanes) -> Lanes:
            yes, no = batch.box.split(lanes, condition(batch, lanes))
            if yes is NOBODY or no is NOBODY:
                return (then if no is NOBODY else otherwise)(batch, lanes)
            return batch.box.merge([then(batch, yes), otherwise(batch, no)], lanes)

        return execute

    def _while(self, node: ir.While) -> Execute:
        condition, body = self._expression(node.condition), self._block(node.body)
        return lambda batch, lanes: _loop(batch, lanes, condition, body)

    def _for(self, node: ir.For) -> Execute:
        bounds = [self._expression(bound) for bound in (node.start, node.stop, node.step)]
        body, number = self._block(node.body), ir.Variable("trip", ir.INT64)
        # Computed afresh from the trip's number, the counter stays a scalar or an `Affine` even
        # when some lanes have left.
        position: ir.Expression = number
        for name, operand, neutral in (("multiply", node.step, 1), ("add", node.start, 0)):
            if operand != ir.Constant(neutral, ir.INT64):
                position = ir.Operation(name, (position, operand), ir.INT64)
        counter = self._expression(position)

        def execute(batch: Batch, lanes: Lanes) -> Lanes:
            box, own = batch.box, batch.slots[node.counter]
            limits, trip = Slot(box, ir.UINT64), Slot(box, ir.INT64)
            limits.set(lanes, _trips(*(box.dense(bound(batch, lanes), lanes) for bound in bounds)))
            batch.slots[number] = trip
            numbers = itertools.count()

            def enters(batch: Batch, active: Lanes) -> Value:
                current = next(numbers)
                trip.set(None, np.int64(current))
                return limits.get(active) > current

            def iterate(batch: Batch, active: Lanes) -> Lanes:
                own.replace(active, counter(batch, active))
                return body(batch, active)

            return _loop(batch, lanes, enters, iterate)

        return execute

    def _labelled(self, node: ir.Block) -> Execute:
        body = self._block(node.body)

        def execute(batch: Batch, lanes: Lanes) -> Lanes:
            batch.left[node.name] = []
            through = body(batch, lanes)
            return batch.box.merge([through, *batch.left.pop(node.name)], lanes)

        return execute


def _barrier(batch: Batch, lanes: Lanes, node: ir.Barrier) -> Lanes:
    """Lanes are in lockstep already, so there is nothing to wait for."""
    if batch.checker is not None or isinstance(node, ir.Collective):
        require_whole_groups(batch, lanes, node)
    if batch.checker is not None:
        batch.checker.barrier(lanes)
    return lanes


def _jump(destination: list[Lanes], lanes: Lanes) -> Lanes:
    destination.append(lanes)
    return NOBODY


def _loop(batch: Batch, lanes: Lanes, enters: Evaluate, body: Execute) -> Lanes:
    """Run `body` for as long as some lane enters it."""
    box, active = batch.box, lanes
    outer = batch.broken, batch.continued
    done = batch.broken = []
    while active is not NOBODY:
        active, finished = box.split(active, enters(batch, active))
        if finished is not NOBODY:
            done.append(finished)
        if active is NOBODY:
            break
        batch.continued = []
        through = body(batch, active)
        active = box.merge([through, *batch.continued], active) if batch.continued else through
    batch.broken, batch.continued = outer
    return box.merge(done, lanes)


def _trips(start: Value, stop: Value, step: Value) -> Value:
    """`len(range(start, stop, step))`, in uint64 so that nothing overflows."""
    if not (start.ndim or stop.ndim or step.ndim) and step:
        return np.uint64(max(0, -((int(start) - int(stop)) // int(step))))
    distance = np.maximum(start, stop).astype(ir.UINT64) - np.minimum(start, stop).astype(ir.UINT64)
    trips = (distance - 1) // np.abs(step).astype(ir.UINT64) + 1
    return np.where((start < stop) & (step > 0) | (start > stop) & (step < 0), trips, 0)[()]
