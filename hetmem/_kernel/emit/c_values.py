"""The one struct in which a kernel gets its numbers: its C declaration, and its bytes."""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from hetmem._kernel import ir
from hetmem._kernel.contract import ArrayLayout, Call
from hetmem._kernel.emit.c_numbers import UINT8, Numbers, Text
from hetmem._kernel.interrupts import raise_if_interrupt

Getter = Callable[[Call, int, int, Mapping[int, ArrayLayout]], Any]
"""Takes the arguments of `Code.fields`, and gives one number."""

_FORMATS = {"b": "?", "i": "bhiq", "u": "BHIQ", "f": " efd"}


class Packer(NamedTuple):
    encode: Callable[..., bytes]
    getters: tuple[Getter, ...]


def _encoder(formats: str) -> Callable[..., bytes]:
    pack = struct.Struct(formats).pack
    if "e" not in formats and "f" not in formats:
        return pack

    def encode(*values: Any) -> bytes:
        try:
            return pack(*values)
        except (struct.error, OverflowError) as error:
            raise_if_interrupt(error)
        # `struct` refuses a float that NumPy rounds to infinity.
        return pack(*map(_rounded, formats[1:], values))

    return encode


def _rounded(code: str, value: float) -> float:
    return float(ir.convert(np.dtype(code), value).real) if code in "ef" else value


class Values:
    """The struct `hm_values`. It holds only the fields that the source asks for."""

    def __init__(self, numbers: Numbers) -> None:
        self.numbers = numbers
        self._fields: dict[str, tuple[ir.DType, Getter]] = {}

    def field(self, name: str, dtype: ir.DType, getter: Getter) -> Text:
        self._fields[name] = dtype, getter
        return Text(f"hm_v.{name}", dtype)

    def argument(self, argument: ir.Argument) -> Text:
        position, dtype = argument.position, argument.dtype
        name = f"scalar_{position}_{dtype.name}" + "_wrapped" * argument.wraps
        if dtype.kind == "c":
            parts = (
                self.field(f"{name}_re", ir.part_of(dtype), lambda c, *_: c.scalars[position].real),
                self.field(f"{name}_im", ir.part_of(dtype), lambda c, *_: c.scalars[position].imag),
            )
            return self.numbers.operation("complex", parts, dtype)
        value = self.field(name, dtype, lambda call, *_: argument.taken_from(call.scalars))
        return Text(f"((int){value.code})", dtype) if dtype.kind == "b" else value

    def finish(self) -> tuple[str, Packer]:
        """The declaration, and what packs it. With larger fields first, none needs padding."""
        fields = sorted(self._fields.items(), key=lambda field: -field[1][0].itemsize)
        lines, formats = [], "<"
        for name, (dtype, _) in fields:
            lines.append(
                f"    {self.numbers.type(UINT8 if dtype.kind == 'b' else dtype)} {name};\n"
            )
            formats += _FORMATS[dtype.kind][dtype.itemsize.bit_length() - 1]
        # Drivers disagree on whether padding at the end counts, so it is spelt out.
        padding = -struct.calcsize(formats) % fields[0][1][0].itemsize
        lines += [f"    hm_uint8 padding_{number};\n" for number in range(padding)]
        formats += "x" * padding
        packer = Packer(_encoder(formats), tuple(getter for _, (_, getter) in fields))
        return f"typedef struct {{\n{''.join(lines)}}} hm_values;", packer
