"""Device memory, filled and read by explicit copies: 42 in, add 1, 43 out."""

import numpy as np

import hetmem as hm


@hm.kernel
def add_one(i, data):
    data[i] += 1


def main(acc):
    values = np.full(1024, 42, "int32")
    result = np.empty_like(values)

    with acc.allocate(values.shape, values.dtype, kind="device", cpu_access="none") as data:
        acc.queue.copy(values, data)
        acc.queue.parallel_for(len(data), add_one, data)  # Ordered by the data: no wait needed.
        acc.queue.copy(data, result)

    np.testing.assert_array_equal(result, values + 1)
    print(f"{acc.id}: {values[0]} in, {result[0]} out")


if __name__ == "__main__":
    main(hm.accelerator())
