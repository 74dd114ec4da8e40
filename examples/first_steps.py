"""One kernel on plain arrays, then on buffers, whose data stays where it was last needed."""

import numpy as np

import hetmem as hm


@hm.kernel
def scale(i, x, y, a):
    y[i] = a * x[i] + 1


def main(acc, size=1 << 24):
    queue = acc.queue
    x = np.arange(size, dtype="float32")
    y = np.empty_like(x)

    queue.parallel_for(x.shape, scale, x, y, 2.0)  # Plain arrays: y is ready on return.
    np.testing.assert_array_equal(y, 2 * x + 1)

    expected_x = x.copy()
    for _ in range(50):
        expected_y = 0.5 * expected_x + 1
        expected_x = 0.5 * expected_y + 1

    with hm.trace() as trace, hm.Buffer(x) as bx, hm.Buffer(y) as by:
        for _ in range(50):
            queue.parallel_for(x.shape, scale, bx, by, 0.5)  # Asynchronous.
            queue.parallel_for(x.shape, scale, by, bx, 0.5)
        assert bx[7] == expected_x[7]  # Waits, and fetches no more than a page.
    # x and y were written back at the end of the block.
    np.testing.assert_array_equal(x, expected_x)
    np.testing.assert_array_equal(y, expected_y)
    print(f"{acc.id}: 100 launches sent {trace.bytes_to_device:,} bytes to the device")


if __name__ == "__main__":
    main(hm.accelerator())
