"""Spells in C the combining of one value from each work-item of a group.

The order is always one tree: neighbours in pairs, then those pairs in pairs, and so on. So floats
give the same bits on every device, with sub-groups of any width or with none. Shuffles make the
levels within a sub-group. Local memory makes the rest: the entry at the end of each aligned block
comes to hold that block's total, and a running total adds up at most one entry for each level.
"""

from __future__ import annotations

from collections.abc import Sequence
from string import Template

from hetmem._kernel import ir
from hetmem._kernel.emit.c_memory import spaced
from hetmem._kernel.emit.c_numbers import INT32, Numbers, Text

_ON_BOOLS = {
    **dict.fromkeys(("add", "maximum"), "bitwise_or"),
    **dict.fromkeys(("multiply", "minimum"), "bitwise_and"),
}
_RESULT_BYTES = 16
"""The total has a place apart from the entries, so the next call need not wait for its readers."""

# Makes the levels from `low` up to `high`, over the entries from `start` to `stop`.
_SWEEP = """for (hm_uint32 d = low; d < high; d *= 2)
        for (hm_uint32 k = start + 2 * d - 1; k < stop; k += 2 * d)
            entries[k] = $combine(entries[k - d], entries[k]);"""
_PREFIX = """for (; before; before &= before - 1) v = $combine(entries[before - 1], v);
    return v;"""
_ALONE = "const hm_uint32 own = item, count = size, ends = 1;"
_TOGETHER = """
#ifdef hm_sub_group_shuffle
    const hm_uint32 width = hm_sub_group_size, lane = item & (width - 1);
    const hm_uint32 lanes = size - (item - lane) < width ? size - (item - lane) : width;
    const hm_uint32 own = item / width, count = (size + width - 1) / width;
    const hm_uint32 ends = lane + 1 == lanes;
    for (hm_uint32 d = 1; d < width; d *= 2) {
        const hm_uint32 from = lane & d ? (lane & ~(d - 1)) - 1 : lane;
        const $T other = $shuffled;
        if (lane & d) v = $combine(other, v);
    }
#else
    $alone
#endif"""
_SHARE = """$sub_groups
    $space$T *entries = ($space$T *)(scratch + $RESULT_BYTES);
    hm_uint32 done = 1;
    if (ends) entries[own] = v;
    $barrier;$spread"""
# One work-item of a GPU would be slow over many entries. A CPU's take turns in any case.
_SPREAD = """
    if (count > 32) {
        done = 16;
        $sweep(entries, item * 16, item * 16 + 16 < count ? item * 16 + 16 : count - 1, 1, 16);
        $barrier;
    }"""
_TOTAL = """
    if (item == 0) {
        $sweep(entries, 0, count - 1, done, count);
        *($space$T *)scratch = $prefix(entries, count - 1, entries[count - 1]);
    }
    $barrier;
    return *($space$T *)scratch;"""
_RUNNING = """
    if (item == 0) $sweep(entries, 0, count - 1, done, count);
    $barrier;
    v = $prefix(entries, own, v);
    $barrier;
    return v;"""


class Groups:
    """Writes the calls for one kernel. Every work-item of a group must reach each of them.

    `shape` has C expressions for the group's lengths as the device is given them, fastest first:
    literals, or fields of the values if they are known only at launch. `scratch` is a C expression
    for the address of `scratch_bytes` of local memory, aligned to 8. All calls can share it.
    """

    def __init__(self, numbers: Numbers, shape: Sequence[str], scratch: str, cpu: bool) -> None:
        self._numbers, self._scratch, self._cpu = numbers, scratch, cpu
        item = "0"
        for length, place in reversed(list(zip(shape, numbers.dialect.local_id, strict=False))):
            if length != "1":
                item = place if item == "0" else f"{place} + {length} * ({item})"
        self.item = f"((hm_uint32)({item}))"
        """The work-item's number in its group, in C order."""
        self.size = f"((hm_uint32)({' * '.join(shape)}))"

    @staticmethod
    def scratch_bytes(most_items: int, *dtypes: ir.DType) -> int:
        """For groups of up to this many work-items that combine values of these dtypes."""
        sizes = [max(dtype.itemsize, INT32.itemsize) for dtype in dtypes]
        return _RESULT_BYTES + most_items * max(sizes) if sizes else 0

    def combine(self, operation: str, value: Text, running: bool = False) -> Text:
        """An expression that gives each item the group's total, or the total up to its own value.

        The value is a bool, an integer, a float32 or a float64. Minimum and maximum keep NaN. It
        holds barriers, so assign it to a variable in a statement of its own.
        """
        name = self._function(operation, value.dtype, running)
        space = spaced(self._numbers.dialect.local_space)
        scratch = f"({space}hm_uint8 *)({self._scratch})"
        return Text(f"{name}({value.code}, {scratch}, {self.item}, {self.size})", value.dtype)

    def _function(self, operation: str, dtype: ir.DType, running: bool) -> str:
        numbers, dialect = self._numbers, self._numbers.dialect
        operation = _ON_BOOLS.get(operation, operation) if dtype == ir.BOOL else operation
        held, space = numbers.type(dtype), spaced(dialect.local_space)
        words = {"T": held, "space": space, "barrier": dialect.barrier}

        def define(what: str, result: str, parameters: str, body: str) -> str:
            name = f"hm_group_{what}_{operation}_{dtype.name}"
            words[what] = numbers.define(name, result, parameters, fill(body))
            return name

        def fill(text: str) -> str:
            return Template(text).substitute(words, RESULT_BYTES=_RESULT_BYTES, alone=_ALONE)

        combined = numbers.operation(operation, [Text("a", dtype), Text("b", dtype)], dtype)
        entries = f"{space}{held} *entries"
        limits = ", ".join(f"hm_uint32 {name}" for name in ("start", "stop", "low", "high"))
        define("combine", held, f"{held} a, {held} b", f"return {combined.code};")
        define("sweep", "void", f"{entries}, {limits}", _SWEEP)
        define("prefix", held, f"{entries}, hm_uint32 before, {held} v", _PREFIX)
        words["sub_groups"], words["spread"] = _ALONE, "" if self._cpu else fill(_SPREAD)
        if "hm_sub_group_shuffle" in dialect.prelude:
            words["shuffled"] = self._shuffled(dtype)
            words["sub_groups"] = fill(_TOGETHER)
        parameters = f"{held} v, {space}hm_uint8 *scratch, hm_uint32 item, hm_uint32 size"
        body = _SHARE + (_RUNNING if running else _TOTAL)
        return define("running" if running else "total", held, parameters, body)

    def _shuffled(self, dtype: ir.DType) -> str:
        """`v` as the lane `from` has it. A shuffle moves 32 bits."""
        numbers = self._numbers
        dtype = INT32 if dtype == ir.BOOL else dtype
        low, high = (
            f"hm_sub_group_shuffle((hm_uint32)({numbers.bits(dtype)}(v){shift}), from, lanes)"
            for shift in ("", " >> 32")
        )
        bits = f"{low} | (hm_uint64){high} << 32" if dtype.itemsize == 8 else low
        return f"{numbers.from_bits(dtype)}({bits})"
