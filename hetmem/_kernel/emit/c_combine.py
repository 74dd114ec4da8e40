"""Writes the kernel that combines a tiled launch's copies into its arrays, or first clears them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from hetmem._kernel import ir
from hetmem._kernel.analysis.survey import Given
from hetmem._kernel.contract import Call
from hetmem._kernel.emit.c_kernel import Emitted, assembled
from hetmem._kernel.emit.c_memory import Memory, Storage, spaced
from hetmem._kernel.emit.c_numbers import INT32, Numbers
from hetmem._kernel.emit.c_tiles import group_number
from hetmem._kernel.emit.c_totals import Totals, scratch_parameter
from hetmem._kernel.emit.c_values import Values
from hetmem._kernel.emit.grid import Grid, ceil_quotient
from hetmem._kernel.emit.tiling import Copies, Scheme, slot_bytes
from hetmem.backend import Dialect

_FEW = 16
"""A GPU's work-item combines up to this many copies alone."""

_CLEAR = """\
    if ({clears})
        for (hm_int32 at = hm_group * {items} + hm_item; at < {number} * {size}; at += {everyone})
            {copies}[at] = {identity};
"""
# A work-item has one element. It folds the later half of the copies onto the earlier, in place.
_ON_A_CPU = """\
    if (!{clears} && hm_group * {items} + hm_item < {size}) {{
        const hm_int32 place = hm_group * {items} + hm_item;
        {global_space}{type} *own = {copies} + place;
        for (hm_int32 count = {number}, rest; count > 1; count = rest) {{
            rest = (count + 1) / 2;
            for (hm_int32 k = 0; k < count - rest; k++) own[k * {size}] = {folded};
        }}
        const {type} total = *own;
        if ({counts}) {into_array}
    }}
"""
# A group has `width` elements. The work-items of each share its copies, and then make a tree.
# Eight loads are in flight at a time.
_ON_A_GPU = """\
    {{
        const hm_int32 width = {width}, place = hm_group * width + hm_item % width;
        const hm_int32 count = !{clears} && place < {size} ? {number} : 0;
        {local_space}{type} *totals = ({local_space}{type} *)({room});
        {type} total = {identity};
        for (hm_int32 k = hm_item / width; k < count;) {{
            {type} run = {identity};
            for (hm_int32 n = 0; n < 8 && k < count; n++) {{
                #pragma unroll
                for (hm_int32 m = 0; m < 8; m++, k += {items} / width) {{
                    {type} copy = {identity};
                    if (k < count) copy = {copies}[k * {size} + place];
                    run = {run};
                }}
            }}
            total = {total};
        }}
        totals[hm_item] = total;
        for (hm_int32 apart = {items} / 2; apart > 0; apart /= 2) {{
            {barrier};
            if (hm_item < apart && apart >= width) totals[hm_item] = total = {joined};
        }}
        if (hm_item < width && ({counts})) {into_array}
    }}
"""


def _width(copies: Copies, items: int, cpu: bool) -> int:
    """How many elements a group takes. It is a power of two."""
    if cpu or copies.number <= _FEW:
        return items
    return min(8, items) if copies.size >= items else 1


def combining_groups(call: Call, cpu: bool) -> int:
    scheme: Scheme = call.tiling.scheme
    counts = [
        ceil_quotient(
            copies.size * (copies.number if call.tiling.clears else 1),
            8 * scheme.combiners if call.tiling.clears else _width(copies, scheme.combiners, cpu),
        )
        for part, copies in zip(scheme.parts, call.tiling.copies, strict=True)
        if not part.direct
    ]
    return max(counts)


def left_to_combiner(program: ir.Program, scheme: Scheme) -> frozenset[int]:
    """The positions of the arrays whose every use goes to a copy."""
    copied = {id(e) for part in scheme.parts if not part.direct for e in part.reduction.elements}
    elements = [node for node in ir.walk(*program.body) if isinstance(node, ir.Element)]
    touched = {element.array for element in elements if id(element) not in copied}
    return frozenset(array.position or 0 for array in scheme.targets if array not in touched)


def write_combiner(
    program: ir.Program,
    dialect: Dialect,
    grid: Grid,
    given: Given,
    storage: Mapping[int, Storage],
    scheme: Scheme,
) -> Emitted:
    parts = {number: part for number, part in enumerate(scheme.parts) if not part.direct}
    stores = (
        ir.Store(part.reduction.element, ir.Constant(0, part.reduction.dtype))
        for part in parts.values()
    )
    program = replace(program, arrays=scheme.targets, body=tuple(stores))
    numbers, items, cpu = Numbers(dialect), scheme.combiners, grid.cpu
    values = Values(numbers)
    memory = Memory(program, numbers, values, storage, given.shapes, False, False)
    number = group_number(dialect, values, grid, lambda call: combining_groups(call, cpu))
    groups = values.field("groups", INT32, lambda call, *_: combining_groups(call, cpu)).code
    clears = values.field("clears", INT32, lambda call, *_: int(call.tiling.clears)).code
    lines = [
        *memory.declarations,
        f"const hm_int32 hm_group = (hm_int32)({number});",
        f"const hm_int32 hm_item = (hm_int32){dialect.local_id[0]};",
    ]
    text = "".join(f"    {line}\n" for line in lines)
    for k, part in parts.items():
        totals = Totals(k, part, numbers, values, memory)
        size, copies = totals.size(), totals.copies()
        words = {
            "clears": clears,
            "items": items,
            "everyone": f"{groups} * {items}",
            "number": totals.field("copies", lambda each: each.number),
            "size": size,
            "copies": copies,
            "type": totals.type,
            "identity": totals.identity.code,
            "counts": totals.counts("total"),
            "into_array": totals.into_array(totals.positions("place"), "total"),
        }
        text += _CLEAR.format(**words) * (not part.fills)
        if cpu:
            folded = totals.combined(f"own[k * {size}]", f"own[(k + rest) * {size}]")
            text += _ON_A_CPU.format(
                **words, global_space=spaced(dialect.global_space), folded=folded
            )
            continue
        text += _ON_A_GPU.format(
            **words,
            width=totals.field("width", lambda each: _width(each, items, cpu)),
            local_space=spaced(dialect.local_space),
            room=memory.reserve_local(items * slot_bytes(totals.dtype)),
            run=totals.combined("run", "copy"),
            total=totals.combined("total", "run"),
            joined=totals.combined("total", "totals[hm_item + apart]"),
            barrier=dialect.barrier,
        )
    further = [scratch_parameter(numbers)]
    symbol, group = f"{program.symbol}_combine", (items, 1, 1)
    return assembled(symbol, group, values, memory, further, text.splitlines())
