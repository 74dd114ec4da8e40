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
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, cast

Terms = tuple[tuple[str, int], ...]
"""Pairs of a variable and its coefficient, sorted, with no zeros."""
Bounds = tuple[float, float]

_ANY: Bounds = (-math.inf, math.inf)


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
        self._variables: dict[str, str] = {}
        """By the source that computes it, each variable's name, in order of definition."""
        self._given: dict[str, Bounds] = {}
        """What is true of a variable whatever the inputs."""
        self._bounds: dict[Terms, Bounds] = {}
        self._excluded: dict[tuple[Terms, int], None] = {}
        self._steps: list[tuple[str, str]] = []
        self._conditions: list[str] = []
        self._alike: dict[int, int] = {}
        self._objects: dict[str, object] = {}

    def read(self, source: str, value: int, bounds: Bounds = _ANY) -> int:
        """An input. `source` is Python over the parameters, and is never the user's text."""
        name = self._variables.get(source)
        if name is None:
            name = self._variables[source] = f"v{len(self._variables)}"
            self._given[name] = bounds
        return cast(int, Int(self, value, ((name, 1),), 0))

    def read_length(self, source: str, value: int) -> int:
        """An input that is taken to stay equal to any earlier length that it equals now."""
        number = self.read(source, value, (0, math.inf))
        first = self._alike.setdefault(value, number)
        assert first == number  # which leaves the guard
        return first

    def read_scalar(self, source: str, value: int) -> int:
        """An input that is taken to stay equal to a length above 1, if it equals one now."""
        known = value > 1 and value in self._alike
        return self.read_length(source, value) if known else self.read(source, value)

    def require(self, condition: str, **objects: object) -> None:
        """Add a guard in Python, which may name the parameters and `objects`."""
        self._conditions.append(condition)
        self._objects |= objects

    def bounds(self, terms: Terms) -> Bounds:
        """What the guards so far say of a sum."""
        low, high = self._box(terms)
        least, most = self._bounds.get(terms, _ANY)
        return max(low, least), min(high, most)

    def _box(self, terms: Terms, guarded: bool = True) -> Bounds:
        low: float = 0
        high: float = 0
        for name, factor in terms:
            least, most = self._given[name]
            if guarded:
                first, last = self._bounds.get(((name, 1),), _ANY)
                least, most = max(least, first), min(most, last)
            if factor < 0:
                least, most = most, least
            low = (
                -math.inf
                if -math.inf in (low, least) or least == math.inf
                else low + factor * least
            )
            high = (
                math.inf if math.inf in (high, most) or most == -math.inf else high + factor * most
            )
        return low, high

    def limit(self, number: Int, low: float, high: float) -> None:
        """Guard that `low <= number <= high`, which is so now."""
        terms, scale = _normal(number.terms)
        if scale < 0:
            low, high = high, low
        low = -math.inf if abs(low) == math.inf else -((number.constant - low) // scale)
        high = math.inf if abs(high) == math.inf else (high - number.constant) // scale
        least, most = self._bounds.get(terms, _ANY)
        self._bounds[terms] = max(low, least), min(high, most)

    def exclude_zero(self, number: Int) -> None:
        """Guard that a number is not 0, which it is not now."""
        terms, scale = _normal(number.terms)
        if number.constant % scale == 0:
            self._excluded[terms, -number.constant // scale] = None

    def compile(self, result: object) -> Callable[..., Any]:
        """A function that gives `result` for other inputs, or None where a guard fails.

        `result` may nest tuples, lists and `Applied`. Any other object is a constant.
        """
        guards = []
        for terms, (low, high) in self._bounds.items():
            least, most = self._box(terms, guarded=len(terms) > 1)
            if low == high and least != most:
                guards.append(f"{_spell(terms, 0)} == {low}")
            elif low > least or high < most:
                sides = f"{low} <= " * (low > least), f" <= {high}" * (high < most)
                guards.append(_spell(terms, 0).join(sides))
        for terms, value in self._excluded:
            low, high = self.bounds(terms)
            guards += [f"{_spell(terms, 0)} != {value}"] if low <= value <= high else []
        test = " and ".join(guards + self._conditions) or "True"
        value_source = self._source(result)
        lines: list[str] = []
        needed = set(_words(f"{test} {value_source}"))
        for source, name in reversed(self._variables.items()):
            if name in needed:
                needed.update(_words(source))
                lines.append(f"{name} = {source}")
        # A divisor that the guards would refuse may be 0, and the guards come last.
        body = "\n        ".join([*reversed(lines), f"if not ({test}): return None"])
        text = (
            f"def formula({self._parameters}):\n    try:\n        {body}\n"
            f"    except ZeroDivisionError as error:\n"
            f"        if error.__traceback__.tb_next: raise\n        return None\n"
            f"    return {value_source}"
        )
        names = dict(self._objects)
        exec(compile(text, "<hetmem formula>", "exec"), names)
        return cast(Callable[..., Any], names.pop("formula"))

    def _source(self, item: object) -> str:
        if isinstance(item, Int):
            low, high = item.bounds()
            return str(low) if low == high else _spell(item.terms, item.constant)
        if isinstance(item, Opaque):
            return item.source
        if isinstance(item, Applied):
            return f"{self._source(item.function)}({', '.join(map(self._source, item.arguments))})"
        if type(item) is list:
            return f"[{', '.join(map(self._source, item))}]"
        if isinstance(item, tuple) and (type(item) is tuple or _is_traced(item)):
            parts = "".join(f"{self._source(part)}, " for part in item)
            return f"({parts})" if type(item) is tuple else f"{self._source(type(item))}({parts})"
        if item is None or type(item) in (int, bool):
            return repr(item)
        self._objects[name := f"c{len(self._objects)}"] = item
        return name


def _is_traced(item: object) -> bool:
    if isinstance(item, Int | Opaque | Applied):
        return True
    return isinstance(item, tuple | list) and any(map(_is_traced, item))


def _words(source: str) -> Iterable[str]:
    return "".join(c if c.isalnum() else " " for c in source).split()


def _normal(terms: Terms) -> tuple[Terms, int]:
    """The simplest multiple of a sum, so that guards on it meet; and the factor."""
    scale = math.gcd(*(factor for _, factor in terms)) * (1 if terms[0][1] > 0 else -1)
    return terms if scale == 1 else tuple((name, f // scale) for name, f in terms), scale


def _spell(terms: Terms, constant: int) -> str:
    parts = [name if f == 1 else f"-{name}" if f == -1 else f"{f} * {name}" for name, f in terms]
    return " + ".join(parts + [str(constant)] * bool(constant)).replace("+ -", "- ")


class Int:
    """A sum of variables times constants, with its value in this run. It stands in for an `int`."""

    __slots__ = ("constant", "terms", "trace", "value")

    def __init__(self, trace: Trace, value: int, terms: Terms, constant: int) -> None:
        self.trace, self.value, self.terms, self.constant = trace, value, terms, constant

    def bounds(self) -> Bounds:
        terms, scale = _normal(self.terms)
        ends = (
            end * (1 if scale > 0 else -1) if abs(end) == math.inf else end * scale + self.constant
            for end in self.trace.bounds(terms)
        )
        low, high = sorted(ends)
        return low, high

    def __add__(self, other: Any) -> Any:
        if isinstance(other, float):
            return estimate(self) + other
        if not isinstance(other, Int):
            return Int(self.trace, self.value + other, self.terms, self.constant + other)
        sums = dict(self.terms)
        for name, factor in other.terms:
            sums[name] = sums.get(name, 0) + factor
        terms = tuple(sorted(term for term in sums.items() if term[1]))
        value, constant = self.value + other.value, self.constant + other.constant
        return Int(self.trace, value, terms, constant) if terms else value

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, float):
            return estimate(self) * other
        if isinstance(other, Int):
            first, second = sorted((self, other), key=repr)
            return _derive(first, "*", second, self.value * other.value, _product(self, other))
        terms = tuple((name, factor * other) for name, factor in self.terms)
        return Int(self.trace, self.value * other, terms, self.constant * other) if other else 0

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __floordiv__(self, other: Any) -> Any:
        return _divide(self, other)

    def __rfloordiv__(self, other: Any) -> Any:
        return _divide(other, self)

    def __mod__(self, other: Any) -> Any:
        return _remainder(self, other)

    def __rmod__(self, other: Any) -> Any:
        return _remainder(other, self)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __lshift__(self, other: Any) -> Any:
        return self * (1 << operator.index(other))

    def __rshift__(self, other: Any) -> Any:
        return self // (1 << operator.index(other))

    def __rlshift__(self, other: Any) -> Any:
        return other << operator.index(self)

    def __and__(self, other: Any) -> Any:
        return _derive(self, "&", other, self.value & value_of(other), _ANY)

    __rand__ = __and__

    def __truediv__(self, other: Any) -> Any:
        return estimate(self) / estimate(other)

    def __rtruediv__(self, other: Any) -> Any:
        return other / estimate(self)

    def __float__(self) -> float:
        """A float is only ever an estimate."""
        return float(estimate(self))

    def __index__(self) -> int:
        """The exact value, for which alone the formula then holds."""
        self.trace.limit(self, self.value, self.value)
        return self.value

    __int__ = __index__

    def bit_length(self) -> int:
        return estimate(self).bit_length()

    def __le__(self, other: Any) -> bool:
        difference = self - other if not isinstance(other, float) else estimate(self) - other
        if not isinstance(difference, Int):
            return bool(difference <= 0)
        holds = difference.value <= 0
        self.trace.limit(difference, *((-math.inf, 0) if holds else (1, math.inf)))
        return holds

    def __lt__(self, other: Any) -> bool:
        return self + 1 <= other

    def __ge__(self, other: Any) -> bool:
        return not self < other

    def __gt__(self, other: Any) -> bool:
        return not self <= other

    def __eq__(self, other: object) -> bool:
        return isinstance(other, int | Int) and not self - other

    def __bool__(self) -> bool:
        if self.value:
            self.trace.exclude_zero(self)
        else:
            self.trace.limit(self, 0, 0)
        return bool(self.value)

    def __hash__(self) -> int:
        return hash((self.terms, self.constant))

    def __repr__(self) -> str:
        return f"({_spell(self.terms, self.constant)})"

    def __format__(self, specification: str) -> str:
        """Messages show the value."""
        return format(self.value, specification)


def _bounds(number: Any) -> Bounds:
    return number.bounds() if isinstance(number, Int) else (number, number)


def _derive(a: Any, operation: str, b: Any, value: int, bounds: Bounds) -> int:
    """A new variable. `bounds` may rely on the guards so far, which are never relaxed."""
    if bounds[0] == bounds[1]:
        return value
    trace: Trace = (a if isinstance(a, Int) else b).trace
    return trace.read(f"{a!r} {operation} {b!r}", value, bounds)


def _product(a: Int, b: Int) -> Bounds:
    (p, q), (r, s) = a.bounds(), b.bounds()
    if math.inf in map(abs, (p, q, r, s)):
        return (p * r, math.inf) if p >= 0 and r >= 0 else _ANY
    return min(p * r, p * s, q * r, q * s), max(p * r, p * s, q * r, q * s)


def _divide(a: Any, b: Any) -> Any:
    if not isinstance(b, Int):
        if all(factor % b == 0 for _, factor in a.terms):
            terms = tuple((name, factor // b) for name, factor in a.terms)
            return Int(a.trace, a.value // b, terms, a.constant // b)
        if b > 0:
            low, high = (end if abs(end) == math.inf else end // b for end in a.bounds())
            return _derive(a, "//", b, a.value // b, (low, high))
    elif b and (ratio := _ratio(a, b)) is not None:
        return ratio
    low, high = _bounds(a)
    known = (min(low, 0), max(high, 0)) if _bounds(b)[0] > 0 else _ANY
    return _derive(a, "//", b, value_of(a) // value_of(b), known)


def _remainder(a: Any, b: Any) -> Any:
    if not isinstance(b, Int):
        if all(factor % b == 0 for _, factor in a.terms):
            return a.constant % b
    elif b and _ratio(a, b) is not None:
        return 0
    low, high = _bounds(b)
    return _derive(a, "%", b, value_of(a) % value_of(b), (0, high - 1) if low > 0 else _ANY)


def _ratio(a: Any, b: Int) -> int | None:
    """The constant that `a` is of `b`, if the formulas show one."""
    ratio = value_of(a) // b.value
    rest = a - b * ratio
    return ratio if not isinstance(rest, Int) and rest == 0 else None


def value_of(number: Any) -> Any:
    """The value in this run, with no guard: for a message, or where a guard is left otherwise."""
    return number.value if isinstance(number, Int) else number


def estimate(number: Any) -> Any:
    """The value in this run. The formula then holds for its size class: its sign and bit length."""
    if not isinstance(number, Int):
        return number
    most = (1 << number.value.bit_length()) - 1
    least = (most + 1) // 2
    number.trace.limit(number, *((least, most) if number.value >= 0 else (-most, -least)))
    return number.value


def gcd(*numbers: int) -> int:
    """`math.gcd`, with guards only on divisibility if any of the numbers is a constant."""
    common = math.gcd(*(number for number in numbers if not isinstance(number, Int)))
    traced = [number for number in numbers if isinstance(number, Int)]
    if not common:
        return abs(traced[0]) if len(traced) == 1 else math.gcd(*traced)
    for number in traced:
        found = math.gcd(common, number.value)
        # The number is a multiple of `found`, and of no greater divisor of `common`.
        assert not number % found
        for prime in range(2, common // found + 1):
            assert common // found % prime or number % (found * prime)
        common = found
    return common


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
