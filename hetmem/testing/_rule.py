"""What a conformance rule is, and the ways in which one states its expectations."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

_Check = TypeVar("_Check", bound=Callable[[Any], None])
_MOST_SHOWN = 18


class Violation(Exception):
    """The backend broke the rule that is running."""

    def __init__(self, what: str, expected: object, actual: object) -> None:
        super().__init__(f"{what}\n  expected: {expected}\n  actual:   {actual}")


class NotApplicable(Exception):
    """The rule is about an ability that the device does not claim."""


@dataclass(frozen=True)
class Rule:
    name: str
    statement: str
    check: Callable[[Any], None]


def rule(name: str) -> Callable[[_Check], Rule]:
    """Make a rule of a function. Its docstring is the statement that a failure quotes."""

    def make(check: _Check) -> Rule:
        return Rule(name, " ".join((inspect.getdoc(check) or name).split()), check)

    return make


def needs(ability: object, lack: str) -> None:
    if not ability:
        raise NotApplicable(lack)


def expect(holds: object, what: str, expected: object, actual: object) -> None:
    if not holds:
        raise Violation(what, expected, actual)


def expect_none(violations: Sequence[Violation]) -> None:
    """Raise them as one, with the first few in full."""
    if violations:
        lines = [str(violation) for violation in violations[:_MOST_SHOWN]]
        if rest := len(violations) - len(lines):
            lines.append(f"and {rest} more")
        violations[0].args = ("\n".join(lines),)
        raise violations[0]


def same(what: str, actual: object, expected: object) -> None:
    expect(actual == expected, what, repr(expected), repr(actual))


def equal(what: str, actual: ArrayLike, expected: ArrayLike, *, tolerance: float = 0) -> None:
    """Compare arrays, showing the first difference. A scalar is expected in every element."""
    found, wanted = np.array(actual), np.asarray(expected)
    if wanted.ndim:
        same(f"the shape of {what}", found.shape, wanted.shape)
    found, wanted = np.broadcast_arrays(np.atleast_1d(found), wanted)
    if found.dtype.kind in "fc":
        wrong = ~np.isclose(found, wanted, rtol=tolerance, atol=0, equal_nan=True)
    else:
        wrong = found != wanted
    if wrong.any():
        first = int(wrong.argmax())
        index = [int(part) for part in np.unravel_index(first, wrong.shape)]
        raise Violation(
            f"{what}: {wrong.sum()} of {wrong.size} elements differ, the first at {index}",
            wanted.flat[first : first + 6].tolist(),
            found.flat[first : first + 6].tolist(),
        )


@contextmanager
def raises(what: str, kind: type[Exception], *words: str) -> Iterator[None]:
    """The block raises `kind`, with each of `words` in its message."""
    try:
        yield
    except (Violation, NotApplicable):
        raise
    except kind as error:
        for word in words:
            expect(word in str(error), f"the error of {what}", f"a message with {word!r}", error)
    except Exception as error:
        raise Violation(what, kind.__name__, repr(error)) from error
    else:
        raise Violation(what, kind.__name__, "no error")
