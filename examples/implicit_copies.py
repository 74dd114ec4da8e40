"""Host and shared memory, which the CPU and kernels both touch with no copy in the program."""

import numpy as np

import hetmem as hm


@hm.kernel
def add_one(i, host, shared):
    shared[i] = host[i] + 1


def main(acc):
    values = np.arange(1024, dtype="int32")

    with (
        hm.trace() as trace,
        acc.allocate(values.shape, values.dtype, kind="host") as host,
        acc.allocate(values.shape, values.dtype, kind="shared") as shared,
    ):
        host[:] = values
        acc.queue.parallel_for(len(host), add_one, host, shared)
        result = np.array(shared)  # Waits for the kernel.

    np.testing.assert_array_equal(result, values + 1)
    # Where the driver has no such memory, hetmem mirrors it, and the trace shows the copies.
    print(f"{acc.id}: hetmem made {len(trace.transfers)} copies")


if __name__ == "__main__":
    main(hm.accelerator())
