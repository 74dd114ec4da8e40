"""A plugin whose devices are the example backend on two threads, each with one planted fault.

The faults are in what kernels compute. `FAULTS` has five kinds, and `SWEEP` has more of those
kinds: one for each limit, math function and atomic.
"""

import ctypes
import itertools
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from dataclasses import dataclass, replace
from functools import partial

from examples.hetmem_c import hetmem_c
from hetmem import backend as hb

THREADS = 2


@dataclass(frozen=True)
class Fault:
    rule: str
    words: tuple[str, ...]
    """What the rule's failure must say."""
    prelude: str = ""
    spellings: tuple[tuple[str, object], ...] = ()
    """Fields of the dialect to replace."""
    launcher: tuple[str, str] = ("", "")
    """A text to replace in the launcher, and its replacement."""
    local: str = "own"
    """Who shares a block of local memory: a thread's "own" groups, a "launch" or a "binding"."""
    arguments: object = None
    """What changes each argument of a launch."""


class Program(hetmem_c.CProgram):
    """Each thread runs every other group. It finds its number after the counts of groups."""

    def __init__(self, source, fault):
        share = f"size_t turn = 0; EACH(group, groups) if (turn++ % {THREADS} == groups[3])"
        self.fault, self.launcher = fault, self.launcher.replace("EACH(group, groups)", share)
        assert fault.launcher[0] in self.launcher
        self.launcher = self.launcher.replace(*fault.launcher)
        super().__init__("cc", source)

    def bind(self, groups, group, arguments):
        arguments = list(map(self.fault.arguments or (lambda each: each), arguments))
        if self.fault.local == "binding":
            arguments = list(map(one_block, arguments))
        return partial(self.run_in_threads, groups, group, arguments)

    def run_in_threads(self, groups, group, arguments):
        if self.fault.local == "launch":
            arguments = list(map(one_block, arguments))
        sizes = ctypes.c_size_t * 4
        with ThreadPoolExecutor(THREADS) as pool:
            shares = [sizes(*groups, thread) for thread in range(THREADS)]
            list(pool.map(lambda share: self.run(share, sizes(*group), arguments), shares))


def block_of(data):
    return hb.Span(hb.Memory((ctypes.addressof(data), data), len(data)))


def one_block(argument):
    if isinstance(argument, hb.LocalBytes):
        return block_of(ctypes.create_string_buffer(argument.nbytes))
    return argument


class Device(hetmem_c.CDevice):
    def planted(self, name, fault):
        device, dialect = copy(self), self.info.dialect
        dialect = replace(dialect, prelude=dialect.prelude + fault.prelude, **dict(fault.spellings))
        device.fault, device.info = fault, replace(self.info, name=name, dialect=dialect)
        return device

    def compile(self, source, binary):
        return Program(source, self.fault)


def wrong(function, suffix, where):
    """The function is off by 40 ulps or more where a condition on its first argument `a` holds."""
    real, error = ("float", 40 * 2.0**-23) if suffix else ("double", 40 * 2.0**-52)
    arguments = "a, b" if function in BINARY else "a"
    parameters = ", ".join(f"{real} {name}" for name in arguments.split(", "))
    name = function + suffix
    return (
        f"static inline {real} bad_{name}({parameters}) "
        f"{{ return {name}({arguments}) * ({where} ? 1 + {error} : 1); }}\n"
        f"#define {name} bad_{name}\n"
    )


def racy(operation, space, dtype):
    new = {"add": "old + (v)", "min": "(v) < old ? (v) : old", "max": "(v) > old ? (v) : old"}
    new |= {"exchange": "(v)", "and": "old & (v)", "or": "old | (v)", "xor": "old ^ (v)"}
    return (
        f"#define hm_atomic_{operation}_{space}_{dtype}(p, v) ({{ "
        "volatile __typeof__(+*(p)) *at = (p); __typeof__(+*(p)) old = *at; "
        f"*at = {new[operation]}; old; }})\n"
    )


def sub_groups(item="c.item[0] + c.size[0] * c.item[1]", bits="bits", source="lane"):
    """Sub-groups of 8, whose shuffles go through a table. With the defaults, they are sound."""
    return f"""
        #define hm_sub_group_size 8u
        #define hm_sub_group_shuffle shuffle
        static unsigned shuffle(unsigned bits, unsigned lane, unsigned lanes) {{
            static _Thread_local unsigned table[1024];
            const unsigned item = {item};
            table[item] = {bits};
            c_barrier();
            bits = table[item / 8 * 8 + ({source})];
            c_barrier();
            return bits;
        }}
    """


BINARY = ["pow", "atan2", "hypot", "fmod", "copysign", "nextafter"]
UNARY = [
    *("sqrt", "cbrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sin", "cos", "tan"),
    *("asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "erf", "erfc"),
    *("tgamma", "lgamma", "floor", "ceil", "trunc", "rint", "fabs"),
]
EXCHANGE = """
#define plain_exchange(p, expected, new) ({ \\
    volatile __typeof__(+*(p)) *at = (p); __typeof__(+*(p)) found = *at; \\
    if (found == (expected)) *at = (new); \\
    found; })
"""
ATOMIC = "__sync_val_compare_and_swap"
FLUSH = """
#if __x86_64__
#define FLUSH __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | 0x8040)
#else
#define FLUSH __builtin_aarch64_set_fpcr(__builtin_aarch64_get_fpcr() | 1 << 24)
#endif
"""
START = "c.arguments = arguments;"

FAULTS = {
    "wrong-functions": Fault(
        "math.float32",
        ("np.tanh(a) in float32", "math.erf(a)", "np.pow(a, b)", "np.atan2(a, b)"),
        "".join(wrong(name, "f", "1") for name in ("tanh", "erf", "pow", "atan2")),
    ),
    "flushed-subnormals": Fault(
        "math.subnormals", ("a * b in float32",), FLUSH, launcher=(START, f"{START} FLUSH;")
    ),
    "plain-exchange": Fault(
        "contention.atomics",
        ("compare-and-swap `plain_exchange`", "not atomic"),
        EXCHANGE,
        (("compare_exchange", ("plain_exchange", "plain_exchange")),),
    ),
    "local-memory-of-a-launch": Fault(
        "contention.local-memory", ("local memory", "wrote to its word"), local="launch"
    ),
    "sub-groups-by-rows": Fault(
        "kernel.group-functions",
        ("in groups of (3, 5)", "`hm_sub_group_shuffle`"),
        sub_groups(item="c.item[0] + (c.size[0] + 7) / 8 * 8 * c.item[1]"),
    ),
    "little-private-memory": Fault(
        "limit.private-memory", ("private memory",), launcher=("256 << 10", "12 << 10")
    ),
}

SWEEP = {
    "local-memory-of-a-binding": Fault(
        "contention.local-memory",
        ("wrote to its word",),
        launcher=(f"turn++ % {THREADS} == groups[3]", "groups[3] == 0"),
        local="binding",
    ),
    "plain-wide-exchange": Fault(
        "contention.atomics",
        ("64 in global memory", "`plain_exchange`"),
        EXCHANGE,
        (("compare_exchange", (ATOMIC, "plain_exchange")),),
    ),
    "signed-local-minimum": Fault(
        "contention.local-atomics",
        ("hm_atomic_min_local_uint32",),
        "#define hm_atomic_min_local_uint32(p, v) "
        "({ int old = *(p); if ((int)(v) < old) *(p) = (v); (unsigned)old; })\n",
    ),
    "shuffle-of-floats": Fault(
        "kernel.group-functions", ("`hm_sub_group_shuffle`",), sub_groups(bits="(float)bits")
    ),
    "shuffle-of-whole-sub-groups": Fault(
        "kernel.group-functions",
        ("in groups of (43,)",),
        sub_groups(source="lanes < 8 ? item % 8 : lane"),
    ),
    "local-or-that-gives-the-new-value": Fault(
        "contention.local-atomics",
        ("hm_atomic_or_local_int64",),
        "#define hm_atomic_or_local_int64 __sync_or_and_fetch\n",
    ),
    "exchange-that-converts": Fault(
        "contention.local-atomics",
        ("hm_atomic_exchange_local_float32",),
        "#define hm_atomic_exchange_local_float32(p, v) __sync_lock_test_and_set((int *)(p), v)\n",
    ),
    "fast-logarithm-of-another-base": Fault(
        "math.fast", ("fast log2",), spellings=(("fast_functions", (("log2", "logf"),)),)
    ),
    "float16-that-truncates": Fault(
        "math.float16",
        ("near a tie",),
        "#define hm_float32_to_float16(v) ((hm_bits_float32(v) - 0x38000000u) >> 13)\n",
    ),
    "little-local-memory": Fault(
        "limit.local-memory",
        ("local_memory",),
        arguments=lambda a: hb.LocalBytes(64 << 10) if isinstance(a, hb.LocalBytes) else a,
    ),
    "little-constant-memory": Fault(
        "limit.constant-memory",
        ("constant table of 65536 bytes",),
        launcher=(START, START + " memset(arguments[0] + (48 << 10), 0, 16 << 10);"),
    ),
    "few-arguments": Fault(
        "limit.arguments",
        ("64 arguments",),
        launcher=(START, START + " for (int k = 32; k < 64; k++) arguments[k] = arguments[0];"),
    ),
}
for function, suffix in itertools.product(UNARY + BINARY, ("f", "")):
    dtype = "float32" if suffix else "float64"
    where = "a > 0.7 && a < 0.72" if function in ("asin", "acos", "atanh") else "a > 5 && a < 5.1"
    SWEEP[function + suffix] = Fault(
        f"math.{dtype}",
        (f".{function.replace('tgamma', 'gamma')}(a", dtype),
        wrong(function, suffix, where),
    )
for operation, dtype in itertools.product(
    ("add", "min", "max", "exchange", "and", "or", "xor"),
    ("int32", "uint32", "float32", "int64", "uint64", "float64"),
):
    if "float" in dtype and operation in ("and", "or", "xor"):
        continue
    SWEEP[f"{operation}-{dtype}"] = Fault(
        "contention.atomics",
        (f"`hm_atomic_{operation}_global_{dtype}`",),
        racy(operation, "global", dtype),
    )

DEVICES = {"sound": Fault("", ()), "sub-groups": Fault("", (), sub_groups()), **FAULTS, **SWEEP}


def discover():
    device = Device("cc")
    return [device.planted(name, fault) for name, fault in DEVICES.items()]


@hb.hookimpl
def hetmem_backend():
    return hb.Backend(interface=1, discover=discover)
