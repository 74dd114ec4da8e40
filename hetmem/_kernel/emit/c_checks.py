"""Spells a kernel's checks in C: testing a subscript, noting a fault, and reporting it.

A work-item notes its first fault in a variable, and goes on: a bad load gives 0, and a bad store is
skipped. So a check needs no jump, and loops still unroll and vectorise. At its end, the first
faulting item to take the launch's lock writes the report.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from hetmem._kernel import ir
from hetmem._kernel.contract import Check
from hetmem._kernel.emit.c_memory import spaced
from hetmem._kernel.emit.c_numbers import UINT32, Numbers, Text
from hetmem._kernel.emit.c_values import Values

REPORT_FORMAT = "<qqq3q"
"""The fault's number from 1, or 0 for none; its two values; and the work-item's index."""

FAILED = "hm_fault.number"
_NOTE = "if (!fault->number) { fault->number = number; fault->a = a; fault->b = b; }"


class Checks:
    """`wanted` are the checks that the kernel is to make."""

    def __init__(self, numbers: Numbers, values: Values, wanted: Collection[Check]) -> None:
        self.wanted = wanted
        self.faults: list[ir.Fail] = []
        """By their numbers, less 1."""
        self._numbers, self._values = numbers, values
        self._number: dict[Check, int] = {}
        self._temporaries: dict[str, ir.DType] = {}
        if wanted:
            fields = "hm_uint32 number; hm_int64 a, b;"
            numbers.definitions["hm_unlikely"] = (
                "#ifndef hm_unlikely\n#define hm_unlikely(x) (x)\n#endif"
            )
            numbers.definitions["hm_note"] = f"typedef struct {{ {fields} }} hm_note;"

    def within(self, *nodes: ir.Node) -> bool:
        """Whether any of these nodes, or of those under them, is checked."""
        return bool(self.wanted) and any(
            check in self.wanted for node in ir.walk(*nodes) for check in checks_of(node)
        )

    def _numbered(self, check: Check, fault: ir.Fail) -> int:
        if check not in self._number:
            self.faults.append(fault)
            self._number[check] = len(self.faults)
        return self._number[check]

    def _note(self) -> str:
        parameters = "hm_note *fault, hm_uint32 number, hm_int64 a, hm_int64 b"
        return self._numbers.define("hm_fail", "void", parameters, _NOTE)

    def fail(self, node: ir.Fail, values: Sequence[Text]) -> str:
        a, b = [*(value.code for value in values), "0", "0"][:2]
        return f"{self._note()}(&hm_fault, {self._numbered((id(node), 0), node)}u, {a}, {b});"

    def subscript(
        self, element: ir.Element, axis: int, position: Text, length: Text, negative: bool
    ) -> tuple[str, Text]:
        """A test that must pass first, and then the position, counted from the start."""
        numbers, dtype = self._numbers, position.dtype
        number = self._numbered((id(element), axis), ir.out_of_bounds(element, axis))
        held, word = numbers.type(dtype), numbers.type(ir.unsigned(dtype.itemsize))
        body = (
            f"*from_start = {'at < 0 ? at + length : at' if negative else 'at'};\n"
            f"    int inside = ({word})*from_start < ({word})length;\n"
            f"    if (hm_unlikely(!inside)) {self._note()}(fault, number, at, length);\n"
            "    return inside;"
        )
        test = numbers.define(
            f"hm_check_{'signed_' * negative}{dtype.name}",
            "int",
            f"hm_note *fault, hm_uint32 number, {held} at, {held} length, {held} *from_start",
            body,
        )
        # One element may be named twice in an expression, whose parts C evaluates in any order.
        self._temporaries[name := f"hm_at_{len(self._temporaries)}"] = dtype
        code = f"{test}(&hm_fault, {number}u, {position.code}, {length.code}, &{name})"
        return code, Text(name, dtype)

    def parameters(self) -> list[str]:
        space = spaced(self._numbers.dialect.global_space)
        return [f"{space}hm_uint8 *hm_reports", f"{space}hm_uint8 *hm_locks"]

    def declarations(self, zero: str) -> list[str]:
        names = (
            f"{self._numbers.type(dtype)} {name};" for name, dtype in self._temporaries.items()
        )
        return [f"hm_note hm_fault = {{{zero}, {zero}, {zero}}};", *names]

    def report(self, index: Sequence[Text]) -> list[str]:
        """The lock is in device memory, since the report's may take no atomics."""
        dialect = self._numbers.dialect
        space, exchange = spaced(dialect.global_space), dialect.compare_exchange[0]
        at = self._values.field("report", UINT32, lambda call, *_: call.report).code
        lock = f"({space}hm_uint32 *)(hm_locks + {at})"
        words = (FAILED, "hm_fault.a", "hm_fault.b", *(part.code for part in index))
        return [
            f"if (hm_unlikely({FAILED}) && {exchange}({lock}, 0u, 1u) == 0) {{",
            f"    {space}hm_int64 *hm_report = ({space}hm_int64 *)(hm_reports + {at});",
            *(f"    hm_report[{k}] = {word};" for k, word in enumerate(words)),
            "}",
        ]


def checks_of(node: ir.Node) -> list[Check]:
    """All that could be checked in one node."""
    if isinstance(node, ir.Element):
        return [(id(node), axis) for axis in range(len(node.indices) + len(node.inner))]
    return [(id(node), 0)] if isinstance(node, ir.Fail) else []
