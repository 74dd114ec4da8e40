"""`kernel.explain`: what a launch would be, in words."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from hetmem._api.discovery import accelerator
from hetmem._api.handle import engine_of
from hetmem._execute.submit import describe, lengths_of
from hetmem._kernel import ir
from hetmem._kernel.analysis.reductions import Reduction
from hetmem._kernel.contract import ArrayLayout, ArrayType, Call, Options, ScalarType, Usage
from hetmem._kernel.emit.c_checks import checks_of
from hetmem._kernel.language import Kernel
from hetmem._memory.layout import dense_strides
from hetmem._memory.operand import Operand
from hetmem._options import AUTO
from hetmem._plan.kernels import Generated
from hetmem._plan.recipe import make_recipe
from hetmem._plan.records import Recipe, Slot
from hetmem._plan.steps import Window


def explain(
    kernel: Kernel, extent: Any, args: Sequence[Any], on: Any, named: Mapping[str, Any]
) -> str:
    engine = engine_of(accelerator() if on is None else on)
    own = {key: named[key] for key in ("group", "placement", "after") if key in named}
    form, given = kernel.__hetmem__.bind(args, {k: named[k] for k in named if k not in own}, [*own])
    given = [*given, *form.hidden_arguments()]
    values = [describe(v, engine, label) for v, label in zip(given, form.labels, strict=True)]
    lengths = lengths_of(extent, "extent")
    group = None if own.get("group") is None else lengths_of(own["group"], "group")
    placement = own.get("placement", AUTO)
    recipe = make_recipe(engine.target, engine.profile, form, lengths, group, placement, values)
    program, call = recipe.kernel.spec, _call_of(recipe, lengths, values)
    analysis = recipe.kernel.analyse(call)
    warnings = (*program.warnings, *analysis.warnings)
    sections = {
        "Variables": [f"{name}: {kinds}" for name, kinds in program.names],
        "Arrays": [_array(slot, values[slot.position]) for slot in recipe.slots],
        "Textures": [program.parameters[position] for position in sorted(recipe.kernel.textures)],
        "Reductions": [_reduction(each) for each in analysis.reductions],
        "Checks in the kernel": list(dict.fromkeys(_checks(recipe))) or ["none"],
        "Certain fault": [recipe.fault] if recipe.fault else [],
        "Warnings": [f"line {line.number}: {words}" for words, line in warnings],
    }
    lines = [f"kernel `{program.name}` over {lengths} on {engine.id}"]
    for title, entries in sections.items():
        lines += ["", f"{title}:", *(f"  {entry}" for entry in entries)] if entries else []
    return "\n".join([*lines, "", "Source:", _source(recipe, call, values)])


def _array(slot: Slot, operand: Operand) -> str:
    what = f"{operand.dtype}{list(operand.shape)}"
    return f"{slot.name}: {what}, {_mode(slot.usage)}; {_streaming(slot)}"


def _reduction(reduction: Reduction) -> str:
    lines = sorted({update.statement.element.line.number for update in reduction.updates})
    where = f"line{'s' * (len(lines) > 1)} {', '.join(map(str, lines))}"
    return (
        f"{reduction.element.array.label}: {reduction.operation} in {reduction.dtype}, at {where}"
    )


def _mode(usage: Usage) -> str:
    if not usage.writes:
        return "read" if usage.reads else "unused"
    return "discard_write" if usage.overwrites else "read_write" if usage.reads else "write"


def _streaming(slot: Slot) -> str:
    if (window := slot.window) is not None:
        (rate, low, high), axis = window, slot.usage.axis
        index = "the index" if rate == 1 else f"{rate} times the index"
        rows = f", with the rows from {low:+} to {high + rate - 1:+} of {index}"
        return f"streams{f' along axis {axis}' * bool(axis)}{rows * (window != Window())}"
    if (line := slot.obstacle) is not None:
        return f"does not stream, for its subscript at line {line.number}: {line.text}"
    if slot.writes and slot.facts.nbytes > slot.facts.itemsize:
        return "does not stream, since several work-items write one row"
    return "does not stream"


def _checks(recipe: Recipe) -> Iterator[str]:
    for node in ir.walk(*recipe.kernel.spec.body):
        for check in checks_of(node):
            if check in recipe.kernel.checks and isinstance(node, ir.Element | ir.Fail):
                what = "a condition"
                if isinstance(node, ir.Element):
                    what = f"axis {check[1]} of `{node.array.label}`"
                yield f"{what}, at line {node.line.number}: {node.line.text}"


def _call_of(recipe: Recipe, extent: tuple[int, ...], values: Sequence[Any]) -> Call:
    types = list(enumerate(recipe.kernel.types))
    return Call(
        extent=extent,
        group=recipe.kernel.group,
        shapes={k: values[k].shape for k, kind in types if isinstance(kind, ArrayType)},
        scalars={k: values[k] for k, kind in types if isinstance(kind, ScalarType)},
    )


def _source(recipe: Recipe, call: Call, values: Sequence[Any]) -> str:
    """For arrays that lie packed on the device."""
    typed: Generated = recipe.kernel
    if typed.target.info.dialect is None:
        return "  none: this accelerator interprets the kernel, and checks every subscript"
    layouts = {
        slot.first: ArrayLayout(0, dense_strides(array.shape, array.dtype.itemsize, array.strides))
        for slot in recipe.slots
        for array in [values[slot.position]]
    }
    options = Options(layouts=layouts, spilled=frozenset(typed.spilled))
    return str(typed.code_for(call, 0, call.extent[0], options)[1].source.text)
