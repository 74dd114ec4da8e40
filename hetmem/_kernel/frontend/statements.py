"""Lowers the statements of a kernel, and of each helper where it is called."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Sequence

import numpy as np

from hetmem._kernel import ir
from hetmem._kernel.frontend import (
    access,
    choices,
    flow,
    iteration,
    operators,
    stores,
    subscripts,
    syntax,
    vectors,
)
from hetmem._kernel.frontend.context import Context
from hetmem._kernel.frontend.expressions import OPERATORS, Expressions
from hetmem._kernel.frontend.loops import Loops
from hetmem._kernel.frontend.scope import RESULT, Scope
from hetmem._kernel.frontend.values import NONE, Either, Key, Number, Value, Vector, View, describe


class Frame:
    """One function at one call site. `stack` holds the definitions' positions, its own last."""

    def __init__(self, context: Context, stack: tuple[int, ...] = (0,), path: Key = ()) -> None:
        own = context.definitions[stack[-1]]
        self._context = context
        self._builder = builder = context.builder
        self._stack = stack
        self._parsed = parsed = syntax.parse(own.name, own.file, own.line, own.text)
        self._scope = scope = Scope(builder, context.types, path, f"{own.name}: " * bool(path))
        self._expressions = Expressions(context, stack[-1], parsed, scope, self._inline)
        self._loops = Loops(parsed, scope, self._expressions, self._block, self._bind)
        self._label = builder.name("b") if path else None
        self._returns = 0

    def run(self, arguments: Sequence[Value]) -> Value:
        """Emit the body, and give what it returns."""
        builder, scope = self._builder, self._scope
        with self._expressions.at(self._parsed.tree):
            for name, value in zip(self._parsed.parameters, arguments, strict=True):
                value = scope.placed(name, value, False)
                if self._parsed.bindings[name] > 1 or self._expressions.is_updated(name, value):
                    scope.assign(name, value, ("parameter",))
                else:
                    scope.fix(name, value, parameter=True)
            body = self._block(self._parsed.body)
            result = scope.read(RESULT)
            if result not in (None, NONE) and flow.falls_through(body):
                raise builder.error(
                    f"`{self._parsed.name}` returns a value on some paths only. "
                    "End it with a `return`."
                )
        scope.warn_of_rounding()
        builder.statements.extend(flow.enclose(body, self._label) if self._label else body)
        return NONE if result is None else result

    def _inline(self, position: int, key: Key, args: list[Value], named: dict[str, Value]) -> Value:
        builder, own = self._builder, self._context.definitions[position]
        if position in self._stack:
            raise builder.error(
                f"`{own.name}` calls itself, and kernels have no stack. Write a loop."
            )
        frame = Frame(self._context, (*self._stack, position), (*self._scope.path, key))
        parameters, defaults = frame._parsed.parameters, dict(own.names)
        rest = parameters[len(args) :]
        missing = [each for each in rest if each not in named and each not in defaults]
        if missing or len(args) > frame._parsed.positional or not named.keys() <= set(rest):
            raise builder.error(
                f"these arguments do not match `{own.name}({', '.join(parameters)})`. "
                "Give each parameter one value."
            )
        others = [named[k] if k in named else self._context.thaw(k, defaults[k]) for k in rest]
        builder.callers.append(builder.line)
        target, result = builder.target, frame.run([*args, *others])
        builder.target = target
        builder.callers.pop()
        return result

    def _block(self, nodes: list[ast.stmt]) -> ir.Body:
        with self._builder.collect() as statements:
            for node in nodes:
                with self._expressions.at(node):
                    self._statement(node)
                if not flow.falls_through(statements[-1:]):
                    break
        return tuple(statements)

    def _statement(self, node: ast.stmt) -> None:
        builder, expressions = self._builder, self._expressions
        builder.target = ""
        match node:
            case ast.Assign(targets=targets, value=value):
                self._assign(targets, value)
            case ast.AnnAssign(target=target, value=value) if value is not None:
                self._assign([target], value)
            case ast.AugAssign(target=ast.Subscript() as target, op=op, value=value):
                self._update_item(target, op, value)
            case ast.AugAssign(target=target, op=op, value=value):
                self._update(target, op, value)
            case ast.If():
                self._if(node)
            case ast.While() | ast.For():
                self._loops.lower(node)
            case ast.Break() | ast.Continue():
                self._loops.jump(node)
            case ast.Return(value=value):
                self._return(node, NONE if value is None else expressions.value(value))
            case ast.Assert(test=test, msg=message) if __debug__:
                failed = builder.operation("invert", expressions.condition(test))
                shown = message.value if isinstance(message, ast.Constant) else None
                builder.fail_if(failed, "fails an assertion" + (f": {shown!s}" if shown else "."))
            case ast.Expr(value=ast.Call() | ast.NamedExpr() as value):
                expressions.value(value)
            case ast.Expr(value=value) if not isinstance(value, ast.Constant):
                expressions.value(value)
                raise builder.error("this expression has no effect. Assign it, or call it with ().")

    def _if(self, node: ast.If) -> None:
        builder, scope = self._builder, self._scope
        condition = self._expressions.condition(node.test)
        if isinstance(condition, ir.Constant):
            builder.statements.extend(self._block(node.body if condition.value else node.orelse))
            return
        meeting, before = self._expressions.meeting("if", node), scope.current
        sides = []
        for nodes in (node.body, node.orelse):
            scope.current = dict(before)
            with builder.collect(list(self._block(nodes))) as statements:
                if flow.falls_through(statements):
                    meeting.arrive()
            sides.append(tuple(statements))
        meeting.depart()
        builder.emit(ir.If(condition, *sides))

    def _assign(self, targets: list[ast.expr], node: ast.expr) -> None:
        builder, first = self._builder, targets[0]
        builder.target = first.id if isinstance(first, ast.Name) else ""
        value = self._expressions.value(node)
        if len(targets) > 1 or not isinstance(value, Number):
            value = choices.held(builder, value)  # a, b = b, a
        for target in targets:
            self._bind(target, value)
            if isinstance(target, ast.Name) and isinstance(value, Vector):
                value = self._scope.read(target.id) or value  # a second name shares the first's

    def _bind(self, target: ast.expr, value: Value) -> None:
        builder = self._builder
        match target:
            case ast.Name():
                self._expressions.bind(target, value)
            case ast.Tuple(elts=items):
                parts = iteration.unpack(builder, value, len(items))
                for item, part in zip(items, parts, strict=True):
                    self._bind(item, part)
            case ast.Subscript():
                value, base, index = self._expressions.values([target.value, target.slice], [value])
                if isinstance(base, Either):
                    value = choices.held(builder, access.load(builder, value), copy=False)
                self._store_item(target.value, base, index, value)
            case _:
                raise builder.error(
                    'an attribute cannot be assigned. Write p[i]["name"] for a field, and '
                    "z.real[i] for a part of a complex number."
                )

    def _store_item(self, target: ast.expr, base: Value, index: Value, value: Value) -> None:
        builder = self._builder

        def change(array: Value) -> Value:
            if isinstance(array, Vector):
                return stores.changed(builder, array, index, value)
            stores.store(builder, subscripts.place(builder, array, index), value)
            return array

        if _computed(base):
            index = choices.held(builder, index, copy=False) if isinstance(base, Either) else index
            self._replace(target, base, change)
        else:
            change(base)

    def _replace(self, target: ast.expr, old: Value, change: Callable[[Value], Value]) -> None:
        """Change what may be a computed array in place, by giving its one name a new value."""
        for vector in _computed(old):
            if not isinstance(target, ast.Name):
                self._scope.needs_memory(vector)
                raise self._builder.error(
                    "this computed array changes only through its own name. Write d[j, k] = v."
                )
            self._scope.check_sole_owner(target.id, vector)
        new = choices.each(self._builder, old, change)
        self._bind(target, choices.held(self._builder, new) if isinstance(old, Either) else new)

    def _update_item(self, target: ast.Subscript, op: ast.operator, node: ast.expr) -> None:
        builder, expressions = self._builder, self._expressions
        base, index = expressions.values([target.value, target.slice])
        if _computed(base):
            index = choices.held(builder, index, copy=False)
            value = expressions.operate(op, subscripts.place(builder, base, index), node)
            value = choices.held(builder, value, copy=False)
            return self._store_item(target.value, base, index, value)
        place = choices.held(builder, subscripts.place(builder, base, index), copy=False)
        if vectors.is_array(place):
            return self._update_view(place, op, expressions.value(node))
        if isinstance(place, Either):
            return self._update_either(place, op, node)
        return stores.store(builder, place, expressions.operate(op, place, node))

    def _update_either(self, place: Either, op: ast.operator, node: ast.expr) -> None:
        """Each array's element is loaded beside its store, so that the two can be a reduction."""
        builder = self._builder
        with builder.collect() as statements:
            value = self._expressions.value(node)
        arrays = {option.array for option in place.options if isinstance(option, View)}
        writes = (each for each in ir.walk(*statements) if isinstance(each, ir.Store | ir.Atomic))
        if arrays.isdisjoint(each.element.array for each in writes):
            builder.statements.extend(statements)
            return self._update_view(place, op, value)
        old = choices.held(builder, access.load(builder, place), copy=False)
        builder.statements.extend(statements)
        new = operators.operate(builder, OPERATORS[type(op)], old, value)
        return stores.store(builder, place, new)

    def _update_view(self, view: Value, op: ast.operator, value: Value) -> None:
        if isinstance(op, ast.MatMult):
            raise self._builder.error("there is no `@=`. Write a[...] = a @ b.")
        update = functools.partial(operators.operate, self._builder, OPERATORS[type(op)])
        stores.store(self._builder, view, value, update)

    def _update(self, target: ast.expr, op: ast.operator, node: ast.expr) -> None:
        builder = self._builder
        builder.target = target.id if isinstance(target, ast.Name) else ""
        old = choices.present(builder, self._expressions.value(target))
        if isinstance(old, View) and (not old.ndim or _is_whole(old)):
            return self._update_whole(old, op, node)
        if _computed(old):
            value = self._expressions.value(node)
            value = choices.held(builder, value, copy=False) if isinstance(old, Either) else value
            return self._replace(target, old, functools.partial(self._updated, op, value))
        if any(isinstance(option, View) and option.ndim for option in choices.alternatives(old)):
            return self._update_view(old, op, self._expressions.value(node))
        new = self._expressions.operate(op, old, node)
        return self._bind(target, new if isinstance(new, Number) else choices.held(builder, new))

    def _update_whole(self, view: View, op: ast.operator, node: ast.expr) -> None:
        """`total += v`. Where it looks like a subscript left out by mistake, it is refused."""
        builder = self._builder
        if not view.ndim and not view.array.ndim and view.dtype.names is None:
            return stores.store(builder, view, self._expressions.operate(op, view, node))
        value = access.operand(builder, self._expressions.value(node))
        whole = isinstance(value, View) and _is_whole(value)
        if not view.ndim or whole or not vectors.is_array(value):
            raise builder.error(
                f"{describe(view)} cannot be updated whole. Name one element, as in x[i]. If each "
                "work-item is to update every element, write x[:]."
            )
        return self._update_view(view, op, value)

    def _updated(self, op: ast.operator, value: Value, old: Value) -> Value:
        """What a name refers to after an augmented assignment."""
        builder = self._builder
        if isinstance(old, View) and old.ndim:
            self._update_view(old, op, value)
            return old
        new = operators.operate(builder, OPERATORS[type(op)], old, value)
        if not (isinstance(old, Vector) and isinstance(new, Vector)):
            return new
        if new.shape != old.shape or not np.can_cast(new.dtype, old.dtype, "same_kind"):
            raise builder.error(
                f"{describe(old)} cannot hold {describe(new)} in place. Write `v = v + ...`."
            )
        return vectors.converted(builder, new, old.dtype)

    def _return(self, node: ast.Return, value: Value) -> None:
        builder = self._builder
        if self._label is None:
            if value != NONE:
                raise builder.error("a kernel returns nothing. Store the result: out[i] = value.")
            builder.emit(ir.Return())
            return
        self._returns += 1
        value = self._scope.disowned(value)
        if self._returns == 1 and node in self._parsed.body:  # the only way out
            self._scope.fixed[RESULT] = value
        else:
            self._scope.give_back(access.load(builder, value))
        builder.emit(ir.Leave(self._label))


def _computed(value: Value) -> list[Vector]:
    return [option for option in choices.alternatives(value) if isinstance(option, Vector)]


def _is_whole(view: View) -> bool:
    """Whether it is all of an array that work-items share."""
    return view.array.space != "private" and not any(view.places)
