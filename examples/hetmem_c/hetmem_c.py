"""A hetmem backend that builds kernels with the system's C compiler, and runs them on the host."""

import ctypes
import mmap
import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from functools import partial
from typing import Any

from hetmem import backend as hb

# Without barriers a group is a loop. With them each work-item is a coroutine, and a barrier
# passes the turn to the next one.
PRELUDE = """
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>
static _Thread_local struct {
    size_t size[3], group[3], item[3];
    char **arguments;
    ucontext_t scheduler, *running;
} c;
#define c_barrier() swapcontext(c.running, &c.scheduler)
"""
LAUNCHER = """
#define EACH(at, count) for (size_t at##2 = 0; at##2 < count[2]; at##2++) \\
    for (size_t at##1 = 0; at##1 < count[1]; at##1++) \\
    for (size_t at##0 = 0; at##0 < count[0]; at##0++) \\
    if (c.at[0] = at##0, c.at[1] = at##1, c.at[2] = at##2, 1)
enum { STACK = 256 << 10 };
struct fiber { ucontext_t context; int ended; char stack[STACK]; };
static void resume(void) { RUN(c.arguments); ((struct fiber *)c.running)->ended = 1; }

int launch(const size_t *groups, const size_t *size, char **arguments) {
    memcpy(c.size, size, sizeof c.size);
    c.arguments = arguments;
    if (!BARRIERS) { EACH(group, groups) EACH(item, size) RUN(arguments); return 0; }
    size_t items = size[0] * size[1] * size[2];
    struct fiber *fibers = malloc(items * sizeof *fibers), *f;
    if (!fibers) return 1;
    EACH(group, groups) {
        for (f = fibers; f < fibers + items; f++) {
            getcontext(&f->context);
            f->context.uc_stack = (stack_t){.ss_sp = f->stack, .ss_size = STACK};
            f->context.uc_link = &c.scheduler;
            f->ended = 0;
            makecontext(&f->context, resume, 0);
        }
        for (size_t left = items; f = fibers, left;)
            EACH(item, size) {
                c.running = &f->context;
                if (!f->ended) swapcontext(&c.scheduler, c.running), left -= f->ended;
                f++;
            }
    }
    free(fibers);
    return 0;
}
"""
GLOBAL_ID = "(c.group[{0}] * c.size[{0}] + c.item[{0}])".format
DIALECT = hb.Dialect(
    language="c",
    prelude=PRELUDE,
    kernel="static inline void",
    global_id=(GLOBAL_ID(0), GLOBAL_ID(1), GLOBAL_ID(2)),
    group_id=("c.group[0]", "c.group[1]", "c.group[2]"),
    local_id=("c.item[0]", "c.item[1]", "c.item[2]"),
    barrier="c_barrier()",
)
# Arithmetic must be exact, and a missing kernel must fail the build.
FLAGS = ["-O2", "-ffp-contract=off", "-fno-strict-aliasing", "-shared", "-fPIC", "-Wl,-z,defs"]


def pointer(location: hb.Location) -> int:
    if isinstance(location, int):
        return location
    return int(location.memory.handle[0] + location.offset)


class CProgram(hb.Program):
    max_group_size = 256
    launcher = LAUNCHER

    def __init__(self, compiler: str, source: hb.Source) -> None:
        text, last = str(source.text), len(source.parameters) - 1
        arguments = "".join(f"(void *)a[{k}], " for k in range(last))
        barriers = text.count(DIALECT.barrier) > PRELUDE.count(DIALECT.barrier)
        text += f"\n#define BARRIERS {int(barriers)}"
        text += f"\n#define RUN(a) {source.name}({arguments}*(hm_values *)a[{last}])\n"
        text += self.launcher
        with tempfile.TemporaryDirectory() as folder:
            library = os.path.join(folder, "kernel.so")
            command = [compiler, *FLAGS, "-o", library, "-x", "c", "-", "-lm"]
            built = subprocess.run(command, input=text, capture_output=True, text=True)
            if built.returncode:
                raise hb.KernelError(f"kernel `{source.name}` does not build:\n{built.stderr}")
            self.entry = ctypes.CDLL(library).launch

    def bind(self, groups: hb.Triple, group: hb.Triple, arguments: Sequence[hb.Argument]) -> Any:
        sizes = ctypes.c_size_t * 3
        return partial(self.run, sizes(*groups), sizes(*group), tuple(arguments))

    def run(self, groups: Any, group: Any, arguments: Sequence[hb.Argument]) -> None:
        # Local memory is made for each run, since two streams may run one binding at once.
        pointers, held = (ctypes.c_void_p * len(arguments))(), []
        for k, argument in enumerate(arguments):
            if isinstance(argument, hb.Span):
                pointers[k] = pointer(argument)
            else:
                content = argument if isinstance(argument, bytes) else argument.nbytes
                held.append(ctypes.create_string_buffer(content))
                pointers[k] = ctypes.addressof(held[-1])
        if self.entry(groups, group, pointers):  # ctypes releases the GIL.
            raise hb.OutOfMemoryError("the host has no memory for a work-group's stacks")


class CStream(hb.WorkerStream):
    def copy(self, source: hb.Location, target: hb.Location, nbytes: int) -> None:
        self.submit(partial(ctypes.memmove, pointer(target), pointer(source), nbytes))

    def launch(self, bound: Any) -> None:
        self.submit(bound)


class CDevice(hb.Device):
    """A block's handle is its address, and the mapping to close if it has one."""

    def __init__(self, compiler: str) -> None:
        self.compiler = compiler
        memory = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
        self.info = hb.DeviceInfo(
            name="Host, through the C compiler",
            type="cpu",
            driver=subprocess.check_output([compiler, "--version"], text=True).splitlines()[0],
            limits=hb.Limits(memory, memory, 64 << 10, 1 << 20, CProgram.max_group_size),
            dialect=DIALECT,
            kinds=frozenset({"device", "host"}),
            shares_host_memory=True,
        )

    def allocate(self, nbytes: int, kind: hb.MemoryKind, write_combined: bool) -> hb.Memory:
        try:
            pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
        except (OSError, OverflowError) as error:
            if hb.is_interrupt(error):  # An alarm's TimeoutError is an OSError too.
                raise
            raise hb.OutOfMemoryError(f"the host cannot spare {nbytes} bytes ({error})") from None
        address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
        return hb.Memory((address, pages), nbytes, address if kind == "host" else None)

    def share(self, address: int, nbytes: int, writable: bool) -> hb.Memory:
        return hb.Memory((address, None), nbytes, address)

    def free(self, memory: hb.Memory) -> None:
        if (pages := memory.handle[1]) is not None:
            pages.close()

    def compile(self, source: hb.Source, binary: bytes | None) -> hb.Program:
        return CProgram(self.compiler, source)

    def create_stream(self) -> hb.Stream:
        return CStream()


def discover() -> list[hb.Device]:
    if (compiler := shutil.which("cc")) is None:
        raise hb.AcceleratorNotFoundError("there is no `cc` on PATH. Install gcc or clang.")
    return [CDevice(compiler)]


@hb.hookimpl
def hetmem_backend() -> hb.Backend:
    return hb.Backend(interface=1, discover=discover, priority=-5)
