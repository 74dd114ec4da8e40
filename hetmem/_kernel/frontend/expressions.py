"""Lowers Python expressions, keeping their order of evaluation and their short circuits."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from hetmem._kernel import ir
from hetmem._kernel.frontend import access, calls, limits, promotion
from hetmem._kernel.frontend.builder import Builder
from hetmem._kernel.frontend.scope import Scope, held
from hetmem._kernel.frontend.syntax import Parsed
from hetmem._kernel.frontend.values import NONE, Number, Reference, Static, Value, describe

if TYPE_CHECKING:
    from hetmem._kernel.frontend.capture import Captured

OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.FloorDiv: "floor_divide",
    ast.Mod: "remainder",
    ast.Pow: "power",
    ast.LShift: "left_shift",
    ast.RShift: "right_shift",
    ast.BitAnd: "bitwise_and",
    ast.BitOr: "bitwise_or",
    ast.BitXor: "bitwise_xor",
    ast.USub: "negative",
    ast.UAdd: "positive",
    ast.Invert: "invert",
    ast.Eq: "equal",
    ast.NotEq: "not_equal",
    ast.Lt: "less",
    ast.LtE: "less_equal",
    ast.Gt: "greater",
    ast.GtE: "greater_equal",
}
_TREE_DEPTH = 24
"""A deeper tree is cut with a temporary, so that no consumer's recursion runs out."""

Inline = Callable[[int, ast.Call, list[Value], dict[str, Value]], Value]


class Expressions:
    """The expressions of one function call. `inline` lowers a call of a helper."""

    def __init__(
        self,
        builder: Builder,
        parsed: Parsed,
        scope: Scope,
        outside: dict[str, Captured],
        inline: Inline,
    ) -> None:
        self._builder = builder
        self._parsed = parsed
        self._scope = scope
        self._outside = outside
        self._inline = inline

    @contextmanager
    def at(self, node: ast.AST) -> Iterator[None]:
        """One level deeper, with errors blamed on this node's line."""
        builder = self._builder
        outer, builder.line = builder.line, self._parsed.line(node)
        builder.depth += 1
        builder.count()
        if builder.depth > limits.NESTING:
            raise builder.error(
                f"blocks, expressions and helper calls nest more than {limits.NESTING} deep. "
                "Assign inner parts to variables, and look values up in an array, not by `elif`."
            )
        yield
        builder.depth -= 1
        builder.line = outer

    def number(self, node: ast.expr) -> Number:
        return access.number(self._builder, self.value(node))

    def value(self, node: ast.expr) -> Value:
        with self.at(node):
            value = self._lower(node)
            return self._shallow(value) if isinstance(value, Number) else value

    def _shallow(self, number: Number) -> Number:
        level: Sequence[ir.Node] = (number.node,)
        for _ in range(_TREE_DEPTH):
            level = [child for node in level for child in ir.children(node)]
            if not level:
                return number
        return self._builder.hold(number)

    def values(self, nodes: Sequence[ast.expr], first: Sequence[Value] = ()) -> list[Value]:
        """Several values, left to right: a later one's stores must not change an earlier one."""
        builder, done = self._builder, list(first)
        for node in nodes:
            with builder.collect() as statements:
                value = self.value(node)
            if done and _writes(statements):
                done = [held(builder, earlier, copy=False) for earlier in done]
            builder.statements.extend(statements)
            done.append(value)
        return done

    def place(self, node: ast.Subscript) -> Value:
        base, index = self.values([node.value, node.slice])
        return access.subscript(self._builder, base, index)

    def _lower(self, node: ast.expr) -> Value:
        builder = self._builder
        if (dotted := self._parsed.outside_name(node)) is not None:
            return self.thaw(dotted, self._outside[dotted])
        match node:
            case ast.Constant(value=bool() | int() | float() | complex() as constant):
                return builder.literal(constant)
            case ast.Constant(value=str() as text):
                return Static("text", text)
            case ast.Constant(value=None):
                return NONE
            case ast.Name(id=name):
                if name not in self._scope.values:
                    raise builder.error(
                        f"`{name}` is used before it is assigned. Give it a value above this line."
                    )
                return self._scope.values[name]
            case ast.Tuple(elts=items):
                return self._tuple(items)
            case ast.Attribute(value=base, attr=name):
                return access.attribute(builder, self.value(base), name)
            case ast.Subscript():
                found = self.place(node)
                if isinstance(found, Reference) and not (found.ndim or found.dtype.names):
                    return access.number(builder, found)
                return found
            case ast.BinOp():
                return self._chain(node)
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                negation = builder.operation("invert", self.condition(operand))
                return Number(negation, "weak" if isinstance(negation, ir.Constant) else "varying")
            case ast.UnaryOp(op=op, operand=operand):
                return promotion.operate(builder, OPERATORS[type(op)], self.number(operand))
            case ast.Compare():
                return self._compare(self.value(node.left), node.ops, node.comparators)
            case ast.BoolOp(op=op, values=operands):
                result = self.number(operands[0])
                for operand in operands[1:]:
                    result = self._either(isinstance(op, ast.And), result, operand)
                return result
            case ast.IfExp(test=test, body=body, orelse=other):
                return self._choose(
                    self.condition(test), lambda: self.value(body), lambda: self.value(other)
                )
            case ast.Call():
                return self._call(node)
        raise builder.error("this is not a number. Write x[()] for the element of a 0-d array.")

    def _tuple(self, items: list[ast.expr]) -> Value:
        result = tuple(self.values(items))
        if _size(result) > limits.TUPLE_ITEMS:
            raise self._builder.error(
                f"a tuple holds at most {limits.TUPLE_ITEMS} items. Pass an array."
            )
        return result

    def thaw(self, name: str, captured: Captured) -> Value:
        """A value from outside the function."""
        builder, (tag, content) = self._builder, captured
        match tag:
            case "number":
                return builder.literal(content)
            case "scalar":
                return Number(builder.constant(content[1], builder.available(np.dtype(content[0]))))
            case "tuple":
                return tuple(self.thaw(f"{name}[{k}]", item) for k, item in enumerate(content))
            case "dtype":
                return Static("dtype", np.dtype(content))
            case "text" | "builtin" | "helper":
                return Static(tag, content)
        raise builder.error(f"`{name}` {content}")

    def _chain(self, node: ast.BinOp) -> Value:
        """`a + b + c + ...` by a loop, so that a long sum does not count as nesting."""
        links = [node]
        while isinstance(links[-1].left, ast.BinOp):
            links.append(links[-1].left)
        result = self.number(links[-1].left)
        for link in reversed(links):
            result = self._shallow(self.operate(link.op, result, link.right))
        return result

    def operate(self, op: ast.AST, left: Value, right: ast.expr) -> Number:
        builder = self._builder
        pair = self.values([right], [access.number(builder, left)])
        operands = (access.number(builder, value) for value in pair)
        return promotion.operate(builder, OPERATORS[type(op)], *operands)

    def _compare(self, left: Value, ops: list[ast.cmpop], rights: list[ast.expr]) -> Number:
        builder = self._builder
        pair = self.values(rights[:1], [access.number(builder, left)])
        a, b = (access.number(builder, value) for value in pair)
        if len(ops) == 1:
            return promotion.operate(builder, OPERATORS[type(ops[0])], a, b)
        b = builder.share(b)
        first = promotion.operate(builder, OPERATORS[type(ops[0])], a, b)
        false = Number(ir.Constant(False, ir.BOOL), first.strength)
        with self.at(rights[1]):
            rest = self._choose(
                builder.cast(first), lambda: self._compare(b, ops[1:], rights[1:]), lambda: false
            )
        return access.number(builder, rest)

    def _either(self, both: bool, left: Number, right: ast.expr) -> Number:
        """`left and right`, or `left or right`, which is one of its operands."""
        builder = self._builder
        if left.dtype == ir.BOOL:
            kept = Number(ir.Constant(not both, ir.BOOL), left.strength)
        else:
            kept = left = builder.share(left)
        sides = (lambda: self.number(right), lambda: kept)
        result = self._choose(builder.truth(left), *(sides if both else sides[::-1]))
        return self._shallow(access.number(builder, result))

    def condition(self, node: ast.expr) -> ir.Expression:
        """An expression of which only the truth matters, so that its parts need no common type."""
        builder = self._builder
        if not isinstance(node, ast.BoolOp):
            return builder.truth(self.number(node))
        both = isinstance(node.op, ast.And)
        decided = Number(ir.Constant(not both, ir.BOOL))
        with self.at(node):
            result = self.condition(node.values[0])
            for operand in node.values[1:]:
                sides = (lambda o=operand: Number(self.condition(o)), lambda: decided)
                chosen = self._choose(result, *(sides if both else sides[::-1]))
                result = self._shallow(access.number(builder, chosen)).node
        return result

    def _choose(
        self, condition: ir.Expression, then: Callable[[], Value], otherwise: Callable[[], Value]
    ) -> Value:
        """One of two values, of which only the chosen one is evaluated."""
        builder = self._builder
        if isinstance(condition, ir.Constant):
            return then() if condition.value else otherwise()
        with builder.collect() as first:
            a = then()
        with builder.collect() as second:
            b = otherwise()
        pairs: list[tuple[ir.Variable, ir.Expression, ir.Expression]] = []

        def merge(x: Value, y: Value) -> Value:
            if isinstance(x, tuple) and isinstance(y, tuple) and len(x) == len(y):
                return tuple(map(merge, x, y))
            if not (isinstance(x, Number) and isinstance(y, Number)):
                raise builder.error(
                    f"a conditional cannot choose between {describe(x)} and {describe(y)}. "
                    "Choose between numbers, as in `x[i] if c else y[i]`."
                )
            dtype, strength = promotion.common(builder, [x, y])
            with builder.collect(first):
                chosen = builder.cast(x, dtype)
            with builder.collect(second):
                pairs.append((builder.variable(dtype), chosen, builder.cast(y, dtype)))
            return Number(pairs[-1][0], "strong" if strength == "strong" else "varying")

        result = merge(a, b)
        if isinstance(result, Number) and not first and not second:
            _, x, y = pairs[0]
            return Number(ir.Select(condition, x, y, result.dtype), result.strength)
        first.extend(ir.Assign(variable, x) for variable, x, _ in pairs)
        second.extend(ir.Assign(variable, y) for variable, _, y in pairs)
        builder.emit(ir.If(condition, tuple(first), tuple(second)))
        return result

    def _call(self, node: ast.Call) -> Value:
        function = self.value(node.func)
        given = self.values([*node.args, *(keyword.value for keyword in node.keywords)])
        args, rest = given[: len(node.args)], given[len(node.args) :]
        named = {str(k.arg): value for k, value in zip(node.keywords, rest, strict=True)}
        if isinstance(function, Static) and function.kind == "helper":
            assert isinstance(function.value, int)
            return self._inline(function.value, node, args, named)
        return calls.call(self._builder, function, args, named)


def _writes(statements: list[ir.Statement]) -> bool:
    return any(isinstance(n, ir.Store | ir.Atomic | ir.Barrier) for n in ir.walk(*statements))


def _size(value: Value) -> int:
    return sum(1 + _size(item) for item in value) if isinstance(value, tuple) else 0
