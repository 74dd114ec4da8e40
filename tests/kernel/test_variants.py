"""Launches share few variants, and each variant is as lean as its launches allow."""

import gc
import re
import struct
import weakref
from math import prod

import numpy as np
import pytest

import hetmem as hm
from hetmem._kernel.contract import ArrayLayout
from hetmem.backend import CUDA_C, OPENCL_C
from tests.kernel.launches import Launch, Shaped, gpu
from tests.kernel.random_programs import define

CUDA = gpu(CUDA_C)


@hm.kernel
def scale(i, x, y, a):
    y[i] = a * x[i] + 1


@hm.kernel
def smooth(i, x, y):
    if 0 < i < len(x) - 1:
        y[i] = x[i - 1] + x[i + 1]


def scaling(shape, a=2.0, dtype="float32", group=None):
    return Launch(scale, shape, Shaped(shape, dtype), Shaped(shape, dtype), a, group=group)


def test_sizes_and_scalars_share_one_variant():
    codes = {scaling((n,), n / 2).code(CUDA) for n in (1, 7, 1000, 1 << 20, 1 << 29)}
    assert len(codes) == 1
    assert scaling((1 << 32,)).code(CUDA) not in codes


def test_a_guarded_stencil_needs_no_wide_or_negative_index():
    text = Launch(smooth, (1000,), Shaped((1000,)), Shaped((1000,))).code(CUDA).source.text
    body = text[text.index("__global__") :]
    assert not [word for word in ("int64", "from_end", "stride") if word in body]
    assert body.count("__restrict__") == 2


def test_an_array_that_is_exchanged_across_a_barrier_is_not_restrict():
    kernel = define("def generated(i, y):\n    y[i] = 1\n    hm.barrier()\n    y[i] += y[0]\n")
    launch = Launch(kernel, (8,), Shaped((8,)), group=(8,))
    assert "restrict" not in launch.code(gpu(OPENCL_C)).source.text


@pytest.mark.parametrize(
    ("extent", "group"),
    [
        (((1 << 32) + 5,), None),
        ((1 << 42,), (256,)),
        ((70_000, 1024), None),
        ((70_000, 70_000, 3), None),
        ((1 << 20, 4, 4), (128, 1, 2)),
        ((1080, 1920, 3), None),
    ],
)
def test_a_grid_covers_any_extent_within_the_limits_and_wastes_little(extent, group):
    launch = scaling(extent, group=group)
    groups, size = launch.code(CUDA).grid(launch.call, extent[0], 1024)
    assert np.all(np.less_equal(groups + size, CUDA.max_groups + CUDA.max_group))
    assert prod(size) % 32 == 0
    assert prod(extent) <= prod(groups + size) <= 1.01 * prod(extent)


def test_a_group_above_the_kernels_limit_is_refused_with_both_figures():
    launch = scaling((512,), group=(512,))
    with pytest.raises(hm.UnsupportedError, match=r"512 work-items.* 256"):
        launch.code(CUDA).grid(launch.call, 512, 256)


def test_scalars_are_packed_as_numpy_converts_them():
    def packed(launch):
        return launch.values(launch.code(CUDA), 0, 4)

    assert struct.pack("<f", np.inf) in packed(scaling((4,), 1e300))
    assert struct.pack("<e", -np.inf) in packed(scaling((4,), -1e6, "float16"))
    with pytest.raises(OverflowError, match="`a` as uint8"):
        packed(scaling((4,), 300, "uint8"))


def test_a_large_launch_on_a_cpu_has_a_few_variants_for_short_rows():
    kernel = hm.kernel(define("def generated(i, m, y):\n    y[i] = np.sum(m[i])\n"))

    def code(rows, width, info):
        return Launch(kernel, (rows,), Shaped((rows, width)), Shaped((rows,))).code(info)

    cpu = gpu(OPENCL_C, type="cpu")
    assert not re.search("length|stride", code(1 << 20, 3, cpu).source.text)
    assert len({code(1 << 20, width, cpu).source for width in range(2, 100)}) == 8 + 1
    for rows, info in ((100, cpu), (1 << 20, CUDA)):
        assert len({code(rows, width, info).source for width in range(2, 20)}) == 1


def test_a_cpu_takes_a_transposed_access_in_square_groups():
    def group(body):
        kernel = define(f"def generated(i, x, y):\n    r, c = i\n    {body}\n")
        launch = Launch(kernel, (2048, 2048), Shaped((2048, 2048)), Shaped((2048, 2048)))
        return launch.code(gpu(OPENCL_C, type="cpu")).grid(launch.call, 2048, 1024)[1]

    assert group("y[c, r] = x[r, c]") == (16, 16, 1)
    assert group("y[r, c] = x[r, c] + x[0, r]") == (1024, 1, 1)


def test_a_misaligned_atomic_is_refused():
    launch = Launch(
        define("def generated(i, y):\n    hm.atomic_add(y, 0, 1)\n"), (4,), Shaped((4,))
    )
    launch.layouts[0] = ArrayLayout(1, (4,))
    with pytest.raises(hm.UnsupportedError, match="not aligned to 4 bytes"):
        launch.code(CUDA)


def test_variants_do_not_keep_their_kernel_alive():
    launch = Launch(define("def generated(i, y):\n    y[i] = 1\n"), (4,), Shaped((4,)))
    launch.code(CUDA)
    spec = weakref.ref(launch.spec)
    del launch
    gc.collect()
    assert spec() is None
