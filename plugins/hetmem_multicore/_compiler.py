"""Finding a C compiler that works, and building and loading libraries with it."""

from __future__ import annotations

import _ctypes
import ctypes
import hashlib
import importlib.util
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

from hetmem.backend import AcceleratorNotFoundError, KernelError, is_interrupt

_MACHINES = {"x86_64": "-march=native", "amd64": "-march=native"}
_MACHINES |= {"aarch64": "-mcpu=native", "arm64": "-mcpu=native"}
_FIX = "Get one with: pip install ziglang"

# Arithmetic must be exact. That nothing reads errno or traps lets branches and `sqrt` vectorise.
_EXACT = ["-fno-fast-math", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"]
_LANGUAGE = ["-std=gnu11", "-fno-strict-aliasing", "-fno-sanitize=all"]
_PLAIN = ["-fPIC", "-fvisibility=hidden", "-fno-stack-protector", "-fno-lto", "-g0", "-w", "-pipe"]
_FAST = ["-O3", "-fopenmp-simd"]
_GCC_X86 = ["-mprefer-vector-width=512"]
_FUSED = re.compile(rb"^\s+v?f(n?m(ad|su?b|l[as])|cmla)", re.MULTILINE)
"""A fused multiply-add in assembly for x86 or Arm. The options below leave the CPU none."""
_UNFUSED_X86, _UNFUSED_ARM = ["-mno-fma", "-mno-fma4", "-mno-avx512f"], ["-march=armv8-a"]
_LINUX = sys.platform == "linux"
# Linking the C library would double a build's time, and the process has loaded it already.
_LINK = ["-shared", "-s", "-nostdlib"] if _LINUX else ["-shared"]
_SUFFIX = ".dll" if sys.platform == "win32" else ".so"
_VECTOR_MATH = "libmvec.so.1"

_PROBE = """\
#ifdef __cplusplus
#error it compiles C++
#elif __FLT_EVAL_METHOD__ == 2 || __FINITE_MATH_ONLY__ || (defined __GCC_IEC_559 && !__GCC_IEC_559)
#error its options make arithmetic inexact
#endif
#ifdef _WIN32
__declspec(dllexport)
#endif
__attribute__((visibility("default"))) int hm_probe;
"""


class Library:
    """A loaded binary. Once it has been collected, the next one that is loaded unloads it."""

    def __init__(self, binary: bytes) -> None:
        # The loader knows libraries by their paths, so each has a new one.
        with tempfile.TemporaryDirectory(prefix="hetmem-", ignore_cleanup_errors=True) as folder:
            (path := Path(folder, "kernel" + _SUFFIX)).write_bytes(binary)
            self._library = ctypes.CDLL(str(path))
        _loaded[weakref.ref(self)] = self._library._handle  # noqa: SLF001 - ctypes documents it
        _unload_unused()

    def address(self, name: str) -> int:
        return ctypes.addressof(ctypes.c_char.in_dll(self._library, name))


_loaded: dict[weakref.ref[Library], int] = {}


def _unload_unused() -> None:
    """A finaliser will not do: it would swallow an interrupt that lands in it."""
    for library in list(_loaded):
        if library() is None and (handle := _loaded.pop(library, None)) is not None:
            if sys.platform == "win32":
                _ctypes.FreeLibrary(handle)
            else:
                _ctypes.dlclose(handle)


class Compiler:
    """Attributes:

    identity: Its name and version, and a hash of the CPU features and the C library that it
        builds for.
    vector_math: glibc's library of vector math functions, if it can call that.
    """

    def __init__(self, command: Sequence[str], target: str) -> None:
        self._command = [*command, target, *_EXACT, *_LANGUAGE, *_PLAIN]
        self._libraries: list[str] = []
        with ExitStack() as stack:
            listing = stack.enter_context(self._start(["-dM", "-E", "-x", "c", os.devnull]))
            Library(self._link("kernel.c", _PROBE.encode(), [])).address("hm_probe")
            printed = listing.communicate()[0]
        defined = dict(re.findall(r"^#define (\w+) (.*)", printed, re.MULTILINE))
        if "__GNUC__" not in defined:
            raise KernelError("it is neither GCC nor Clang")
        self.is_gcc = "__clang__" not in defined
        name = "GCC" if self.is_gcc else "Clang"
        version = defined.get("__clang_version__", defined["__VERSION__"]).strip('"').split()[0]
        facts = repr((sorted(defined.items()), command[1:], platform.libc_ver()))
        self.identity = (
            f"{name} {version}, target {hashlib.sha256(facts.encode()).hexdigest()[:12]}"
        )
        self._options = _FAST + _GCC_X86 * ("__AVX512F__" in defined)
        self._unfused: list[str] = []
        if self.is_gcc and int(defined["__GNUC__"]) < 13:
            self._unfused = _UNFUSED_X86 if "__x86_64__" in defined else _UNFUSED_ARM
        self.vector_math = _load(_VECTOR_MATH) if _LINUX and "__x86_64__" in defined else None
        if _LINUX:
            _load("libm.so.6")
        if self.is_gcc:
            self._libraries.append("-lgcc")

    def _start(self, arguments: Sequence[str]) -> subprocess.Popen[str]:
        return subprocess.Popen(
            [*self._command, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )

    def build(self, text: str, may_fuse: bool = False) -> bytes:
        source = text.encode()
        if may_fuse or not self._unfused:
            return self._link("kernel.c", source, self._options)
        # Before version 13, GCC may fuse `a * b - c` beside `a * b + c`, whatever it is told.
        # Only such a kernel is built again without those instructions, as AVX-512 goes with them.
        assembly = self._translate("kernel.c", source, "kernel.s", [*self._options, "-S"])
        if _FUSED.search(assembly):
            return self._link("kernel.c", source, self._options + self._unfused)
        return self._link("kernel.s", assembly, [])

    def _link(self, name: str, content: bytes, options: Sequence[str]) -> bytes:
        linking = [*options, *_LINK, *self._libraries]
        return self._translate(name, content, "kernel" + _SUFFIX, linking)

    def _translate(self, name: str, content: bytes, made: str, options: Sequence[str]) -> bytes:
        """Run the compiler on one file, and give the file that it makes."""
        with tempfile.TemporaryDirectory(prefix="hetmem-", ignore_cleanup_errors=True) as folder:
            source, output = Path(folder, name), Path(folder, made)
            source.write_bytes(content)
            with self._start([str(source), "-o", str(output), *options]) as process:
                try:
                    log = process.communicate()[0]
                finally:
                    process.kill()
            if process.returncode:
                raise KernelError(log.strip() or f"it ended with status {process.returncode}")
            return output.read_bytes()


def _load(name: str) -> ctypes.CDLL | None:
    """Load a library, where kernels will find its functions."""
    try:
        return ctypes.CDLL(name, ctypes.RTLD_GLOBAL)
    except OSError as error:
        if is_interrupt(error):
            raise
        return None


def _commands() -> Iterator[list[str]]:
    """The compilers that are installed, best first. `CC` stands in for the system's."""
    named = os.environ.get("CC", "")
    try:
        is_path = shutil.which(named) is not None
        chosen = [named] if is_path else shlex.split(named, posix=sys.platform != "win32")
    except ValueError as error:  # A lone quote may be part of a path.
        if is_interrupt(error):
            raise
        chosen = [named]
    for name, *options in [chosen] if chosen else [["gcc"], ["cc"], ["clang"]]:
        if path := shutil.which(name):
            yield [path, *options]
    spec = importlib.util.find_spec("ziglang")
    if spec and spec.origin and (zig := shutil.which("zig", path=os.path.dirname(spec.origin))):
        yield [zig, "cc"]


def find_compiler() -> Compiler:
    if (target := _MACHINES.get(platform.machine().lower())) is None:
        raise AcceleratorNotFoundError(
            f"it runs on x86-64 and 64-bit Arm, and this machine is {platform.machine()}."
        )
    problem, named = "", os.environ.get("CC", "").strip()
    unset = f"CC is `{named}`: try without it. " if named else ""
    for command in _commands():
        try:
            return Compiler(command, target)
        except KernelError as error:
            stated = re.search(r"error: (?:#error )?(.+)", str(error))
            cause = stated[1] if stated else str(error).splitlines()[0]
            problem = (
                problem or f"the C compiler {command[0]} does not work ({cause}). {unset}{_FIX}"
            )
        except (OSError, ValueError) as error:
            if is_interrupt(error):
                raise
            problem = problem or (
                f"what {command[0]} builds cannot be run ({error}). {unset}Set TMPDIR to a folder "
                "that allows programs to be written and run."
            )
    absent = f"CC names `{named}`, which is not there" if named else "there is no C compiler"
    raise AcceleratorNotFoundError(problem or f"{absent}. {_FIX}")
