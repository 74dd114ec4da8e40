"""Integers as sums of symbols, and what is known about such sums at one point of a kernel."""

from __future__ import annotations

from typing import NamedTuple

from hetmem._kernel.symbolic import estimate, gcd

Interval = tuple[int, int]
"""The least and the greatest value. It is empty if they are the wrong way round."""

Terms = tuple[tuple[int, int], ...]
"""Pairs of a symbol's number and its coefficient, by ascending number, with no zeros."""

ENDLESS = 1 << 256
"""Stands for infinity in a bound: no sum that a kernel computes comes near it."""
_MOST_FACTS = 32
"""Forgetting one only ever loses a proof, and keeps the work in step with the kernel's length."""


class Form(NamedTuple):
    """`sum(coefficient * symbol) + constant`, with no wrapping."""

    terms: Terms
    constant: int = 0

    def plus(self, other: Form, times: int = 1) -> Form:
        """`self + times * other`."""
        constant = self.constant + times * other.constant
        if not other.terms:
            return Form(self.terms, constant)
        sums = dict(self.terms)
        for symbol, coefficient in other.terms:
            sums[symbol] = sums.get(symbol, 0) + times * coefficient
        return Form(tuple(sorted(term for term in sums.items() if term[1])), constant)

    def times(self, factor: int) -> Form:
        return ZERO.plus(self, factor)


ZERO = Form(())


def restate(form: Form, low: int, high: int) -> tuple[Terms, Interval]:
    """Say `low <= form <= high` of the simplest multiple of its terms, so that facts can meet."""
    scale = gcd(*(coefficient for _, coefficient in form.terms))
    low = -ENDLESS if low <= -ENDLESS else -((form.constant - low) // scale)
    high = ENDLESS if high >= ENDLESS else (high - form.constant) // scale
    if form.terms[0][1] < 0:
        scale, low, high = -scale, -high, -low
    terms = form.terms if scale == 1 else tuple((s, c // scale) for s, c in form.terms)
    return terms, (low, high)


def meet(a: Interval, b: Interval) -> Interval:
    return max(a[0], b[0]), min(a[1], b[1])


def hull(a: Interval, b: Interval) -> Interval:
    return min(a[0], b[0]), max(a[1], b[1])


class Reach(NamedTuple):
    """A value is the index's first part plus `low` to `high`, give or take multiples of `modulus`.

    A modulus of 0 makes that exact. `follows` tells a value that was made from the index from
    one that merely lies within some distance of it.
    """

    low: int
    high: int
    modulus: int
    follows: bool

    def wrapped(self, modulus: int) -> Reach:
        """The same, modulo a divisor of `self.modulus`, moved as near to zero as can be."""
        shift = (self.low + self.high + modulus) // (2 * modulus) * modulus
        return Reach(self.low - shift, self.high - shift, modulus, self.follows)


class Symbol(NamedTuple):
    """An integer that is fixed once a work-item has computed it."""

    bounds: Interval
    pace: float = 0.0
    """Roughly how much it differs between neighbouring work-items."""
    free: bool = False
    """Whether the launch goes through all its values, as with an index or a loop's count."""
    reach: Reach | None = None


class Facts:
    """Bounds that hold for every work-item that gets to one point. Never changed once shared."""

    __slots__ = ("known", "symbols")

    def __init__(self, symbols: list[Symbol], known: dict[Terms, Interval]) -> None:
        self.symbols = symbols
        self.known = known

    def _box(self, form: Form) -> Interval:
        low = high = form.constant
        for symbol, coefficient in form.terms:
            least, most = self.known.get(((symbol, 1),)) or self.symbols[symbol].bounds
            if coefficient < 0:
                least, most = most, least
            low += coefficient * least
            high += coefficient * most
        return low, high

    def bounds(self, form: Form) -> Interval:
        result = self._box(form)
        if len(form.terms) < 2:
            return result
        own = dict(form.terms)
        for terms, (least, most) in self.known.items():
            if len(terms) == 1:
                continue
            for times in {own[s] // c for s, c in terms if s in own and own[s] % c == 0}:
                low, high = self._box(form.plus(Form(terms), -times))
                ends = times * least, times * most
                result = meet(result, (low + min(ends), high + max(ends)))
        return result

    def given(self, form: Form, low: int, high: int) -> Facts | None:
        """These facts and `low <= form <= high`, or None if that cannot be."""
        before = self.bounds(form)
        low, high = meet(before, (low, high))
        if low > high:
            return None
        if (low, high) == before:
            return self
        claims = [restate(form, low, high)]
        if len(form.terms) > 1:
            for term in form.terms:
                least, most = self._box(form.plus(Form((term,)), -1))
                claims.append(restate(Form((term,)), low - most, high - least))
        known = dict(self.known)
        for terms, interval in claims:
            known[terms] = least, most = meet(interval, self.bounds(Form(terms)))
            if least > most:
                return None
        while len(known) > _MOST_FACTS:
            del known[min(known, key=self._worth)]
        return Facts(self.symbols, known)

    def _worth(self, terms: Terms) -> tuple[bool, bool]:
        """Among equals the oldest is forgotten. Bounds on the index serve a whole kernel."""
        return all(self.symbols[symbol].free for symbol, _ in terms), len(terms) == 1

    def either(self, other: Facts) -> Facts:
        """What holds where two paths meet."""
        if self is other:
            return self
        theirs = other.known
        shared = {
            terms: a if a is theirs[terms] else hull(a, theirs[terms])
            for terms, a in self.known.items()
            if terms in theirs
        }
        return Facts(self.symbols, shared)

    def pace(self, form: Form) -> float:
        paces = ((c, self.symbols[s].pace) for s, c in form.terms)
        return float(sum(min(abs(estimate(c)), 1 << 64) * pace for c, pace in paces if pace))

    def reach(self, form: Form, index: Form) -> Reach:
        """How far `form` lies from `index`, which is the first part of the work-item's index."""
        low, high = self.bounds(form.plus(index, -1))
        plain = Reach(low, high, 0, index.terms[0] in form.terms)
        for symbol, coefficient in form.terms:
            base = self.symbols[symbol].reach
            if base is not None and base.follows and coefficient == 1:
                least, most = self.bounds(form.plus(Form(((symbol, 1),)), -1))
                least, most = least + base.low, most + base.high
                if not base.modulus:
                    least, most = meet((low, high), (least, most))
                elif most - least >= high - low:
                    least, most, base = low, high, plain
                return Reach(least, most, base.modulus, True)
        return plain
