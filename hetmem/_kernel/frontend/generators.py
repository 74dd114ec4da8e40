"""`hm.rng` in a kernel. It draws the numbers that `philox.py` defines.

A generator's state is a private array, so that all its names share it, and so that the analysis
takes what is drawn as data. Every subscript is a constant, and compilers keep it in registers.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from hetmem._kernel import ir, philox
from hetmem._kernel.frontend import access, calls, choices, views
from hetmem._kernel.frontend.builder import Builder, int64
from hetmem._kernel.frontend.formulas import Term
from hetmem._kernel.frontend.values import (
    Group,
    Number,
    Static,
    Value,
    View,
    describe,
    is_sequence,
    kind_of,
)

_UINT32 = ir.unsigned(4)
_WORD = (1 << 32) - 1
_SINGLE = Static("dtype", ir.FLOAT32)
_SLOTS = (
    *("key", "stream", "used", "first pair", "second pair"),
    *("has float32", "spare float32", "has float64", "spare float64"),
)
"""Each is a uint64. `used` counts words, and the pairs are the latest block."""
_SERIES_TERMS = {ir.FLOAT32: 5, ir.FLOAT64: 9}
"""Of sine and cosine, for full precision within an eighth of a turn."""


class _State:
    def __init__(self, builder: Builder, view: View) -> None:
        self.builder, self._view = builder, view

    def _element(self, slot: str) -> ir.Element:
        place = views.at(self.builder, self._view, (int64(_SLOTS.index(slot)),))
        return access.element(self.builder, place)

    def __getitem__(self, slot: str) -> Term:
        return Term.of(self.builder, Number(ir.Load(self._element(slot), ir.UINT64)))

    def __setitem__(self, slot: str, value: Term | int) -> None:
        node = value.node if isinstance(value, Term) else ir.Constant(value, ir.UINT64)
        self.builder.emit(ir.Store(self._element(slot), node))

    def _pair_at(self, position: Term, words: int) -> Term:
        """The pair that holds this word. It moves on by so many words."""
        with _when((position & 3).equals(0)):
            pairs = _block(self["key"], position >> 2, self["stream"])
            self["first pair"], self["second pair"] = pairs
        self["used"] = position + words
        return (position & 2).equals(0).choose(self["first pair"], self["second pair"])

    def word(self) -> Term:
        position = self["used"]
        pair = self._pair_at(position, 1)
        return (position & 1).equals(0).choose((pair >> 32).to(_UINT32), pair.to(_UINT32))

    def pair(self) -> Term:
        used = self["used"]
        return self._pair_at(used + (used & 1), 2)


@contextmanager
def _when(condition: Term) -> Iterator[None]:
    with condition.builder.collect() as statements:
        yield
    condition.builder.emit(ir.If(condition.node, tuple(statements), ()))


def _block(key: Term, number: Term, stream: Term) -> tuple[Term, Term]:
    """Only the products get variables: Terms would make ten times the statements."""
    builder = key.builder

    def apply(name: str, node: ir.Expression, value: int) -> ir.Expression:
        return builder.operation(name, node, ir.Constant(value, node.dtype))

    def halves(node: ir.Expression) -> list[ir.Expression]:
        return [ir.Cast(part, _UINT32) for part in (node, apply("right_shift", node, 32))]

    def product(word: ir.Expression, side: int) -> list[ir.Expression]:
        wide = apply("multiply_wide", word, philox.MULTIPLIERS[side])
        return halves(builder.share(Number(wide)).node)

    def mixed(high: ir.Expression, word: ir.Expression, side: int, turn: int) -> ir.Expression:
        own = apply("add", keys[side], philox.KEY_STEPS[side] * turn & _WORD)
        return builder.operation("bitwise_xor", builder.operation("bitwise_xor", word, own), high)

    keys, (a, b), (c, d) = (halves(each.node) for each in (key, number, stream))
    for turn in range(philox.ROUNDS):
        p, q = product(a, 0), product(c, 1)
        a, b, c, d = mixed(q[1], b, 0, turn), q[0], mixed(p[1], d, 1, turn), p[0]
    w, x, y, z = (Term.of(builder, Number(word), ir.UINT64) for word in (a, b, c, d))
    return w << 32 | x, y << 32 | z


def _bits(builder: Builder, value: Value, what: str) -> Term:
    number = access.number(builder, value)
    if number.dtype.kind in "fc":
        raise builder.error(f"hm.rng's {what} must be an integer, not {describe(number)}.")
    if (
        number.strength == "weak"
        and isinstance(number.node, ir.Argument)
        and number.dtype.kind == "i"
    ):
        return Term(builder, ir.Argument(number.node.position, ir.UINT64, wraps=True))
    return Term.of(builder, Number(access.as_stored(builder, number, ir.UINT64)))


def _parts(stream: Value) -> list[Value]:
    if isinstance(stream, tuple) and is_sequence(stream):
        return [part for item in stream for part in _parts(item)]
    return [stream]


def make(builder: Builder, /, seed: Value, stream: Value) -> Value:
    """A generator is its state and a serial number, since each turn of a loop reuses the array."""
    view = View.of(builder.declare("private", ir.GENERATOR, ir.UINT64, (len(_SLOTS),)), ir.UINT64)
    key, folded = _bits(builder, seed, "seed"), Term(builder, ir.Constant(0, ir.UINT64))
    for part in _parts(stream):
        folded = folded * philox.STREAM_FACTOR + _bits(builder, part, "stream")
    state = _State(builder, view)
    for slot in _SLOTS:
        state[slot] = {"key": key, "stream": folded}.get(slot, 0)
    latest = _latest_serial(builder, view)
    serial = builder.operation("add", latest, int64(1).node) if builder.loops else int64(0).node
    builder.emit(ir.Assign(latest, serial))
    return Group.of("random generator", (view, builder.copy(Number(latest))))


def _latest_serial(builder: Builder, view: View) -> ir.Variable:
    return builder.serials.setdefault(view.array, builder.variable(ir.INT64, "serial"))


def _draw(builder: Builder, value: Value, method: str, draw: Callable[[_State], Term]) -> Value:
    def from_state(serial: Value, view: Value) -> Value:
        assert isinstance(serial, Number) and isinstance(view, View)
        builder.fail_if(  # the analysis drops this check where a name has just one generator
            builder.operation("not_equal", serial.node, _latest_serial(builder, view)),
            "draws from a generator that an earlier turn of a loop made, and a later turn has "
            "replaced. Make a generator that is to last outside the loop.",
        )
        return Number(draw(_State(builder, view)).node)

    def from_generator(each: Value) -> Value:
        if not (isinstance(each, tuple) and kind_of(each)[0] == "random generator"):
            raise builder.error(
                f"{describe(each)} has no .{method}(). Make a generator with hm.rng(seed, i)."
            )
        return choices.each(builder, each[0], functools.partial(from_state, each[1]))

    return choices.each(builder, value, from_generator)


def _float(builder: Builder, dtype: Value) -> ir.DType:
    found = calls.explicit(builder, dtype, "this draw")
    if found not in _SERIES_TERMS:
        raise builder.error(f"random floats are float32 or float64, not {found}. Cast the result.")
    return found


def _uniform(dtype: ir.DType, state: _State) -> Term:
    if dtype == ir.FLOAT32:
        return (state.word() >> 8).to(dtype) * 2.0**-24
    return (state.pair() >> 11).to(dtype) * 2.0**-53


def _normal(dtype: ir.DType, state: _State) -> Term:
    """Box and Muller's method gives two at a time, and the second waits for the next call."""
    builder, word = state.builder, ir.unsigned(dtype.itemsize)
    flag, spare = f"has {dtype}", f"spare {dtype}"
    result, had = builder.variable(dtype, "normal"), state[flag]
    builder.emit(ir.Assign(result, state[spare].to(word)("from_bits").node))
    state[flag] = had("bitwise_xor", 1)
    with _when(had.equals(0)):
        bits = state.pair()
        if dtype == ir.FLOAT32:
            u, turn = ((bits >> 32).to(word) | 1).to(dtype) * 2.0**-32, bits.to(word)
        else:
            u, turn = (bits >> 11 | 1).to(dtype) * 2.0**-53, state.pair()
        radius = u("normal_radius")
        cosine, sine = _on_circle(turn, dtype)
        state[spare] = (radius * sine)("bits").to(ir.UINT64)
        builder.emit(ir.Assign(result, (radius * cosine).node))
    return Term(builder, result)


def _on_circle(turn: Term, dtype: ir.DType) -> tuple[Term, Term]:
    """The cosine and sine of a turn in fixed point, whose bits spare them reducing the angle."""
    width = 8 * dtype.itemsize
    quarter = (turn + (1 << width - 3)) >> width - 2
    unit = math.ldexp(math.pi / 2, -width)
    angle = (turn << 2).to(np.dtype(f"i{dtype.itemsize}")).to(dtype) * unit
    square = angle * angle

    def series(first: int) -> Term:
        factors = [(-1) ** k / math.factorial(2 * k + first) for k in range(_SERIES_TERMS[dtype])]
        total = square.like(factors.pop())
        for factor in reversed(factors):
            total = total("multiply_add", square, factor)
        return total

    cosine, sine = series(0), series(1) * angle
    even, upper = (quarter & 1).equals(0), quarter < 2
    x, y = even.choose(cosine, -sine), even.choose(sine, cosine)
    return upper.choose(x, -x), upper.choose(y, -y)


def _integer(low: Term, high: Term, state: _State) -> Term:
    """Lemire's method: the high half of a product, drawn again where that would be biased."""
    builder, count = state.builder, high.to(ir.UINT64) - low.to(ir.UINT64)
    bits = builder.variable(ir.UINT64, "bits")
    with builder.collect() as attempt:
        builder.emit(ir.Assign(bits, state.pair().node))
        rest = Term(builder, bits) * count
        with _when(rest < count), _when(rest < -count % count):  # so the division is rare
            builder.emit(ir.Continue())
    builder.emit(ir.While(ir.Constant(True, ir.BOOL), (*attempt, ir.Break())))
    drawn = (low.to(ir.UINT64) + _high_half(Term(builder, bits), count)).to(ir.INT64)
    # This changes nothing, but shows the analysis that a drawn subscript needs no check.
    return drawn("maximum", low)("minimum", high - 1)


def _high_half(a: Term, b: Term) -> Term:
    (a0, a1), (b0, b1) = ((each & _WORD, each >> 32) for each in (a, b))
    middle = a1 * b0 + (a0 * b0 >> 32)
    return a1 * b1 + (middle >> 32) + (a0 * b1 + (middle & _WORD) >> 32)


def _random(builder: Builder, generator: Value, /, dtype: Value = _SINGLE) -> Value:
    return _draw(builder, generator, "random", functools.partial(_uniform, _float(builder, dtype)))


def _standard_normal(builder: Builder, generator: Value, /, dtype: Value = _SINGLE) -> Value:
    draw = functools.partial(_normal, _float(builder, dtype))
    return _draw(builder, generator, "standard_normal", draw)


def _integers(builder: Builder, generator: Value, /, low: Value, high: Value) -> Value:
    ends = access.integer(builder, low, "`low`"), access.integer(builder, high, "`high`")
    start, stop = (Term.of(builder, end) for end in ends)
    builder.fail_if(
        (start >= stop).node,
        *("asks for integers(", Number(start.node), ", ", Number(stop.node)),
        "), which has none to draw: it needs low < high.",
    )
    return _draw(builder, generator, "integers", functools.partial(_integer, start, stop))


METHODS: dict[str, Callable[..., Value]] = {
    "random": _random,
    "standard_normal": _standard_normal,
    "integers": _integers,
}
