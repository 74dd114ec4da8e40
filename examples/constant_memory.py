"""c0*x + c1*y + c2*z, with the coefficients in constant memory."""

import numpy as np

import hetmem as hm


@hm.kernel
def combine(i, c, x, y, z, out):
    out[i] = c[0] * x[i] + c[1] * y[i] + c[2] * z[i]


def main(acc):
    x, y, z = np.random.default_rng(0).random((3, 1 << 16), "float32")
    c = np.float32([0.5, -2, 3.25])
    out = np.empty_like(x)

    acc.queue.parallel_for(len(out), combine, hm.Constant(c), x, y, z, out)

    np.testing.assert_array_equal(out, c[0] * x + c[1] * y + c[2] * z)
    print(f"{acc.id}: combined {len(out):,} triples")


if __name__ == "__main__":
    main(hm.accelerator())
