"""Turns a pure function of integers into a formula, by running it once on traced integers.

A traced `Int` has a value, so ordinary code can branch on it. It also knows how it was computed
from the inputs, and every branch that it decides leaves a *guard* in its `Trace`. For any inputs
that pass the guards, the code would take the same branches, so its result is the same formula.
`Trace.compile` writes the guards and that formula as one Python function.

Traced code follows two rules. It puts no `Int` in anything that outlives the trace, such as a
cache. And it is right even if a dict or a set takes equal integers for different keys, since an
`Int` is hashed by its formula.
"""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple, cast

from hetmem._kernel.guards import ANY, Bounds, Guard, Guards, Sum, Terms, added

_LENGTHS = (0, (1 << 63) - 1)
_LONGEST_SHIFT = 64
_OPERATORS = {"&": operator.and_, "|": operator.or_, "^": operator.xor}


class Opaque(NamedTuple):
    """An input that is passed on and never looked at, such as a float."""

    source: str

    @property
    def real(self) -> Opaque:
        return Opaque(f"{self.source}.real")

    @property
    def imag(self) -> Opaque:
        return Opaque(f"{self.source}.imag")


class Applied:
    """A call that the formula makes each time that it is evaluated."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self.function, self.arguments = function, arguments


class Trace:
    """The inputs and the guards of one run. `parameters` are those of the compiled function."""

    def __init__(self, parameters: str) -> None:
        self._parameters = parameters
        self._guards = Guards()
        self._lengths: dict[int, int] = {}
        """By its value, the first length that had it."""
        self._conditions: list[tuple[int, str]] = []
        """Each with the number of variables that came before it."""
        self._objects: dict[str, object] = {"gcd": math.gcd}

    def read(self, source: str, value: int, bounds: Bounds = ANY) -> int:
        """An input. `source` is Python over the parameters, and is never the user's text.

        `bounds` are promised, not checked.
        """
        number = self._guards.variable(source, (), value, bounds)
        return cast(int, Int(self._guards, value, ((number, 1),), 0))

    def read_length(self, source: str, value: int) -> int:
        """An input in `range(2**63)`, taken to stay equal to any earlier length that it equals."""
        return self._tied(self.read(source, value, _LENGTHS), value)

    def read_scalar(self, source: str, value: int) -> int:
        """An input that is taken to stay equal to a length above 1, if it equals one now."""
        number = self.read(source, value)
        return self._tied(number, value) if value > 1 and value in self._lengths else number

    def _tied(self, number: int, value: int) -> int:
        first = self._lengths.setdefault(value, number)
        if first is not number:
            operator.index(first - number)
        return first

    def require(self, condition: str, **objects: object) -> None:
        """Add a guard in Python, which may name the parameters and `objects`.

        It is tested before any input that is read after it.
        """
        self._conditions.append((len(self._guards.variables), condition))
        self._objects |= objects

    def source(self, result: object) -> str:
        """The text of the function that `compile` gives."""
        writer = _Writer(self._guards, self._objects)
        steps = [(before - 0.5, condition) for before, condition in self._conditions]
        steps += [(guard.terms[-1][0], writer.guard(guard)) for guard in self._guards.needed()]
        # In this order, a divisor or a shift is tested before the variable that it goes into.
        steps.sort(key=operator.itemgetter(0))
        lines = [f"if not ({test}): return None" for _, test in steps]
        body = writer.define([*lines, f"return {writer.item(result)}"])
        return "\n    ".join([f"def formula({self._parameters}):", *body])

    def compile(self, result: object) -> Callable[..., Any]:
        """A function that gives `result` for other inputs, or None where a guard fails.

        `result` may nest tuples, lists and `Applied`. Any other object is a constant.
        """
        code = _compiled(self.source(result))
        names = dict(self._objects)
        exec(code, names)
        return cast(Callable[..., Any], names.pop("formula"))


@lru_cache(maxsize=512)
def _compiled(source: str) -> CodeType:
    """Kernels with like arguments often have one formula, and compiling costs more than tracing."""
    return compile(source, "<hetmem formula>", "exec")


class _Writer:
    """Spells a trace in Python. Until `define`, a variable is its number between backticks."""

    _PLACE = re.compile(r"`(\d+)`")
    _ATOM = re.compile(r"[\w.\[\]()`]+")

    def __init__(self, guards: Guards, objects: dict[str, object]) -> None:
        self._variables, self._objects = guards.variables, objects
        self._definitions: dict[int, str] = {}
        self._repeated: set[int] = set()

    def guard(self, guard: Guard) -> str:
        terms, low, high, excluded = guard
        if len(terms) == 1:
            subject = self._use(terms[0][0])
        elif low == high or low == -math.inf or high == math.inf:
            # With the negative terms on the other side, there is less to compute.
            left = self._sum(tuple(term for term in terms if term[1] > 0), 0)
            bound = int(high if low == -math.inf else low)
            right = self._sum(tuple((v, -factor) for v, factor in terms if factor < 0), bound)
            sign = "!=" if excluded else "==" if low == high else "<=" if bound == high else ">="
            return f"{left} {sign} {right}"
        else:
            subject = self._sum(terms, 0)
        if low == high:
            return f"{subject} {'!=' if excluded else '=='} {low}"
        return f"{low} <= " * (low > -math.inf) + subject + f" <= {high}" * (high < math.inf)

    def item(self, item: object) -> str:
        if isinstance(item, Int):
            return self._sum(item.terms, item.constant)
        if isinstance(item, Opaque):
            return item.source
        if isinstance(item, Applied):
            return f"{self.item(item.function)}({', '.join(map(self.item, item.arguments))})"
        if type(item) is list:
            return f"[{', '.join(map(self.item, item))}]"
        if isinstance(item, tuple) and (type(item) is tuple or _is_traced(item)):
            parts = ", ".join(map(self.item, item))
            if type(item) is tuple:
                return f"({parts}{',' * (len(item) == 1)})"
            return f"{self.item(type(item))}({parts})"
        if item is None or type(item) in (int, bool):
            return repr(item)
        self._objects[name := f"_c{len(self._objects)}"] = item
        return name

    def _sum(self, terms: Terms, constant: int) -> str:
        parts = []
        for number, factor in terms:
            variable = self._variables[number]
            if variable.low == variable.high:
                constant += factor * variable.value
            else:
                times = "" if factor == 1 else "-" if factor == -1 else f"{factor} * "
                parts.append(times + self._use(number))
        parts += [str(constant)] if constant or not parts else []
        parts.sort(key=lambda part: part[0] == "-")
        return " + ".join(parts).replace("+ -", "- ")

    def _use(self, number: int) -> str:
        if number in self._definitions:
            self._repeated.add(number)
        else:
            variable = self._variables[number]
            text = variable.source
            if variable.operands:
                a, b = (self._enclosed(self._sum(*operand)) for operand in variable.operands)
                text = f"gcd({a}, {b})" if text == "gcd" else f"{a} {text} {b}"
            self._definitions[number] = text
        return f"`{number}`"

    def _enclosed(self, text: str) -> str:
        return text if self._ATOM.fullmatch(text) else f"({text})"

    def define(self, lines: list[str]) -> list[str]:
        """Put a variable that is used once in its place, and assign others at their first use."""
        body: list[str] = []

        def spell(place: re.Match[str]) -> str:
            number = int(place[1])
            if (definition := self._definitions.pop(number, None)) is not None:
                definition = self._PLACE.sub(spell, definition)
                if number not in self._repeated:
                    return self._enclosed(definition)
                body.append(f"_v{number} = {definition}")
            return f"_v{number}"

        for line in lines:
            body.append(self._PLACE.sub(spell, line))
        return body


def _is_traced(item: object) -> bool:
    if isinstance(item, Int | Opaque | Applied):
        return True
    return isinstance(item, tuple | list) and any(map(_is_traced, item))


class Int:
    """A sum of variables times constants, with its value in this run. It stands in for an `int`."""

    __slots__ = ("constant", "guards", "terms", "value")
    __array_ufunc__ = None  # so that a NumPy scalar leaves the arithmetic to this class
    imag = 0

    def __init__(self, guards: Guards, value: int, terms: Terms, constant: int) -> None:
        self.guards = guards
        self.value = value
        self.terms = terms
        self.constant = constant

    def _itself(self) -> Int:
        return self

    real = property(_itself)
    __pos__ = __ceil__ = __floor__ = __round__ = __trunc__ = _itself

    def __add__(self, other: Any) -> Any:
        if type(other) is not int:
            if type(other) is Int:
                return self._plus(other, 1)
            if not hasattr(other, "__index__"):
                return float(self) + other
            other = operator.index(other)
        if not other:
            return self
        return Int(self.guards, self.value + other, self.terms, self.constant + other)

    def __sub__(self, other: Any) -> Any:
        return self._plus(other, -1) if type(other) is Int else self + -_plain(other)

    def _plus(self, other: Int, times: int) -> Any:
        value, terms = self.value + times * other.value, added(self.terms, other.terms, times)
        if not terms:
            return value
        return Int(self.guards, value, terms, self.constant + times * other.constant)

    def __mul__(self, other: Any) -> Any:
        if type(other) is not int:
            if type(other) is Int:
                return _multiply(self, other)
            if not hasattr(other, "__index__"):
                return float(self) * other if other and other == other else self.value * other
            other = operator.index(other)
        if other == 1 or not other:
            return self if other else 0
        terms = added((), self.terms, other)
        return Int(self.guards, self.value * other, terms, self.constant * other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __invert__(self) -> Any:
        return -1 - self

    def __rsub__(self, other: Any) -> Any:
        return self * -1 + other

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __floordiv__(self, other: Any) -> Any:
        return _divide(self, _plain(other))

    def __rfloordiv__(self, other: Any) -> Any:
        return _divide(_plain(other), self)

    def __mod__(self, other: Any) -> Any:
        return _remainder(self, _plain(other))

    def __rmod__(self, other: Any) -> Any:
        return _remainder(_plain(other), self)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __lshift__(self, other: Any) -> Any:
        return self * (1 << _plain(other))

    def __rshift__(self, other: Any) -> Any:
        return self // (1 << _plain(other))

    def __rlshift__(self, other: Any) -> Any:
        if 0 <= self <= _LONGEST_SHIFT:
            return other * _derive(1, "<<", self, 1 << self.value)
        return other << operator.index(self)

    def __rrshift__(self, other: Any) -> Any:
        return other // (1 << self)

    def _bitwise(self, name: str, other: Any) -> Any:
        other = _plain(other)
        return _derive(self, name, other, _OPERATORS[name](self.value, value_of(other)))

    def __and__(self, other: Any) -> Any:
        return self._bitwise("&", other)

    def __or__(self, other: Any) -> Any:
        return self._bitwise("|", other)

    def __xor__(self, other: Any) -> Any:
        return self._bitwise("^", other)

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __truediv__(self, other: Any) -> Any:
        return float(self) / float(other)

    def __rtruediv__(self, other: Any) -> Any:
        return other / float(self) if other or not self else 0.0

    def __float__(self) -> float:
        """A float is only ever an estimate: the formula holds within a factor of 3 of it."""
        low, high = self.guards.box(self.terms, self.constant)
        if not (low > 0 and high <= 3 * low) and not (high < 0 and 3 * high <= low):
            estimate(self)
        return float(self.value)

    def __index__(self) -> int:
        """The exact value, for which alone the formula then holds."""
        self.guards.limit(self.terms, self.value - self.constant, self.value - self.constant)
        return self.value

    __int__ = __index__

    def bit_length(self) -> int:
        return int.bit_length(estimate(self))

    def _at_most(self, other: Any, slack: int) -> bool:
        """Whether `self <= other + slack`, where `slack` is -1 for a strict comparison."""
        terms = self.terms
        if type(other) is Int:
            holds = self.value <= other.value + slack
            terms, bound = added(terms, other.terms, -1), other.constant + slack - self.constant
            if not terms:
                return holds
        else:
            if type(other) is not int:
                if abs(other := _plain(other)) == math.inf:
                    return bool(other > 0)
                other = math.ceil(other) if slack else math.floor(other)
            holds, bound = self.value <= other + slack, other + slack - self.constant
        if holds:
            self.guards.limit(terms, -math.inf, bound)
        else:
            self.guards.limit(terms, bound + 1, math.inf)
        return holds

    # NaN alone is not itself.

    def __le__(self, other: Any) -> bool:
        return (type(other) is Int or other == other) and self._at_most(other, 0)

    def __lt__(self, other: Any) -> bool:
        return (type(other) is Int or other == other) and self._at_most(other, -1)

    def __ge__(self, other: Any) -> bool:
        return (type(other) is Int or other == other) and not self._at_most(other, -1)

    def __gt__(self, other: Any) -> bool:
        return (type(other) is Int or other == other) and not self._at_most(other, 0)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, float):
            return other.is_integer() and not self - int(other)
        return hasattr(other, "__index__") and not self - other

    def __bool__(self) -> bool:
        if self.value:
            self.guards.exclude(self.terms, -self.constant)
            return True
        self.guards.limit(self.terms, -self.constant, -self.constant)
        return False

    def __hash__(self) -> int:
        return hash((self.terms, self.constant))

    def __repr__(self) -> str:
        """Messages show the value, and leave no guard."""
        return repr(self.value)

    def __format__(self, specification: str) -> str:
        return format(self.value, specification)


def _plain(number: Any) -> Any:
    """A bool or a NumPy integer as an int."""
    if type(number) is Int or not hasattr(number, "__index__"):
        return number
    return operator.index(number)


def _settled(number: Any) -> Any:
    """A plain int, if the guards so far allow only one value."""
    if type(number) is Int:
        low, high = number.guards.box(number.terms, number.constant)
        if low == high:
            return number.value
    return number


def _derive(a: Any, operation: str, b: Any, value: int) -> Any:
    """A new variable, for a result that is no sum of the old ones."""
    guards: Guards = (a if type(a) is Int else b).guards
    operands = tuple(Sum(n.terms, n.constant) if type(n) is Int else Sum((), n) for n in (a, b))
    if operation in ("*", "gcd"):
        operands = tuple(sorted(operands))
    number = guards.variable(operation, operands, value, ANY)
    variable = guards.variables[number]
    return value if variable.low == variable.high else Int(guards, value, ((number, 1),), 0)


def _multiply(a: Any, b: Any) -> Any:
    a, b = _settled(a), _settled(b)
    if type(a) is not Int or type(b) is not Int:
        return a * b
    # Multiplied out, so that `(rows - 1) * width + width` and `rows * width` are one formula.
    product = a * b.constant + (b - b.constant) * a.constant
    guards = a.guards
    for first, p in a.terms:
        for second, q in b.terms:
            x, y = (Int(guards, guards.variables[v].value, ((v, 1),), 0) for v in (first, second))
            product += _derive(x, "*", y, x.value * y.value) * (p * q)
    return product


def _small_quotient(a: Any, b: Any) -> int | None:
    """`a // b` for b > 0 as a constant, where that is evident or needs only simple guards."""
    quotient: int = value_of(a) // value_of(b)
    if type(b) is not Int:
        low, high = a.guards.box(a.terms, a.constant)
        return quotient if quotient * b <= low and high < quotient * b + b else None
    rest = a - b * quotient
    # Lengths are often within one of each other's multiples, as in `(i + 1) % n`.
    if -1 <= quotient <= 1 or type(rest) is not Int:
        return quotient if 0 <= rest < b else None
    return None


def _divide(a: Any, b: Any) -> Any:
    if not b:
        raise ZeroDivisionError("integer division by zero")
    if isinstance(a, float) or isinstance(b, float):
        return float(a) // float(b)
    a, b = _settled(a), _settled(b)
    if type(a) is not Int and type(b) is not Int:
        return a // b
    if b <= 0:
        a, b = -a, -b
    if type(b) is not Int and all(factor % b == 0 for _, factor in a.terms):
        terms = tuple([(number, factor // b) for number, factor in a.terms])
        return Int(a.guards, a.value // b, terms, a.constant // b)
    if (quotient := _small_quotient(a, b)) is not None:
        return quotient
    return _derive(a, "//", b, value_of(a) // value_of(b))


def _remainder(a: Any, b: Any) -> Any:
    if not b:
        raise ZeroDivisionError("integer modulo by zero")
    value = value_of(a) % value_of(b)
    if isinstance(value, float):
        return int(a) % b if type(a) is Int else a % int(b)
    a, b = _settled(a), _settled(b)
    if type(a) is not Int and type(b) is not Int:
        return value
    if b <= 0:
        return -(-a % -b)
    if type(b) is not Int and all(factor % b == 0 for _, factor in a.terms):
        return value
    if (quotient := _small_quotient(a, b)) is not None:
        return a - b * quotient
    return _derive(a, "%", b, value)


def value_of(number: Any) -> Any:
    """The value in this run, with no guard: for a message, or where a guard is left otherwise."""
    return number.value if isinstance(number, Int) else number


def estimate(number: Any) -> Any:
    """The value in this run. The formula then holds for its size class: its sign and bit length."""
    if not isinstance(number, Int):
        return number
    most = (1 << number.value.bit_length()) - 1
    least = (most + 1) // 2
    low, high = (least, most) if number.value >= 0 else (-most, -least)
    number.guards.limit(number.terms, low - number.constant, high - number.constant)
    return number.value


def gcd(*numbers: int) -> int:
    """`math.gcd`. If any of the numbers is a constant other than 0, so is the result."""
    traced: list[Any] = [number for number in numbers if isinstance(number, Int)]
    if not traced:
        return math.gcd(*numbers)
    common: Any = math.gcd(*(number for number in numbers if not isinstance(number, Int)))
    for number in traced:
        found = math.gcd(value_of(common), number.value)
        if type(common) is Int:
            common = _derive(common, "gcd", number, found)
        elif not common:
            common = abs(number)
        elif found == common:
            operator.index(number % common)
        else:
            common = operator.index(_derive(common, "gcd", number, found))
    return cast(int, common)


class Formula:
    """A function that is traced when no earlier trace of it holds, and is otherwise evaluated."""

    _MOST_TRACES = 16

    def __init__(self, parameters: str, traced: Callable[..., object]) -> None:
        """`traced(trace, *arguments)` reads its inputs through the trace. It never gives None."""
        self._parameters, self._traced = parameters, traced
        self.compiled: tuple[Callable[..., Any], ...] = ()

    def __call__(self, *arguments: Any) -> Any:
        for function in self.compiled:
            if (result := function(*arguments)) is not None:
                return result
        trace = Trace(self._parameters)
        function = trace.compile(self._traced(trace, *arguments))
        self.compiled = (function, *self.compiled[: self._MOST_TRACES - 1])
        return function(*arguments)
