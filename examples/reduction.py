"""Sum, min and max: a tree in each work-group's local memory, then one atomic a group."""

import math

import numpy as np

import hetmem as hm

GROUP = 128


@hm.kernel
def summarise(i, x, out):
    sums = hm.local(GROUP, np.float32)
    lows = hm.local(GROUP, np.float32)
    highs = hm.local(GROUP, np.float32)
    me = hm.local_id()
    inside = i < len(x)  # The extent is rounded up to whole groups.
    sums[me] = x[i] if inside else 0
    lows[me] = x[i] if inside else math.inf
    highs[me] = x[i] if inside else -math.inf

    step = GROUP // 2
    while step > 0:
        hm.barrier()
        if me < step:
            sums[me] += sums[me + step]
            lows[me] = min(lows[me], lows[me + step])
            highs[me] = max(highs[me], highs[me + step])
        step //= 2

    if me == 0:
        hm.atomic_add(out, 0, sums[0])
        hm.atomic_min(out, 1, lows[0])
        hm.atomic_max(out, 2, highs[0])


def main(acc):
    x = np.random.default_rng(0).uniform(1, 2, 50_000).astype("float32")
    out = np.float32([0, np.inf, -np.inf])

    acc.queue.parallel_for(math.ceil(len(x) / GROUP) * GROUP, summarise, x, out, group=GROUP)

    total, low, high = out
    np.testing.assert_allclose(total, x.sum(dtype="float64"), rtol=1e-4)
    assert (low, high) == (x.min(), x.max())
    print(f"{acc.id}: sum {total:.1f}, min {low:.5f}, max {high:.5f}")


if __name__ == "__main__":
    main(hm.accelerator())
