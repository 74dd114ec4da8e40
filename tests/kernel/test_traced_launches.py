"""Formulas from traced launches agree with fresh runs, serve many launches, and are short."""

import dataclasses
import marshal
import random
import re
from collections import Counter
from math import prod

import numpy as np
import pytest

import hetmem as hm
from hetmem._kernel.contract import ArrayLayout
from hetmem.backend import CUDA_C, OPENCL_C
from tests.kernel import test_analysis
from tests.kernel.launches import Launch, Shaped, gpu
from tests.kernel.random_programs import EFFORT, define
from tests.kernel.tracing import Traced

CUDA = gpu(CUDA_C)
DEVICES = {
    "gpu": CUDA,
    "cpu": gpu(OPENCL_C, type="cpu"),
    "folded": gpu(OPENCL_C, max_groups=(8, 64, 1 << 40)),
    "interpreter": gpu(None),
}


def kernel_of(body, parameters="x, y, d, n"):
    lines = "".join(f"    {line}\n" for line in body.split("; "))
    return hm.kernel(define(f"def generated(i, {parameters}):\n{lines}"))


def claims(analysis):
    """All but the estimates, of which only the presence counts."""
    usages = analysis.usages.values()
    exact = [dataclasses.replace(usage, touches=usage.touches is None) for usage in usages]
    return exact, analysis.operations is None, analysis.depends_on


def cases_of(test):
    return test.pytestmark[0].args[1]


@pytest.mark.parametrize(
    ("body", "launch"),
    [
        *(
            case[:2]
            for case in cases_of(
                test_analysis.test_an_overwrite_is_seen_just_when_every_byte_is_stored
            )
        ),
        *((c[0], {}) for c in cases_of(test_analysis.test_a_halo_is_as_tight_as_the_accesses)),
        *(
            (body, {"n": n})
            for body, n, _ in cases_of(
                test_analysis.test_it_depends_only_on_scalars_that_steer_accesses
            )
        ),
        ("s = 128; while s > 0:;     y[i] += x[s];     s //= 2", {}),
        ("j = 0; while x[j] > 0:;     j += 1; y[i] = j", {}),
        ("y[n] = 1; x[i] = y[0]", {"n": 0}),
    ],
)
def test_a_traced_analysis_gives_the_plain_answer(body, launch, monkeypatch):
    expected = test_analysis.analysed(body, **launch)
    monkeypatch.setattr(Launch, "analysis", lambda launch: Traced(launch).analysis(launch))
    assert test_analysis.analysed(body, **launch) == expected


def test_formulas_of_random_kernels_hold_for_other_numbers(monkeypatch):
    counts, plain = Counter(), Launch.analysis
    for seed in range(150 * EFFORT):
        writer = test_analysis.Toucher(seed, rank=1 + seed % 2, grouped=seed % 3 == 0)
        source, pick = writer.source(), writer.pick
        kernel, formulas = hm.kernel(define(source)), []
        group = (pick(1, 2), 1)[: writer.rank] if writer.grouped else None

        def analysis(launch, formulas=formulas, source=source):
            formulas[:] = formulas or [Traced(launch)]
            found = formulas[0].analysis(launch)
            assert claims(found) == claims(plain(launch)), f"{source}{launch.call}"
            return found

        monkeypatch.setattr(Launch, "analysis", analysis)
        monkeypatch.setattr(test_analysis, "define", lambda source, kernel=kernel: kernel)
        columns, short, tied = pick(1, 2), [pick(0, 0, 0, -1, 1, -3) for _ in "xy"], pick(0, 0, 1)
        data = np.array([pick(-2, 0, 1, 5) for _ in range(5)], np.int32)
        for _ in range(6):
            rows = pick(8, 10, 12, 14, 14, 4)
            shapes = [(rows + more + pick(*[0] * 9, 1), columns) for more in short]
            extent, n = (rows, columns)[: writer.rank], rows if tied else pick(1, 2, 3, 5, 6, 7)
            test_analysis.check_claims(source, extent, group, shapes, n, data, counts)
            counts["launches"] += 1
        counts["traces"] += len(formulas[0].sources)
    assert counts["launches"] - counts["traces"] > 150 and counts["halo"] > 150


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_traced_code_grids_and_values_are_the_plain_ones(device, rank):
    info, rng = DEVICES[device], random.Random(rank)
    kernel = kernel_of(
        "if f and hm.group_id() < n:;     y[i] = x[i] * a + m + z.imag".replace(
            "hm.group_id()", "i" if rank == 1 else "i[0]"
        ),
        "x, y, a, n, m, f, z",
    )
    launches = reused = 0
    for _ in range(6 * EFFORT):
        group = rng.choice([None, None, (4, 2, 1)[:rank]])
        options = {"pace": rng.choice([0, 4096]), "checked": rng.random() < 0.2}
        scales = [rng.choice([1, 5, 40, 300, 9000, 1 << 26 // rank]) for _ in range(rank)]
        rotated, traced = rng.random() < 0.3, None
        for _ in range(25):
            extent = tuple(rng.randint(n, 2 * n) * (4 if group else 1) for n in scales)
            scalars = rng.choice([0.5, 1e300]), rng.randint(-1, 99), rng.choice([3, 7, 10**50])
            arguments = Shaped(extent), Shaped(extent), *scalars, rng.random() < 0.5, 2j
            launch = Launch(kernel, extent, *arguments, group=group)
            step = rng.choice([4] * 12 + [8, -4, 0, 6])
            strides = tuple(step * prod(extent[k + 1 :]) for k in range(rank))
            origin = rng.randint(-2, extent[0]) if rotated else None
            launch.layouts[0] = ArrayLayout(rng.choice([0, 4, 64, 128, 12, 2]), strides, origin)
            first = 4 * rng.randint(0, 1) if extent[0] > 4 else 0
            rows, code = extent[0] - first, launch.code(info, **options)
            expected = code, code.grid(launch.call, rows, 1024), launch.values(code, first, rows)
            traced = traced or Traced(launch, info, **options)
            before = len(traced.sources)
            found = traced.binding(launch, first, rows)
            if device == "interpreter":  # marshal marks the objects that are shared
                found, expected = (
                    (*each[:2], marshal.loads(each[2])) for each in (found, expected)
                )
            assert found == expected
            launches, reused = launches + 1, reused + (len(traced.sources) == before)
    assert reused > launches // 20


def vectors(n, t=None):
    return (n,), Shaped((n,)), Shaped((n,)), Shaped((n,), "int32"), n if t is None else t


def stepped(t):
    return (4096,), Shaped((8000,)), Shaped((4096,)), Shaped((4096,), "int32"), t


def logged(t):
    return (4096,), Shaped((4096,)), Shaped((5000, 4096)), Shaped((4096,), "int32"), t


def matrices(rows, columns):
    return (rows, columns), *[Shaped((rows, columns))] * 2, Shaped((rows,), "int32"), columns


def flattened(rows, columns):
    return *matrices(rows, columns)[:2], Shaped((rows * columns,)), Shaped((1,), "int32"), columns


def sparse(n):
    return (n,), Shaped((5 * n,)), Shaped((n,)), Shaped((n + 1,), "int32"), 0


def grouped(n):
    groups = -(-n // 64)
    return (64 * groups,), Shaped((n,)), Shaped((groups,)), Shaped((1,), "int32"), n


REDUCTION = (
    "s = hm.local(64, np.float32); k = hm.local_id(); s[k] = x[i] if i < n else 0; w = 32; "
    "while w > 0:;     hm.barrier();     if k < w:;         s[k] += s[k + w];     w //= 2; "
    "if k == 0:;     y[hm.group_id()] = s[0]"
)
STENCIL_2D = (
    "r, c = i; if 0 < r < len(x) - 1 and 0 < c < n - 1:; "
    "    y[r, c] = x[r - 1, c] + x[r + 1, c] + x[r, c - 1] + x[r, c + 1]"
)
LENGTHS, STEPS = range(2100, 3100), range(1000)
EVERYDAY = [
    ("y[i] = 2 * x[i] + 1", vectors, LENGTHS, 1),
    ("y[i] = x[max(i - 1, 0)] + x[min(i + 1, len(x) - 1)]", vectors, LENGTHS, 1),
    ("y[i] = x[(i - 1) % n] + x[(i + 1) % len(x)]", vectors, LENGTHS, 1),
    ("y[i] = x[n - 1 if i == 0 else i - 1]", vectors, LENGTHS, 1),
    ("if 0 < i < n - 1:;     y[i] = x[i - 1] + x[i + 1]", vectors, LENGTHS, 1),
    ("if i < n:;     y[i] = x[i]", lambda n: vectors(4096, n), LENGTHS, 1),
    ("y[i] = x[i % 256]", vectors, LENGTHS, 1),
    ("y[i] = x[i] * n", stepped, STEPS, 1),
    ("y[n, i] = x[i] * 2", logged, STEPS, 1),
    ("y[n + 1, i] = y[n, i] * 2", logged, STEPS, 1),
    ("if n > 5:;     y[i] = x[i]", stepped, STEPS, 3),
    ("if n % 2:;     y[i] = x[i]", stepped, STEPS, 3),
    ("y[i] = x[i + n]", stepped, STEPS, 2),
    ("y[i] = x[(i + n) % len(x)]", stepped, STEPS, 2),
    ("for k in range(n):;     y[i] += x[k]", stepped, LENGTHS, 1),
    ("for k in range(n):;     y[i] += x[k]", stepped, STEPS, 12),
    ("y[i * n] = 1", lambda n: ((8,), *stepped(n)[1:]), range(1, 500), 10),
    ("r, c = i; y[r * n + c] = x[r, c]", lambda n: flattened(100, n), LENGTHS, 2),
    ("s = 0.0; for k in range(d[i], d[i + 1]):;     s += x[k]; y[i] = s", sparse, LENGTHS, 1),
    (REDUCTION, grouped, LENGTHS, 4),
    (STENCIL_2D, lambda n: matrices(n, n), LENGTHS, 2),
    (STENCIL_2D, lambda n: matrices(100, n), LENGTHS, 2),
]


@pytest.mark.parametrize(("body", "arguments", "numbers", "most"), EVERYDAY)
def test_a_thousand_lengths_or_steps_need_few_traces(body, arguments, numbers, most):
    kernel, group = kernel_of(body), (64,) if "hm.local" in body else None
    launches = [Launch(kernel, *arguments(n), group=group) for n in numbers]
    analyses, bindings = Traced(launches[0]), Traced(launches[0], CUDA)
    for at, launch in enumerate(launches):
        found = analyses.analysis(launch)
        bindings.binding(launch, 0, launch.call.extent[0])
        if at % 97 == 0:
            expected = launch.analysis()
            assert claims(found) == claims(expected)
            if expected.operations:
                assert 1 / 4 < found.operations / expected.operations < 4
    assert len(analyses.sources) <= most and len(bindings.sources) <= 2


@pytest.mark.parametrize(
    ("body", "arguments", "most"),
    [("y[i] = 2 * x[i] + 1", vectors(3000, 0.5), 4), ("y[n, i] = x[i] * 2", logged(7), 8)],
)
def test_an_everyday_analysis_leaves_only_a_few_small_guards(body, arguments, most):
    launch = Launch(kernel_of(body), *arguments)
    traced = Traced(launch)
    traced.analysis(launch)
    (source,) = traced.sources
    assert source.count("return None") <= most, source
    assert all(int(number) < 1 << 30 for number in re.findall(r"\d+", source)), source


def test_an_int_that_its_use_cannot_hold_is_refused_after_one_that_fits():
    kernel = kernel_of("y[i] = x[i] * n", "x, y, n")
    fits, overflows = (Launch(kernel, (4,), *[Shaped((4,), "uint8")] * 2, n) for n in (255, 256))
    traced = Traced(fits)
    traced.analysis(fits)
    with pytest.raises(OverflowError, match="`n` as uint8, which cannot hold 256"):
        traced.analysis(overflows)
    with pytest.raises(OverflowError, match="`n` as float32, which cannot hold a huge int"):
        huge = Launch(kernel, (4,), Shaped((4,)), Shaped((4,)), 10**400)
        Traced(huge).analysis(huge)
