"""Random kernels that have reductions, with values whose totals are exact in any order."""

import random
from math import prod

import numpy as np

import hetmem as hm
from tests.kernel.random_programs import define, run_in_python

SUMS = ["{s} += {v}", "{s} -= {v}", "{s} = {s} + {v}", "{s} = {v} + {s} - 1"]
PRODUCTS = ["{s} *= {v} % 2 * 2 - 1", "{s} = ({v} % 2 * 2 - 1) * {s}"]
EXTREMES = [
    ["{s} = max({s}, {v})", "{s} = np.maximum({v}, {s})"],
    ["{s} = min({v}, {s})", "{s} = np.minimum({s}, {v})"],
]
BITS = [["{s} |= 1 << ({v} & 3)"], ["{s} &= 127 - ({v} & 9)"], ["{s} ^= {v}", "{s} = {s} ^ {v}"]]
FORMS = {
    "int8": [SUMS, PRODUCTS, *EXTREMES, *BITS],
    "int32": [SUMS, SUMS, PRODUCTS, *EXTREMES, *BITS],
    "int64": [SUMS, SUMS, PRODUCTS, *EXTREMES, *BITS],
    "float32": [SUMS, SUMS, PRODUCTS, *EXTREMES],
    "float64": [SUMS, PRODUCTS, *EXTREMES],
}
EXTENTS = [
    *[(n,) for n in (2, 31, 257, 2100, 4099)],
    *[(2, 1030), (700, 3), (33, 70), (1, 40), (260, 9), (2, 2)],
    *[(3, 35, 4), (40, 3, 5), (5, 2, 130), (6, 6, 6)],
]
GROUPS = {1: [(8,), (64,), (12,)], 2: [(4, 4), (1, 16), (3, 2)], 3: [(2, 2, 2), (1, 3, 4)]}
LOOP = 3


class Case:
    """The kernel has one to three reductions, and an ordinary output beside them."""

    def __init__(self, seed, most_items=5000):
        self.random = random.Random(seed)
        self.extent = self.pick(*(each for each in EXTENTS if prod(each) <= most_items))
        self.group = self.pick(None, None, None, self.pick(*GROUPS[len(self.extent)]))
        if self.group:
            self.extent = tuple(n + -n % g for n, g in zip(self.extent, self.group, strict=True))
        self.names = "abc"[: len(self.extent)]
        self.targets = []
        lines = [f"{', '.join(self.names)} = i", "y[i] = x[i] + 1"]
        lines += ["if x[i] == 5: return"] * self.pick(0, 0, 1)
        lines += ["y[i] += hm.local_id(0)"] * (self.group is not None)
        for _ in range(self.pick(1, 1, 2, 3)):
            lines += self.reduction()
        names = ", ".join(f"s{k}" for k in range(len(self.targets)))
        self.source = f"def generated(i, x, y, n, {names}):\n    " + "\n    ".join(lines) + "\n"
        self.seed = seed

    def pick(self, *choices):
        return self.random.choice(choices)

    def subscripts(self, looped):
        """Each with the length of its axis. They leave out an axis on which the extent is long."""
        axes = range(len(self.extent))
        left_out = self.pick(*(axis for axis in axes if self.extent[axis] > 1))
        found = []
        for axis in axes:
            name, n = self.names[axis], self.extent[axis]
            forms = [(name, n)] * 4 + [(f"{n} - {name}", n + 1), (f"2 * {name} + 1", 2 * n)]
            forms += [(f"{name} // 2", n), (f"{name} % 3", 3), (f"-1 - {name}", n)]
            if self.group and n > self.group[axis] and self.pick(0, 1):
                forms = [(f"hm.local_id({axis})", self.group[axis])]
                forms += [(f"hm.group_id({axis})", n // self.group[axis])] * (self.group[axis] > 1)
                found.append(self.pick(*forms))
            elif axis != left_out and self.pick(0, 1, 1):
                found.append(self.pick(*forms))
        found += [("k", LOOP)] * (looped and self.pick(0, 1))
        found += [self.pick(("0", 1), ("-1", 4), ("n", 3))] * self.pick(0, 1)
        self.random.shuffle(found)
        return found

    def reduction(self):
        dtype, looped = self.pick(*FORMS), self.pick(False, False, True)
        subscripts = self.subscripts(looped)
        element = f"s{len(self.targets)}[{', '.join(text for text, _ in subscripts) or '()'}]"
        self.targets.append((tuple(n for _, n in subscripts), dtype, self.pick(1, 1, 2, -1)))
        forms, lines = self.pick(*FORMS[dtype]), []
        for _ in range(self.pick(1, 1, 2)):
            value = self.pick("x[i]", "(x[i] - 3)", "(x[i] * 2)", *["(x[i] + np.int8(k))"] * looped)
            guard = self.pick("", "", "if x[i] > 0: ", "if x[i] == 7: ", "if a != 4: ")
            lines.append(guard + self.pick(*forms).format(s=element, v=value))
        return [f"for k in range({LOOP}):", *(f"    {line}" for line in lines)] if looped else lines

    def arguments(self):
        draw = np.random.default_rng(self.seed).integers
        arguments = [draw(-9, 10, self.extent, "int8"), np.zeros(self.extent, "int32"), 1]
        for shape, dtype, step in self.targets:
            whole = np.array(draw(1, 5, tuple(abs(step) * n for n in shape)), dtype)
            arguments.append(whole[(..., *[slice(None, None, step)] * len(shape))])
        return arguments

    def check(self, queue, placement):
        expected, found = self.arguments(), self.arguments()
        run_in_python(self.source, self.extent, self.group, expected)
        kernel = hm.kernel(define(self.source))
        queue.parallel_for(self.extent, kernel, *found, group=self.group, placement=placement)
        about = f"seed {self.seed}, {placement}, {self.extent} in {self.group}\n{self.source}"
        for a, b in zip(found, expected, strict=True):
            np.testing.assert_array_equal(a, b, about)
