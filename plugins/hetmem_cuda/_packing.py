"""A launch as one string of bytes, which a stream copies to its own buffer for the driver.

The bytes are a `CUlaunchConfig` that lacks its stream, the size of the kernel's parameters, and
the parameters as the kernel lays them out.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from struct import Struct, calcsize
from typing import Any, NamedTuple, NoReturn

from hetmem.backend import Argument, KernelError, LocalBytes, Parameter, Span, Triple

_CONFIG = "=7I28x"  # The grid, the block and the shared bytes. The rest is zero.
_POINTER_BYTES = 8
STREAM_AT = 32
SIZE_AT = calcsize(_CONFIG)
PARAMETERS_AT = SIZE_AT + 8
MOST_BYTES = PARAMETERS_AT + (32 << 10)

Bind = Callable[[Triple, Triple, Sequence[Argument]], Any]

_TEMPLATE = """
def bind(groups, group, arguments):
    x, y, z = groups
    width, height, depth = group
    [{names}] = arguments
    if {misfit}:
        refuse(arguments)
    packed = pack(x, y, z, width, height, depth, {local}, {size}, {values})
    return function, packed, {constants}, module
"""


class Slot(NamedTuple):
    """Where a kernel keeps one parameter, in bytes."""

    offset: int
    size: int


def write_bind(
    name: str,
    function: int,
    module: object,
    parameters: Sequence[Parameter],
    slots: Sequence[Slot],
    allow_local: Callable[[int], int],
    constants: Callable[[Sequence[Argument]], object] | None,
) -> Bind:
    """Write one kernel's `bind`, which takes a third of the time of a loop over the arguments.

    It returns `function`, the packed launch, what `constants` makes of the arguments or None, and
    `module`. Arguments of local memory have no slot: their total passes through `allow_local`.
    """

    def refuse(arguments: Sequence[Argument]) -> NoReturn:
        given = [
            _POINTER_BYTES if isinstance(argument, Span) else len(argument)
            for argument in arguments
            if not isinstance(argument, LocalBytes)
        ]
        raise KernelError(
            f"kernel `{name}` has parameters of {[slot.size for slot in slots]} bytes, "
            f"and was given arguments of {given}"
        )

    names = [f"a{position}" for position in range(len(parameters))]
    layout, end, free_slots = f"{_CONFIG}Q", 0, iter(slots)
    values, misfits, local = [], [], []
    for argument, parameter in zip(names, parameters, strict=True):
        if parameter == "local":
            local.append(f"{argument}.nbytes")
            continue
        offset, size = next(free_slots)
        if parameter == "value":
            layout += f"{offset - end}x{size}s"
            values.append(argument)
            misfits.append(f"len({argument}) != {size}")
        else:
            layout += f"{offset - end}xQ"
            values.append(f"{argument}.memory.handle + {argument}.offset")
            if size != _POINTER_BYTES:
                misfits.append("True")
        end = offset + size
    text = _TEMPLATE.format(
        names=", ".join(names),
        misfit=" or ".join(misfits) or "False",
        local=f"allow_local({' + '.join(local)})" if local else 0,
        size=end,
        values=", ".join(values),
        constants="constants(arguments)" if constants else None,
    )
    scope: dict[str, Any] = {
        "function": function,
        "module": module,
        "pack": Struct(layout).pack,
        "refuse": refuse,
        "allow_local": allow_local,
        "constants": constants,
    }
    exec(compile(text, f"<bind of {name}>", "exec"), scope)
    bind: Bind = scope.pop("bind")
    return bind
