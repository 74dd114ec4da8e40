"""What all the function calls in one pass over a kernel share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hetmem._kernel import ir
from hetmem._kernel.frontend import printing
from hetmem._kernel.frontend.builder import Builder
from hetmem._kernel.frontend.definitions import Captured, Template
from hetmem._kernel.frontend.scope import Types
from hetmem._kernel.frontend.values import NONE, Group, Number, Static, Time, Value, View


class Context:
    """`values` has one for each of the template's names."""

    def __init__(
        self,
        builder: Builder,
        template: Template,
        types: Types,
        values: Sequence[Value],
        readers: list[printing.Reader],
    ) -> None:
        self.builder = builder
        self.definitions = template.definitions
        self.types = types
        self.log = printing.Log(values[-2], values[-1], readers) if template.prints else None  # type: ignore[arg-type]
        self._given, self._outside = values[: template.given], values[template.given :]

    def thaw(self, name: str, captured: Captured) -> Value:
        """A value from outside a function."""
        builder, (tag, content) = self.builder, captured
        match tag:
            case "number":
                return builder.literal(content)
            case "scalar":
                return Number(builder.constant(content[1], builder.available(np.dtype(content[0]))))
            case "time":
                return Time(Number(ir.Constant(content[1], ir.INT64)), np.dtype(content[0]))
            case "tuple":
                return tuple(self.thaw(f"{name}[{k}]", item) for k, item in enumerate(content))
            case "group":
                kind, fields, items = content
                values = map(self.thaw, (f"{name}.{field}" for field in fields), items)
                return Group.of(kind, values, fields)
            case "dtype":
                return Static("dtype", np.dtype(content))
            case "text" | "builtin" | "helper":
                return Static(tag, content)
            case "none":
                return NONE
            case "argument":
                return self._given[content]
            case "ticks":
                return Time(self._given[content[1]], np.dtype(content[0]))
            case "array":
                found = self._outside[content]
                return replace(found, outside=True) if isinstance(found, View) else found
        if {"random", "rng"} & set(name.split(".")[:-1]):
            content += " For random numbers, make `rng = hm.rng(seed, i)` inside the kernel."
        raise builder.error(f"`{name}` {content}")
