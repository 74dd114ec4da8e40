"""Low-pass filter a signal: hetmem kernels before, between and after dpnp's FFTs, with no waits.

dpnp runs on SYCL. When the kernels run there too, both work on the same device memory.
"""

import math

import dpnp
import numpy as np

import hetmem as hm


@hm.kernel
def window(i, signal, step):
    signal[i] *= 0.5 - 0.5 * math.cos(step * i)


@hm.kernel
def low_pass(i, spectrum, cutoff):
    if i >= cutoff:
        spectrum[i] = 0


@hm.kernel
def rectify(i, signal):
    signal[i] = abs(signal[i])


def main(acc):
    size, cutoff = 1 << 14, 200
    samples = np.random.default_rng(0).standard_normal(size, dtype="float32")
    sycl = acc if acc.backend == "sycl" else hm.accelerator("sycl")

    result = samples.copy()
    with hm.Buffer(result) as signal:
        acc.queue.parallel_for(size, window, signal, np.float32(2 * math.pi / size))
        with signal.access("read_write", on=sycl) as view:
            on_device = dpnp.from_dlpack(view)  # Our memory, as a dpnp array.
            spectrum = dpnp.fft.rfft(on_device)
            sycl.queue.parallel_for(len(spectrum), low_pass, spectrum, cutoff)  # And the reverse.
            on_device[...] = dpnp.fft.irfft(spectrum)
        acc.queue.parallel_for(size, rectify, signal)

    expected = np.fft.rfft(samples * np.hanning(size + 1)[:-1])
    expected[cutoff:] = 0
    np.testing.assert_allclose(result, np.abs(np.fft.irfft(expected)), atol=1e-4)
    print(f"{acc.id}: filtered {size} samples with dpnp's FFT on {sycl.id}; NumPy agrees")


if __name__ == "__main__":
    main(hm.accelerator("sycl"))
