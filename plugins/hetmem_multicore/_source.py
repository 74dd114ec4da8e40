"""The C dialect, and all that is put round a kernel's source to make it a task."""

from __future__ import annotations

import re
from importlib.resources import files
from typing import NamedTuple

from hetmem.backend import Dialect, Source
from hetmem_multicore import _math
from hetmem_multicore._compiler import Compiler

ENTRY = "mc_run"
FIBER_BYTES = (96 << 10) + 320
"""One work-item's stack: room for its private arrays, and for a signal handler. The odd part
spreads the stacks' tops over the cache's sets."""


def _atomics() -> str:
    """A group runs on one thread, so its local memory needs no atomic instruction."""
    lines = []
    for dtype in ("int32", "uint32", "int64", "uint64"):
        unsigned = "hm_u" + dtype.removeprefix("u")
        for name, sign in (("add", "+"), ("and", "&"), ("or", "|"), ("xor", "^")):
            lines += [
                f"hm_atomic_{name}_global_{dtype}(p, v) __atomic_fetch_{name}(p, v, 0)",
                f"hm_atomic_{name}_local_{dtype}(p, v) mc_update({unsigned}, p, {sign}, v)",
            ]
        lines += [f"hm_atomic_exchange_global_{dtype}(p, v) __atomic_exchange_n(p, v, 0)"]
    for dtype, held in (("float32", "float"), ("float64", "double")):
        lines += [f"hm_atomic_add_local_{dtype}(p, v) mc_update({held}, p, +, v)"]
    return "".join(f"#define {line}\n" for line in lines)


_PRELUDE = f"""\
#define hm_unlikely(x) __builtin_expect(x, 0)
#define hm_run_length mc_run_length
#define hm_independent(k, start, stop) _Pragma("omp simd") for (long long k = start; k < stop; k++)
#define hm_count_zeros mc_count_zeros
#define mc_update(T, p, sign, v) ({{ \\
    __auto_type mc_p = (p); T mc_by = (v); __auto_type mc_old = *mc_p; \\
    *mc_p = (T)mc_old sign mc_by; mc_old; }})
{_atomics()}"""

DIALECT = Dialect(
    language="host-c",
    prelude=_PRELUDE,
    kernel="MC_KERNEL",
    function="static inline __attribute__((always_inline))",
    global_id=("MC_AT.global[0]", "MC_AT.global[1]", "MC_AT.global[2]"),
    group_id=("MC_AT.group[0]", "MC_AT.group[1]", "MC_AT.group[2]"),
    local_id=("MC_AT.local[0]", "MC_AT.local[1]", "MC_AT.local[2]"),
    barrier="mc_barrier()",
    fast_functions=(("fma", "fma"),),
)


class Traits(NamedTuple):
    """What a kernel's source shows of how it must be run."""

    barriers: bool
    rows: bool
    """Whether it has the loop over the fastest axis itself."""
    lockstep: bool
    """Whether it takes a whole vector of items through its own loops together."""
    loops: bool
    """Whether a work-item's time may depend on the arguments."""
    bounded: bool
    """Whether it has no `while` of the user's."""
    fuses: bool
    """Whether it has a fused multiply-add, as only `fast_math` allows."""
    math: frozenset[str]
    """The functions that it calls whose vector forms may round differently."""

    @classmethod
    def of(cls, source: Source) -> Traits:
        body = _body(source)
        return cls(
            barriers=DIALECT.barrier in body,
            rows="hm_run_length" in body,
            lockstep="hm_independent(hm_lane" in body,
            loops=bool(re.search(r"\b(for|while) \(", body)),
            bounded="while (" not in body.rpartition(DIALECT.kernel)[2],
            fuses=bool(re.search(r"\bfmaf?\(", body)),
            math=_math.vectorisable(body),
        )


def _body(source: Source) -> str:
    return str(source.text).removeprefix(_PRELUDE)


def whole_source(source: Source, traits: Traits, compiler: Compiler) -> str:
    arguments = [
        f"(void *)({'scratch + ' * (kind == 'local')}launch->places[{k}])"
        for k, kind in enumerate(source.parameters[:-1])
    ]
    settings = {
        "MC_BARRIERS": int(traits.barriers),
        "MC_ROWS": int(traits.rows),
        "MC_FIBER_BYTES": FIBER_BYTES,
        "MC_PLACES": len(arguments),
        f"{source.name}(...)": "mc_item(MC_WHERE __VA_ARGS__)",
        "MC_ARGUMENTS": ", ".join([*arguments, "values"]),
    }
    before, after = files(__package__).joinpath("task.h").read_text("utf-8").split("MC_SOURCE\n")
    parts = [f"#define {name} {value}" for name, value in settings.items()]
    parts += [_math.declarations(_body(source), compiler), before, str(source.text), after]
    return "\n".join(parts)
