"""A stream of uint8 HxWx3 frames. The host makes each while the device filters the one before."""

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
    camera, shape = np.random.default_rng(0), (HEIGHT, WIDTH, 3)
    placement = "zero_copy" if acc.supports_cpu_shared_memory else "copy"
    counts, expected_counts = np.empty((3, 256), "int32"), np.zeros((3, 256), "int64")
    # Two of each, pinned and page-aligned. As buffers, they let a launch return at once.
    frames, blurred = ([hm.Buffer(hm.empty(shape, "uint8", on=acc)) for _ in "ab"] for _ in "ab")

    # Atomics are slow across a bus, so the histogram stays in device memory.
    with acc.allocate(counts.shape, counts.dtype, cpu_access="none") as histogram:
        acc.queue.fill(histogram, 0)
        for number in range(FRAMES + 1):
            now, last = number % 2, (number - 1) % 2
            if number < FRAMES:
                with frames[now].access("discard_write") as pixels:  # The device has the other.
                    pixels[...] = camera.integers(256, size=shape, dtype="uint8")
                arguments = frames[now], blurred[now], histogram
                with hm.trace(forbid_copies=placement == "zero_copy"):
                    acc.queue.parallel_for(
                        shape[:2], blur_and_count, *arguments, placement=placement
                    )
            if number > 0:
                expected = blur_with_numpy(np.asarray(frames[last]))
                with blurred[last].access("read") as pixels:  # This waits for that frame alone.
                    np.testing.assert_array_equal(pixels, expected)
                expected_counts += [np.bincount(p.ravel(), minlength=256) for p in expected.T]
        acc.queue.copy(histogram, counts)

    np.testing.assert_array_equal(counts, expected_counts)
    print(f"{acc.id}: {FRAMES} frames by {placement}")


if __name__ == "__main__":
    main(hm.accelerator())
