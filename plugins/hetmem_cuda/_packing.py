"""A launch as one string of bytes, which a stream copies to its own buffer for the driver.

The bytes are a `CUlaunchConfig` that lacks its stream, the size of the kernel's parameters, and
the parameters as the kernel lays them out.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from ctypes import addressof, c_uint64, create_string_buffer
from struct import Struct, calcsize, unpack_from
from typing import Any, NamedTuple, NoReturn

from hetmem.backend import Argument, KernelError, LocalBytes, Parameter, Span, Triple

_CONFIG = "=7I28x"  # The grid, the block and the shared bytes. The rest is zero.
_POINTER_BYTES = 8
STREAM_AT = 32
_SIZE_AT = calcsize(_CONFIG)
_PARAMETERS_AT = _SIZE_AT + 8
_MOST_BYTES = _PARAMETERS_AT + (32 << 10)
_BUFFER_POINTER, _BUFFER_SIZE, _END = 1, 2, 0  # CU_LAUNCH_PARAM_*.

Bind = Callable[[Triple, Triple, Sequence[Argument]], Any]

_TEMPLATE = """
def bind(groups, group, arguments):
    x, y, z = groups
    width, height, depth = group
    [{names}] = arguments
    if {misfit}:
        refuse(arguments)
    packed = pack(x, y, z, width, height, depth, {local}, {size}, {values})
    return function, packed, {inputs}, module
"""


class Slot(NamedTuple):
    """Where a kernel keeps one parameter, in bytes."""

    offset: int
    size: int


class LaunchBuffer:
    """Room for one packed launch. The driver finds it by the addresses `config` and `extra`."""

    def __init__(self) -> None:
        self.bytes = create_string_buffer(_MOST_BYTES)
        self.config = at = addressof(self.bytes)
        options = _BUFFER_POINTER, at + _PARAMETERS_AT, _BUFFER_SIZE, at + _SIZE_AT, _END
        self._options = (c_uint64 * len(options))(*options)
        self.extra = addressof(self._options)


def shape_of(packed: bytes) -> tuple[Triple, Triple, int]:
    """A packed launch's groups, its group, and its bytes of local memory."""
    x, y, z, width, height, depth, local = unpack_from(_CONFIG, packed)
    return (x, y, z), (width, height, depth), local


def write_bind(
    name: str,
    function: int,
    module: object,
    parameters: Sequence[Parameter],
    slots: Sequence[Slot],
    allow_local: Callable[[int], int],
    inputs: Callable[[Sequence[Argument]], object] | None,
) -> Bind:
    """Write one kernel's `bind`, which takes a third of the time of a loop over the arguments.

    It returns `function`, the packed launch, what `inputs` makes of the arguments or None, and
    `module`. Arguments of local memory have no slot: their total passes through `allow_local`.
    A texture is given as the bytes of its handle.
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
        if parameter in ("value", "texture"):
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
        inputs="inputs(arguments)" if inputs else None,
    )
    scope: dict[str, Any] = {
        "function": function,
        "module": module,
        "pack": Struct(layout).pack,
        "refuse": refuse,
        "allow_local": allow_local,
        "inputs": inputs,
    }
    exec(compile(text, f"<bind of {name}>", "exec"), scope)
    bind: Bind = scope.pop("bind")
    return bind
