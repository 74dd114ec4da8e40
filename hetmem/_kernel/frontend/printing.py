"""`print`: a work-item records its numbers in a log, and the host makes the text of them.

The log and its count of words are two hidden arguments. A record is the number of its `print`,
the item's index, and then a word for each number, or two for a complex one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from hetmem._kernel import ir
from hetmem._kernel.frontend import access, bits, choices, limits, vectors, views
from hetmem._kernel.frontend.builder import Builder, int64
from hetmem._kernel.frontend.formulas import Term
from hetmem._kernel.frontend.values import (
    NONE,
    Either,
    Number,
    Static,
    Time,
    Value,
    Vector,
    View,
    describe,
    kind_of,
)
from hetmem._kernel.interrupts import raise_if_interrupt

Reader = Callable[[Iterator[int]], Any]
"""Takes a value's words from the log, and gives the value as Python has it."""
_CONVERSIONS: dict[object, Callable[[Any], Any]] = {"s": str, "r": repr, "a": ascii}


class Log(NamedTuple):
    counter: View
    words: View
    readers: list[Reader]
    """For each `print`, what gives its text. The list is shared by all of a kernel's programs."""


def new_log() -> tuple[np.ndarray[Any, Any], np.ndarray[Any, Any]]:
    return np.zeros(1, np.uint32), np.zeros(limits.PRINTED_WORDS, np.uint64)


def text_of(readers: Sequence[Reader], rank: int, count: Any, log: Any) -> str:
    """What a launch printed, in the order of the Python loop."""
    words, lines = iter(log[: count[0]].tolist()), []
    while number := next(words, 0):
        item = [next(words) for _ in range(rank)]
        lines.append((item, readers[number - 1](words)))
    lines.sort(key=lambda line: line[0])
    cut = "[hetmem: the kernel printed more, which is left out]\n" * bool(count[0] > len(log))
    return "".join(text for _, text in lines) + cut


def lower(builder: Builder, log: Log, args: list[Value], named: dict[str, Value]) -> Value:
    for k, arg in enumerate(args):
        if isinstance(arg, Either):
            kept = [choices.held(builder, other, copy=False) for other in args]
            for position, option in enumerate(arg.options):
                with builder.collect() as statements:
                    lower(builder, log, [*kept[:k], option, *kept[k + 1 :]], named)
                builder.emit(ir.If(choices.is_option(builder, arg, position), (*statements,), ()))
            return NONE
    ends = {"sep": " ", "end": "\n"}
    for name, value in named.items():
        if name in ends and isinstance(value, Static) and value.kind == "text":
            ends[name] = str(value.value)
        elif name != "flush" and value != NONE:
            raise builder.error(
                "in a kernel, print() takes strings as sep= and end=, and no file=."
            )
    words = [
        builder.cast(Number(ir.Coordinate("index", k)), ir.UINT64) for k in range(builder.rank)
    ]
    readers = [_record(builder, arg, words) for arg in args]

    def text(source: Iterator[int]) -> str:
        return ends["sep"].join([str(read(source)) for read in readers]) + ends["end"]

    try:
        text(iter([0] * len(words)))
    except (TypeError, ValueError) as error:
        raise_if_interrupt(error)
        raise builder.error(f"this cannot be printed: {error}. Change the format.") from None
    log.readers.append(text)
    _append(builder, log, [ir.Constant(len(log.readers), ir.UINT64), *words])
    return NONE


def _append(builder: Builder, log: Log, words: list[ir.Expression]) -> None:
    counter = access.element(builder, views.at(builder, log.counter, (int64(0),)))
    dtype, room = counter.stored, limits.PRINTED_WORDS
    old = builder.variable(dtype)
    builder.emit(ir.Atomic("add", counter, ir.Constant(len(words), dtype), old))
    start = Term.of(builder, Number(old), ir.INT64)
    with builder.collect() as stores:
        for k, word in enumerate(words):
            place = views.at(builder, log.words, (Number((start + k).node),))
            access.store(builder, place, Number(word))
    # Lowering the count again keeps it from wrapping, however much is printed.
    full = ir.Atomic("min", counter, ir.Constant(room + 1, dtype), None)
    builder.emit(ir.If((start > room - len(words)).node, (full,), tuple(stores)))


def _record(builder: Builder, value: Value, words: list[ir.Expression]) -> Reader:
    value = access.operand(builder, value)
    if isinstance(value, Static) and value.kind in ("text", "dtype", "none"):
        constant = value.value
        return lambda _: constant
    if isinstance(value, Time):
        ticks, unit = _record(builder, value.ticks, words), value.dtype
        return lambda source: ticks(source).view(unit)
    if isinstance(value, View) and not value.ndim:
        record = value.dtype
        fields = tuple(views.field(builder, value, name) for name in record.names or ())
        read_fields = _record(builder, fields, words)
        return lambda source: np.array(read_fields(source), record)[()]
    if isinstance(value, tuple) and kind_of(value)[0] not in ("image", "random generator"):
        parts, kind = [_record(builder, item, words) for item in value], kind_of(value)[0]
        join = {"string": "".join, "format": _formatted}.get(kind, tuple)
        return lambda source: join([read(source) for read in parts])
    if isinstance(value, View | Vector):
        vector = vectors.of(builder, value)
        items, shape = _record(builder, vector.items, words), vector.shape
        return lambda source: np.array(items(source)).reshape(shape)
    if not isinstance(value, Number):
        raise builder.error(f"{describe(value)} cannot be printed. Print numbers and arrays.")
    return _record_number(builder, value, words)


def _formatted(parts: list[Any]) -> str:
    value, conversion, specification = parts
    return format(_CONVERSIONS.get(conversion, lambda same: same)(value), specification)


def _record_number(builder: Builder, value: Number, words: list[ir.Expression]) -> Reader:
    if value.is_python and (constant := value.constant) is not None:
        return lambda _: constant
    dtype, python, value = value.dtype, value.is_python, builder.hold(value)
    real = ir.part_of(dtype) if dtype.kind == "c" else dtype
    word, names = ir.unsigned(real.itemsize), ("real", "imag")[: 1 + (dtype.kind == "c")]
    for name in names:
        part = bits.reinterpret(builder, access.part(builder, value, name), word)
        words.append(builder.cast(part, ir.UINT64))

    def read(source: Iterator[int]) -> Any:
        number = np.array([next(source) for _ in names], word).view(dtype)[0]
        return number.item() if python else number

    return read
