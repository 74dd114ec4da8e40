"""Small kernels written straight from a device's dialect table, or in Python if it has none.

They bypass hetmem's compiler, so that what they show is the device's doing. All of them work on
32-bit words, and take four words of values.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from hetmem.backend import Dialect, Source, Triple
from hetmem.backend._records import Parameter

PAGE_WORDS = 1024
TABLE_WORDS = 16
_SECONDS_PER_ROUND = 2.5e-9

# A xorshift never reaches 0, which no compiler knows: the loop stays, and `late` waits for it.
_DELAY = """
    unsigned x = seed | 1u;
    for (unsigned n = 0; n < v.b; n++) { x ^= x << 13; x ^= x >> 17; x ^= x << 5; }
    unsigned late = x == 0;
"""

_HOLD = """
    @LOCAL volatile unsigned *tile = (@LOCAL volatile unsigned *)p1;
    unsigned first = @GX * v.a + 1, i = 3 * @X;
    for (unsigned k = @LX; k < v.a; k += v.c) tile[k] = first + k;
    %s
    for (unsigned n = 0; n < v.b; n++)
        for (unsigned k = %s; k < v.a; k += v.c) {
            unsigned seen = tile[k];
            if (seen != first + k) { p0[i + 1] = k + 1; p0[i + 2] = seen; }
        }
    p0[i] = 1;
"""

_BODIES = {
    "share": _HOLD % ("@BARRIER;", "v.c - 1 - @LX"),
    "keep": _HOLD % ("", "@LX"),
    "mark": """
    unsigned id = @GX + @GY + @GZ, back = v.a - 1 - id;
    if (id < v.a && back >> v.b << v.b == back) p0[back >> v.b] = id + 1;
""",
    "add": """
    unsigned i = @X, seed = v.a;
    @DELAY
    p1[i] = p0[i + late] + v.a;
""",
    "watch": f"""
    unsigned seed = p0[0];
    @DELAY
    p1[2 * @X] = seed;
    p1[2 * @X + 1] = p0[{PAGE_WORDS} + late];
""",
    "locate": """
    unsigned i = (@Z * v.b + @Y) * v.a + @X;
    if (@X < v.a && @Y < v.b && @Z < v.c) {
        p0[2 * i] = @GX | @GY << 8 | @GZ << 16;
        p0[2 * i + 1] = @LX | @LY << 8 | @LZ << 16;
    }
""",
    "sample": """
    float texel[4];
    @GLOBAL volatile float *at = (@GLOBAL volatile float *)p0 + 2 * @X;
    hm_texture_sample(p1, at[0], at[1], texel);
    for (unsigned k = 0; k < v.a; k++) ((@GLOBAL volatile float *)p2)[v.a * @X + k] = texel[k];
""",
    "reverse": f"""
    @LOCAL unsigned *tile = (@LOCAL unsigned *)p2;
    tile[@LX] = p0[@X];
    @BARRIER;
    p0[@X] = tile[v.a - 1 - @LX] + ((@CONSTANT const unsigned *)@TABLE)[@LX % {TABLE_WORDS}];
""",
}

_PARAMETERS: dict[str, tuple[Parameter, ...]] = {
    "share": ("global", "local", "value"),
    "keep": ("global", "local", "value"),
    "mark": ("global", "value"),
    "add": ("global", "global", "value"),
    "watch": ("global", "global", "value"),
    "locate": ("global", "value"),
    "sample": ("global", "texture", "global", "value"),
    "reverse": ("global", "constant", "local", "value"),
}


def _words(argument: Any) -> Any:
    data = np.frombuffer(argument, np.uint8)
    return data[: data.size // 4 * 4].view(np.uint32)


def _delay(rounds: int) -> None:
    if rounds:
        time.sleep(int(rounds) * _SECONDS_PER_ROUND)


def _add(groups: Triple, group: Triple, arguments: Sequence[Any]) -> None:
    source, target, values = map(_words, arguments)
    _delay(values[1])
    count = groups[0] * group[0]
    target[:count] = source[:count] + values[0]


def _watch(groups: Triple, group: Triple, arguments: Sequence[Any]) -> None:
    source, target, values = map(_words, arguments)
    end = 2 * groups[0] * group[0]
    target[0:end:2] = source[0]
    _delay(values[1])
    target[1:end:2] = source[PAGE_WORDS]


def locations(groups: Triple, group: Triple) -> Any:
    """What `locate` writes: for each work-item by z, y and x, its packed group and local ids."""
    z, y, x = np.indices([groups[axis] * group[axis] for axis in (2, 1, 0)], np.uint32)
    (gx, lx), (gy, ly), (gz, lz) = divmod(x, group[0]), divmod(y, group[1]), divmod(z, group[2])
    return np.stack([gx | gy << 8 | gz << 16, lx | ly << 8 | lz << 16], axis=-1)


def _locate(groups: Triple, group: Triple, arguments: Sequence[Any]) -> None:
    target, (width, height, depth, _) = map(_words, arguments)
    ids = locations(groups, group)[:depth, :height, :width]
    box = target[: 2 * width * height * depth].reshape(depth, height, width, 2)
    box[: ids.shape[0], : ids.shape[1], : ids.shape[2]] = ids


def _reverse(groups: Triple, group: Triple, arguments: Sequence[Any]) -> None:
    data = _words(arguments[0])[: groups[0] * group[0]].reshape(groups[0], group[0])
    data[:] = data[:, ::-1] + _words(arguments[1])[np.arange(group[0]) % TABLE_WORDS]


def _mark(groups: Triple, group: Triple, arguments: Sequence[Any]) -> None:
    target, (count, shift, _, _) = map(_words, arguments)
    marks = np.arange(int(count), 0, -1 << int(shift))
    target[: marks.size] = np.where(marks <= max(groups), marks, 0)


_FUNCTIONS = {"mark": _mark, "add": _add, "watch": _watch, "locate": _locate, "reverse": _reverse}


def _text(dialect: Dialect, name: str) -> str:
    lines = [dialect.prelude, "typedef struct { unsigned a, b, c, d; } hm_values;"]
    table, inside, parameters = "p1", "", []
    for position, sort in enumerate(_PARAMETERS[name][:-1]):
        if sort == "global":
            parameters.append(f"{dialect.global_space} volatile unsigned *p{position}")
        elif sort == "constant":
            parameters.append(f"{dialect.constant_space} const unsigned char *p{position}")
            if dialect.constant_block:
                table = f"hm_constant_{position}"
                lines.append(dialect.constant_block.format(name=table, size=4 * TABLE_WORDS))
        elif sort == "texture":
            parameters.append(f"hm_texture p{position}")
        elif dialect.local_block:
            inside = dialect.local_block.format(name=f"p{position}")
        else:
            parameters.append(f"{dialect.local_space} unsigned *p{position}")
    spellings = {
        "DELAY": _DELAY,
        "BARRIER": dialect.barrier,
        "GLOBAL": dialect.global_space,
        "LOCAL": dialect.local_space,
        "CONSTANT": dialect.constant_space,
        "TABLE": table,
    }
    for prefix, ids in (("", dialect.global_id), ("G", dialect.group_id), ("L", dialect.local_id)):
        spellings |= {prefix + a: f"(unsigned)({id_})" for a, id_ in zip("XYZ", ids, strict=True)}
    body = _BODIES[name]
    for mark, spelling in spellings.items():
        body = body.replace(f"@{mark}", spelling)
    signature = f"{dialect.kernel} hm_{name}({', '.join(parameters)}, hm_values v)"
    return "\n".join([*lines, signature, "{", inside, body, "}", ""])


def probe_source(dialect: Dialect | None, name: str) -> Source:
    """One of these kernels, with values (a, b, c):

    add: after b rounds of delay, p1[i] = p0[i] + a.
    watch: p1[2i] is p0's first word before b rounds of delay, and p1[2i+1] its second page's after.
    locate: fills p0 with `locations`, for a launch of a x b x c work-items.
    reverse: reverses each group of a words of p0 in local memory, and adds a constant table.
    mark: of a groups along one axis, every 2**b-th from the last writes its id plus 1 to p0.
    share: each group of c items fills a words of local memory, and after a barrier each item reads
        another's words b times. Its three words of p0 are 1, a wrong word's place plus 1, and what
        that word held. It has no Python form.
    keep: the same with no barrier, so each item reads its own words.
    sample: p2 gets a channels of the texture p1, at each of the points in p0. All are floats. It
        has no Python form.
    """
    return Source(
        name=f"hm_{name}",
        language=dialect.language if dialect else "python",
        parameters=_PARAMETERS[name],
        text=_text(dialect, name) if dialect else "",
        function=None if dialect else _FUNCTIONS[name],
    )
