"""The variables of one trace, the guards on them, and which of the guards imply the rest."""

from __future__ import annotations

from functools import lru_cache
from math import gcd, inf
from typing import Any, NamedTuple

Terms = tuple[tuple[int, int], ...]
"""Pairs of a variable's number and its coefficient, by ascending number, with no zeros."""
Bounds = tuple[Any, Any]
"""The least and the greatest value: ints, or infinite floats."""

ANY: Bounds = (-inf, inf)

# A bound beyond `_HUGE` is there against overflow. Keeping the inputs below the first of
# `_CEILINGS` that holds them implies most such bounds, and Python compares small ints fastest.
_HUGE = 1 << 56
_CEILINGS = ((1 << 30) - 1, (1 << 48) - 1, (1 << 64) - 1)


class Sum(NamedTuple):
    terms: Terms
    constant: int


class Guard(NamedTuple):
    """`low <= terms <= high`; or if `excluded`, `terms != low`."""

    terms: Terms
    low: float
    high: float
    excluded: bool = False


class Variable:
    """An input, with its source; or an operator, with two operands over earlier variables."""

    __slots__ = ("given", "high", "low", "operands", "source", "value")

    def __init__(self, source: str, operands: tuple[Sum, ...], value: int, given: Bounds) -> None:
        self.source, self.operands, self.value = source, operands, value
        self.given = given
        """What holds without a guard of its own, once those of earlier variables pass."""
        self.low, self.high = given


@lru_cache(maxsize=4096)
def added(a: Terms, b: Terms, times: int) -> Terms:
    """`a + times * b`."""
    sums = dict(a)
    for number, factor in b:
        sums[number] = sums.get(number, 0) + times * factor
    return tuple(sorted(term for term in sums.items() if term[1]))


@lru_cache(maxsize=4096)
def _simplest(terms: Terms) -> tuple[Terms, int]:
    """The simplest multiple of a sum, so that guards on it meet; and the factor."""
    scale = gcd(*(factor for _, factor in terms)) * (1 if terms[0][1] > 0 else -1)
    return tuple((number, factor // scale) for number, factor in terms), scale


class Guards:
    """Bounds on variables and on sums of them. All hold for the values of the traced run.

    A guard is only ever dropped for others whose last variable is no later than its own. So a
    formula that tests them in that order may rely on each, dropped or not, from there on.
    """

    def __init__(self) -> None:
        self.variables: list[Variable] = []
        self._numbers: dict[tuple[str, tuple[Sum, ...]], int] = {}
        self._sums: dict[Terms, Bounds] = {}
        self._excluded: set[tuple[Terms, int]] = set()

    def variable(self, source: str, operands: tuple[Sum, ...], value: int, given: Bounds) -> int:
        """The number of a variable, which is made if it is new."""
        number = self._numbers.setdefault((source, operands), len(self.variables))
        if number == len(self.variables):
            self.variables.append(Variable(source, operands, value, given))
        if operands:
            self._infer(self.variables[number])
        return number

    def box(self, terms: Terms, constant: int = 0) -> Bounds:
        """The bounds of a sum that follow from those of its variables."""
        low: Any = constant
        high: Any = constant
        for number, factor in terms:
            variable = self.variables[number]
            least, most = variable.low, variable.high
            if factor < 0:
                least, most = most, least
            # Arithmetic between an infinity and an enormous int would overflow.
            low = -inf if type(least) is float or type(low) is float else low + factor * least
            high = inf if type(most) is float or type(high) is float else high + factor * most
        return low, high

    def limit(self, terms: Terms, low: Any, high: Any) -> None:
        """Guard that `low <= terms <= high`."""
        if len(terms) > 1 or terms[0][1] != 1:
            terms, scale = _simplest(terms)
            if scale != 1:
                if scale < 0:
                    low, high = high, low
                low = -inf if type(low) is float else -(-low // scale)
                high = inf if type(high) is float else high // scale
            if len(terms) > 1:
                least, most = self._sums.get(terms, ANY)
                if low > least or high < most:
                    self._sums[terms] = max(low, least), min(high, most)
                return
        variable = self.variables[terms[0][0]]
        if low > variable.low or high < variable.high:
            variable.low, variable.high = max(low, variable.low), min(high, variable.high)
            if variable.source == "//":
                self._limit_dividend(variable)

    def _limit_dividend(self, quotient: Variable) -> None:
        """A bound on `n // 256` is better tested on `n`."""
        (terms, constant), (varying, divisor) = quotient.operands
        if len(terms) == 1 and not varying:
            low, high = quotient.low, quotient.high
            low = low if type(low) is float else low * divisor - constant
            high = high if type(high) is float else high * divisor + divisor - 1 - constant
            self.limit(terms, low, high)

    def exclude(self, terms: Terms, value: int) -> None:
        """Guard that `terms != value`."""
        terms, scale = _simplest(terms)
        if value % scale == 0:
            self._excluded.add((terms, value // scale))

    def needed(self) -> list[Guard]:
        """Guards that imply all those made. For one last variable, its own bounds come first."""
        excluded = self._trim_edges()
        self._infer_all()
        if self._avoid_huge_bounds():
            self._infer_all()
        guards = [
            _beyond(((number, 1),), (variable.low, variable.high), variable.given)
            for number, variable in enumerate(self.variables)
        ]
        sums = [_beyond(terms, bounds, self.box(terms)) for terms, bounds in self._sums.items()]
        sums = [guard for guard in sums if guard[1:3] != ANY]
        for at, guard in enumerate(sums):
            for other in sums:
                if other is not guard and other.terms[-1][0] == guard.terms[-1][0]:
                    sums[at] = guard = self._despite(guard, other)
        for terms, value in excluded:
            low, high = self._bounds(terms)
            sums += [Guard(terms, value, value, True)] if low <= value <= high else []
        return [guard for guard in guards + sums if guard[1:3] != ANY]

    def _bounds(self, terms: Terms) -> Bounds:
        (low, high), (least, most) = self.box(terms), self._sums.get(terms, ANY)
        return max(low, least), min(high, most)

    def _trim_edges(self) -> list[tuple[Terms, int]]:
        """Make `n >= 0 and n != 0` into `n >= 1`. Gives all the exclusions, in order."""
        excluded = sorted(self._excluded)
        for terms, value in (*excluded, *reversed(excluded)):
            low, high = self._bounds(terms)
            if value == low:
                self.limit(terms, value + 1, inf)
            elif value == high:
                self.limit(terms, -inf, value - 1)
        return excluded

    def _avoid_huge_bounds(self) -> bool:
        pending = [
            number
            for number, variable in enumerate(self.variables)
            if _is_huge((variable.low, variable.high), variable.given)
        ]
        for terms, bounds in self._sums.items():
            if _is_huge(bounds, self.box(terms)):
                pending += [number for number, _ in terms]
        seen = set()
        while pending:
            if (number := pending.pop()) not in seen:
                seen.add(number)
                variable = self.variables[number]
                pending += [part for terms, _ in variable.operands for part, _ in terms]
                if not variable.operands:
                    most = next((most for most in _CEILINGS if abs(variable.value) <= most), inf)
                    self.limit(((number, 1),), -most, most)
        return bool(seen)

    def _despite(self, guard: Guard, other: Guard) -> Guard:
        """What is left of a guard, if another on the same last variable holds."""
        sign = 1 if (guard.terms[-1][1] > 0) == (other.terms[-1][1] > 0) else -1
        low, high = self.box(added(guard.terms, other.terms, -sign))
        least, most = (other.low, other.high) if sign > 0 else (-other.high, -other.low)
        low = -inf if type(low) is float or type(least) is float else low + least
        high = inf if type(high) is float or type(most) is float else high + most
        return _beyond(guard.terms, guard[1:3], (low, high))

    def _infer_all(self) -> None:
        for variable in self.variables:
            if variable.operands:
                self._infer(variable)

    def _infer(self, variable: Variable) -> None:
        a, b = (self.box(*operand) for operand in variable.operands)
        if a[0] == a[1] and b[0] == b[1]:
            low = high = variable.value
        else:
            low, high = _result_bounds(variable.source, a, b)
        variable.given = low, high
        variable.low, variable.high = max(low, variable.low), min(high, variable.high)


def _beyond(terms: Terms, wanted: Bounds, known: Bounds) -> Guard:
    """The sides of `wanted` that `known` does not imply."""
    low, high = wanted
    if low == high and (low > known[0] or high < known[1]):
        return Guard(terms, low, high)
    return Guard(terms, low if low > known[0] else -inf, high if high < known[1] else inf)


def _is_huge(wanted: Bounds, known: Bounds) -> bool:
    return bool(known[0] < wanted[0] <= -_HUGE or _HUGE <= wanted[1] < known[1])


def _result_bounds(operation: str, a: Bounds, b: Bounds) -> Bounds:
    """A divisor is above 0 and a shift is short, by guards that `b` may not show."""
    match operation:
        case "*" if not any(type(end) is float for end in (*a, *b)):
            products = [x * y for x in a for y in b]
            return min(products), max(products)
        case "*" if a[0] >= 0 and b[0] >= 0:
            return a[0] * b[0], inf
        case "//":
            least, most = max(b[0], 1), b[1]
            ends = [_quotient(end, divisor) for end in a for divisor in (least, most)]
            return min(ends), max(ends)
        case "%":
            return 0, b[1] - 1
        case "<<":
            return 1 << b[0], 1 << b[1]
        case "&" if a[0] >= 0 or b[0] >= 0:
            return 0, min(high for low, high in (a, b) if low >= 0)
        case "gcd":
            return 0, max(-a[0], a[1], -b[0], b[1])
    return ANY


def _quotient(a: Any, b: Any) -> Any:
    return a if type(a) is float else -(a < 0) if type(b) is float else a // b
