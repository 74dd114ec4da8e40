"""Finds the dtypes that a function returns, by lowering it. Nothing runs."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from hetmem._kernel import ir
from hetmem._kernel.contract import ArgumentType
from hetmem._kernel.frontend import access, syntax
from hetmem._kernel.frontend.builder import Builder, Lengths
from hetmem._kernel.frontend.context import Context
from hetmem._kernel.frontend.definitions import Template
from hetmem._kernel.frontend.program import _arguments, _settle
from hetmem._kernel.frontend.scope import Types
from hetmem._kernel.frontend.statements import Frame
from hetmem._kernel.frontend.values import Number, Time, Value, describe, is_sequence


class Results(NamedTuple):
    dtypes: tuple[ir.DType, ...]
    is_tuple: bool


def results_of(
    template: Template,
    types: tuple[ArgumentType, ...],
    doubles: bool,
    length_of: Callable[[int, int], int],
) -> Results:
    """The template is like a 1-D kernel's, but returns what its first helper does."""
    own, helper = template.definitions[:2]
    parsed = syntax.parse(helper.name, helper.file, helper.line, helper.text)
    lengths = Lengths(length_of)
    new_builder = partial(Builder, own.name, parsed.line(parsed.tree), doubles, 1, lengths, {})
    _, values = _arguments(new_builder(), template.names, types)
    returned: list[Value] = []

    def one_pass(learnt: Types) -> Builder:
        context = Context(new_builder(), template, learnt, values, [])
        given = map(context.thaw, own.parameters[1:], template.arguments)
        index = Number(ir.Coordinate("index", 0), "varying")
        returned.append(Frame(context, path=("result",)).run([index, *given]))
        return context.builder

    _settle(one_pass, lengths)
    builder, result = new_builder(), returned[-1]
    several = isinstance(result, tuple) and is_sequence(result) and len(result) > 0
    dtypes = []
    for part in result if several and isinstance(result, tuple) else [result]:
        found = access.load(builder, part)
        if not isinstance(found, Number | Time):
            raise builder.error(
                f"it returns {describe(found)}, and a vectorized function returns a number or a "
                "tuple of numbers. Return one on every path."
            )
        dtypes.append(builder.available(found.dtype))
    return Results(tuple(dtypes), several)
