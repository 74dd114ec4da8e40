"""Two readers of one buffer may run side by side. A later writer waits for both, unasked."""

import numpy as np

import hetmem as hm


@hm.kernel
def add(i, source, target, amount):
    target[i] = source[i] + amount


@hm.kernel
def clear(i, data):
    data[i] = 0


def main(acc):
    values = np.arange(1 << 16, dtype="int32")
    a, b, c = values.copy(), np.empty_like(values), np.empty_like(values)
    left, right = hm.Queue(acc), hm.Queue(acc)

    with hm.Buffer(a) as ba, hm.Buffer(b) as bb, hm.Buffer(c) as bc:
        readers = [
            left.parallel_for(len(a), add, ba, bb, 1),
            right.parallel_for(len(a), add, ba, bc, 2),
        ]
        writer = left.parallel_for(len(a), clear, ba)
        writer.wait()
        assert all(reader.done() for reader in readers)

    np.testing.assert_array_equal(b, values + 1)
    np.testing.assert_array_equal(c, values + 2)
    np.testing.assert_array_equal(a, 0)
    print(f"{acc.id}: both readers saw the values from before the write")


if __name__ == "__main__":
    main(hm.accelerator())
