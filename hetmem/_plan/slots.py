"""Checking a launch's arrays against the kernel and one another, and giving each a slot."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any, cast

from hetmem._errors import AccessError, UnsupportedError
from hetmem._kernel.contract import Call, Usage
from hetmem._kernel.symbolic import Trace, estimate
from hetmem._memory import regions
from hetmem._memory.layout import Layout, is_c_contiguous
from hetmem._memory.operand import Operand
from hetmem._options import Placement
from hetmem._placement.facts import NO_HOST_ATOMICS
from hetmem._placement.tuning import HABIT
from hetmem._plan.frame import read_host, read_packed, type_of
from hetmem._plan.kernels import Typed
from hetmem._plan.records import Slot
from hetmem._plan.steps import Window
from hetmem._units import size_text


def identical(a: Operand, b: Operand) -> bool:
    """Whether two operands of one type are the same view."""
    if a.address != b.address or a.shape != b.shape or not a.nbytes:
        return False
    return all(n == 1 or x == y for n, x, y in zip(a.shape, a.strides, b.strides, strict=True))


def overlap(a: Operand, b: Operand) -> bool:
    return a.start < b.stop and b.start < a.stop and regions.intersect(a.region, b.region)


def find_aliases(values: Sequence[Any]) -> dict[int, list[int]]:
    """By the first position of each distinct array, all the positions that it has."""
    names: dict[int, list[int]] = {}
    for position, value in enumerate(values):
        if isinstance(value, Operand):
            same = (p for p in names if type_of(values[p]) == type_of(value))
            first = next((p for p in same if identical(values[p], value)), position)
            names.setdefault(first, []).append(position)
    return names


def check_use(trace: Trace, kernel: Typed, position: int, operand: Operand, usage: Usage) -> None:
    name, traits = kernel.parameters[position], operand.traits
    mode = None if traits.mode == "constant" else traits.mode
    if (mode == "read" and usage.writes) or (mode in ("write", "discard_write") and usage.reads):
        raise AccessError(
            f"`{name}` was declared {mode!r}, but the kernel "
            f"{'writes' if mode == 'read' else 'reads'} it. Declare it 'read_write'."
        )
    if usage.writes or mode not in (None, "read"):
        operand.check_writable(f"`{name}`")
    if traits.source == "foreign" and usage.atomic and not kernel.target.info.host_atomics:
        if operand.site is not None and operand.site.span.memory.address is not None:
            raise UnsupportedError(
                f"`{name}` is another library's array in host memory, where {kernel.target.id} has "
                "no atomics. Make it in device or shared memory."
            )
        trace.require(f"values[{position}].site.span.memory.address is None")
    if traits.source == "foreign" and kernel.is_native:
        offset = trace.read(f"values[{position}].offset", operand.offset)
        if offset % kernel.target.info.alignment or traits.order != "C":
            raise UnsupportedError(
                f"native code needs `{name}` C-contiguous and aligned. Pass a copy of it."
            )


def make_slot(
    trace: Trace,
    kernel: Typed,
    call: Call,
    values: Sequence[Any],
    positions: Sequence[int],
    usage: Usage,
    placement: Placement,
) -> Slot:
    """One array, which the kernel knows under one name or several. Its window is still traced."""
    first, traits = positions[0], {p: values[p].traits for p in positions}
    modes = {each.mode for each in traits.values()}
    if modes == {"discard_write"}:
        usage = replace(usage, writes=True, overwrites=True)
    elif "read_write" in modes or {"read", "discard_write"} <= modes:
        usage = replace(usage, reads=True, writes=True, overwrites=False)
    elif modes & {"write", "discard_write"}:
        usage = replace(usage, writes=True)
    # A plain array must hold its results on return, so it stands for a buffer over it.
    position = min(positions, key=lambda p: (not traits[p].writable, values[p].storage is not None))
    operand, shape, source = values[position], call.shapes[first], traits[position].source
    declared = (each.placement for each in traits.values() if each.placement != "auto")
    slot = Slot(first, position, kernel.parameters[first], usage.writes, deque(maxlen=HABIT))
    slot.placement = cast(Placement, next(declared, placement).replace("any", "auto"))
    if source in ("in_place", "foreign"):  # these are used where they lie, with no hidden copy
        kernel.textures.discard(first)
    elif first in kernel.textures:
        slot.placement, slot.note = "copy", "an image with exact=False is never zero-copy here"
    slot.movable = operand.nbytes > 0 and source != "foreign"

    if usage.halo is not None:
        low, high = usage.halo
        window = Window(usage.rate, low, high + 1 - usage.rate)
        if slot.movable:
            estimate(high - low), estimate(usage.rate)
        # Two chunks must not write back the same row.
        goes_round = usage.writes and usage.wraps
        goes_round = goes_round and usage.rate * call.extent[0] > shape[usage.axis]
        if not (goes_round or (usage.writes and window.high > window.low)):
            slot.window = window
    slot.usage = replace(usage, halo=None, rate=1)

    slot.keeps = operand.storage is not None and source != "in_place"
    if slot.movable and (kernel.is_native or usage.atomic):
        slot.alignment = kernel.target.info.alignment if kernel.is_native else 1
        slot.misfit = _misfit(kernel, read_host(trace, position, operand, shape))
        if slot.keeps and traits[position].packs:
            packed = read_packed(trace, position, operand, shape)
            slot.keeps = not packed.address % slot.alignment and not _misfit(kernel, packed)
        else:
            slot.keeps = False
        if usage.atomic and not kernel.target.info.host_atomics:
            slot.misfit = slot.misfit or NO_HOST_ATOMICS
    fixed = source != "follows"  # placement does not apply to an allocation
    slot.settles_on_device = (
        slot.keeps and traits[position].packs and (fixed or slot.placement in ("auto", "copy"))
    )
    slot.settles_in_place = not slot.misfit and (fixed or slot.placement in ("auto", "zero_copy"))
    if "constant" in modes:
        limit = size_text(kernel.target.info.limits.constant_memory)
        spilled = f"spilled to global memory: it does not fit the {limit} of constant memory"
        slot.note = spilled if first in kernel.spilled else "constant memory"
    elif source == "foreign":
        slot.note = "another library's device array"
    elif fixed and source != "plain":
        slot.note, slot.placement = "an allocation stays where its kind puts it", "auto"
    return slot


def why_whole(slot: Slot) -> str | None:
    """What keeps an array from being cut, to follow its name. None if no subscript does."""
    if (line := slot.obstacle) is not None:
        return f"has a subscript that does not follow the index, at line {line.number}: {line.text}"
    if slot.window is None and slot.writes:
        return "has rows that several work-items write"
    return None


def _misfit(kernel: Typed, layout: Layout) -> str | None:
    """Why native code or an atomic cannot use an array that lies so."""
    start, shape, strides, dtype = layout
    if kernel.is_native and not is_c_contiguous(shape, strides, dtype.itemsize):
        return "native code needs it C-contiguous"
    if any(step % dtype.alignment for step in (start, *strides)):
        return "it is not aligned for its dtype"
    return None


def guard_overlaps(
    trace: Trace, slots: Sequence[Slot], names: Mapping[int, list[int]], values: Sequence[Any]
) -> list[Slot]:
    """Guard how the arrays lie to one another. Gives the inputs that overlap an output."""

    def require(condition: str, a: int, b: int) -> None:
        text = condition.format(a=f"values[{a}]", b=f"values[{b}]")
        trace.require(text, identical=identical, overlap=overlap)

    for first, (_, *others) in names.items():
        for other in others:
            require("{a} is {b} or identical({a}, {b})", first, other)
    stale: dict[Slot, None] = {}
    for a, b in combinations(slots, 2):
        x, y = values[a.position], values[b.position]
        if not (a.writes or b.writes):
            if not (x.storage and y.storage) and type_of(x) == type_of(y):  # or it would move twice
                require("{a}.address != {b}.address or not identical({a}, {b})", a.first, b.first)
        elif not overlap(x, y):
            apart = "{a}.stop <= {b}.start or {b}.stop <= {a}.start or not overlap({a}, {b})"
            require(apart, a.first, b.first)
        elif a.writes and b.writes:
            raise ValueError(
                f"`{a.name}` and `{b.name}` are both written, and overlap without being "
                "the same view. Pass disjoint arrays, or the very same one."
            )
        else:
            same = "not identical({a}, {b})" if type_of(x) == type_of(y) else "True"
            require("overlap({a}, {b}) and " + same, a.first, b.first)
            stale[b if a.writes else a] = None
    return list(stale)
