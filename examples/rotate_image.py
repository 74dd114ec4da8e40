"""Rotate an image by sampling between its pixels, then equalise its histogram."""

import math

import numpy as np

import hetmem as hm

LEVELS = 256


@hm.kernel
def rotate(i, image, cos, sin, rotated, counts):
    r, c = i
    middle_r, middle_c = np.float32(rotated.shape[0] - 1) / 2, np.float32(rotated.shape[1] - 1) / 2
    y, x = np.float32(r) - middle_r, np.float32(c) - middle_c
    level = np.uint8(image.sample(middle_r + cos * y + sin * x, middle_c - sin * y + cos * x) + 0.5)
    rotated[i] = level
    hm.atomic_add(counts, level, 1)


@hm.kernel
def make_table(i, counts, table):
    # One work-group has all the levels.
    table[i] = (LEVELS - 1) * hm.group_cumsum(counts[i]) // hm.group_sum(counts[i])


@hm.kernel
def look_up(i, table, pixels):
    pixels[i] = table[pixels[i]]


def rotated_by_numpy(photo, cos, sin):
    middle = (np.array(photo.shape) - 1) / 2
    y, x = np.indices(photo.shape) - middle[:, None, None]
    margin = max(photo.shape)
    padded = np.pad(photo.astype(float), margin, "symmetric")
    r, down = np.divmod(margin + middle[0] + cos * y + sin * x, 1)
    c, across = np.divmod(margin + middle[1] - sin * y + cos * x, 1)
    r, c = r.astype(int), c.astype(int)
    upper, lower = (padded[k, c] * (1 - across) + padded[k, c + 1] * across for k in (r, r + 1))
    return upper * (1 - down) + lower * down


def main(acc):
    y, x = np.indices((120, 160))
    photo = (120 + 25 * np.sin(y / 9) + 15 * np.cos(x / 5)).astype("uint8")  # of low contrast
    cos, sin = math.cos(math.radians(30)), math.sin(math.radians(30))
    pixels = hm.Buffer(shape=photo.shape, dtype="uint8")
    counts = hm.Buffer(shape=LEVELS, dtype="int32", fill=0)
    table = hm.Buffer(shape=LEVELS, dtype="uint8")

    image = hm.Image(photo, address="mirror")
    acc.queue.parallel_for(photo.shape, rotate, image, cos, sin, pixels, counts)
    rotated = np.array(pixels)  # only for the checks below
    acc.queue.parallel_for(LEVELS, make_table, counts, table, group=LEVELS)
    acc.queue.parallel_for(photo.shape, look_up, table, pixels)
    result = np.array(pixels)

    np.testing.assert_allclose(rotated, rotated_by_numpy(photo, cos, sin), atol=0.501)
    below = np.bincount(rotated.ravel(), minlength=LEVELS).cumsum()
    np.testing.assert_array_equal(result, ((LEVELS - 1) * below // photo.size)[rotated])
    print(
        f"{acc.id}: levels {photo.min()} to {photo.max()} became {result.min()} to {result.max()}"
    )


if __name__ == "__main__":
    main(hm.accelerator())
