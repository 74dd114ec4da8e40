"""Builds the IR of a kernel for one rank and one set of argument types."""

from __future__ import annotations

from collections.abc import Sequence

from hetmem._errors import KernelError
from hetmem._kernel import ir
from hetmem._kernel.contract import Alias, ArgumentType, ScalarType
from hetmem._kernel.frontend import calls, flow, limits, syntax
from hetmem._kernel.frontend.builder import Builder, identifier
from hetmem._kernel.frontend.capture import Definition
from hetmem._kernel.frontend.scope import Types
from hetmem._kernel.frontend.statements import Frame
from hetmem._kernel.frontend.values import Number, Reference, Value
from hetmem._options import MAX_RANK


def build(
    definitions: Sequence[Definition], rank: int, types: tuple[ArgumentType, ...], doubles: bool
) -> ir.Program:
    own = definitions[0]
    parsed = syntax.parse(own.name, own.file, own.line, own.text)
    line = parsed.line(parsed.tree)
    builder = Builder(own.name, line, doubles, rank)
    names = _parameters(builder, parsed, len(types))
    arrays, values = _arguments(builder, names, types)
    index = tuple(Number(ir.Coordinate("index", axis), "varying") for axis in range(rank))

    # A variable's type is the common type of all its values, and those depend on other variables.
    # So the kernel is lowered again until a pass widens nothing.
    learnt = Types()
    for _ in range(limits.TYPING_PASSES):
        builder = Builder(own.name, line, doubles, rank)
        learnt.settled = True
        try:
            Frame(builder, definitions, learnt).run([index[0] if rank == 1 else index, *values])
        except RecursionError:
            raise KernelError(
                f"kernel `{own.name}` nests too deeply for what is left of Python's stack. "
                f"Assign inner parts to variables.\n  {line}"
            ) from None
        if learnt.settled:
            break
    else:
        raise builder.error(
            f"its variables' types still change after {limits.TYPING_PASSES} passes. "
            "Start each variable with a cast to the type that it ends with."
        )
    for array in arrays:
        builder.require(array.dtype.newbyteorder("="), f"`{array.label}`")

    nodes = list(ir.walk(*builder.statements))
    read = [node for node in nodes if isinstance(node, ir.Variable)]
    written = [node.target for node in nodes if isinstance(node, ir.Assign)]
    counters = [node.counter for node in nodes if isinstance(node, ir.For)]
    local = (calls.declared_bytes(array) for array in builder.declared if array.space == "local")
    return ir.Program(
        name=own.name,
        symbol=identifier("k", own.name) + "_kernel",
        parameters=names,
        types=types,
        rank=rank,
        doubles=doubles,
        uses_groups=builder.uses_groups or any(array.space == "local" for array in arrays),
        static_local_bytes=sum(-(-nbytes // 16) * 16 for nbytes in local),
        arrays=(*arrays, *builder.declared),
        arguments=tuple(dict.fromkeys(node for node in nodes if isinstance(node, ir.Argument))),
        variables=tuple(dict.fromkeys(written + counters + read)),
        body=flow.without_unused(tuple(builder.statements), set(read)),
        line=line,
    )


def _parameters(builder: Builder, parsed: syntax.Parsed, given: int) -> tuple[str, ...]:
    if not parsed.parameters:
        raise builder.error(f"the first parameter is the index. Write `def {parsed.name}(i, ...)`.")
    if parsed.tree.args.defaults:
        raise builder.error("a kernel's parameters have no defaults. Pass each at the launch.")
    names = parsed.parameters[1:]
    if len(names) > limits.ARGUMENTS:
        raise builder.error(
            f"it has {len(names)} arguments, and the limit is {limits.ARGUMENTS}. "
            "Gather the scalars in an array."
        )
    if given != len(names):
        raise TypeError(
            f"kernel `{parsed.name}` takes {len(names)} argument(s) after the index "
            f"({', '.join(names) or 'none'}), and {given} were given"
        )
    return names


def _arguments(
    builder: Builder, names: tuple[str, ...], types: tuple[ArgumentType, ...]
) -> tuple[list[ir.Array], list[Value]]:
    arrays: list[ir.Array] = []
    values: list[Value] = []
    for position, (name, given) in enumerate(zip(names, types, strict=True)):
        if isinstance(given, Alias):
            values.append(values[given.position])
            continue
        native = given.dtype.newbyteorder("=")
        what = f"argument `{name}` of kernel `{builder.kernel}`"
        if native not in ir.DTYPES and (isinstance(given, ScalarType) or not native.names):
            raise TypeError(
                f"{what} is {given.dtype}. Kernels take bools, integers, floats and complex "
                "numbers, and arrays of these or of records; pass a view such as x.view('int64')"
            )
        if isinstance(given, ScalarType):
            node = ir.Argument(position, builder.available(native))
            values.append(Number(node, "weak" if given.weak else "strong"))
            continue
        if given.ndim > MAX_RANK:
            raise ValueError(f"{what} has {given.ndim} dimensions, and the limit is {MAX_RANK}")
        symbol = identifier(f"a{position}", name)
        arrays.append(ir.Array(symbol, name, given.space, given.dtype, given.ndim, position))
        values.append(Reference(arrays[-1], given.dtype))
    return arrays, values
