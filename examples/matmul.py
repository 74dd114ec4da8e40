"""A matrix multiply that copies its inputs, and writes its output where the CPU can read it.

Each input element is read many times, so it belongs in device memory. Each output element is
written once, so a copy would gain nothing.
"""

import numpy as np

import hetmem as hm


@hm.kernel
def multiply(i, a, b, product):
    row, column = i
    total = np.float32(0)
    for k in range(a.shape[1]):
        total += a[row, k] * b[k, column]
    product[row, column] = total


def main(acc):
    rng = np.random.default_rng(0)
    a, b = rng.random((96, 64), "float32"), rng.random((64, 80), "float32")
    # With no memory in common, `host` memory is mirrored: still right, but not free.
    kind = "device" if acc.supports_cpu_shared_memory else "host"

    with hm.trace() as trace, acc.allocate((96, 80), "float32", kind, cpu_access="read") as product:
        acc.queue.parallel_for(product.shape, multiply, a, b, product, placement="copy")
        np.testing.assert_allclose(np.asarray(product), a @ b, rtol=1e-5)

    assert trace.bytes_to_device == a.nbytes + b.nbytes
    assert trace.bytes_to_host == (0 if acc.supports_cpu_shared_memory else product.nbytes)
    print(f"{acc.id}: copied {trace.bytes_to_device:,} bytes in and {trace.bytes_to_host:,} out")


if __name__ == "__main__":
    main(hm.accelerator())
