"""Random kernels full of integer control flow, and a way to run them as plain Python."""

import itertools
import linecache
import math
import os
import random
from types import SimpleNamespace

import numpy as np

import hetmem as hm

EFFORT = int(os.environ.get("HETMEM_FUZZ", "1"))
"""How many times the usual number of random cases to try."""

_serial = itertools.count()


def define(source, **names):
    """The function `generated` of this source, which `inspect` can find."""
    file = f"<generated {next(_serial)}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    namespace = {"np": np, "math": math, "hm": hm, **names}
    exec(compile(source, file, "exec"), namespace)
    return namespace["generated"]


def run_in_python(source, extent, group, arguments, before_item=lambda index: None):
    index = None
    ids = SimpleNamespace(
        local_id=lambda d=0: index[d] % group[d],
        group_id=lambda d=0: index[d] // group[d],
        group_size=lambda d=0: group[d],
        num_groups=lambda d=0: extent[d] // group[d],
    )
    function = define(source, hm=ids)
    with np.errstate(all="ignore"):
        for index in np.ndindex(extent):
            before_item(index)
            function(index if len(extent) > 1 else index[0], *arguments)


class Writer:
    """Writes `generated(i, x, y, d, n)`. `d` holds data, and `n` is a positive int.

    Subclasses say what the statements that touch memory are.
    """

    def __init__(self, seed, rank, grouped):
        self.random = random.Random(seed)
        self.rank, self.grouped = rank, grouped
        self.names = ["r", "r", "c", "j", "m"]
        self.loops = 0

    def pick(self, *options):
        return self.random.choice(options)

    def leaf(self):
        options = [*self.names, *self.names, "0", "1", "2", "n", "len(y)", "len(y) - 1", "-1"]
        options += ["int(d[r % len(d)])"]
        if self.grouped:
            options += ["hm.local_id(0)", "hm.group_id(0) * hm.group_size(0) + hm.local_id(0)"]
            options += ["hm.group_id(0)", f"hm.local_id({self.rank - 1})", "hm.num_groups(0)"]
        return f"({self.pick(*options)})"

    def number(self, depth=2):
        if depth <= 0 or self.random.random() < 0.3:
            return self.leaf()
        a, b, k = self.number(depth - 1), self.number(depth - 1), self.pick(1, 1, 2, 3, 4)
        return self.pick(
            *(f"({a} + {k})", f"({a} - {k})", f"({a} + {b})", f"({a} - {b})", f"({a} * {k})"),
            *(f"({a} // {k})", f"({a} % {k})", f"({a} % len(y))", f"({a} % n)", f"({a} // n)"),
            *(f"min({a}, {b})", f"max({a}, {b})", f"abs({a})", f"(-{a})", f"(~{a})"),
            *(f"max({a} - {k}, 0)", f"min({a} + {k}, len(y) - 1)", f"({a} * {self.leaf()})"),
            *(f"({a} & {k})", f"({a} >> {k})", f"({a} << {k})", f"({a} ^ {b})", f"({a} | {b})"),
            *(f"({a} & {b})", f"({a} // -{k})", f"({a} % -{k})"),
            f"int(np.int8(np.int64({a} * 50)))",
            f"({a} if {self.condition(depth - 1)} else {b})",
        )

    def condition(self, depth=1):
        if depth > 0 and self.random.random() < 0.3:
            a, b = self.condition(depth - 1), self.condition(depth - 1)
            return self.pick(f"({a} and {b})", f"({a} or {b})", f"(not {a})", "flag")
        relation = self.pick("<", "<", "<=", ">", ">=", "==", "!=")
        return f"({self.number(depth)} {relation} {self.number(depth - 1)})"

    def block(self, depth, looping=False):
        count = self.pick(1, 1, 2, 3)
        return [f"    {line}" for _ in range(count) for line in self.statement(depth, looping)]

    def statement(self, depth, looping):
        kind = self.pick("touch", "touch", "touch", "assign", "jump", *["if", "if", "loop"] * depth)
        if kind == "touch":
            return self.touch()
        if kind == "assign":
            value = self.number()
            if looping or "*" in value:  # Python's ints would outgrow an int64.
                value = f"max(min({value}, 999), -999)"
            name = self.pick("j", "m")
            return [self.pick(f"{name} = {value}", f"{name} += 1", f"flag = {self.condition()}")]
        if kind == "jump":
            jump = self.pick("return", *["break", "continue"] * looping)
            return [f"if {self.condition()}:", f"    {jump}"]
        if kind == "if":
            lines = [f"if {self.condition()}:", *self.block(depth - 1, looping)]
            return lines + self.pick([], ["else:", *self.block(depth - 1, looping)])
        self.loops += 1
        k = f"k{self.loops}"
        start, stop = (f"max(min({self.number(1)}, 9), -9)" for _ in range(2))
        head = self.pick(
            [f"for {k} in range({self.pick(2, 3, 'n', 'len(y)', 'y.shape[1]', '-1, 2')}):"],
            [f"for {k} in range({start}, {stop}, {self.pick(1, 2, -1, -3, 'n', '-n')}):"],
            [f"for {k} in range(r, len(y), {self.pick('n', 2, 4)}):"],
            [f"for {k} in range(max(r - 1, 0), min(r + 2, len(y))):"],
            [f"for {k} in range(min(r + 1, n), max(r - 2, -1), -1):"],
            [f"{k} = {start}", f"while {k} < {stop}:", f"    {k} += {self.pick(1, 2)}"],
            [f"{k} = 8", f"while {k} > 0:", f"    {k} //= 2"],
        )
        self.names += [k] * 3
        lines = head + self.block(depth - 1, looping=True)
        del self.names[-3:]
        return lines

    def touch(self):
        raise NotImplementedError

    def source(self, statements=1):
        index = ("r, c = i, 0", "r, c = i", "r, c, _ = i")[self.rank - 1]
        lines = ["def generated(i, x, y, d, n):", f"    {index}", "    j, m, flag = r, 0, r < n"]
        for _ in range(statements):
            lines += self.block(2)
        return "\n".join(lines) + "\n"
