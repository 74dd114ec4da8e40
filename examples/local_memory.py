"""Reverse an array in place through local memory: of a fixed size, then sized at launch."""

import numpy as np

import hetmem as hm

SIZE = 64


@hm.function
def reverse_through(scratch, data):
    me = hm.local_id()
    scratch[me] = data[me]
    hm.barrier()  # Every item has stored its element before any reads another's.
    data[me] = scratch[hm.group_size() - 1 - me]


@hm.kernel
def reverse_static(i, data):
    scratch = hm.local(SIZE, np.int32)
    reverse_through(scratch, data)


@hm.kernel
def reverse_sized(i, data, scratch):
    reverse_through(scratch, data)


def main(acc):
    data = np.arange(SIZE, dtype="int32")
    acc.queue.parallel_for(SIZE, reverse_static, data, group=SIZE)
    np.testing.assert_array_equal(data, np.arange(SIZE)[::-1])

    for size in (10, 200):
        data = np.arange(size, dtype="int32")
        acc.queue.parallel_for(size, reverse_sized, data, hm.Local(size, data.dtype), group=size)
        np.testing.assert_array_equal(data, np.arange(size)[::-1])
    print(f"{acc.id}: reversed {SIZE}, 10 and 200 elements")


if __name__ == "__main__":
    main(hm.accelerator())
