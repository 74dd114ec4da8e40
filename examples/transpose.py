"""A tiled transpose: both the reads and the writes of a group run along rows."""

import math

import numpy as np

import hetmem as hm

TILE = 16


@hm.kernel
def transpose(i, source, target):
    # The spare column puts the elements of a tile's column in different banks of local memory.
    tile = hm.local((TILE, TILE + 1), np.float32)
    r, c = hm.local_id(0), hm.local_id(1)
    top, left = hm.group_id(0) * TILE, hm.group_id(1) * TILE
    rows, columns = source.shape

    if top + r < rows and left + c < columns:
        tile[r, c] = source[top + r, left + c]
    hm.barrier()  # Outside the guard: every item must reach it.
    if left + r < columns and top + c < rows:
        target[left + r, top + c] = tile[c, r]


def main(acc):
    source = np.random.default_rng(0).random((150, 250), "float32")
    target = np.empty(source.shape[::-1], "float32")
    extent = tuple(math.ceil(length / TILE) * TILE for length in source.shape)

    acc.queue.parallel_for(extent, transpose, source, target, group=(TILE, TILE))

    np.testing.assert_array_equal(target, source.T)
    print(f"{acc.id}: transposed {source.shape} to {target.shape}")


if __name__ == "__main__":
    main(hm.accelerator())
