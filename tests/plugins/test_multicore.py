"""The multicore backend: its compiler, its cache, its threads, and its place as the default."""

import ctypes
import json
import os
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import numpy as np
import pytest
from hetmem_multicore import _compiler, _math, hetmem_backend

import hetmem as hm
from hetmem._api import discovery
from hetmem._cli import main
from hetmem._cores import usable_cpus
from hetmem._kernel import programs
from hetmem.backend import HostStream, _host_stream
from hetmem.testing import _functions
from tests.conformance.programs import conforming, python
from tests.kernel.random_programs import define
from tests.plugins.drivers import devices

PLAIN = {"HETMEM_DISABLE": "cuda,opencl,sycl", "HETMEM_ACCELERATOR": ""}
linux = pytest.mark.skipif(sys.platform != "linux", reason="uses /proc, or a shell script")


@pytest.fixture
def acc():
    devices("multicore")
    return hm.accelerator("multicore")


@pytest.fixture
def afresh(monkeypatch):
    """Backends start again, as in a plain install."""
    monkeypatch.setattr(discovery, "_findings", {})
    for name, value in PLAIN.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def no_zig(monkeypatch):
    monkeypatch.setitem(sys.modules, "ziglang", None)


@pytest.fixture
def script(tmp_path):
    """Runs a program in a plain install, and gives what it printed."""

    def run(text, **variables):
        (tmp_path / "program.py").write_text(PREAMBLE + text)
        ended = python(tmp_path / "program.py", **PLAIN | variables)
        assert ended.returncode == 0, ended.stderr
        return ended.stdout.split()

    return run


PREAMBLE = """
import os, sys, time, numpy as np, hetmem as hm
from pathlib import Path

@hm.kernel
def double(i, x):
    x[i] *= 2

def doubles(n):
    x = np.ones(n)
    hm.accelerator().queue.parallel_for(n, double, x)
    return (x == 2).all()
"""


@hm.kernel
def waves(i, x, out):
    out[i] = np.sin(x[i]) * np.cos(x[i]) + np.exp(x[i])


@hm.kernel
def reverse_groups(i, x, tile):
    tile[hm.local_id(0)] = x[i]
    hm.barrier()
    x[i] = tile[hm.group_size(0) - 1 - hm.local_id(0)]


# The default of a plain install.


@pytest.mark.parametrize(
    ("checked", "order"), [("0", "multicore:0 cpu:0 cpu:1"), ("1", "cpu:0 cpu:1 multicore:0")]
)
def test_it_comes_before_the_reference_except_in_checked_mode(
    acc, afresh, monkeypatch, checked, order
):
    monkeypatch.setenv("HETMEM_CHECK", checked)
    assert [found.id for found in hm.accelerators()] == order.split()


def test_it_comes_after_every_other_backend(acc):
    assert [found.id for found in hm.accelerators()][-3:] == ["multicore:0", "cpu:0", "cpu:1"]


def test_it_offers_all_that_the_reference_does(acc):
    ours, theirs = (each.__hetmem__.device.info for each in (acc, hm.accelerator("cpu:0")))
    for name, limit in vars(theirs.limits).items():
        assert getattr(ours.limits, name) >= limit, name
    for name, value in vars(theirs).items():
        if value is True:
            assert getattr(ours, name), name
    assert ours.kinds == theirs.kinds


def test_a_race_is_still_reported_by_a_plain_install_in_checked_mode(acc, script):
    program = """
@hm.kernel
def race(i, x):
    x[i // 2] = i

try:
    hm.accelerator().queue.parallel_for(8, race, np.zeros(8))
except hm.KernelError as error:
    print(error)
"""
    assert any("race" in word for word in script(program, HETMEM_CHECK="1")[2:])


# The compiler.


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"CC": "", "PATH": ""}, "there is no C compiler"),
        ({"CC": "no-such-compiler"}, "`no-such-compiler`, which is not there"),
        pytest.param({"CC": "false"}, "false does not work", marks=linux),
        ({"CC": "gcc '"}, "`gcc '`, which is not there"),
        pytest.param({"CC": "cc -x c++"}, "CC is `cc -x c++`: try without it", marks=linux),
        pytest.param({"CC": "gcc -fsingle-precision-constant"}, "inexact", marks=linux),
    ],
)
def test_with_no_compiler_the_reference_serves_and_doctor_gives_the_command(
    afresh, no_zig, monkeypatch, capsys, variables, cause
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert hm.accelerator().id == "cpu:0"
    assert main(["doctor", "--json"]) == 0
    backends = json.loads(capsys.readouterr().out)["backends"]
    (problem,) = (each["problem"] for each in backends if each["name"] == "multicore")
    assert cause in problem
    assert problem.endswith("pip install ziglang")


@hm.kernel
def delicate(i, x, out):
    out[i] = -1 if np.isnan(x[i]) else (x[i] + 1e16) - 1e16


@linux
@pytest.mark.parametrize("options", ["-ffast-math", "-Ofast -std=c89 -fsanitize=undefined"])
def test_options_in_cc_do_not_change_results(acc, no_zig, monkeypatch, options):
    monkeypatch.setenv("CC", f"{' '.join(next(_compiler._commands()))} {options}")
    x, out = np.array([0.5, np.nan]), np.empty(2)
    found = hm.Accelerator("multicore", 0, hetmem_backend().discover()[0])
    found.queue.parallel_for(2, delicate, x, out)
    assert out.tolist() == [0, -1]


@linux
def test_cc_may_be_a_path_with_a_space(acc, no_zig, tmp_path, monkeypatch):
    (path := tmp_path / "my compiler").symlink_to(next(_compiler._commands())[0])
    monkeypatch.setenv("CC", str(path))
    assert list(_compiler._commands()) == [[str(path)]]


@linux
def test_the_compiler_from_pypi_is_used_where_there_is_no_other(acc, tmp_path, monkeypatch):
    """The package has 400 MB, so here its program only hands on to the system's."""
    (package := tmp_path / "ziglang").mkdir()
    (package / "__init__.py").touch()
    system = " ".join(next(_compiler._commands()))
    (package / "zig").write_text(f'#!/bin/sh\n[ "$1" = cc ] && shift && exec {system} "$@"\n')
    (package / "zig").chmod(0o755)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("CC", "no-such-compiler")
    x, out = np.linspace(0, 1, 100), np.empty(100)
    found = hm.Accelerator("multicore", 0, hetmem_backend().discover()[0])
    found.queue.parallel_for(100, waves, x, out)
    np.testing.assert_allclose(out, np.sin(x) * np.cos(x) + np.exp(x), 1e-14)


@pytest.mark.long
@pytest.mark.skipif(not find_spec("ziglang"), reason="needs the compiler extra")
def test_it_conforms_with_the_compiler_from_pypi():
    assert "kernel.barriers" in conforming("multicore", CC="no-such-compiler")


def test_a_binary_is_reused_only_for_the_same_cpu_features(acc, tmp_path, monkeypatch):
    monkeypatch.setenv("HETMEM_CACHE_DIR", str(tmp_path))
    builds, build = [], _compiler.Compiler.build
    monkeypatch.setattr(_compiler.Compiler, "build", lambda *a: builds.append(a) or build(*a))

    def builds_so_far():
        found = hm.Accelerator("multicore", 0, hetmem_backend().discover()[0])
        x = np.arange(64.0)
        local = hm.Local(8, x.dtype)
        found.queue.parallel_for(64, reverse_groups, x, local, group=8, placement="zero_copy")
        assert (x == np.arange(64).reshape(8, 8)[:, ::-1].ravel()).all()
        return len(builds)

    assert (builds_so_far(), builds_so_far()) == (1, 1)
    oldest = {"-march=native": "-march=x86-64", "-mcpu=native": "-march=armv8-a"}
    for machine, target in _compiler._MACHINES.items():
        monkeypatch.setitem(_compiler._MACHINES, machine, oldest[target])
    assert builds_so_far() == 2


def test_a_kernel_may_have_any_of_the_names_that_go_round_it(acc):
    @hm.kernel
    def mc_run(hm_lane, values, launch, scratch):
        sin = hm_run_length = 0.0
        for mc_at in range(len(values)):
            sin += np.cos(values[mc_at]) * launch
            hm_run_length += hm_lane
        scratch[hm_lane] = sin + hm_run_length

    out = np.empty(40)
    acc.queue.parallel_for(40, mc_run, np.zeros(50), 2.0, out)
    np.testing.assert_array_equal(out, 100 + 50 * np.arange(40))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_vector_math_functions_are_used_and_keep_within_their_ulps(acc, monkeypatch, dtype):
    """The conformance kernel has functions with no vector form, and so it calls none."""
    compiler = acc.__hetmem__.device._compiler
    if not (compiler.is_gcc and hasattr(compiler.vector_math, "_ZGVbN2v_erf")):
        pytest.skip("needs GCC, and glibc 2.35 on x86-64")
    names = {re.sub(r"^\w+\.|\(.*", "", each): each for each in _functions.ULPS}
    chosen = [names[name] for name in _math._VECTOR.split()]
    lines = [f"out[{row}, i] = {expression}" for row, expression in enumerate(chosen)]
    source = "\n    ".join(["def generated(i, x, y, out):", "a, b = x[i], y[i]", *lines])
    binaries, build = [], compiler.build
    monkeypatch.setattr(compiler, "build", lambda *a: binaries.append(build(*a)) or binaries[-1])
    monkeypatch.setattr(programs, "fetch", lambda path: None)
    a, b, _ = _functions.inputs(dtype)
    out = np.empty((len(chosen), a.size), dtype)
    acc.queue.parallel_for(a.size, hm.kernel(define(source)), a, b, out, placement="zero_copy")
    assert len(set(re.findall(rb"_ZGV\w\w\d+v+_(\w+)", binaries[0]))) == len(chosen)
    worst = {}
    for expression, actual in zip(chosen, out, strict=True):
        wanted, doubt = _functions.expected(expression, dtype)
        worst[expression] = _functions.errors(expression, a, actual, wanted).max() - doubt
    assert {e: ulps for e, ulps in worst.items() if ulps > _functions.ULPS[e]} == {}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_difference_of_products_beside_a_sum_is_not_fused(acc, dtype):
    @hm.kernel
    def rotate(i, p, q, out):
        a, b, c, d = p[2 * i], p[2 * i + 1], q[2 * i], q[2 * i + 1]
        out[2 * i], out[2 * i + 1] = a * c - b * d, a * d + b * c

    p, q, out = np.random.default_rng(0).random((3, 512), dtype)
    acc.queue.parallel_for(256, rotate, p, q, out)
    np.testing.assert_array_equal(out[::2], p[::2] * q[::2] - p[1::2] * q[1::2])
    np.testing.assert_array_equal(out[1::2], p[::2] * q[1::2] + p[1::2] * q[::2])


# Threads.

WHO = r"""
unsigned long pthread_self(void);
__attribute__((visibility("default")))
void who(unsigned long **data, long long first, long long last, char *scratch) {
    for (; first < last; first++) {
        for (volatile long turn = 0; turn < (long)data[2]; turn++) {}
        data[0][first] = pthread_self();
        __atomic_fetch_add(data[1] + first, 1, 0);
    }
}"""


@pytest.fixture(scope="module")
def who():
    """Runs a task whose units each take `turns`, and gives the thread that ran each."""
    devices("multicore")
    library = _compiler.Library(_compiler.find_compiler().build(WHO))

    def run(stream, count, turns, timing):
        threads, visits = np.zeros((2, count), ctypes.c_ulong)
        data = np.array([threads.ctypes.data, visits.ctypes.data, turns], np.uint64).tobytes()
        function = library.address("who")
        stream.launch(stream.task(function, data, count, scratch=0, timing=timing, owner=library))
        stream.fence().wait()
        assert (visits == 1).all()
        return threads.tolist()

    return run


def picoseconds(each):
    return bytearray(np.int64(each).tobytes())


native = pytest.mark.skipif(not _host_stream._COMPILED, reason="the C helper is not built")


@linux
@native
def test_only_a_task_that_is_known_to_be_brief_runs_on_the_calling_thread(who):
    stream, me = HostStream(), threading.get_ident()
    assert who(stream, 1, 0, picoseconds(1000)) == [me]
    assert me not in who(stream, 8, 0, picoseconds(10**12))
    assert me not in who(stream, 8, 0, unknown := bytearray(8))
    assert any(unknown)


@linux
@native
def test_the_calling_thread_hands_on_a_task_that_turns_out_long(who, monkeypatch):
    monkeypatch.setattr(_host_stream, "usable_cpus", lambda: 1)
    *_, last = who(HostStream(), 3, 100_000_000, picoseconds(1000))
    assert last != threading.get_ident()


@linux
@pytest.mark.parametrize("compiled", {False, _host_stream._COMPILED})
@pytest.mark.parametrize("threads", [1, 3, 16])
def test_streams_that_compete_for_the_team_run_each_unit_once(who, monkeypatch, compiled, threads):
    monkeypatch.setattr(_host_stream, "usable_cpus", lambda: threads)
    monkeypatch.setattr(_host_stream, "_COMPILED", compiled)

    def work(seed):
        stream, rng = HostStream(), np.random.default_rng(seed)
        for count in (1, 2, 17, *rng.integers(1, 5000, 20).tolist()):
            ran = who(stream, count, 30, picoseconds(rng.choice([0, 10**3, 10**6, 10**9])))
            assert len(set(ran)) <= threads + 1 or not compiled

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))


@pytest.mark.parametrize("compiled", {False, _host_stream._COMPILED})
def test_results_do_not_depend_on_the_threads(acc, monkeypatch, compiled):
    """A vector math function may round otherwise than the scalar one."""
    x, results = np.random.default_rng(0).random(100_003, np.float32), []
    monkeypatch.setattr(_host_stream, "_COMPILED", compiled)
    for threads in (1, 7):
        monkeypatch.setattr(_host_stream, "usable_cpus", lambda threads=threads: threads)
        queue = hm.Accelerator("multicore", 0, hetmem_backend().discover()[0]).queue
        for placement in ("zero_copy", "zero_copy", "copy"):
            results.append(np.empty_like(x))
            queue.parallel_for(x.shape, waves, x, results[-1], placement=placement)
        turned = np.arange(64_000.0)
        queue.parallel_for(64_000, reverse_groups, turned, hm.Local(8, turned.dtype), group=8)
        assert (turned == np.arange(64_000).reshape(-1, 8)[:, ::-1].ravel()).all()
    assert len({result.tobytes() for result in results}) == 1


@linux
@native
@pytest.mark.parametrize("cpus", [1, 2])
def test_kernels_and_copies_share_one_team_within_the_mask_and_it_sleeps(acc, script, cpus):
    if usable_cpus() < cpus:
        pytest.skip(f"needs {cpus} CPUs")
    program = f"""
import threading
from hetmem._execute import host
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:{cpus}])

def ours():
    pythons = {{str(thread.native_id) for thread in threading.enumerate()}}
    return {{t for t in Path("/proc/self/task").iterdir() if t.name not in pythons}}

before = ours()
x = np.ones(1 << 22)
for _ in range(3):
    hm.accelerator().queue.parallel_for(x.shape, double, x, placement="zero_copy")
after_kernels = ours() - before
y = np.empty_like(x)
host.copy(host.address(y), host.address(x), x.nbytes, (), host.most_threads(), True, 1000)
assert (y == 8).all()
print(len(after_kernels), len(ours() - before))

def switches():
    return [(t / "status").read_text().split("voluntary")[1:] for t in sorted(ours() - before)]

for _ in range(100):
    earlier = switches()
    time.sleep(0.05)
    asleep = all("State:\\tS" in (t / "status").read_text() for t in after_kernels)
    if asleep and switches() == earlier:
        break
else:
    raise SystemExit("the threads never slept")
"""
    assert script(program) == [str(cpus)] * 2


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")
def test_a_child_may_start_it_but_one_that_inherits_it_is_told_to_spawn(acc, script):
    program = """
def in_child():
    sys.stdout.flush()
    if (child := os.fork()) == 0:
        try:
            print(hm.accelerator().id, doubles(1 << 20))
        except hm.DeviceError as error:
            print('"spawn"' in str(error))
        sys.exit(7)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

in_child()
assert doubles(1 << 20)
in_child()
print(doubles(1 << 20))
"""
    assert script(program) == ["multicore:0", "True", "7", "True", "7", "True"]
