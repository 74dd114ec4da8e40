"""Lowers Python expressions, keeping their order of evaluation and their short circuits."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from hetmem._kernel import ir
from hetmem._kernel.frontend import (
    access,
    choices,
    iteration,
    library,
    limits,
    operators,
    printing,
    subscripts,
)
from hetmem._kernel.frontend.builder import Builder
from hetmem._kernel.frontend.context import Context
from hetmem._kernel.frontend.iteration import Items, Range
from hetmem._kernel.frontend.scope import Meeting, Scope
from hetmem._kernel.frontend.syntax import Parsed
from hetmem._kernel.frontend.values import (
    NONE,
    Either,
    Group,
    Key,
    Number,
    Static,
    Value,
    Vector,
    kind_of,
)

OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.FloorDiv: "floor_divide",
    ast.Mod: "remainder",
    ast.Pow: "power",
    ast.MatMult: "matmul",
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

Inline = Callable[[int, Key, list[Value], dict[str, Value]], Value]


class Expressions:
    """The expressions of one function call. `inline` lowers a call of a helper."""

    def __init__(
        self, context: Context, position: int, parsed: Parsed, scope: Scope, inline: Inline
    ) -> None:
        self._context = context
        self._builder: Builder = context.builder
        self._parsed = parsed
        self._scope = scope
        self._outside = dict(context.definitions[position].names)
        self._inline = inline
        self._inner: dict[str, Value] = {}
        """The names of the comprehensions that are being written out."""
        self.copy: tuple[int, ...] = ()
        """Which iteration this is, of each enclosing loop that is being written out."""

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

    def key(self, role: str, node: ast.stmt | ast.expr) -> Key:
        return role, node.lineno, node.col_offset, node.end_lineno, node.end_col_offset, self.copy

    def meeting(self, role: str, node: ast.stmt | ast.expr) -> Meeting:
        return Meeting(self._scope, self.key(role, node), self._parsed.assigned(node))

    def bind(self, target: ast.Name, value: Value) -> None:
        name, parsed = target.id, self._parsed
        value = self._scope.placed(name, value, parsed.bindings[name] - parsed.updates[name] == 1)
        once = parsed.bindings[name] == 1 and not self.is_updated(name, value)
        if once and not self.copy:
            self._scope.fix(name, value)
        else:
            self._scope.assign(name, value, self.key("name", target), alone=once)

    def is_updated(self, name: str, value: Value) -> bool:
        """Whether a store to one of its items will give the name a new value."""
        computed = any(isinstance(option, Vector) for option in choices.alternatives(value))
        return computed and name in self._parsed.subscripted

    def value(self, node: ast.expr) -> Value:
        with self.at(node):
            return self._shallow(self._lower(node))

    def _loaded(self, node: ast.expr) -> Value:
        return access.load(self._builder, self.value(node))

    def _shallow(self, value: Value) -> Value:
        if not isinstance(value, Number):
            return value
        level: Sequence[ir.Node] = (value.node,)
        for _ in range(_TREE_DEPTH):
            level = [child for node in level for child in ir.children(node)]
            if not level:
                return value
        return self._builder.hold(value)

    def values(self, nodes: Sequence[ast.expr], first: Sequence[Value] = ()) -> list[Value]:
        """Several values, left to right: a later one's stores must not change an earlier one."""
        builder, done = self._builder, list(first)
        for node in nodes:
            with builder.collect() as statements:
                if isinstance(node, ast.Starred):
                    new = list(self._written_out(node.value, "`*`"))
                else:
                    new = [self.value(node)]
            if done and _writes(statements):
                done = [choices.held(builder, earlier, copy=False) for earlier in done]
            builder.statements.extend(statements)
            done += new
        return done

    def _written_out(self, node: ast.expr, what: str) -> Iterator[Value]:
        source = self.iterable(node)
        return iteration.written_out(self._builder, iteration.items_of(self._builder, source), what)

    def _comprehend(self, element: ast.expr, clauses: list[ast.comprehension]) -> Iterator[Value]:
        if not clauses:
            yield choices.held(self._builder, self._loaded(element), copy=False)
            return
        outer, names = self.copy, self._inner
        for k, item in enumerate(self._written_out(clauses[0].iter, "a comprehension")):
            self.copy, self._inner = (*outer, k), names | self._named(clauses[0].target, item)
            if all(map(self._passes, clauses[0].ifs)):
                yield from self._comprehend(element, clauses[1:])
        self.copy, self._inner = outer, names

    def _named(self, target: ast.expr, value: Value) -> dict[str, Value]:
        if isinstance(target, ast.Name):
            return {target.id: value}
        if not isinstance(target, ast.Tuple):
            raise self._builder.error("a comprehension assigns only names. Write a `for` loop.")
        parts = iteration.unpack(self._builder, value, len(target.elts))
        return {k: v for found in map(self._named, target.elts, parts) for k, v in found.items()}

    def _passes(self, test: ast.expr) -> bool:
        condition = self.condition(test)
        if not isinstance(condition, ir.Constant):
            raise self._builder.error(
                "the `if` of a comprehension must be known when compiling. Write a `for` loop."
            )
        return bool(condition.value)

    def _lower(self, node: ast.expr) -> Value:
        builder = self._builder
        if (dotted := self._parsed.outside_name(node)) in self._outside:
            return self._context.thaw(dotted, self._outside[dotted])
        match node:
            case ast.Constant(value=bool() | int() | float() | complex() as constant):
                return builder.literal(constant)
            case ast.Constant(value=str() as text):
                return Static("text", text)
            case ast.Constant(value=None):
                return NONE
            case ast.Constant(value=constant) if constant is ...:
                return Static("ellipsis")
            case ast.Name(id=name):
                return self._read(name)
            case ast.NamedExpr(target=target, value=value):
                builder.target = target.id
                found = choices.held(builder, self.value(value))
                self.bind(target, found)
                return found if isinstance(found, Number) else self._read(target.id)
            case ast.Tuple(elts=items) | ast.List(elts=items):
                return operators.checked_tuple(builder, tuple(self.values(items)))
            case ast.ListComp() | ast.GeneratorExp():
                made = self._comprehend(node.elt, node.generators)
                return operators.checked_tuple(builder, tuple(made))
            case ast.Slice(lower=start, upper=stop, step=step):
                ends = [
                    end or ast.copy_location(ast.Constant(None), node)
                    for end in (start, stop, step)
                ]
                return Group.of("slice", self.values(ends))
            case ast.JoinedStr(values=parts):
                return Group.of("string", self.values(parts))
            case ast.FormattedValue(value=value, conversion=conversion, format_spec=specification):
                found, letter = self.value(value), Static("text", chr(max(conversion, 0)))
                shown = Static("text", "") if specification is None else self.value(specification)
                return Group.of("format", (found, letter, shown))
            case ast.Attribute(value=base, attr=name):
                return subscripts.attribute(builder, self.value(base), name)
            case ast.Subscript(value=base, slice=index):
                return access.load(builder, subscripts.place(builder, *self.values([base, index])))
            case ast.BinOp():
                return self._chain(node)
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return operators.flag(builder.operation("invert", self.condition(operand)))
            case ast.UnaryOp(op=op, operand=operand):
                return operators.operate(builder, OPERATORS[type(op)], self.value(operand))
            case ast.Compare():
                return self._compare(self.value(node.left), node.ops, node.comparators)
            case ast.BoolOp(op=op, values=operands):
                result = self._loaded(operands[0])
                for operand in operands[1:]:
                    result = self._either(isinstance(op, ast.And), result, operand)
                return result
            case ast.IfExp(test=test, body=body, orelse=other):
                sides = lambda: self._loaded(body), lambda: self._loaded(other)
                return self._choose(node, self.condition(test), *sides)
            case ast.Call():
                return self._call(node)
        raise builder.error("this is not a number. Write x[()] for the element of a 0-d array.")

    def _read(self, name: str) -> Value:
        found = self._inner[name] if name in self._inner else self._scope.read(name)
        if found is None:
            raise self._builder.error(
                f"`{name}` is used before it is assigned. Give it a value above this line."
            )
        # A `:=` later in this very expression may change its variables.
        return choices.held(self._builder, found) if name in self._parsed.walruses else found

    def _chain(self, node: ast.BinOp) -> Value:
        """`a + b + c + ...` by a loop, so that a long sum does not count as nesting."""
        links = [node]
        while isinstance(links[-1].left, ast.BinOp):
            links.append(links[-1].left)
        result = self.value(links[-1].left)
        for link in reversed(links):
            result = self._shallow(self.operate(link.op, result, link.right))
        return result

    def operate(self, op: ast.AST, left: Value, right: ast.expr) -> Value:
        pair = self.values([right], [access.load(self._builder, left)])
        return operators.operate(self._builder, OPERATORS[type(op)], *pair)

    def _compare(self, left: Value, ops: list[ast.cmpop], rights: list[ast.expr]) -> Value:
        builder, op, left = self._builder, ops[0], access.load(self._builder, left)
        if len(ops) == 1 and isinstance(op, ast.In | ast.NotIn) and self._calls(rights[0], "range"):
            left, bounds = choices.held(builder, left, copy=False), self.iterable(rights[0])
            assert isinstance(bounds, Range)
            return self._flag(op, iteration.within(builder, bounds, left))
        a, b = self.values(rights[:1], [left])
        if len(ops) > 1:
            b = choices.held(builder, access.load(builder, b), copy=False)
        first: Value
        if isinstance(op, ast.In | ast.NotIn):
            first = self._flag(op, operators.contains(builder, b, a))
        elif isinstance(op, ast.Is | ast.IsNot):
            first = self._flag(op, operators.identical(builder, a, b))
        else:
            first = operators.operate(builder, OPERATORS[type(op)], a, b)
        if len(ops) == 1:
            return first
        first = access.number(builder, first)
        false = Number(ir.Constant(False, ir.BOOL), first.strength)
        with self.at(rights[1]):
            sides = lambda: self._compare(b, ops[1:], rights[1:]), lambda: false
            rest = ast.copy_location(ast.Tuple(rights[1:], ast.Load()), rights[1])
            return self._choose(rest, builder.cast(first), *sides)

    def _flag(self, op: ast.cmpop, test: ir.Expression) -> Number:
        negated = isinstance(op, ast.NotIn | ast.IsNot)
        return operators.flag(self._builder.operation("invert", test) if negated else test)

    def _either(self, both: bool, left: Value, right: ast.expr) -> Value:
        """`left and right`, or `left or right`, which is one of its operands."""
        builder = self._builder
        if isinstance(left, Number) and left.dtype == ir.BOOL:
            kept: Value = Number(ir.Constant(not both, ir.BOOL), left.strength)
        else:
            kept = left = choices.held(builder, left, copy=False)
        sides = (
            lambda: self._loaded(right),
            lambda: kept if both else choices.present(builder, kept),
        )
        test = access.truth(builder, left)
        return self._shallow(self._choose(right, test, *(sides if both else sides[::-1])))

    def condition(self, node: ast.expr) -> ir.Expression:
        """An expression of which only the truth matters, so that its parts need no common type."""
        builder = self._builder
        if not isinstance(node, ast.BoolOp):
            return builder.decided(access.truth(builder, self.value(node)))
        both = isinstance(node.op, ast.And)
        decided = Number(ir.Constant(not both, ir.BOOL))
        with self.at(node):
            result = self.condition(node.values[0])
            for operand in node.values[1:]:
                sides = (lambda o=operand: Number(self.condition(o)), lambda: decided)
                chosen = self._choose(operand, result, *(sides if both else sides[::-1]))
                result = access.number(builder, self._shallow(chosen)).node
        return result

    def _choose(
        self,
        node: ast.expr,
        condition: ir.Expression,
        then: Callable[[], Value],
        otherwise: Callable[[], Value],
    ) -> Value:
        """`node` holds both sides, either of which may assign names."""
        if isinstance(condition, ir.Constant) or not self._parsed.walruses:
            return choices.branch(self._builder, condition, then, otherwise)
        meeting, before = self.meeting(type(node).__name__, node), self._scope.current

        def side(evaluate: Callable[[], Value]) -> Value:
            self._scope.current = dict(before)
            found = evaluate()
            meeting.arrive()
            return found

        found = choices.branch(
            self._builder, condition, lambda: side(then), lambda: side(otherwise)
        )
        meeting.depart()
        return found

    def _calls(self, node: ast.expr, *names: str) -> bool:
        dotted = self._parsed.outside_name(node.func) if isinstance(node, ast.Call) else None
        return self._outside.get(dotted or "") in [("builtin", name) for name in names]

    def iterable(self, node: ast.expr) -> Range | Items:
        """The head of a `for` loop."""
        builder = self._builder
        if isinstance(node, ast.Starred):
            raise builder.error("this function takes no `*`. Write each argument out.")
        if not self._calls(node, "range", "enumerate", "zip", "reversed"):
            return iteration.items_of(builder, self.value(node))
        assert isinstance(node, ast.Call)
        named = {keyword.arg: keyword.value for keyword in node.keywords}
        if self._calls(node, "range") and not named:
            return iteration.range_of(builder, self.values(node.args))

        def items(inner: ast.expr) -> Items:
            with self.at(inner):
                return iteration.items_of(builder, self.iterable(inner))

        if self._calls(node, "zip") and named.keys() <= {"strict"}:
            strict = [self.condition(test) for test in named.values()]
            return iteration.zipped(builder, [items(arg) for arg in node.args], *strict)
        if self._calls(node, "reversed") and len(node.args) == 1 and not named:
            return iteration.backwards(builder, items(node.args[0]))
        starts = [*node.args[1:], *named.values()]
        counts = self._calls(node, "enumerate") and named.keys() <= {"start"}
        if counts and node.args and len(starts) < 2:
            return iteration.enumerated(builder, items(node.args[0]), *self.values(starts))
        raise builder.error("these arguments do not suit this function. Give it those of Python's.")

    def _call(self, node: ast.Call) -> Value:
        builder, callee = self._builder, node.func
        method = None
        outside = self._parsed.outside_name(callee) in self._outside
        if not outside and isinstance(callee, ast.Attribute) and callee.attr in library.METHODS:
            method, callee = callee.attr, callee.value
        arguments = [*node.args, *(keyword.value for keyword in node.keywords)]
        function, *given = self.values([callee, *arguments])
        count = len(given) - len(node.keywords)
        args, rest = given[:count], given[count:]
        named = {str(k.arg): value for k, value in zip(node.keywords, rest, strict=True)}
        if method is not None:
            owners = (each for each in choices.alternatives(function) if isinstance(each, tuple))
            if not any(method in kind_of(owner)[1] for owner in owners):
                return library.call_method(builder, method, [function, *args], named)
            function = subscripts.attribute(builder, function, method)  # a field holds a helper

        def call(function: Value) -> Value:
            if isinstance(function, Static) and function.kind == "helper":
                assert isinstance(function.value, int)
                key = (*self.key("call", node), function.value)
                return self._inline(function.value, key, args, named)
            if function == Static("builtin", "print") and self._context.log is not None:
                return printing.lower(builder, self._context.log, args, named)
            return library.call(builder, function, args, named)

        if isinstance(function, Either):
            args = [choices.held(builder, arg, copy=False) for arg in args]
        return choices.each(builder, function, call)


def _writes(statements: list[ir.Statement]) -> bool:
    return any(isinstance(n, ir.Store | ir.Atomic | ir.Barrier) for n in ir.walk(*statements))
