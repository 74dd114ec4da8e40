"""A stream of uint8 HxWx3 frames, blurred and histogrammed through aligned zero-copy memory."""

import numpy as np

import hetmem as hm

HEIGHT, WIDTH, FRAMES = 120, 160, 8


@hm.kernel
def blur_and_count(i, frame, blurred, histogram):
    r, c = i
    for channel in range(3):
        total = 0  # A Python int: the sum of nine pixels does not wrap.
        for dr in range(-1, 2):
            for dc in range(-1, 2):
                row = min(max(r + dr, 0), frame.shape[0] - 1)
                column = min(max(c + dc, 0), frame.shape[1] - 1)
                total += frame[row, column, channel]
        blurred[r, c, channel] = total // 9
        hm.atomic_add(histogram, (channel, total // 9), 1)


def blur_with_numpy(frame):
    padded = np.pad(frame, ((1, 1), (1, 1), (0, 0)), "edge")
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), axis=(0, 1))
    return windows.sum(axis=(3, 4), dtype="int64") // 9


def main(acc):
    camera = np.random.default_rng(0)
    frame = hm.empty((HEIGHT, WIDTH, 3), "uint8", on=acc)  # Pinned and page-aligned.
    blurred = hm.empty_like(frame, on=acc)
    placement = "zero_copy" if acc.supports_cpu_shared_memory else "copy"
    counts, expected_counts = np.empty((3, 256), "int32"), np.zeros((3, 256), "int64")

    # Atomics are slow across a bus, so the histogram stays in device memory.
    with acc.allocate(counts.shape, counts.dtype, cpu_access="none") as histogram:
        acc.queue.fill(histogram, 0)
        for _ in range(FRAMES):
            frame[...] = camera.integers(256, size=frame.shape, dtype="uint8")
            with hm.trace(forbid_copies=placement == "zero_copy"):
                acc.queue.parallel_for(
                    (HEIGHT, WIDTH), blur_and_count, frame, blurred, histogram, placement=placement
                )
            expected = blur_with_numpy(frame)
            np.testing.assert_array_equal(blurred, expected)
            expected_counts += [np.bincount(plane.ravel(), minlength=256) for plane in expected.T]
        acc.queue.copy(histogram, counts)

    np.testing.assert_array_equal(counts, expected_counts)
    print(f"{acc.id}: {FRAMES} frames by {placement}")


if __name__ == "__main__":
    main(hm.accelerator())
