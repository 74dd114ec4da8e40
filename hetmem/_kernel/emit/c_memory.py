"""Spells arrays in C: their parameters, the addresses of elements, loads, stores and atomics."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod
from typing import NamedTuple

from hetmem._errors import UnsupportedError
from hetmem._kernel import ir
from hetmem._kernel.analysis.affine import Interval
from hetmem._kernel.contract import ArrayLayout, Shape
from hetmem._kernel.emit.c_numbers import INT32, UINT8, Numbers, Text
from hetmem._kernel.emit.c_values import Values
from hetmem._kernel.symbolic import gcd
from hetmem.backend._records import Parameter

_LOCAL_ALIGNMENT = 16


class Storage(NamedTuple):
    """All that the code relies on about where an array argument's elements lie."""

    alignment: int
    """Of every element, up to what its dtype could want."""
    whole: bool
    """Whether the strides are whole numbers of elements."""
    unit_axis: int | None
    small: bool
    """Whether 32 bits hold its lengths, and the distance between any two elements."""
    rotated: int | None
    """The axis of which its block may hold only some rows."""
    wraps: bool
    """Whether those may go round its end. A compiler vectorises better if they do not."""
    constant_bytes: int | None
    """None in global memory. In constant memory its size, or 0 if the dialect need not know."""
    strides: tuple[int | None, ...] = ()
    """For the first axes, those that the code may take as constants."""
    texture: bool = False
    """Whether the kernel is given it as a texture too."""

    @classmethod
    def of(
        cls, dtype: ir.DType, shape: Shape, layout: ArrayLayout, constant_bytes: int | None
    ) -> Storage:
        size, strides = dtype.itemsize, layout.strides
        span, unit_axis = size, None
        for axis, stride in enumerate(strides):
            if stride == size and (unit_axis is None or shape[axis] > 1):
                unit_axis = axis
            span += (abs(stride) or size) * (shape[axis] or 1)
        whole = size > 0 and all(stride % size == 0 for stride in strides)
        alignment = gcd(*strides, layout.offset, layout.alignment, size, 8)
        small = span < (size if whole and _is_plain(dtype, alignment) else 1) << 31
        rotated = None if layout.origin is None else layout.axis
        wraps = rotated is not None and layout.wraps
        return cls(alignment, whole, unit_axis, small, rotated, wraps, constant_bytes)


def _wanted_alignment(dtype: ir.DType) -> int:
    return dtype.itemsize // 2 if dtype.kind == "c" else dtype.itemsize


def _is_plain(dtype: ir.DType, alignment: int) -> bool:
    """Whether C can read this dtype through a pointer to its own type."""
    return dtype in ir.DTYPES and alignment % _wanted_alignment(dtype) == 0


class _Place(NamedTuple):
    space: str
    """The qualifier of its pointer, with a space after it."""
    typed: bool
    """Whether the pointer is to elements, and not to bytes."""
    alignment: int
    counter: ir.DType
    """What its subscripts and strides are held in."""
    shape: Shape | None
    """If it is fixed. It is then in C order."""


class Memory:
    """The arrays of one kernel. Positions that it is given are within their axes."""

    def __init__(
        self,
        program: ir.Program,
        numbers: Numbers,
        values: Values,
        storage: Mapping[int, Storage],
        shapes: Mapping[int, tuple[Interval, ...]],
        narrow: bool,
        group_flag: bool,
    ) -> None:
        self.kinds: list[Parameter] = []
        self.parameters: list[str] = []
        self.declarations: list[str] = []
        """The statements that open the kernel."""
        self.local_bytes = 0
        self._program, self._numbers, self._values = program, numbers, values
        self._storage, self._shapes, self._narrow = storage, shapes, narrow
        self._places: dict[ir.Array, _Place] = {}

        nodes = list(ir.walk(*program.body))
        self._used = {node.array for node in nodes if isinstance(node, ir.Element)}
        self._written = {n.element.array for n in nodes if isinstance(n, ir.Store | ir.Atomic)}
        # To a compiler, `restrict` says that no other work-item's writes can show.
        exchanged = {node.element.array for node in nodes if isinstance(node, ir.Atomic)}
        if any(isinstance(node, ir.Barrier) for node in nodes):
            exchanged = self._written
        # Where paths meet, NVIDIA's compiler can merge the load of a `const restrict` array with
        # that of a written one, and then take the merged load never to change.
        loaded = {node.element.array for node in nodes if isinstance(node, ir.Load)}
        updates = any(array.space == "global" for array in loaded & self._written)
        branches = any(isinstance(node, ir.If | ir.Select | ir.For | ir.While) for node in nodes)
        inputs = loaded - self._written if narrow and updates and branches else set()
        self._unrestricted = exchanged | inputs

        # The parameter for local memory comes after those of the arguments.
        for array in sorted(program.arrays, key=lambda array: array.space == "local"):
            if array.position is not None and array.space != "local":
                self._declare_argument(array, array.position)
            else:
                given = () if array.position is None else shapes[array.position]
                self._declare_fixed(array, array.shape or tuple(length for length, _ in given))
        if group_flag:
            word, address = f"{spaced(numbers.dialect.local_space)}hm_uint32", self.reserve_local(4)
            self.declarations.append(f"{word} *hm_group_failed = ({word} *)({address});")

    def reserve_local(self, nbytes: int) -> str:
        """The address of so many more bytes of local memory. Ask before reading `parameters`."""
        start, nbytes = self.local_bytes, max(nbytes, 1)
        self.local_bytes += nbytes + -nbytes % _LOCAL_ALIGNMENT
        if not start:
            self._declare_local_block()
        return f"({spaced(self._numbers.dialect.local_space)}hm_uint8 *)hm_local + {start}"

    @property
    def all_typed(self) -> bool:
        """Whether no array's elements have to be put together from their bytes."""
        return all(place.typed for place in self._places.values())

    def unit_axis(self, array: ir.Array) -> int | None:
        """The axis along which an argument's elements are neighbours in memory, if there is one."""
        storage = None if array.position is None else self._storage.get(array.position)
        return None if storage is None else storage.unit_axis

    def _pointee(self, array: ir.Array) -> str:
        typed = self._places[array].typed and array.dtype.kind != "b"
        return self._numbers.type(array.dtype if typed else UINT8)

    def _point(self, array: ir.Array, const: str, address: str) -> None:
        if array in self._used:
            pointee, rows = (
                f"{self._places[array].space}{const}{self._pointee(array)}",
                self._rows(array),
            )
            name, cast = (f"(*{n}){rows}" if rows else f"*{n}" for n in (array.name, ""))
            self.declarations.append(f"{pointee} {name} = ({pointee} {cast})({address});")

    def _rows(self, array: ir.Array) -> str:
        """Compilers share out the addressing of a fixed array best if they see its shape."""
        place = self._places[array]
        return "".join(f"[{length or 1}]" for length in (place.shape or ())[1:] if place.typed)

    def _declare_argument(self, array: ir.Array, position: int) -> None:
        dialect, storage = self._numbers.dialect, self._storage[position]
        constant = storage.constant_bytes is not None
        space = spaced(dialect.constant_space if constant else dialect.global_space)
        typed = storage.whole and _is_plain(array.dtype, storage.alignment)
        index = INT32 if self._narrow and storage.small else ir.INT64
        self._places[array] = _Place(space, typed, storage.alignment, index, None)

        block = f"hm_block_{position}"
        const = "" if array in self._written else "const "
        restrict = "" if array in self._unrestricted else spaced(dialect.restrict)
        self.parameters.append(f"{space}{const}hm_uint8 *{restrict}{block}")
        if constant and dialect.constant_block is not None:
            block = f"hm_constant_{len(self.kinds)}"
            declaration = dialect.constant_block.format(name=block, size=storage.constant_bytes)
            self._numbers.definitions[block] = declaration
        elif array in self._used:
            offset = self._values.field(
                f"offset_{position}", ir.INT64, lambda c, f, r, layouts: layouts[position].offset
            )
            block += f" + {offset.code}"
        self.kinds.append("constant" if constant else "global")
        self._point(array, const, block)

    def _declare_fixed(self, array: ir.Array, shape: Shape) -> None:
        local, size = array.space == "local", array.dtype.itemsize
        space = spaced(self._numbers.dialect.local_space) if local else ""
        index = INT32 if self._narrow else ir.INT64
        self._places[array] = _Place(space, array.dtype in ir.DTYPES, gcd(size, 8), index, shape)
        if local:
            self._point(array, "", self.reserve_local(prod(shape) * size))
        else:
            bounds = f"[{(*shape, 1)[0] or 1}]{self._rows(array)}"
            self.declarations.append(f"{self._pointee(array)} {array.name}{bounds};")

    def _declare_local_block(self) -> None:
        dialect = self._numbers.dialect
        self.kinds.append("local")
        if dialect.local_block is None:
            # Drivers align the block for the type that it points to.
            self.parameters.append(f"{spaced(dialect.local_space)}hm_uint64 *hm_local")
        else:
            self._numbers.definitions["hm_local"] = dialect.local_block.format(name="hm_local")

    def index_type(self, array: ir.Array) -> ir.DType:
        return self._places[array].counter

    def length(self, array: ir.Array, axis: int) -> Text:
        place, position = self._places[array], array.position
        if place.shape is not None or position is None:
            return self._numbers.constant((place.shape or ())[axis], place.counter)
        least, most = self._shapes[position][axis]
        if least == most:
            return self._numbers.constant(least, place.counter)
        return self._values.field(
            f"length_{position}_{axis}", place.counter, lambda call, *_: call.shapes[position][axis]
        )

    def from_end(self, position: Text, length: Text) -> Text:
        """A position that may be negative, counted from the start."""
        held = self._numbers.type(position.dtype)
        name = self._numbers.define(
            f"hm_from_end_{position.dtype.name}",
            held,
            f"{held} at, {held} length",
            "return at < 0 ? at + length : at;",
        )
        return Text(f"{name}({position.code}, {length.code})", position.dtype)

    def _stride(self, array: ir.Array, axis: int) -> str:
        place, position = self._places[array], array.position
        unit = array.dtype.itemsize if place.typed else 1
        if place.shape is not None or position is None:
            return str(prod((place.shape or ())[axis + 1 :]) * array.dtype.itemsize // unit)
        if axis == self._storage[position].unit_axis:
            return str(array.dtype.itemsize // unit)
        if (stride := dict(enumerate(self._storage[position].strides)).get(axis)) is not None:
            return f"({stride // unit})"
        return self._values.field(
            f"stride_{position}_{axis}",
            place.counter,
            lambda c, f, r, layouts: layouts[position].strides[axis] // unit,
        ).code

    def _row(self, array: ir.Array, axis: int, row: Text) -> Text:
        """Where a row lies in a block that may hold only some."""
        position = array.position
        if position is None or array.space == "local" or self._storage[position].rotated != axis:
            return row
        origin = self._values.field(
            f"origin_{position}",
            row.dtype,
            lambda c, f, r, held: (held[position].origin or 0) % (c.shapes[position][axis] or 1),
        )
        shifted = Text(f"{row.code} - {origin.code}", row.dtype)
        if not self._storage[position].wraps:
            return Text(f"({shifted.code})", row.dtype)
        return self.from_end(shifted, self.length(array, axis))

    def _distance(self, element: ir.Element, positions: Sequence[Text]) -> str:
        """What goes between the brackets of a typed array, or else a number of bytes."""
        array = element.array
        if self._rows(array):
            return "][".join(position.code for position in positions)
        positions = [self._row(array, axis, each) for axis, each in enumerate(positions)]
        strides = [self._stride(array, axis) for axis in range(array.ndim)]
        strides += [str(inner.stride) for inner in element.inner]
        terms = [
            position.code if stride == "1" else f"{position.code} * {stride}"
            for position, stride in zip(positions, strides, strict=True)
        ]
        shifted = bool(element.offset) and not self._places[array].typed
        return " + ".join(terms + [str(element.offset)] * shifted) or "0"

    def _direct(self, element: ir.Element, distance: str, const: str = "") -> str | None:
        """The element as an lvalue, if its alignment and byte order allow one."""
        place, name = self._places[element.array], element.array.name
        if place.typed:
            part = (
                "" if element.stored == element.array.dtype else ".im" if element.offset else ".re"
            )
            return f"{name}[{distance}]{part}"
        alignment = gcd(place.alignment, element.offset, *(inner.stride for inner in element.inner))
        if not _is_plain(element.stored, alignment):
            return None
        held = self._numbers.type(UINT8 if element.stored.kind == "b" else element.stored)
        return f"(*({place.space}{const}{held} *)({name} + ({distance})))"

    def load(self, element: ir.Element, positions: Sequence[Text]) -> Text:
        distance = self._distance(element, positions)
        code = self._direct(element, distance, "const ")
        if code is None:
            name = self._bytewise("load", element.stored, element.array)
            code = f"{name}({element.array.name} + ({distance}))"
        dtype = element.stored.newbyteorder("=")
        return Text(f"({code} != 0)" if dtype.kind == "b" else code, dtype)

    def store(self, element: ir.Element, positions: Sequence[Text], value: Text) -> str:
        distance = self._distance(element, positions)
        target = self._direct(element, distance)
        if target is not None:
            return f"{target} = {value.code};"
        name = self._bytewise("store", element.stored, element.array)
        return f"{name}({element.array.name} + ({distance}), {value.code});"

    def _bytewise(self, verb: str, stored: ir.DType, array: ir.Array) -> str:
        """A function that loads or stores a number at any alignment, in its own byte order."""
        numbers, size, space = self._numbers, stored.itemsize, self._places[array].space
        dtype, swapped = stored.newbyteorder("="), not stored.isnative
        held = numbers.type(dtype)
        if dtype.kind == "c":
            part = self._bytewise(
                verb, ir.part_of(dtype).newbyteorder("S" if swapped else "="), array
            )
            load = f"{held} z = {{{part}(p), {part}(p + {size // 2})}};\n    return z;"
            store = f"{part}(p, a.re);\n    {part}(p + {size // 2}, a.im);"
        else:
            word = numbers.type(ir.unsigned(size))
            shifts = list(enumerate(range(0, 8 * size, 8)[:: -1 if swapped else 1]))
            joined = " | ".join(f"({word})p[{at}] << {shift}" for at, shift in shifts)
            load = f"return {numbers.from_bits(dtype)}({joined});"
            store = f"{word} bits = {numbers.bits(dtype)}(a);" + "".join(
                f"\n    p[{at}] = (hm_uint8)(bits >> {shift});" for at, shift in shifts
            )
        where = "".join(filter(str.isalnum, space))
        name = f"hm_{verb}_{where}_{'swapped_' * swapped}{dtype.name}"
        if verb == "load":
            return numbers.define(name, held, f"{space}const hm_uint8 *p", load)
        return numbers.define(name, "void", f"{space}hm_uint8 *p, {held} a", store)

    def atomic(
        self, node: ir.Atomic, positions: Sequence[Text], value: Text, expected: Text | None = None
    ) -> str:
        """An expression for the old value."""
        numbers, array, dtype = self._numbers, node.element.array, value.dtype
        target = self._direct(node.element, self._distance(node.element, positions))
        if target is None:
            raise UnsupportedError(
                f"kernel `{self._program.name}` updates `{array.label}` atomically, but its "
                f"elements are not aligned to {dtype.itemsize} bytes. Pass an aligned copy.\n"
                f"  {node.element.line}"
            )
        space, held = self._places[array].space, numbers.type(dtype)
        word = numbers.type(ir.unsigned(dtype.itemsize))
        exchange = numbers.dialect.compare_exchange[dtype.itemsize // 8]
        if expected is not None:
            a, b = (f"{numbers.bits(dtype)}({each.code})" for each in (expected, value))
            return f"{numbers.from_bits(dtype)}({exchange}(({space}{word} *)&{target}, {a}, {b}))"
        old, new = "", "a"
        if node.operation != "exchange":
            old = f"{held} old = {numbers.from_bits(dtype)}(seen);\n        "
            operands = [Text("old", dtype), Text("a", dtype)]
            new = numbers.operation(ir.UPDATES[node.operation], operands, dtype).code
        body = f"""{space}{word} *q = ({space}{word} *)p;
    {word} seen = {exchange}(q, ({word})0, ({word})0);
    for (;;) {{
        {old}{word} expected = seen, wanted = {numbers.bits(dtype)}({new});
        if (wanted != expected) seen = {exchange}(q, expected, wanted);
        if (seen == expected) break;
    }}
    return {numbers.from_bits(dtype)}(seen);"""
        name = f"hm_atomic_{node.operation}_{array.space}_{dtype.name}"
        numbers.define(name, held, f"{space}{held} *p, {held} a", body)
        return f"{name}(&{target}, {value.code})"


def spaced(qualifier: str) -> str:
    return f"{qualifier} " if qualifier else ""
