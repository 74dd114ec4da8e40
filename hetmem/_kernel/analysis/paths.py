"""What is known on one path through a kernel, and how paths part at conditions and meet again."""

from __future__ import annotations

from typing import NamedTuple

from hetmem._kernel import ir
from hetmem._kernel.analysis.affine import ENDLESS, Facts, Form
from hetmem._kernel.analysis.coverage import Region, restrict, unite
from hetmem._kernel.analysis.integers import Integers


class Test(NamedTuple):
    """`low <= form <= high`."""

    form: Form
    low: int = -ENDLESS
    high: int = ENDLESS


class Choice(NamedTuple):
    """`then if condition else otherwise`, which is made of `size` conditions in all."""

    condition: Condition
    then: Condition
    otherwise: Condition
    size: int


Condition = bool | Test | Choice


def choice(condition: Condition, then: Condition, otherwise: Condition) -> Choice:
    size = sum(
        part.size if isinstance(part, Choice) else 1 for part in (condition, then, otherwise)
    )
    return Choice(condition, then, otherwise, size)


class Path(NamedTuple):
    """The work-items at one point. Its parts are replaced, never changed."""

    facts: Facts
    values: dict[ir.Variable, Form | Condition]
    """Nothing is known of a variable that is missing."""
    regions: list[Region]
    """Work-items that surely get here. Others may too."""
    stored: tuple[object, ...]
    """The elements that each work-item here has surely written. No set, for the sake of traced
    integers: equal ones may differ in their hashes."""
    weight: float
    """Roughly how often this point is passed in the launch. NaN if the data decides."""


def split(
    integers: Integers, path: Path | None, condition: Condition
) -> tuple[Path | None, Path | None]:
    """The path where the condition holds, and where it fails. None is a path that nothing takes."""
    if path is None:
        return None, None
    if isinstance(condition, bool):
        return (path, None) if condition else (None, path)
    if isinstance(condition, Choice):
        yes, no = split(integers, path, condition.condition)
        a, b = split(integers, yes, condition.then), split(integers, no, condition.otherwise)
        return join(integers, a[0], b[0]), join(integers, a[1], b[1])

    form, low, high = condition
    pieces = [(low, high)]
    pieces += [(-ENDLESS, low - 1)] if low > -ENDLESS else []
    pieces += [(high + 1, ENDLESS)] if high < ENDLESS else []
    inside, *outside = (_given(integers, path.facts, form, *piece) for piece in pieces)
    possible = [facts for facts in outside if facts is not None]
    if inside is None or not possible:
        return (None, path) if inside is None else (path, None)

    share = 0.5
    if all(integers.symbols[symbol].free for symbol, _ in form.terms):
        (least, most), (first, last) = path.facts.bounds(form), inside.bounds(form)
        share = max(last - first + 1, 1) / max(most - least + 1, 1)
    rest = [part for piece in pieces[1:] for part in restrict(path.regions, form, *piece)]
    return (
        path._replace(
            facts=inside,
            regions=restrict(path.regions, form, low, high),
            weight=path.weight * share,
        ),
        path._replace(
            facts=possible[0] if len(possible) == 1 else path.facts,
            regions=unite(rest),
            weight=path.weight * (1 - share),
        ),
    )


def _given(integers: Integers, facts: Facts, form: Form, low: int, high: int) -> Facts | None:
    narrowed = facts.given(form, low, high)
    if narrowed is None or narrowed is facts:
        return narrowed
    # A bound on a value that stays near the index bounds the index too.
    reach = narrowed.reach(form, integers.index)
    if reach.modulus or not reach.follows:
        return narrowed
    least, most = narrowed.bounds(form)
    return narrowed.given(integers.index, least - reach.high, most - reach.low)


def join(integers: Integers, a: Path | None, b: Path | None) -> Path | None:
    if a is None or b is None:
        return b if a is None else a
    values = a.values
    if a.values is not b.values:
        values = {}
        for variable, mine in a.values.items():
            theirs = b.values.get(variable)
            if mine is theirs:
                values[variable] = mine
            elif isinstance(mine, Form) and isinstance(theirs, Form):
                values[variable] = integers.either(mine, a.facts, theirs, b.facts)
    regions = unite(a.regions + b.regions)
    stored = a.stored
    if stored is not b.stored:
        shared = set(map(id, b.stored))
        stored = tuple(each for each in stored if id(each) in shared or each in b.stored)
    return Path(a.facts.either(b.facts), values, regions, stored, a.weight + b.weight)
