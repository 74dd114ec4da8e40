"""Samples of an `hm.Image` agree with SciPy's, for every filter and address mode."""

import pickle
from fractions import Fraction
from itertools import product

import numpy as np
import pytest
from scipy import ndimage

import hetmem as hm
from tests.kernel.random_programs import define

ORDERS = {"nearest": 0, "linear": 1}
MODES = {"clamp": "nearest", "wrap": "grid-wrap", "mirror": "reflect", "zero": "grid-constant"}
SETTINGS = list(product(ORDERS, MODES))
long = pytest.mark.long
pytestmark = pytest.mark.one_compiler


@hm.kernel
def sample(i, images, points, out):
    for k, image in enumerate(images):
        out[k, i] = image.sample(points[0, i], points[1, i])


def sampled(acc, data, points, settings=SETTINGS):
    images = tuple(hm.Image(data, *each) for each in settings)
    out = np.zeros((len(images), points.shape[1], *data.shape[2:]), "f4")
    hm.Queue(acc).parallel_for(points.shape[1], sample, images, points, out)
    return out


def check(acc, data, points, equivalent=None, settings=SETTINGS):
    """`equivalent` gives, for an address mode, points that SciPy can take in their place."""
    pixels = np.atleast_3d(np.array(data).astype("f8"))
    for (filter, address), found in zip(
        settings, sampled(acc, data, points, settings), strict=True
    ):
        at = (equivalent(address) if equivalent else points).astype("f8")
        expected = [
            ndimage.map_coordinates(channel, at, order=ORDERS[filter], mode=MODES[address])
            for channel in np.moveaxis(pixels, 2, 0)
        ]
        tolerance = 4e-7 * abs(pixels).max()
        expected = np.transpose(expected).reshape(found.shape)
        np.testing.assert_allclose(found, expected, 0, tolerance, err_msg=f"{filter}, {address}")


def around(shape, dtype="f4"):
    """Centres and ties, far beyond the edges; points just off them; and random ones."""
    grid = np.reshape(
        np.meshgrid(*(np.arange(-4 * n - 2, 4 * n + 2, 0.5) for n in shape[:2])), (2, -1)
    )
    near = np.random.default_rng(0).choice([-1e-4, 1e-4], grid.shape)
    anywhere = np.random.default_rng(1).uniform(-25, 25, (2, 500))
    return np.hstack([grid, grid + near, anywhere]).astype(dtype)


def pixels(*shape, dtype="f4"):
    return np.random.default_rng(2).uniform(1, 100, shape).astype(dtype)


def reference():
    return hm.accelerator("cpu:0")


def test_every_filter_and_address_agrees_with_scipy(acc):
    for shape in ((4, 5), (1, 1), (1, 3), (2, 1)):
        check(acc, pixels(*shape), around(shape))

    data, huge = pixels(3, 7), [2.0**24 + 2, 2.0**31, 2.0**40, 1e19, 3e38, 2**22 + 0.5]
    points = np.array(list(product([1.25, *huge, *np.negative(huge)], repeat=2)), "f4").T.copy()

    def nearby(address):
        if address in ("clamp", "zero"):
            return points.clip(-9, 9)
        return np.array([[float(Fraction(float(x)) % 42) for x in axis] for axis in points])

    check(acc, data, points, nearby)

    points = np.array([[np.nan, 1, np.inf, 1], [1, np.nan, 2, -np.inf]], "f4")
    beyond = {"clamp": [data[-1, 2], data[1, 0]], "zero": [0, 0]}
    for (_, address), found in zip(SETTINGS, sampled(acc, data, points), strict=True):
        np.testing.assert_array_equal(found, [np.nan] * 2 + beyond.get(address, [np.nan] * 2))


LAYOUTS = {
    "strided": lambda: pixels(9, 12)[::-2, 1::3],
    "transposed": lambda: pixels(3, 4, dtype=">f8").T,
    "broadcast": lambda: np.broadcast_to(pixels(4, dtype="f2"), (3, 4)),
    "bool": lambda: pixels(3, 4) > 50,
    "one channel": lambda: pixels(3, 4, 1, dtype="i2"),
    "colour": lambda: pixels(3, 4, 3, dtype="u1"),
    "planes": lambda: np.moveaxis(pixels(4, 2, 3), 0, -1),
    "buffer": lambda: hm.Buffer(pixels(6, 4))[::2],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_and_dtype_is_sampled(layout):
    data = LAYOUTS[layout]()
    check(reference(), data, around(data.shape, "f8"), settings=SETTINGS[3::3])


@long
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_and_dtype_is_sampled_everywhere(acc, layout):
    data = LAYOUTS[layout]()
    check(acc, data, around(data.shape, "f8"))


@hm.function
def shifted(image, r, c):
    return image.sample(column=c + 1, row=r)


@hm.kernel
def shift(i, image, out):
    out[i] = shifted(image, *i)


@pytest.mark.parametrize("placement", ["copy", pytest.param("zero_copy", marks=long)])
def test_an_image_follows_its_data_and_gives_whole_pixels_exactly(acc, placement):
    data, out = pixels(5, 6, 3, dtype="u1"), np.zeros((5, 6, 3), "f4")
    if placement == "zero_copy" and acc.id == "cpu:1":
        placement = "auto"
    for source in (data, hm.Buffer(data.copy())):
        image = hm.Image(source, address="wrap")
        for _ in range(2):
            source[2] = np.array(source[2]) + 100
            hm.Queue(acc).parallel_for((5, 6), shift, image, out, placement=placement)
            np.testing.assert_array_equal(out, np.roll(np.array(source), -1, 1))


def test_an_image_can_come_from_outside_and_from_a_pickle():
    table = hm.Image(np.array([[0, 10]]))

    @hm.kernel
    def look_up(i, out):
        out[i] = table.sample(0, i / 2)

    queue, out = hm.Queue(reference()), np.zeros(4)
    queue.parallel_for(4, look_up, out)
    assert list(out) == [0, 5, 10, 10]
    table = pickle.loads(pickle.dumps(hm.Image(np.array([[2, 4]]), address="zero")))
    for kernel in (look_up, pickle.loads(pickle.dumps(look_up))):
        queue.parallel_for(4, kernel, out := np.zeros(4))
        assert list(out) == [2, 3, 4, 2]


def test_a_name_may_be_either_of_two_images():
    @hm.kernel
    def choose(i, first, second, out):
        image = first if i % 2 else second
        out[i] = image.sample(0, i // 2 + 0.75)

    images = hm.Image(np.array([[0, 8]])), hm.Image(np.array([[1.0, 2]]), "nearest", "wrap")
    hm.Queue(reference()).parallel_for(4, choose, *images, out := np.zeros(4))
    assert list(out) == [2, 6, 1, 8]


def test_explain_describes_an_image_and_finds_no_check():
    text = shift.explain((2, 2), hm.Image(pixels(3, 3), "nearest", "mirror"), np.zeros((2, 2)))
    assert "image: an image (nearest, mirror, exact)" in text
    assert "image: float32[3, 3], read;" in text
    assert "Checks in the kernel:\n  none" in text


def test_an_image_is_not_written_in_place():
    data = pixels(3, 3)
    with pytest.raises(hm.KernelError, match="writes the array of an image"):
        hm.Queue(reference()).parallel_for((3, 3), shift, hm.Image(data), data)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ([np.ones(3)], ValueError, r"not \(3,\)"),
        ([np.ones((3, 8, 8))], ValueError, "1 to 4 channels"),
        ([np.ones((0, 3))], ValueError, "from 1 to"),
        ([np.broadcast_to(1, (1, 2**24 + 1))], ValueError, "16,777,216"),
        ([np.ones((2, 2), "c8")], TypeError, "real numbers"),
        ([np.ma.masked_all((2, 2))], TypeError, "mask"),
        (["photo.png"], TypeError, "an image's data"),
        ([np.ones((2, 2)), "cubic"], ValueError, "'linear', 'nearest'"),
        ([np.ones((2, 2)), "linear", "reflect"], ValueError, "'mirror'"),
        ([np.ones((2, 2)), "linear", "wrap", "no"], TypeError, "True or False"),
    ],
)
def test_a_bad_image_is_refused_at_once(arguments, error, words):
    with pytest.raises(error, match=words):
        hm.Image(*arguments)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("out[i] = image[0, 0]", "an image"),
        ("image[0] = 1", "an image"),
        ("a, b, c = image", "an image"),
        ("print(image)", "an image"),
        ("out[i] = image.shape[0]", r"Call \.sample"),
        ("out[i] = image.sample(i)", "column"),
        ("out[i] = image.sample(1j, 0)", "a real number"),
        ("out[i] = out.sample(0, 0)", r"Pass hm.Image\(array\)"),
    ],
)
def test_an_image_is_only_sampled(line, words):
    kernel = hm.kernel(define(f"def generated(i, image, out):\n    {line}\n"))
    with pytest.raises(hm.KernelError, match=words):
        hm.Queue(reference()).parallel_for(1, kernel, hm.Image(pixels(2, 2)), np.zeros(1))
