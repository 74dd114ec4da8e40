"""What each integer operation does to forms, and to their bounds."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from hetmem._kernel import ir
from hetmem._kernel.analysis.affine import ZERO, Facts, Form, Interval, Reach, Symbol, hull
from hetmem._kernel.ir import LIMITS

SCATTERED = 1e9
"""The pace of a value that has nothing to do with its neighbour's."""


def within(inner: Interval, outer: Interval) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


class Integers:
    """The symbols of one survey. A result that is no sum of them becomes a new one."""

    def __init__(self, lengths: Sequence[int]) -> None:
        self.symbols: list[Symbol] = []
        self.index = ZERO
        """The first part of the work-item's index, times the survey's rate."""
        self.clamped: list[Form] = []
        """The values that were clamped or wrapped, and do not follow `index`."""
        self._lengths = lengths

    def new(self, symbol: Symbol) -> Form:
        self.symbols.append(symbol)
        return Form(((len(self.symbols) - 1, 1),))

    def between(self, bounds: Interval, pace: float = 0.0, reach: Reach | None = None) -> Form:
        if bounds[0] == bounds[1] and reach is None:
            return Form((), bounds[0])
        return self.new(Symbol(bounds, min(pace, SCATTERED), reach=reach))

    def fit(self, facts: Facts, form: Form, dtype: ir.DType) -> Form:
        """The value in this dtype. If it may wrap, nothing is known of it."""
        if within(facts.bounds(form), LIMITS[dtype]):
            return form
        return self.between(LIMITS[dtype], facts.pace(form))

    def either(self, a: Form, a_facts: Facts, b: Form, b_facts: Facts) -> Form:
        """A value that is `a` on one path and `b` on another."""
        if a == b:
            return a
        bounds = hull(a_facts.bounds(a), b_facts.bounds(b))
        reaches = a_facts.reach(a, self.index), b_facts.reach(b, self.index)
        pace = max(a_facts.pace(a), b_facts.pace(b))
        if not (reaches[0].follows or reaches[1].follows):
            self.clamped += (a, b)
            return self.between(bounds, pace)
        # A wrap that is written as a condition shows only modulo the array's length.
        moduli = {reach.modulus for reach in reaches} - {0}
        best = None
        for modulus in moduli or self._moduli():
            if any(other != modulus for other in moduli):
                break
            x, y = (reach.wrapped(modulus) if modulus else reach for reach in reaches)
            low, high = hull(x[:2], y[:2])
            if best is None or 2 * (high - low) < best.high - best.low:
                best = Reach(low, high, modulus, True)
            if best.low == best.high:
                break
        return self.between(bounds, pace, best)

    def _moduli(self) -> Iterator[int]:
        """The lengths are compared only when they are needed, since that leaves guards."""
        yield 0
        yield from sorted({length for length in self._lengths if length})

    def window(self, facts: Facts, start: Form, stop: Form, step: int) -> tuple[Form, float] | None:
        """For a loop between clamped neighbours of the index: its counter, and its most trips."""
        if all(self.symbols[symbol].free for symbol, _ in stop.plus(start, -1).terms):
            return None
        pace, last = facts.pace(start), stop.plus(Form((), -1 if step > 0 else 1))
        lower, upper = (start, last) if step > 0 else (last, start)
        x, y = facts.reach(lower, self.index), facts.reach(upper, self.index)
        bounds = facts.bounds(lower)[0], facts.bounds(upper)[1]
        if x.modulus or y.modulus or not (x.follows and y.follows):
            return None
        if x.low > y.high or bounds[0] > bounds[1]:
            return None
        counter = self.between(bounds, pace, Reach(x.low, y.high, 0, True))
        return counter, min(y.high - x.low, bounds[1] - bounds[0]) // abs(step) + 1

    def apply(self, facts: Facts, name: str, operands: Sequence[Form], dtype: ir.DType) -> Form:
        a, b = operands[0], operands[-1]
        exact = self._exact(facts, name, a, b, dtype)
        if exact is None:
            bounds = _bounds(name, facts.bounds(a), facts.bounds(b), 8 * dtype.itemsize)
            pace = facts.pace(a) + facts.pace(b)
            if name == "multiply":
                pace *= SCATTERED
            exact = self.between(bounds or LIMITS[dtype], pace)
        return self.fit(facts, exact, dtype)

    def _exact(self, facts: Facts, name: str, a: Form, b: Form, dtype: ir.DType) -> Form | None:
        """The result before wrapping, for the operations that say more than its bounds."""
        number = None if b.terms else b.constant
        match name:
            case "add":
                return a.plus(b)
            case "subtract":
                return a.plus(b, -1)
            case "negative":
                return a.times(-1)
            case "invert":
                return Form((), -1).plus(a, -1)
            case "absolute":
                return self._extreme(facts, True, self._extreme(facts, True, a, a.times(-1)), ZERO)
            case "minimum" | "maximum":
                return self._extreme(facts, name == "maximum", a, b)
            case "multiply" | "bitwise_and" if b.terms and not a.terms:
                return self._exact(facts, name, b, a, dtype)
            case _ if number is None:
                return None
        assert number is not None
        match name:
            case "multiply":
                return a.times(number)
            case "left_shift" if 0 <= number < 8 * dtype.itemsize:
                return a.times(1 << number)
            case "right_shift" if 0 <= number < 8 * dtype.itemsize:
                return self._quotient(facts, a, 1 << number)
            case "floor_divide" if number > 0:
                return self._quotient(facts, a, number)
            case "remainder" if number > 0:
                return self._remainder(facts, a, number)
            case "bitwise_and" if number >= 0 and number & (number + 1) == 0:
                return self._remainder(facts, a, number + 1)
        return None

    def _quotient(self, facts: Facts, a: Form, divisor: int) -> Form:
        if all(c % divisor == 0 for _, c in a.terms):
            return Form(tuple((s, c // divisor) for s, c in a.terms), a.constant // divisor)
        low, high = facts.bounds(a)
        return self.between((low // divisor, high // divisor), facts.pace(a) / divisor)

    def _remainder(self, facts: Facts, a: Form, divisor: int) -> Form:
        if not a.terms:
            return Form((), a.constant % divisor)
        low, high = facts.bounds(a)
        if low // divisor == high // divisor:
            return a.plus(Form((), low // divisor * divisor), -1)
        reach = facts.reach(a, self.index)
        self.clamped += () if reach.follows else (a,)
        kept = reach.wrapped(divisor) if reach.follows and reach.modulus % divisor == 0 else None
        return self.between((0, divisor - 1), facts.pace(a), kept)

    def _extreme(self, facts: Facts, greatest: bool, a: Form, b: Form) -> Form:
        low, high = facts.bounds(a.plus(b, -1))
        if low >= 0 or high <= 0:
            return a if (low >= 0) == greatest else b
        pick = max if greatest else min
        p, q = facts.bounds(a), facts.bounds(b)
        x, y = facts.reach(a, self.index), facts.reach(b, self.index)
        reach = None
        self.clamped += () if x.follows or y.follows else (a, b)
        if (x.follows or y.follows) and not (x.modulus or y.modulus):
            reach = Reach(pick(x.low, y.low), pick(x.high, y.high), 0, True)
        pace = max(facts.pace(a), facts.pace(b))
        return self.between((pick(p[0], q[0]), pick(p[1], q[1])), pace, reach)


def _bounds(name: str, a: Interval, b: Interval, bits: int) -> Interval | None:
    """Bounds of the result before wrapping, if there are any to give."""
    match name:
        case "multiply":
            products = [x * y for x in a for y in b]
            return min(products), max(products)
        case "floor_divide" if b[0] < 0:
            most = max(-a[0], a[1])
            return -most, most
        case "floor_divide" | "right_shift" | "fmod":
            return hull(a, (0, 0))
        case "remainder":
            return min(b[0] + 1, 0), max(b[1] - 1, 0)
        case "bitwise_and" if a[0] >= 0 or b[0] >= 0:
            return 0, min(high for low, high in (a, b) if low >= 0)
        case "bitwise_or" | "bitwise_xor" if a[0] >= 0 and b[0] >= 0:
            return 0, (1 << max(a[1], b[1]).bit_length()) - 1
        case "left_shift" if a[0] >= 0 and within(b, (0, bits - 1)):
            return a[0] << b[0], a[1] << b[1]
    return None
