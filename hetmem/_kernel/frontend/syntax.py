"""Parses one function, refuses syntax outside the language, and finds how its names are bound."""

from __future__ import annotations

import ast
import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from hetmem._errors import KernelError
from hetmem._kernel.frontend import limits, source
from hetmem._kernel.interrupts import raise_if_interrupt
from hetmem._kernel.ir import Line

_ALLOWED = (
    *(ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Expr, ast.Pass, ast.Return),
    *(ast.If, ast.For, ast.While, ast.Break, ast.Continue, ast.Assert),
    *(ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.Call, ast.keyword),
    *(ast.Name, ast.Constant, ast.Attribute, ast.Subscript, ast.Slice, ast.Tuple),
    *(ast.NamedExpr, ast.JoinedStr, ast.FormattedValue, ast.Starred, ast.comprehension),
    *(ast.expr_context, ast.operator, ast.unaryop, ast.boolop, ast.cmpop),
)
_REFUSALS = {
    "List Set Dict": "there are no lists, sets or dicts. Use a tuple, np.array or hm.private.",
    "ListComp SetComp DictComp GeneratorExp": (
        "a comprehension can only be used on the spot, as in np.array([...]) or sum(...). "
        "Write a `for` loop."
    ),
    "Lambda FunctionDef AsyncFunctionDef ClassDef": (
        "nothing can be defined in a kernel. Define a helper outside, with @hm.function."
    ),
    "Try TryStar Raise": (
        "there are no exceptions. Use `assert`, or test with `if` and store a flag in an array."
    ),
    "Import ImportFrom": "a kernel cannot import. Move the import outside it.",
    "Global Nonlocal": "a kernel cannot change outside names. Store into an array argument.",
    "Yield YieldFrom Await": "a kernel cannot yield or await. Store results in an array argument.",
    "Match": "there is no `match`. Use `if` and `elif`.",
    "With": "there is no `with`. Open buffers and accessors outside, and pass them in.",
    "Delete": "there is no `del`. Leave it out.",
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
        args = self.tree.args
        return tuple(each.arg for each in (*args.posonlyargs, *args.args, *args.kwonlyargs))

    @property
    def positional(self) -> int:
        """How many of the parameters can be given by position."""
        return len(self.parameters) - len(self.tree.args.kwonlyargs)

    @functools.cached_property
    def bindings(self) -> Counter[str]:
        """How many places bind each local name."""
        return Counter(self.parameters) + _names(self.body, ast.Store)

    @functools.cached_property
    def updates(self) -> Counter[str]:
        """How many of those places are augmented assignments."""
        targets = (node.target for node in ast.walk(self.tree) if isinstance(node, ast.AugAssign))
        return Counter(target.id for target in targets if isinstance(target, ast.Name))

    @functools.cached_property
    def counters(self) -> frozenset[tuple[ast.For, str]]:
        """Each loop's targets that are its alone: never assigned in it, or read after it."""
        nodes = list(ast.walk(self.tree))
        unexplained = _names(self.body, ast.Load) + self.updates
        pure = []
        for loop in (node for node in nodes if isinstance(node, ast.For)):
            stored, read = _names(loop.body, ast.Store), _names(loop.body, ast.Load)
            for name in _names([loop.target], ast.Store).keys() - stored.keys():
                pure.append((loop, name))
                unexplained[name] -= read[name]
        return frozenset((loop, name) for loop, name in pure if not unexplained[name])

    @functools.cached_property
    def walruses(self) -> frozenset[str]:
        """The names that `:=` assigns."""
        found = (node.target.id for node in ast.walk(self.tree) if isinstance(node, ast.NamedExpr))
        return frozenset(found)

    @functools.cached_property
    def subscripted(self) -> frozenset[str]:
        """The names whose items are stored to."""
        return frozenset(_stored_into(self.tree))

    @functools.cached_property
    def outside_names(self) -> tuple[str, ...]:
        """Each longest dotted name that starts with no local one."""
        names = set()
        pending: list[ast.AST] = list(self.body)
        while pending:
            node = pending.pop()
            if (dotted := self.outside_name(node)) is not None:
                names.add(dotted)
            elif isinstance(node, ast.AnnAssign):
                pending.extend(filter(None, (node.target, node.value)))
            else:
                pending.extend(ast.iter_child_nodes(node))
        return tuple(sorted(names))

    @staticmethod
    def read(node: ast.AST) -> set[str]:
        return set(_names([node], ast.Load))

    @staticmethod
    def updated(tree: ast.AST) -> set[str]:
        """The names whose arrays a statement may change in place."""
        targets = (node.target for node in ast.walk(tree) if isinstance(node, ast.AugAssign))
        return {*_stored_into(tree), *(t.id for t in targets if isinstance(t, ast.Name))}

    @staticmethod
    def assigned(node: ast.AST) -> list[str]:
        """The names that a statement or an expression may give a new value."""
        return list(dict.fromkeys([*_names([node], ast.Store), *_stored_into(node)]))

    def line(self, node: ast.AST) -> Line:
        row = getattr(node, "lineno", self.tree.lineno) - 1 - self.shift
        return Line(self.file, self.first_line + row, self.lines[row].strip()[:200])

    def first_use(self, dotted: str) -> Line:
        uses = (node for node in ast.walk(self.tree) if self.outside_name(node) == dotted)
        return min(map(self.line, uses), default=self.line(self.tree))

    def outside_name(self, node: ast.AST) -> str | None:
        """`np.pi` for that expression, unless `np` is a local name."""
        parts = []
        while isinstance(node, ast.Attribute):
            parts.append(node.attr)
            node = node.value
        if isinstance(node, ast.Name) and node.id not in self.bindings:
            return ".".join([node.id, *reversed(parts)])
        return None


def _stored_into(tree: ast.AST) -> list[str]:
    return [
        node.value.id
        for node in ast.walk(tree)
        if isinstance(node, ast.Subscript)
        and isinstance(node.ctx, ast.Store)
        and isinstance(node.value, ast.Name)
    ]


def _names(body: Sequence[ast.AST], context: type[ast.expr_context]) -> Counter[str]:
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
    if tree.args.vararg or tree.args.kwarg:
        raise refusal("there is no `*args` or `**kwargs`. Name each parameter.", parsed.line(tree))
    pending: list[tuple[ast.AST, ast.AST]] = [(node, node) for node in reversed(tree.body)]
    lists: set[ast.AST] = set()
    while pending:
        node, place = pending.pop()
        if node not in lists and (advice := _objection(node)) is not None:
            raise refusal(advice, parsed.line(place))
        lists.update(_lists_read_by(node))
        inside = [
            child
            for child in ast.iter_child_nodes(node)
            if not (isinstance(node, ast.AnnAssign) and child is node.annotation)
        ]
        pending.extend((c, c if hasattr(c, "lineno") else place) for c in reversed(inside))
    return parsed


def _lists_read_by(node: ast.AST) -> list[ast.AST]:
    """The lists that are used on the spot, and so may as well be tuples."""
    parts: list[ast.expr] = []
    if isinstance(node, ast.For):
        parts = [node.iter]
    elif isinstance(node, ast.Compare) and isinstance(node.ops[-1], ast.In | ast.NotIn):
        parts = node.comparators[-1:]
    elif isinstance(node, ast.Call | ast.List):
        parts = node.args if isinstance(node, ast.Call) else node.elts
    elif isinstance(node, ast.Assign) and all(
        isinstance(target, ast.Subscript | ast.Tuple) for target in node.targets
    ):
        parts = [node.value]
    elif isinstance(node, ast.ListComp | ast.GeneratorExp):
        parts = [node.elt, *(clause.iter for clause in node.generators)]
    # A generator is run to its end at once, which only these functions are sure to do.
    eager = isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("sum", "min", "max")
    kinds = (ast.List, ast.ListComp, *(ast.GeneratorExp,) * eager)
    return [part for part in parts if isinstance(part, kinds)]


def _objection(node: ast.AST) -> str | None:
    kind = type(node).__name__
    if kind in _ADVICE:
        return _ADVICE[kind]
    if not isinstance(node, _ALLOWED):
        return f"Python's {kind} is not in the kernel language. Use assignments, `if` and loops."
    if isinstance(node, ast.Starred) and isinstance(node.ctx, ast.Store):
        return "a name with `*` would be a list. Take a slice, as in `rest = v[1:]`."
    if isinstance(node, ast.keyword) and node.arg is None:
        return "there is no `**` unpacking. Write each argument out."
    return None
