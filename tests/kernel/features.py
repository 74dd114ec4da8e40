"""Launches that between them use every feature of the emitter, with no float64."""

import math

import numpy as np

import hetmem as hm
from tests.kernel.launches import Launch, Shaped

PARTICLE = np.dtype([("tag", "u1"), ("mass", ">f4"), ("spin", "c8"), ("at", "f2", (3,))])


@hm.function
def first_above(x, limit):
    for k in range(len(x)):
        if x[k] > limit:
            return k
    return -1


@hm.kernel
def numbers(i, x, pixels, halves, waves, counts, flags, scale, turn):
    v = x[i] * scale + 0.299 * pixels[i]
    v = math.exp(v) + math.sin(v) // 0.5 + v % 3 + math.atan2(v, 2) + min(v, math.inf) ** 1.5
    x[i] = v if math.isfinite(v) else math.nan
    halves[i] = halves[i] * halves[i - 1] + np.float16(0.1)
    waves[i] = waves[i] * turn / waves[0]
    counts[i] = (counts[i] // i + int(v) % 5 << pixels[i]) ** 2 + first_above(x, v)
    flags[i] = not flags[i] or np.signbit(v)


@hm.kernel
def memories(i, particles, weights, scratch, y, step):
    r, c = i
    tile, own = hm.local((4, 9), np.float32), hm.private(3, np.float32)
    for k in range(3):
        own[k] = particles[r]["at"][k] * weights[k]
    tile[hm.local_id(0), hm.local_id(1)] = own[c % 3] + particles[r]["mass"]
    scratch[hm.local_id(1)] = hm.num_groups(1)
    hm.barrier()
    for k in range(0, 4, step):
        y[i] += tile[k, 0] + scratch[-1]
    particles[r]["spin"] = particles[r]["mass"]
    particles[r]["mass"] = hm.group_id(0)


@hm.kernel
def atomics(i, x, shared):
    hm.atomic_max(x, 0, hm.atomic_add(shared, 0, x[1]))
    hm.atomic_min(x, 0, hm.atomic_max(shared, 1, x[1]))
    hm.atomic_add(x, 2, hm.atomic_min(shared, 2, x[1]))
    x[1] = hm.atomic_cas(x, 0, hm.atomic_exchange(shared, 0, x[1]), x[2])
    hm.atomic_exchange(x, 2, hm.atomic_cas(shared, 1, x[1], 2))
    x[i % 3] = hm.group_cumsum(x[0]) + hm.group_sum(x[1]) + hm.group_min(hm.group_max(x[2]))
    if x.dtype != np.float32 and x.dtype != np.float64:
        hm.atomic_and(x, 0, hm.atomic_or(shared, 0, x[1]))
        hm.atomic_or(x, 0, hm.atomic_xor(shared, 1, x[1]))
        hm.atomic_xor(x, 2, hm.atomic_and(shared, 2, x[1]))


@hm.kernel(fast_math=True)
def faults(i, starts, columns, x, p, z, t):
    total = np.zeros(3, np.float32)
    for k in range(starts[i], starts[i + 1]):
        total += p[columns[k]] * math.exp(x[k]) / 3 - 1
    for v in x[i:]:
        if v > total[i % 3]:
            break
    else:
        assert x[i].view(np.uint32) > np.bitwise_count(i)
    while x[starts[0]] > 0:
        hm.barrier()
    hm.atomic_add(z.imag, columns[i], math.ldexp(math.frexp(x[i])[0], i))
    t[i] = t[i].astype("M8[M]")
    p[i] = total


def drawing(i, seed, image, x, picks):
    rng = hm.rng(seed, i)
    x[i] = image.sample(rng.random(), rng.standard_normal())
    picks[i] = rng.integers(0, seed)


def totals(i, m, s, columns, z, flags, bins):
    r, c = i
    s[0] += m[r, c]
    s[1] = max(s[1], m[r, c])
    columns[c] += m[r, c] > 0
    z[0] *= m[r, c]
    flags[0] |= m[r, c] < 0
    bins[c % 3] += 1


def sampling(doubles):
    given = 0, hm.Image(np.ones((2, 2)), address="mirror", exact=False), 0, 0
    arrays = Shaped((9, 9), "u1"), Shaped((64,)), Shaped((64,), "i8")
    return Launch(drawing, (64,), 5, *arrays, doubles=doubles, given=given)


def launches(doubles):
    """By name, each with the options for its code."""
    arrays = [Shaped((64,), dtype) for dtype in ("f4", "u1", "f2", "c8", "i8", "?")]
    arithmetic = Launch(numbers, (64,), *arrays, 0.5, 1j, doubles=doubles)
    yield "numbers", arithmetic, {}
    yield "checked", arithmetic, {"checked": True}
    yield "paced", arithmetic, {"pace": 16}
    for name, rows in (("memories", 64), ("folded", 1 << 32)):
        arrays = (
            Shaped((rows,), PARTICLE),
            Shaped((3,), "f4", "constant"),
            Shaped((8,), "i2", "local"),
        )
        arguments = *arrays, Shaped((rows, 8)), 2
        yield name, Launch(memories, (rows, 8), *arguments, group=(4, 8), doubles=doubles), {}
    arrays = [Shaped((65,), dtype) for dtype in ("i8", "i4", "f4")]
    arrays += [Shaped((64, 3)), Shaped((64,), "c8"), Shaped((64,), "M8[D]")]
    faulty = Launch(faults, (64,), *arrays, group=(8,), doubles=doubles)
    yield "faults", faulty, {"checks": faulty.analysis().checks}
    arrays = [Shaped((40,), dtype) for dtype in ("f4", "i8", "c8", "?", "u1")]
    reducing = Launch(totals, (9000, 40), Shaped((9000, 40)), *arrays, doubles=doubles)
    for name in ("tiles", "combiner"):
        options = {"reductions": reducing.analysis().reductions, "combiner": name == "combiner"}
        yield name, reducing, options
    yield "sampling", sampling(doubles), {}
    yield "paced checks", arithmetic, {"pace": 16, "checked": True}
    for dtype in ("i4", "u4", "f4", "i8", "u8", *["f8"] * doubles):
        arguments = Shaped((3,), dtype), Shaped((3,), dtype, "local")
        launch = Launch(atomics, (72,), *arguments, group=(72,), doubles=doubles)
        yield f"atomics {dtype}", launch, {}
