"""A memory map larger than the device, through three stencils and a sum. It is read once."""

import tempfile
from pathlib import Path

import numpy as np

import hetmem as hm
from hetmem import ops


@hm.kernel
def smooth(i, x, y):
    r, c = i
    y[r, c] = x[max(r - 1, 0), c] + x[r, c] + x[min(r + 1, len(x) - 1), c]


def smooth_with_numpy(x):
    padded = np.pad(x, ((1, 1), (0, 0)), "edge")
    return padded[:-2] + padded[1:-1] + padded[2:]


def main(acc, shape=(4096, 1024)):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "heights.npy")
        np.save(path, np.random.default_rng(0).integers(100, size=shape, dtype="int32"))
        heights, total = np.load(path, mmap_mode="r"), np.zeros((), "int64")

        graph, x = hm.Graph(acc.queue), heights
        for _ in range(3):
            y = graph.temporary(shape, "int32")  # It will exist only a chunk at a time.
            graph.parallel_for(shape, smooth, x, y)
            x = y
        ops.sum(x, out=total, queue=graph)

        acc.memory_limit = acc.memory_stats().in_use + heights.nbytes // 4
        try:
            with hm.trace() as trace:
                graph.run()
            print(f"{acc.id}: {trace.bytes_to_device / heights.nbytes:.2f} times the file went in")
        finally:
            acc.memory_limit = None

        assert total == smooth_with_numpy(smooth_with_numpy(smooth_with_numpy(heights))).sum()
        del heights, graph, x  # Windows cannot remove a file that is mapped.


if __name__ == "__main__":
    main(hm.accelerator())
