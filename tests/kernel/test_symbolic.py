"""Formulas give what plain integers give, wherever their guards pass."""

import math
import operator
import random

import numpy as np
import pytest

from hetmem._kernel.symbolic import Applied, Formula, Opaque, Trace, estimate, gcd
from tests.kernel.random_programs import EFFORT

COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]
OPERATIONS = [
    *[operator.add, operator.sub] * 3,
    *(operator.mul, operator.floordiv, operator.mod, operator.and_, operator.or_, operator.xor),
    *(min, max, gcd, *COMPARISONS),
    lambda a, b: abs(a) - ~b,
    lambda a, b: a << b % 5,
    lambda a, b: a >> b % 5,
    lambda a, b: a // 4 if a // 4 < 3 else b % 4,
    lambda a, b: a.bit_length(),
    lambda a, b: a if a + b < 1 << 63 else b,
    lambda a, b: a if a < 2.5 or b >= -1.5 or a == 3.0 else b,
    lambda a, b: math.ceil(a) if a <= math.inf else b,
]


def random_function(rng):
    steps = [
        (rng.choice(OPERATIONS), rng.randrange(3 + at), rng.randrange(3 + at), rng.random() < 0.4)
        for at in range(rng.randint(1, 8))
    ]
    constant = rng.choice([-3, -1, 0, 1, 2, 4, 6])

    def function(*numbers):
        numbers = list(numbers)
        for operation, a, b, fixed in steps:
            operands = [numbers[a], constant if fixed else numbers[b]][:: 1 if a % 3 else -1]
            try:
                numbers.append(operation(*operands) + 0)
            except ZeroDivisionError:
                numbers.append(77)
        return numbers[-3:]

    return function


def test_a_formula_gives_what_plain_integers_give():
    passed = 0
    for seed in range(1500 * EFFORT):
        rng = random.Random(seed)
        function, size = random_function(rng), rng.choice([3, 10, 100, 1 << 64])

        def draw(rng=rng, size=size):
            return rng.randint(0, min(size, 1 << 62)), *(rng.randint(-size, size) for _ in "bc")

        trace, (a, b, c) = Trace("a, b, c"), draw()
        inputs = trace.read_length("a", a), trace.read_scalar("b", b), trace.read("c", c)
        result = function(*inputs)
        formula = trace.compile(result)
        assert formula(a, b, c) == function(a, b, c), seed
        for _ in range(30):
            numbers = [rng.choice(pair) for pair in zip((a, b, c), draw(), strict=True)]
            if (found := formula(*numbers)) is not None:
                passed += 1
                assert found == function(*numbers), (seed, numbers, trace.source(result))
    assert passed > 15_000


def test_an_estimate_holds_for_its_size_class():
    trace = Trace("n")
    formula = trace.compile(estimate(trace.read("n", 100)))
    assert [formula(n) for n in (63, 64, 127, 128, -100)] == [None, 100, 100, None, None]


def test_a_float_is_within_a_small_factor():
    trace = Trace("n")
    n = trace.read("n", 100)
    formula = trace.compile((np.float64(2) * n, (n - 1) / 1))
    assert [n for n in range(-5, 999) if formula(n)] == list(range(64, 128))


def test_guards_that_others_imply_are_left_out():
    trace = Trace("n, m")
    n, m = trace.read_length("n", 100), trace.read_length("m", 300)
    assert n and n > 5 and n // 8 < 20 and n + 1 < 1 << 256 and m > n and m > 2 * n and m != n
    assert trace.source(m % 7).splitlines()[1:] == [
        "    _v0 = n",
        "    if not (6 <= _v0 <= 159): return None",
        "    _v1 = m",
        "    if not (2 * _v0 <= _v1 - 1): return None",
        "    return (_v1 % 7)",
    ]


def test_a_condition_is_tested_before_later_inputs_are_read():
    trace = Trace("x")
    trace.require("type(x) is kind", kind=tuple)
    formula = trace.compile(Applied(complex, trace.read("x[0]", 1) + 1, Opaque("x[1]").imag))
    assert (formula((4, 2j)), formula(None)) == (5 + 2j, None)


def test_a_divisor_of_zero_raises_as_it_does_untraced():
    formula = Formula("a, b", lambda trace, a, b: trace.read("a", a) // trace.read("b", b))
    assert (formula(50, 7), formula(90, 3), len(formula.compiled)) == (7, 30, 1)
    with pytest.raises(ZeroDivisionError):
        formula(5, 0)
