"""Builds the IR of a kernel for one rank and one set of argument types."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from hetmem._errors import KernelError
from hetmem._kernel import ir
from hetmem._kernel.contract import Alias, ArgumentType, ScalarType
from hetmem._kernel.frontend import flow, images, limits, printing, syntax, views
from hetmem._kernel.frontend.builder import Builder, Lengths, declared_bytes, identifier
from hetmem._kernel.frontend.context import Context
from hetmem._kernel.frontend.definitions import Template
from hetmem._kernel.frontend.scope import Types
from hetmem._kernel.frontend.statements import Frame
from hetmem._kernel.frontend.values import Number, Value, View
from hetmem._kernel.interrupts import raise_if_interrupt
from hetmem._options import MAX_RANK


def build(
    template: Template,
    rank: int,
    types: tuple[ArgumentType, ...],
    doubles: bool,
    length_of: Callable[[int, int], int],
    readers: list[printing.Reader],
) -> ir.Program:
    """`length_of` is asked for the lengths that are compiled in. `readers` gains its prints."""
    own = template.definitions[0]
    parsed = syntax.parse(own.name, own.file, own.line, own.text)
    line = parsed.line(parsed.tree)
    lengths = Lengths(length_of)
    new_builder = partial(Builder, own.name, line, doubles, rank, lengths, {})
    arrays, values = _arguments(new_builder(), template.names, types)
    index = tuple(Number(ir.Coordinate("index", axis), "varying") for axis in range(rank))

    def one_pass(learnt: Types) -> Builder:
        context, defaults = (
            Context(new_builder(), template, learnt, values, readers),
            dict(own.names),
        )
        given = (
            context.thaw(name, defaults[name] if captured[0] == "default" else captured)
            for name, captured in zip(own.parameters[1:], template.arguments, strict=True)
        )
        Frame(context).run([index[0] if rank == 1 else index, *given])
        return context.builder

    try:
        builder, learnt = _settle(one_pass, lengths)
    except RecursionError:
        raise KernelError(
            f"kernel `{own.name}` nests too deeply for what is left of Python's stack. "
            f"Assign inner parts to variables.\n  {line}"
        ) from None
    images.refuse_writes(builder)
    for array in arrays:
        builder.require(array.dtype.newbyteorder("="), f"`{array.label}`")

    nodes = list(ir.walk(*builder.statements))
    read = [node for node in nodes if isinstance(node, ir.Variable)]
    written = [node.target for node in nodes if isinstance(node, ir.Assign)]
    counters = [node.counter for node in nodes if isinstance(node, ir.For)]
    # A name's type may still offer an array that only an earlier pass declared.
    used = (node.array for node in nodes if isinstance(node, ir.Element))
    declared = [a for a in dict.fromkeys([*builder.declared, *used]) if a.position is None]
    local = (declared_bytes(array) for array in declared if array.space == "local")
    return ir.Program(
        name=own.name,
        symbol=identifier("k", own.name) + "_kernel",
        parameters=template.names,
        types=types,
        rank=rank,
        doubles=doubles,
        uses_groups=builder.uses_groups or any(array.space == "local" for array in arrays),
        static_local_bytes=sum(-(-nbytes // 16) * 16 for nbytes in local),
        arrays=(*arrays, *declared),
        arguments=tuple(dict.fromkeys(node for node in nodes if isinstance(node, ir.Argument))),
        variables=tuple(dict.fromkeys(written + counters + read)),
        body=flow.without_unused(tuple(builder.statements), set(read)),
        line=line,
        check_bounds=template.settings.check_bounds,
        fast_math=template.settings.fast_math,
        warnings=tuple((words, place) for place, words in builder.warnings.items()),
        names=tuple((name, ", then ".join(kinds)) for name, kinds in learnt.described.items()),
    )


def _settle(one_pass: Callable[[Types], Builder], lengths: Lengths) -> tuple[Builder, Types]:
    """Lower the kernel until a pass learns nothing, since a name's type depends on other names'."""
    learnt, passes = Types(), 0
    while True:
        learnt.settled, learnt.described, passes = True, {}, passes + 1
        fixed, in_memory = len(lengths.fixed), len(learnt.in_memory)
        try:
            builder = one_pass(learnt)
        except KernelError as error:
            raise_if_interrupt(error)
            if len(learnt.in_memory) > in_memory:
                learnt, passes = Types(learnt.mixes, learnt.in_memory), 0
                continue
            if (not learnt.settled or len(lengths.fixed) > fixed) and passes < limits.TYPING_PASSES:
                continue  # it may have failed for what it did not know yet
            if learnt.mixes == "nothing" or not learnt.widens:
                raise
            # A line may have failed for a common type, as when a subscript is later given a float.
            learnt = Types("sizes" if learnt.mixes == "kinds" else "nothing", learnt.in_memory)
            passes = 0
            continue
        if learnt.settled:
            return builder, learnt
        if passes == limits.TYPING_PASSES:
            raise builder.error(
                f"its variables' types still change after {limits.TYPING_PASSES} passes. "
                "Start each variable with a cast to the type that it ends with."
            )


def _arguments(
    builder: Builder, names: tuple[str, ...], types: tuple[ArgumentType, ...]
) -> tuple[list[ir.Array], list[Value]]:
    if len(names) > limits.ARGUMENTS:
        raise builder.error(
            f"it has {len(names)} arguments, with each item of a tuple and each outside array, "
            f"and the limit is {limits.ARGUMENTS}. Gather the scalars in an array."
        )
    arrays: list[ir.Array] = []
    values: list[Value] = []
    for position, (name, given) in enumerate(zip(names, types, strict=True)):
        if isinstance(given, Alias):
            values.append(values[given.position])
            continue
        stored = views.as_numbers(given.dtype)
        native = stored.newbyteorder("=")
        what = f"argument `{name}` of kernel `{builder.kernel}`"
        if native not in ir.DTYPES and (isinstance(given, ScalarType) or not native.names):
            raise TypeError(
                f"{what} is {given.dtype}. Kernels take bools, integers, floats, complex numbers, "
                "dates and durations, and arrays of these or of records; pass a view of its "
                "bytes, such as x.view('uint8')"
            )
        if isinstance(given, ScalarType):
            node = ir.Argument(position, builder.available(native))
            values.append(Number(node, "weak" if given.weak else "strong"))
            continue
        if given.ndim > MAX_RANK:
            raise ValueError(f"{what} has {given.ndim} dimensions, and the limit is {MAX_RANK}")
        symbol = identifier(f"a{position}", name)
        arrays.append(ir.Array(symbol, name, given.space, stored, given.ndim, position))
        values.append(View.of(arrays[-1], given.dtype))
    return arrays, values
