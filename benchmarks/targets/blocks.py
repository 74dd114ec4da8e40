"""Targets for what kernels are built from: random numbers and images."""

import math
from argparse import Namespace
from functools import partial

import numpy as np

import hetmem as hm
from hetmem._bench.case import Arena
from hetmem._bench.scenarios.everyday import Loop
from hetmem._bench.timing import Rival

from .sheet import MiB, Sheet, ratio

LAUNCHES = 5
SEED, EACH = 7, 8
BLOCK = 1 << 14
"""The check takes so many draws at a time, which stay in the cache."""


@hm.kernel
def one_each(i, seed, out):
    out[i] = hm.rng(seed, i).standard_normal()


@hm.kernel
def several_each(i, seed, out):
    rng = hm.rng(seed, i)
    for k in range(EACH):
        out[k, i] = rng.standard_normal()


def drawing(loop: Loop, step, read) -> Rival:
    """No two generators agree, so the check is that all the draws are there, and are normal."""
    plain = loop.rival(step)

    def check() -> str | None:
        drawn, sums = read().ravel(), np.zeros(3)
        for start in range(0, drawn.size, BLOCK):
            block = drawn[start : start + BLOCK].astype(np.float64)
            squares = block * block
            sums += block.sum(), squares.sum(), (squares * squares).sum()
        moments = (sums / drawn.size).tolist()
        allowed = 6 * np.sqrt(np.array([1, 2, 96]) / drawn.size)
        normal = (abs(np.subtract(moments, [0, 1, 3])) < allowed).all()
        return None if normal else f"the moments of order 1, 2 and 4 are {moments}"

    return Rival(run=plain.run, poison=plain.poison, check=check, warm_ups=4)


def by_hetmem(acc, kernel, shape, stack) -> Rival:
    loop = Loop(stack, acc, "hetmem", LAUNCHES)
    out = loop.resident(np.full(shape, np.nan, np.float32))
    launch = partial(acc.queue.parallel_for, shape[-1], kernel, SEED, out, placement="copy")
    return drawing(loop, lambda _: launch(), lambda: np.array(out))


def by_numpy(acc, count, stack) -> Rival:
    out, rng = np.empty(count, np.float32), np.random.default_rng(SEED)
    loop = Loop(stack, acc, "numpy", LAUNCHES)
    return drawing(loop, lambda _: rng.standard_normal(dtype=np.float32, out=out), lambda: out)


def by_cupy(acc, count, generator, stack) -> Rival:
    loop, latest = Loop(stack, acc, "cupy", LAUNCHES), []
    rng = getattr(loop.cupy.random, generator)(SEED)

    def step(_):
        latest[:] = [rng.standard_normal(count, dtype=np.float32)]

    return drawing(loop, step, lambda: latest[0].get())


def normals(arena: Arena, options: Namespace, sheet: Sheet) -> None:
    """float32 normals into a resident buffer, beside both of CuPy's generators, and NumPy's."""
    acc = arena.acc
    on_gpu = acc.type.endswith("gpu")
    for nbytes in options.sizes or [(256 if on_gpu else 16) * MiB]:
        count = nbytes // 4
        makers = {
            f"{EACH} each": partial(by_hetmem, acc, several_each, (EACH, count // EACH)),
            "1 each": partial(by_hetmem, acc, one_each, (count,)),
            "cuRAND": partial(by_cupy, acc, count, "RandomState"),
            "CuPy": partial(by_cupy, acc, count, "default_rng"),
        }
        makers |= {} if on_gpu else {"NumPy": partial(by_numpy, acc, count)}
        times = sheet.contest(f"{count:,} normals", makers, options.effort, LAUNCHES)
        cupy = min(filter(None, (times["cuRAND"], times["CuPy"])), default=None)
        several, one = (ratio(times[f"{n} each"], 100) for n in (EACH, 1))
        sheet.judge(f"rate beside CuPy, {EACH} to an item", ratio(cupy, several), ">=", 70, "%")
        sheet.state("rate beside CuPy, 1 to an item", ratio(cupy, one), "%")
        if not on_gpu:
            for label, seconds in ((EACH, several), (1, one)):
                rate = ratio(times["NumPy"], seconds)
                sheet.state(f"rate beside NumPy, {label} to an item", rate, "%")


@hm.kernel
def zoom_and_turn(i, image, middle, cos, sin, out):
    y, x = np.float32(i[0]) - middle, np.float32(i[1]) - middle
    out[i] = image.sample(middle + cos * y + sin * x, middle - sin * y + cos * x)


def resampling(acc, pixels, turn, expected, exact, stack) -> Rival:
    promised = np.ptp(pixels) / 100 + (pixels.dtype.kind == "u")  # The tolerance is absolute.
    loop = Loop(stack, acc, "hetmem", LAUNCHES, tolerance=1e-5 if exact else float(promised))
    data = stack.enter_context(hm.Buffer(pixels.copy()))
    arguments = hm.Image(data, exact=exact), *turn, loop.resident(expected * 0, expected)
    launch = pixels.shape[:2], zoom_and_turn, *arguments
    if not exact and "Textures:" not in zoom_and_turn.explain(launch[0], *arguments, on=acc):
        raise hm.UnsupportedError(f"{acc.id} has no textures of these pixels")
    return loop.rival(lambda _: acc.queue.parallel_for(*launch, placement="copy"))


def turned(pixels, middle, cos, sin):
    y, x = np.indices(pixels.shape[:2], np.float32) - middle
    r, down = np.divmod(middle + cos * y + sin * x, 1)
    c, across = np.divmod(middle - sin * y + cos * x, 1)
    r, c, layers = r.astype(np.int32), c.astype(np.int32), np.atleast_3d(pixels)
    down, across = down[..., None], across[..., None]
    upper, lower = (layers[k, c] * (1 - across) + layers[k, c + 1] * across for k in (r, r + 1))
    return (upper * (1 - down) + lower * down).reshape(pixels.shape)


def textures(arena: Arena, options: Namespace, sheet: Sheet) -> None:
    """A rotation of a resident image, with every point inside it: as a texture, and in software.

    A driver may have to copy an image whose width is odd into its texture, at each launch.
    """
    acc = arena.acc
    even = 4096 if acc.type.endswith("gpu") else 1024
    for side, channels, dtype in ((even, (), "f4"), (even - 1, (), "f4"), (even, (4,), "u1")):
        pixels = np.random.default_rng(0).integers(128, 256, (side, side, *channels)).astype(dtype)
        turn = np.float32([(side - 1) / 2, 0.7 * math.cos(0.5), 0.7 * math.sin(0.5)])
        make = partial(resampling, acc, pixels, turn, turned(pixels, *turn))
        case = f"{pixels.dtype}{list(pixels.shape)}"
        makers = {"software": partial(make, True), "texture": partial(make, False)}
        times = sheet.contest(case, makers, options.effort, LAUNCHES)
        sheet.state(f"a texture's speed beside software's, {case}", ratio(*times.values()))
