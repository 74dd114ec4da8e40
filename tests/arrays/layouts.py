"""Seeded arrays of any dtype, in any layout, and the placements that can take them."""

import numpy as np

import hetmem as hm

DTYPES = [np.dtype(code) for code in [*"?bBhHiIqQefdFD", ">f4", ">i2"]]


def values(rng, shape, dtype, nans=False):
    """Small whole numbers, so that sums are exact in any order."""
    dtype = np.dtype(dtype)
    found = rng.integers(0 if dtype.kind in "bu" else -3, 2 if dtype.kind == "b" else 4, shape)
    if dtype.kind == "c":
        found = found + 1j * rng.integers(-3, 4, shape)
    found = np.array(found, dtype)
    if nans and dtype.kind in "fc":
        found[rng.random(shape) < 0.1] = np.nan
    return found


def scattered(rng, array):
    """An equal array with its axes in any order in memory, some of them reversed or with gaps."""
    if rng.random() < 0.3 or not array.ndim:
        return array.copy("CF"[rng.integers(2)])
    order, steps = rng.permutation(array.ndim), rng.choice([1, 1, -1, 2], array.ndim)
    room = np.zeros([array.shape[k] * abs(steps[k]) for k in order], array.dtype)
    view = room.transpose(np.argsort(order))[tuple(slice(None, None, step) for step in steps)]
    view[...] = array
    return view


def any_shape(rng, most_axes):
    lengths, odds = [0, 1, 2, 3, 5, 17], [0.03, 0.17, 0.25, 0.25, 0.2, 0.1]
    return tuple(rng.choice(lengths, rng.integers(most_axes + 1), p=odds).tolist())


def placements(acc):
    return ["auto", "copy", "stream", *["zero_copy"] * acc._engine.shares]


class Recording(hm.Queue):
    """Keeps each launch's extent. With a placement, it forces that one."""

    def __init__(self, acc, placement=None):
        super().__init__(acc)
        self.extents, self.forced = [], {"placement": placement} if placement else {}

    def parallel_for(self, extent, kernel, *args, **named):
        self.extents.append(extent if isinstance(extent, tuple) else (extent,))
        return super().parallel_for(extent, kernel, *args, **named | self.forced)
