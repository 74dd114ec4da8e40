"""Random functions in ordinary Python, whose result as a kernel must be that of the plain loop.

They stay clear of the documented differences: ints are small unless they are only moved, narrow
types come from casts, and a name is read after unlike paths meet only if it is a small number.
"""

import random

import numpy as np

ROWS, SLOTS = 6, 8
PARAMETERS = "i, x, m, other, k, ids, out, exact, scratch"
WEIGHTS = (1, 4, 6, -2)
OUTSIDE = {"WEIGHTS": WEIGHTS, "TABLE": np.array([0.5, -1.25, 3.0, 8.0, 2.0])}


def arguments(seed):
    rng = np.random.default_rng(seed)
    x, m, other = (rng.integers(-8, 9, shape) / 4 for shape in (9, (ROWS, 3), (ROWS, 3)))
    k, ids = rng.integers(0, 9, ROWS), rng.integers(1 << 54, 1 << 62, ROWS) | 1
    out, exact = np.zeros((ROWS, SLOTS)), np.zeros((ROWS, SLOTS), np.int64)
    return [x, m, other, k, ids, out, exact, rng.integers(-8, 9, (ROWS, 5)) / 4]


class Writer:
    """`kinds` has what each name holds at the line being written."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.kinds = {}
        self.frozen = set()
        """The names that an enclosing loop relies on to keep their kind."""
        self.serial = 0

    def pick(self, *options):
        chosen = self.random.choice(options)
        return chosen() if callable(chosen) else chosen

    def named(self, *kinds):
        return [name for name, kind in self.kinds.items() if kind in kinds] * 2

    # Expressions, by kind.

    def int(self, depth=2):
        leaves = [*self.named("int"), "i", "k[i]", "2", "-3", "0", "len(x)", "m.shape[1]"]
        if depth <= 0:
            return self.pick(*leaves)
        a, b = self.int(depth - 1), self.int(depth - 1)
        return self.pick(
            *(a, a, f"({a} + {b}) % 11", f"({a} * {b} % 7 - 3)", f"min({a}, {b})", f"({a} & 5)"),
            *(f"WEIGHTS[{a} % 4]", f"WEIGHTS[-({a} % 4)]", f"({a}, {b}, 1)[k[i] % 3]"),
            f"int(np.bitwise_count({a}))",
            lambda: f"len({self.array(depth - 1)})",
            lambda: f"math.frexp({self.float(depth - 1)})[1]",
            lambda: f"({a} if {self.test(depth - 1)} else {b})",
        ).join("()")

    def float(self, depth=2):
        leaves = [*self.named("float"), "x[i]", "m[i, 1]", "m[i][-1]", "0.5", "TABLE[i % 5]"]
        leaves += [f"({name} * 1.0)" for name in self.named("number")]
        leaves += [f"(1.5 if {name} is None else {name})" for name in self.named("optional")]
        if depth <= 0:
            return self.pick(*leaves)
        a, b, n = self.float(depth - 1), self.float(depth - 1), self.int(depth - 1)
        return self.pick(
            *(
                a,
                f"{a} + {b}",
                f"{a} * {b} % 16",
                f"{a} - {n}",
                f"max({a}, {b})",
                f"x[{n} % 9 - 4]",
            ),
            *(f"math.modf({a})[{self.pick(0, 1)}]", f"math.ldexp({a}, int({n}) % 3)"),
            lambda: f"sum({self.array(depth - 1)}) * 1.0",
            lambda: f"np.sum({self.array(depth - 1)})",
            lambda: f"{self.pick('min', 'max', 'np.max')}({self.three(depth - 1)})",
            lambda: f"{self.three(depth - 1)}[{n} % 3]",
            lambda: f"np.dot(m[i], {self.pick('other[i]', 'x[i : i + 3]', '(1, 2, 3)')})",
            lambda: f"{a} if {self.test(depth - 1)} else {b}",
            *(f"float({name})" for name in self.named("single")),
        ).join("()")

    def array(self, depth=1):
        """A view of any length, perhaps none."""

        def end():
            return self.pick("", "", lambda: self.int(depth), "1", "-2", "i")

        step = self.pick("", "", "", "2", "-1", "-2", "k[i] % 3 + 1", "k[i] % 2 * 4 - 2")
        base = self.pick("x", "x", "m[:, i % 3]", "m.T[1]", *self.named("array", "row"))
        return self.pick(base, f"{base}[{end()}:{end()}:{step}]", lambda: self.row(depth))

    def row(self, depth=1):
        """A view of three."""
        plain = [*self.named("row"), "m[i]", "other[i]", "m[k[i] % 6]", "x[i : i + 3]", "x[-3:]"]
        plain += ["m[i, ::-1]", "other[i, ...]"]
        if depth <= 0:
            return self.pick(*plain)
        a, b = self.row(depth - 1), self.row(depth - 1)
        return self.pick(a, a, lambda: f"({a} if {self.test(0)} else {b})", "(m, other)[i % 2][i]")

    def vector(self, depth=1):
        a, b = self.three(depth - 1), self.three(depth - 1)
        return self.pick(
            *(f"{a} - {b}", f"{a} * {self.float(0)} % 8", f"-{a}", f"np.minimum({a}, {b})"),
            *(f"{a} + (1, 0.5, {self.float(0)})", f"np.cross({a}, m[i]) % 8", f"abs({a})"),
            *(f"np.where({a} > 0, {b}, 2.0)", "np.zeros(3)", f"{a}.copy()"),
            f"np.array([{self.float(0)}, 1.0, {self.int(0)}])",
        ).join("()")

    def three(self, depth=1):
        options = [lambda: self.row(depth), *self.named("vector", "three")]
        return self.pick(*options, *[lambda: self.vector(depth)] * (depth > 0))

    def big(self):
        a = self.pick("ids[i]", "ids[-1 - i]", *self.named("big"))
        return self.pick(a, f"({a} ^ {self.int(0)})", f"({a} + {self.pick('i', 'k[i]', '1')})")

    def hash(self):
        a = self.pick(lambda: f"np.uint32({self.int(1)} & 255)", *self.named("hash") * 2)
        bits = f"np.float32({self.float(0)} * 0 + x[i] + 3).view(np.uint32)"
        return self.pick(a, f"({a} * 747796405 + 2891336453)", f"({a} ^ {a} >> 16)", bits)

    def single(self):
        a = self.pick(lambda: f"np.float32({self.float(1)})", *self.named("single") * 2)
        return self.pick(a, f"({a} / 3)", f"({a} * 0.1)")

    def optional(self):
        return self.pick("None", self.float, lambda: f"{self.float(0)} if {self.test(0)} else None")

    def test(self, depth=1):
        a, b = self.int(depth), self.int(depth - 1)
        options = [f"{a} < {b}", f"{a} != {b}", f"{a} in (0, 2, {b})", f"{a} not in [1, 3]"]
        options += [f"{a} in range(1, 8, 2)", f"({a}, i) < ({b}, 3)", f"{a} in k", "x[i] > 0"]
        options += [f"{name} is not None and {name} > 0" for name in self.named("optional")]
        if depth > 0:
            options += [lambda: f"{self.test(0)} {self.pick('and', 'or')} {self.test(0)}"]
            options += [lambda: f"{self.float(1)} >= 1", lambda: f"any({self.row(0)} > 1)"]
        return self.pick(*options).join("()")

    # Statements.

    def assignment(self):
        name = self.pick(*"abcd")
        kinds = ["int", "float", "big", "hash", "single", "array", "row", "vector", "optional"]
        kind = self.pick(*kinds, "int", "float")
        if name in self.frozen:
            kind = self.kinds[name]
        value = getattr(self, {"number": "float", "three": "vector"}.get(kind, kind))()
        return name, kind, value

    def assign(self):
        name, kind, value = self.assignment()
        self.kinds[name] = kind
        if kind in ("int", "float") and self.pick(True, False, False):
            return [f"if ({name} := {value}) > 1:", *indented(self.record())]
        return [f"{name} = {value}"]

    def unpack(self):
        free = [name for name in "abcd" if name not in self.frozen]
        if len(free) >= 3 and self.pick(True, False):
            line = f"{', '.join(free[:3])} = {self.three()}"
            self.kinds |= dict.fromkeys(free[:3], "float")
            return [line]
        known = [name for name in free if name in self.kinds]
        if len(known) < 2:
            return self.assign()
        a, b = self.random.sample(known, 2)
        self.kinds[a], self.kinds[b] = self.kinds[b], self.kinds[a]
        return [f"{a}, {b} = {b}, {a}"]

    def record(self):
        at = self.random.randrange(SLOTS)
        real, whole = f"out[i, {at}] = out[i, {at}] / 2 + ", f"exact[i, {at}] ^= "
        self.serial += 1
        own = f"own{self.serial}"
        return self.pick(
            lambda: [real + self.float()],
            lambda: [real + self.float()],
            lambda: [real + f"float({self.single()})"],
            lambda: [whole + self.big()],
            lambda: [whole + f"int({self.hash()})"],
            lambda: [whole + self.int()],
            lambda: [f"out[i, {at % 5} : {at % 5 + 3}] {self.pick('=', '+=')} {self.three()}"],
            lambda: [
                f"scratch[i, {self.pick('1:', ':-1')}] = scratch[i, {self.pick('1:', ':-1')}]"
            ],
            lambda: [f"scratch[i, {self.int(0)} :: 2] += {self.float(0)}"],
            lambda: [f"assert {self.int(0)} < 1000, 'small'"],
            lambda: [
                f"{own} = {self.vector()}",
                f"{own}[{self.int(1)} % 3] {self.pick('=', '-=')} {self.float(0)}",
                f"{own} *= 2",
                f"scratch[i, :3] = {own}",
            ],
        )

    def branch(self, depth, looping):
        head, before = f"if {self.test()}:", dict(self.kinds)
        then = self.block(depth - 1, looping)
        first, self.kinds = self.kinds, before
        otherwise = self.pick([], lambda: ["else:", *self.block(depth - 1, looping)])
        self.kinds = met(first, self.kinds)
        return [head, *then, *otherwise]

    def loop(self, depth, looping):
        self.serial += 1
        u, v = f"u{self.serial}", f"v{self.serial}"
        # Some names keep a kind through the loop. Others are unknown until it assigns them.
        frozen, entry = self.frozen, dict(self.kinds)
        kept = {name for name in entry if name in frozen or self.pick(True, True, False)}
        start = self.int(0)
        head, bound = self.pick(
            lambda: ([f"for {u} in (-1, {self.int(0)}, 2):"], {u: "int"}),
            lambda: ([f"for {u} in {self.array()}:"], {u: "float"}),
            lambda: ([f"for {u} in (m[i], other[i]):"], {u: "row"}),
            lambda: ([f"for {u} in m[: i % 3]:"], {u: "row"}),
            lambda: ([f"for {u} in reversed(range({start}, 4, 2)):"], {u: "int"}),
            lambda: ([f"for {u} in range(k[i]):", f"    {v} = x[{u}]"], {u: "int", v: "float"}),
            lambda: ([f"for {u}, {v} in enumerate({self.three()}, 1):"], {u: "int", v: "float"}),
            lambda: (
                [f"for {u}, {v} in zip(WEIGHTS, reversed({self.array()})):"],
                {u: "int", v: "float"},
            ),
            lambda: ([f"for {u}, {v} in zip(k, {self.array()}):"], {u: "int", v: "float"}),
            lambda: ([f"{u} = 0", f"while ({u} := {u} + 1) < k[i] // 2:"], {u: "int"}),
        )
        wider = {"int": "number", "float": "optional", "row": "three"}
        kinds = {n: entry[n] for n in entry if n in kept}
        for name in sorted(kinds.keys() & set("abcd") - frozen):
            kinds[name] = self.pick(kinds[name], wider.get(kinds[name], kinds[name]))
        self.kinds, self.frozen = kinds | bound, kept
        body = self.block(depth - 1, True)
        self.kinds = dict(kinds)
        ending = self.pick([], [], lambda: ["else:", *self.block(depth - 1, looping)])
        self.kinds, self.frozen = kinds, frozen
        return [*head, *body, *ending]

    def statement(self, depth, looping):
        options = [self.assign, self.assign, self.assign, self.record, self.record, self.unpack]
        if looping:
            options += [lambda: [f"if {self.test()}:", f"    {self.pick('break', 'continue')}"]]
        if depth > 0:
            options += [lambda: self.branch(depth, looping), lambda: self.loop(depth, looping)]
        return self.pick(*options)

    def block(self, depth, looping):
        count = self.pick(1, 2, 2, 3)
        return indented([line for _ in range(count) for line in self.statement(depth, looping)])

    def source(self, name="generated"):
        lines = [line for _ in range(4) for line in self.statement(2, False)]
        reads = {"number": "{}", "float": "{}", "int": "{}", "single": "{}", "hash": "{}"}
        reads |= dict.fromkeys(("array", "row", "vector", "three"), "np.sum({})")
        for at, (variable, kind) in enumerate(self.kinds.items()):
            value = reads.get(kind, "{0} is None or {0} > 1").format(variable)
            lines += [
                f"exact[i, {at}] ^= {variable}" if kind == "big" else f"out[i, {at}] += {value}"
            ]
        return "\n".join([f"def {name}({PARAMETERS}):", *indented(lines), ""])


def indented(lines):
    return [f"    {line}" for line in lines]


def met(a, b):
    """What names hold where two paths meet."""
    joins = {"number": {"int", "float", "number"}, "optional": {"float", "optional"}}
    joins |= {"three": {"row", "vector", "three"}, "array": {"row", "array"}}
    found = {}
    for name in (name for name in a if name in b):
        pair = {a[name], b[name]}
        kinds = [*pair] if len(pair) == 1 else [k for k, parts in joins.items() if pair <= parts]
        found |= {name: kinds[0]} if kinds else {}
    return found
