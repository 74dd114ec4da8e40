"""Parses one function, refuses syntax outside the language, and finds how its names are bound."""

from __future__ import annotations

import ast
import functools
from collections import Counter
from dataclasses import dataclass

from hetmem._errors import KernelError
from hetmem._kernel.frontend import limits, source
from hetmem._kernel.interrupts import raise_if_interrupt
from hetmem._kernel.ir import Line

_ALLOWED = (
    *(ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Expr, ast.Pass, ast.Return),
    *(ast.If, ast.For, ast.While, ast.Break, ast.Continue),
    *(ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.Call, ast.keyword),
    *(ast.Name, ast.Constant, ast.Attribute, ast.Subscript, ast.Tuple),
    *(ast.expr_context, ast.operator, ast.unaryop, ast.boolop, ast.cmpop),
)
_REFUSALS = {
    "Slice": "a slice names many elements. Loop over range(), and subscript one at a time.",
    "List Set Dict": "there are no lists, sets or dicts. Use a tuple, or hm.private(shape, dtype).",
    "ListComp SetComp DictComp GeneratorExp": "there are no comprehensions. Write a `for` loop.",
    "Lambda FunctionDef AsyncFunctionDef ClassDef": (
        "nothing can be defined in a kernel. Define a helper outside, with @hm.function."
    ),
    "Try TryStar Raise Assert": (
        "there are no exceptions or assertions. Test with `if`, and store a flag in an array."
    ),
    "Import ImportFrom": "a kernel cannot import. Move the import outside it.",
    "Global Nonlocal": "a kernel cannot change outside names. Store into an array argument.",
    "Yield YieldFrom Await": "a kernel cannot yield or await. Store results in an array argument.",
    "JoinedStr": "there are no strings. Store numbers in an array, and format them afterwards.",
    "NamedExpr": "there is no `:=`. Assign in a statement of its own.",
    "Starred": "there is no `*` unpacking. Write each item out.",
    "Match": "there is no `match`. Use `if` and `elif`.",
    "With": "there is no `with`. Open buffers and accessors outside, and pass them in.",
    "Delete": "there is no `del`. Leave it out.",
    "MatMult": "there is no `@`. Write the sum of products as a loop.",
    "Is IsNot": "there is no `is`. Use == or !=.",
    "In NotIn": "there is no `in`. Compare with == and join with `or`.",
}
_ADVICE = {name: advice for names, advice in _REFUSALS.items() for name in names.split()}


@dataclass(frozen=True, eq=False)
class Parsed:
    name: str
    file: str
    first_line: int
    lines: tuple[str, ...]
    shift: int
    """How many lines the parser saw before the first."""
    tree: ast.FunctionDef | ast.AsyncFunctionDef

    @property
    def body(self) -> list[ast.stmt]:
        return self.tree.body

    @functools.cached_property
    def parameters(self) -> tuple[str, ...]:
        return tuple(each.arg for each in (*self.tree.args.posonlyargs, *self.tree.args.args))

    @functools.cached_property
    def bindings(self) -> Counter[str]:
        """How many places bind each local name."""
        return Counter(self.parameters) + _names(self.body, ast.Store)

    @functools.cached_property
    def counters(self) -> frozenset[ast.For]:
        """The loops whose variable is theirs alone: never assigned in them, or read after them."""
        loops = [node for node in ast.walk(self.tree) if isinstance(node, ast.For)]
        pure: dict[ast.For, str] = {}
        unexplained = _names(self.body, ast.Load)
        updated = (node.target for node in ast.walk(self.tree) if isinstance(node, ast.AugAssign))
        unexplained.update(target.id for target in updated if isinstance(target, ast.Name))
        for loop in loops:
            if isinstance(loop.target, ast.Name):
                name = loop.target.id
                if not _names(loop.body, ast.Store)[name]:
                    pure[loop] = name
                    unexplained[name] -= _names(loop.body, ast.Load)[name]
        return frozenset(loop for loop, name in pure.items() if not unexplained[name])

    def line(self, node: ast.AST) -> Line:
        row = getattr(node, "lineno", self.tree.lineno) - 1 - self.shift
        return Line(self.file, self.first_line + row, self.lines[row].strip()[:200])

    def outside_name(self, node: ast.AST) -> str | None:
        """`np.pi` for that expression, unless `np` is a local name."""
        parts = []
        while isinstance(node, ast.Attribute):
            parts.append(node.attr)
            node = node.value
        if isinstance(node, ast.Name) and node.id not in self.bindings:
            return ".".join([node.id, *reversed(parts)])
        return None


def _names(body: list[ast.stmt], context: type[ast.expr_context]) -> Counter[str]:
    return Counter(
        node.id
        for statement in body
        for node in ast.walk(statement)
        if isinstance(node, ast.Name) and isinstance(node.ctx, context)
    )


@functools.lru_cache(maxsize=256)
def parse(name: str, file: str, first_line: int, text: str) -> Parsed:
    """The function in `text`, if all its syntax is in the language."""
    lines = tuple(text.split("\n"))

    def refusal(message: str, line: Line | None = None) -> KernelError:
        line = line or Line(file, first_line, lines[0].strip()[:200])
        return KernelError(f"in `{name}`: {message}\n  {line}")

    if len(text) > limits.SOURCE_CHARACTERS:
        raise refusal(
            f"the source has {len(text):,} characters, and the limit is "
            f"{limits.SOURCE_CHARACTERS:,}. Use loops, and pass tables as arrays."
        )
    module, shift = source.as_module(text)
    try:
        tree = ast.parse(module).body[0]
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise_if_interrupt(error)
        raise refusal(f"Python cannot parse this ({error}). Make it simpler.") from None
    tree = tree.body[0] if isinstance(tree, ast.If) else tree
    assert isinstance(tree, ast.FunctionDef | ast.AsyncFunctionDef)
    parsed = Parsed(name, file, first_line, lines, shift, tree)

    if isinstance(tree, ast.AsyncFunctionDef):
        raise refusal("a kernel is not async. Use `def`; a launch's event can be awaited.")
    if tree.args.vararg or tree.args.kwarg or tree.args.kwonlyargs:
        raise refusal("there is no `*` or `**` among parameters. Name each one.", parsed.line(tree))
    pending: list[tuple[ast.AST, ast.AST]] = [(node, node) for node in reversed(tree.body)]
    while pending:
        node, place = pending.pop()
        if (advice := _objection(node)) is not None:
            raise refusal(advice, parsed.line(place))
        inside = [
            child
            for child in ast.iter_child_nodes(node)
            if not (isinstance(node, ast.AnnAssign) and child is node.annotation)
        ]
        pending.extend((c, c if hasattr(c, "lineno") else place) for c in reversed(inside))
    return parsed


def _objection(node: ast.AST) -> str | None:
    kind = type(node).__name__
    if kind in _ADVICE:
        return _ADVICE[kind]
    if not isinstance(node, _ALLOWED):
        return f"Python's {kind} is not in the kernel language. Use assignments, `if` and loops."
    if isinstance(node, ast.For | ast.While) and node.orelse:
        return "a loop has no `else`. Set a flag before `break`, and test it after the loop."
    if isinstance(node, ast.keyword) and node.arg is None:
        return "there is no `**` unpacking. Write each argument out."
    return None
