"""Code that is written for a GPU, run as plain C with a check for undefined behaviour."""

import ctypes
import itertools
import shutil
import subprocess

import numpy as np
import pytest

import hetmem as hm
from hetmem._kernel.contract import REPORT_BYTES, ArrayLayout
from hetmem.backend import Dialect
from tests.kernel.launches import Launch, Shaped, gpu
from tests.kernel.random_programs import EFFORT, define, run_in_python
from tests.kernel.test_arithmetic_fuzz import INTEGERS, edges, expected, forms, random_launch, same

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")

PLAIN_C = Dialect(
    language="c",
    prelude="#include <math.h>\nstatic unsigned outer[3], inner[3], whole[3];",
    global_id=("whole[0]", "whole[1]", "whole[2]"),
    group_id=("outer[0]", "outer[1]", "outer[2]"),
    local_id=("inner[0]", "inner[1]", "inner[2]"),
    barrier="__builtin_trap()",
)
DRIVER = """
void run(const unsigned *groups, const unsigned *group, void **p, const hm_values *values) {
    for (long n = 0; ; n++) {
        long rest = n;
        for (int d = 0; d < 3; d++) {
            whole[d] = rest %% (groups[d] * group[d]);
            rest /= groups[d] * group[d];
            outer[d] = whole[d] / group[d];
            inner[d] = whole[d] %% group[d];
        }
        if (rest) return;
        %s(%s*values);
    }
}
int size_of_values(void) { return sizeof(hm_values); }
"""
FLAGS = "-std=c99 -O0 -shared -fPIC -ffp-contract=off -fsanitize=undefined,float-cast-overflow"


@pytest.fixture
def run(tmp_path, capfd):
    """Runs some rows of a launch, and gives its fault if it is checked."""
    libraries, serial = {}, itertools.count()

    def run(launch, first=0, rows=None, blocks=None, checked=False, **device):
        info, call = gpu(PLAIN_C, **device), launch.call
        code, rows = launch.code(info, checked=checked), rows or call.extent[0]
        if code.source not in libraries:
            pointers = "".join(f"p[{k}], " for k in range(len(code.source.parameters) - 1))
            text, path = (
                code.source.text + DRIVER % (code.source.name, pointers),
                f"{tmp_path}/{next(serial)}.so",
            )
            command = ["gcc", *FLAGS.split(), "-xc", "-", "-o", path, "-lm"]
            subprocess.run(command, input=text, text=True, check=True)
            libraries[code.source] = ctypes.CDLL(path)
        groups, group = code.grid(call, rows, info.limits.group_size)
        assert np.all(np.less_equal(groups + group, info.max_groups + info.max_group))
        fault, lock = np.zeros((2, REPORT_BYTES), np.uint8)
        arrays = blocks or [launch.arguments[position] for position in launch.layouts]
        addresses = [array.ctypes.data // 64 * 64 for array in arrays]
        addresses += [fault.ctypes.data, lock.ctypes.data]
        values = launch.values(code, first, rows)
        assert libraries[code.source].size_of_values() == len(values)
        triple = ctypes.c_uint * 3
        pointers = (ctypes.c_void_p * len(addresses))(*addresses)
        libraries[code.source].run(triple(*groups), triple(*group), pointers, values)
        assert capfd.readouterr().err == "", code.source.text
        return code.fault(fault.tobytes())

    return run


@pytest.mark.parametrize("seed", range(1000, 1000 + 12 * EFFORT))
def test_random_control_flow_in_32_bits(run, seed):
    source, extent, group, arguments, want = random_launch(seed)
    assert (
        run(Launch(define(source), extent, *arguments, group=group), checked=seed % 5 == 0) is None
    )
    np.testing.assert_array_equal(arguments[1], want, err_msg=source)


@pytest.mark.parametrize("dtype", [*INTEGERS, "float32"])
def test_no_operation_is_undefined_on_edge_values(run, dtype):
    a, b = (grid.ravel() for grid in np.meshgrid(edges(dtype), edges(dtype)))
    texts = [form.format(a="a", b="b") for form in forms(dtype) if "complex" not in form]
    wanted = [expected(text, {"a": a, "b": b}) for text in texts]
    out = np.zeros(len(a), [(f"f{k}", want.dtype) for k, want in enumerate(wanted)])
    lines = "".join(f"    out[i]['f{k}'] = {text}\n" for k, text in enumerate(texts))
    run(
        Launch(
            define(f"def generated(i, x, y, out):\n    a, b = x[i], y[i]\n{lines}"),
            a.shape,
            a,
            b,
            out,
        )
    )
    assert [text for k, text in enumerate(texts) if not same(out[f"f{k}"], wanted[k]).all()] == []


@hm.kernel
def large_numbers(i, y, n):
    total = 0
    for k in range(i, n + 3, n // 2 + 1):
        total = k
    y[i, 0] = total
    y[i, 1] = i * n + i
    y[i, 2] = (i + n) * 2 // 3
    y[i, 3] = (i << 4) - 8 * n
    y[i, 4] = -i * 1024 % (n + 1)


@pytest.mark.parametrize("bits", [15, 20, 27, 30, 31, 33])
def test_indices_at_the_top_of_each_class_of_sizes_do_not_overflow(run, bits):
    n, rows = (1 << bits) - 1, 3
    block = np.zeros((rows, 5), np.int64)
    launch = Launch(large_numbers, (n,), Shaped((n, 5), "int64"), n)
    launch.layouts[0] = ArrayLayout(block.ctypes.data % 64, block.strides, origin=n - rows)
    run(launch, n - rows, rows, [block])
    i = np.arange(n - rows, n)
    want = [i, i * n + i, (i + n) * 2 // 3, (i << 4) - 8 * n, -i * 1024 % (n + 1)]
    np.testing.assert_array_equal(block.T, want)


@pytest.mark.parametrize(
    ("opening", "step", "foreseen"),
    [
        ("j = r + k - 3", "m += x[j]", True),
        ("j = r + k - 3", "m += x[j]; j = -1", True),
        ("j += 1", "m += x[j]", False),
        ("j = m + k", "m += x[j]", False),
        ("j = y[r] + k", "y[r] += x[j]", False),
    ],
)
def test_a_loops_guard_is_tested_ahead_only_if_nothing_changes_it(run, opening, step, foreseen):
    source = f"""def generated(r, x, y):
    j, m = r - 3, 0
    for k in range(8):
        {opening}
        if 0 <= j < len(x):
            {step}
    y[r] += 100 * m + j
"""
    x, y, want = np.arange(1, 13), np.zeros(12, np.int64), np.zeros(12, np.int64)
    launch = Launch(define(source), (12,), x, y)
    run(launch)
    run_in_python(source, (12,), None, (x, want))
    np.testing.assert_array_equal(y, want)
    assert ("hm_always" in launch.code(gpu(PLAIN_C)).source.text) == foreseen


@hm.kernel
def count_steps(i, bounds, y):
    for _ in range(bounds[i, 0], bounds[i, 1], bounds[i, 2]):
        y[i] += 1


def test_a_loop_may_end_at_the_limits_of_int64(run):
    top = 2**63 - 1
    bounds = [(top - 5, top, 4), (-top + 3, -top - 1, -3), (-top, top, top), (0, -top, -top - 1)]
    y = np.zeros(5, np.int32)
    run(Launch(count_steps, (5,), np.array([*bounds, (0, 9, 0)]), y))
    assert y.tolist() == [*(len(range(*row)) for row in bounds), 0]


@hm.kernel
def visit(i, y):
    y[i] += 1


@hm.kernel
def visit_in_groups(i, y):
    a, b, c = i
    place = hm.group_id(0) * hm.group_size(0) + hm.local_id(0) == a
    y[i] += place and hm.group_id(1) == b // 2 and hm.local_id(2) == c % 3 and hm.num_groups(0) == 3


@pytest.mark.parametrize("limits", [{}, {"max_groups": (5, 3, 900)}, {"max_group": (32, 4, 2)}])
@pytest.mark.parametrize("device", ["cpu", "discrete_gpu"])
def test_each_item_runs_once_within_any_limits(run, device, limits):
    for extent in [(1,), (1030,), (70, 3), (3, 257), (9, 100, 3), (130, 1, 1)]:
        y = np.zeros(extent, np.int32)
        run(Launch(visit, extent, y), type=device, **limits)
        assert (y == 1).all(), extent
    y = np.zeros((12, 10, 6), np.int32)
    launch = Launch(visit_in_groups, y.shape, y, group=(4, 2, 3))
    run(launch, 0, 4, type=device, **limits)
    assert (y[:4] == 1).all() and not y[4:].any()
    run(launch, 4, 8, type=device, **limits)
    assert (y == 1).all()


@hm.kernel
def differences(i, x, y):
    y[i] = x[(i + 1) % len(x)] - x[i - 1]


def test_a_block_may_hold_only_rows_that_go_round_the_end(run):
    x, y = np.arange(10.0) ** 2, np.zeros(10)
    block = x[[9, 0, 1, 2, 3]]
    launch = Launch(differences, (10,), x, y)
    launch.layouts[0] = ArrayLayout(block.ctypes.data % 64, block.strides, origin=-1)
    run(launch, 0, 3, [block, y])
    assert y.tolist() == [-80, 4, 8] + [0] * 7


@hm.kernel
def double(i, x, y):
    y[i] = x[i] + x[i]


@pytest.mark.parametrize("dtype", [">i2", "<u8", ">f2", ">f4", "<f8", ">c8", "<c16"])
def test_any_byte_order_alignment_and_strides_work(run, dtype):
    def view(offset, gap):
        step = np.dtype(dtype).itemsize + gap
        return np.ndarray((3, 4), dtype, np.zeros(400, np.uint8), offset, (step, 3 * step))

    for x, y in [(view(1, 0), view(0, 3)[::-1]), (view(0, 0)[:, ::-1], view(0, 0))]:
        x[...] = np.arange(12).reshape(3, 4) * (100 + 1j if "c" in dtype else 100)
        run(Launch(double, x.shape, x, y))
        np.testing.assert_array_equal(y, 2 * x)


@hm.kernel
def search(i, x, y):
    j = 0
    while x[i, j] == 0:
        j += 1
    y[i + j] = 1


def test_checked_code_skips_a_bad_access_and_names_its_line(run):
    x, y = np.zeros((2, 3)), np.zeros(9)
    x[0, 0] = 1
    fault = run(Launch(search, (2,), x, y[:2]), checked=True)
    assert isinstance(fault, hm.KernelError)
    for words in ("index 3", "axis 1", "`x`", "work-item 1", "while x[i, j] == 0:"):
        assert words in str(fault)
    assert y.tolist() == [1] + [0] * 8
