"""Atomics, each memory space, and folded and paced grids, on every accelerator."""

from dataclasses import replace

import numpy as np
import pytest

import hetmem as hm
from hetmem._kernel.emit.grid import Grid
from tests.kernel.features import PARTICLE

GROUP = 32


@hm.kernel
def gather_extremes(i, x, shared, direct, staged, before):
    if hm.local_id() < 3:
        shared[hm.local_id()] = 0
    hm.barrier()
    before[i] = hm.atomic_add(direct, 3, 1)
    hm.atomic_add(direct, 0, x[i])
    hm.atomic_min(direct, 1, x[i])
    hm.atomic_max(direct, 2, x[i])
    hm.atomic_add(shared, 0, x[i])
    hm.atomic_min(shared, 1, x[i])
    hm.atomic_max(shared, -1, x[i])
    hm.barrier()
    if hm.local_id() < 3:
        staged[hm.group_id(), hm.local_id()] = shared[hm.local_id()]


@pytest.mark.one_compiler
@pytest.mark.parametrize("dtype", ["i4", "u4", "f4", "i8", "u8", "f8"])
def test_contended_atomics_in_global_and_local_memory(acc, dtype):
    x = np.random.default_rng(0).integers(-99, 99, (40, GROUP)).astype(dtype)
    with_nan = x.copy()
    if "f" in dtype:
        with_nan[7, 5] = np.nan
    for values in (x, with_nan):
        direct, staged, before = (np.zeros(shape, dtype) for shape in (4, (40, 3), x.size))
        arguments = values.ravel(), hm.Local(3, dtype), direct, staged, before
        acc.queue.parallel_for(x.size, gather_extremes, *arguments, group=GROUP)
        for got, axis in ((direct[:3], None), (staged.T, 1)):
            extremes = values.min(axis, initial=0), values.max(axis, initial=0)
            np.testing.assert_array_equal(got, [values.sum(axis, dtype), *extremes])
        np.testing.assert_array_equal(np.sort(before), np.arange(x.size))


@hm.kernel
def pass_round(i, table, shared, out):
    own = hm.private((2, 2), np.complex64)
    for k in range(2):
        own[k, 0] = table[k]["mass"] + i
        own[k, 1] = table[k]["spin"]
    shared[hm.local_id()]["mass"] = own[i % 2, 0].real
    shared[hm.local_id()]["spin"] = own[i % 2, 1]
    hm.barrier()
    out[i]["mass"] = shared[-1 - hm.local_id()]["mass"]
    out[i]["spin"] = shared[-1 - hm.local_id()]["spin"]
    out[i]["at"][i % 3 - 3] = table[1]["at"][i % 3]


def test_misaligned_and_swapped_fields_pass_through_every_space(acc):
    table = np.array([(1, 0.5, 2j, (0, 0, 0)), (2, 0.25, 3 - 1j, (4, 5, 6))], PARTICLE)
    out, want, i = np.zeros(8, PARTICLE), np.zeros(8, PARTICLE), np.arange(8)
    acc.queue.parallel_for(8, pass_round, hm.Constant(table), hm.Local(8, PARTICLE), out, group=8)
    want["mass"], want["spin"] = (table["mass"][i % 2] + i)[::-1], table["spin"][i % 2][::-1]
    want["at"][i, i % 3] = table["at"][1, i % 3]
    assert out.tobytes() == want.tobytes()


def test_a_folded_grid_keeps_its_groups_together(acc, monkeypatch):
    def choose(info, call, pace, real=Grid.choose):
        return real(replace(info, type="discrete_gpu", max_groups=(4, 2, 100)), call, pace)

    monkeypatch.setattr(Grid, "choose", choose)

    @hm.kernel
    def transpose_tiles(i, x, y):
        tile = hm.local((4, 4), np.int64)
        tile[hm.local_id(0), hm.local_id(1)] = x[i]
        hm.barrier()
        y[i] = tile[hm.local_id(1), hm.local_id(0)]

    x = np.arange(20 * 28).reshape(20, 28)
    y = np.zeros_like(x)
    acc.queue.parallel_for(x.shape, transpose_tiles, x, y, group=(4, 4))
    np.testing.assert_array_equal(y, x.reshape(5, 4, 7, 4).swapaxes(1, 3).reshape(x.shape))


@pytest.mark.parametrize("shape", [(1000,), (300,), (7,), (41, 70), (5, 900), (23, 5, 9)])
@pytest.mark.parametrize("placement", ["copy", "stream"])
def test_a_paced_item_starts_afresh_on_each_of_its_rows(acc, monkeypatch, shape, placement):
    def choose(info, call, pace, real=Grid.choose):
        return real(replace(info, type="discrete_gpu"), call, 300)

    monkeypatch.setattr(Grid, "choose", choose)

    @hm.kernel
    def add_digits(i, x, y):
        if x[i] % 3 == 0:
            return
        digits = hm.private(2, np.int32)
        for k in range(2):
            digits[k] = x[i] // 10**k % 10
            if digits[k] == 7:
                return
        y[i] += digits[0] + digits[1]

    x = np.arange(np.prod(shape), dtype="i4").reshape(shape)
    y, ones, tens = np.ones_like(x), x % 10, x // 10 % 10
    acc.queue.parallel_for(shape, add_digits, x, y, placement=placement)
    skipped = (x % 3 == 0) | (ones == 7) | (tens == 7)
    np.testing.assert_array_equal(y, np.where(skipped, 1, 1 + ones + tens))


@hm.kernel
def number(i, y):
    r, c = i
    y[i] += r * 100_000 + c


@pytest.mark.parametrize("shape", [(70_000, 3), (3, 70_001)])
def test_an_axis_may_be_longer_than_a_grid_is_high(acc, shape):
    y = np.zeros(shape, np.int64)
    acc.queue.parallel_for(shape, number, y)
    np.testing.assert_array_equal(y, np.fromfunction(lambda r, c: r * 100_000 + c, shape))
