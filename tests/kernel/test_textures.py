"""An image with `exact=False` is a texture where it can be, and is within the tolerance always."""

import numpy as np
import pytest
from scipy import ndimage

import hetmem as hm
from hetmem.backend import Texture
from hetmem.testing._rule import Violation
from hetmem.testing._rules import RULES
from hetmem.testing._subject import Subject
from tests.kernel.test_images import MODES, around, pixels

long = pytest.mark.long
pytestmark = pytest.mark.one_compiler


@hm.kernel
def sample(i, image, points, out):
    out[i] = image.sample(points[i, 0], points[i, 1])


def offers(acc, dtype="f4", channels=1):
    return all(acc.__hetmem__.device.texture_limit(np.dtype(dtype), channels))


@pytest.fixture
def textured(acc):
    if not offers(acc):
        pytest.skip("has no textures")
    return acc


@pytest.fixture
def bound(acc, monkeypatch):
    """The textures of the launches that are bound from now on."""
    found, kind = [], type(acc.__hetmem__.device).__module__.partition(".")[0]
    if kind == "hetmem_opencl":
        from hetmem_opencl._program import OpenCLProgram

        def bind(self, groups, group, arguments, real=OpenCLProgram.bind):
            found.extend(each for each in arguments if isinstance(each, Texture))
            return real(self, groups, group, arguments)

        monkeypatch.setattr(OpenCLProgram, "bind", bind)
    elif kind == "hetmem_cuda":
        from hetmem_cuda._textures import Textures

        def find(self, texture, real=Textures.find):
            found.append(texture)
            return real(self, texture)

        monkeypatch.setattr(Textures, "find", find)
    yield found
    assert all(each.start.memory.address is None for each in found)


def check(acc, data, address="clamp", model=None, **options):
    model = np.atleast_3d(np.array(data) if model is None else model)
    inside = np.random.default_rng(0).random((300, 2)) * np.subtract(model.shape[:2], 1)
    points = np.vstack([around((3, 4)).T, inside]).astype("f4")
    out = np.zeros((len(points), *data.shape[2:]), "f4")
    image, kernel = hm.Image(data, address=address, exact=False), hm.kernel(sample.__wrapped__)
    with hm.trace() as trace:
        hm.Queue(acc).parallel_for(len(points), kernel, image, points, out, **options)
    expected = [
        ndimage.map_coordinates(channel, points.T.astype("f8"), order=1, mode=MODES[address])
        for channel in np.moveaxis(model.astype("f8"), 2, 0)
    ]
    tolerance = np.ptp(model.astype("f8")) / 100 + {"u": 1}.get(model.dtype.kind, 0.1)
    np.testing.assert_allclose(out, np.transpose(expected).reshape(out.shape), 0, tolerance)
    return {each.argument: each.placement for each in trace.decisions}


@pytest.mark.parametrize(
    "address", ["mirror", *(pytest.param(each, marks=long) for each in ("clamp", "wrap", "zero"))]
)
def test_an_inexact_image_agrees_with_scipy_and_a_texture_is_never_zero_copy(acc, bound, address):
    placement = "auto" if acc.id == "cpu:1" or acc.type == "discrete_gpu" else "zero_copy"
    placed = check(acc, pixels(3, 4), address, placement=placement)
    assert [each[1:] for each in bound] == [(3, 4, 1, np.float32)] * offers(acc)
    if placement == "zero_copy":
        assert placed["image"] == ("copy" if offers(acc) else "zero_copy")
        assert placed["out"] == "zero_copy"


@long
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize("dtype", ["u1", "u2", "f2", "f4", "i2", "f8", ">f4"])
def test_any_pixels_are_sampled(textured, bound, dtype, channels):
    check(textured, pixels(3, 64, channels, dtype=dtype))
    assert len(bound) == (dtype in ("u1", "u2", "f2", "f4") and offers(textured, dtype, channels))


def test_a_pyopencl_built_for_opencl_1_2_copies_its_textures(textured, bound, monkeypatch):
    if textured.backend != "opencl":
        pytest.skip("it has no PyOpenCL")
    monkeypatch.delattr("pyopencl.Device.image_pitch_alignment", raising=False)
    check(textured, pixels(7, 256))
    assert len(bound) == 1


def test_a_texture_follows_its_buffer_and_a_view_with_gaps_is_sampled_in_software(textured, bound):
    @hm.kernel
    def flip(i, x):
        x[i] = 100 - x[i]

    for columns in (5, 256):
        data = pixels(6, columns)
        buffer = hm.Buffer(data.copy())
        for turn in range(3):
            check(textured, buffer[turn:], model=data[turn:])
            hm.Queue(textured).parallel_for(data.shape, flip, buffer, placement="copy")
            data = 100 - data
    assert [each.rows for each in bound] == [6, 5, 4] * 2
    check(textured, buffer[:, :9], model=data[:, :9])
    assert len(bound) == 6


@long
@pytest.mark.parametrize("columns", [7, 256])
def test_many_frames_of_one_buffer_are_sampled_with_no_wait_between(textured, columns):
    levels = np.arange(40, dtype="f4")
    frames = hm.Buffer(levels[:, None, None] * np.ones((4, columns), "f4"))
    points, out = hm.Buffer(np.ones((1, 2), "f4")), hm.Buffer(np.zeros(40, "f4"))
    for k in [*range(40)] * 2:
        image = hm.Image(frames[k], exact=False)
        textured.queue.parallel_for(1, sample, image, points, out[k : k + 1], placement="copy")
    np.testing.assert_allclose(np.array(out), levels, rtol=1e-6)


@long
def test_what_cannot_be_a_texture_is_sampled_in_software(textured, bound):
    data = pixels(3, 4)
    check(textured, data.T)
    check(textured, pixels(1, textured.__hetmem__.device.texture_limit(data.dtype, 1)[1] + 1))
    in_place = [("host", "read_write")] * textured._engine.reaches_host
    for kind, cpu_access in (*in_place, ("device", "none")):
        assert bound == []
        with textured.allocate(data.shape, data.dtype, kind, cpu_access=cpu_access) as memory:
            textured.queue.copy(data, memory)
            check(textured, memory, model=data)
    assert len(bound) == 1


@long
def test_chunks_are_sampled_in_software(textured, bound):
    points, out = np.full((1 << 24, 2), 0.5, "f4"), np.zeros(1 << 24, "f4")
    image = hm.Image(np.float32([[0, 1], [2, 5]]), exact=False)
    textured.queue.parallel_for(len(out), sample, image, points, out, placement="stream")
    assert (out == 2).all() and bound == []


@long
def test_textures_work_with_groups_checks_and_reductions_and_beyond_eight(textured, bound):
    @hm.kernel
    def total(i, images, at, out):
        for image in images:
            out[0] += hm.group_max(image.sample(at[at[i]], 0.5))

    data = [pixels(4, 2) + k for k in range(9)]
    images, at, out = tuple(hm.Image(each, exact=False) for each in data), np.arange(4), np.zeros(1)
    hm.Queue(textured).parallel_for(4, total, images, at, out, group=2)
    expected = sum(2 * each.mean(1).reshape(2, 2).max(1).sum() for each in data)
    np.testing.assert_allclose(out, expected, rtol=0.01)
    assert len(bound) == 8


def test_explain_names_the_textures(textured):
    def explain(**settings):
        image = hm.Image(pixels(3, 4), **settings)
        return sample.explain(1, image, np.zeros((1, 2), "f4"), np.zeros(1), on=textured)

    assert "Textures:\n  image\n" in explain(exact=False)
    assert "hm_texture_sample(hm_texture_0, " in explain(exact=False)
    assert "Textures" not in explain() + explain(filter="nearest", exact=False)


def plant_in_cuda(fault, monkeypatch):
    from hetmem_cuda._stream import CudaStream
    from hetmem_cuda._textures import Textures

    def stale(self, *rectangle, real=CudaStream.copy_rectangle):
        self.copied = getattr(self, "copied", False) or real(self, *rectangle) or True

    def no_offset(self, texture, real=Textures.find):
        return real(self, texture._replace(start=texture.start._replace(offset=0)))

    if fault == "stale":
        monkeypatch.setattr(CudaStream, "copy_rectangle", stale)
    else:
        monkeypatch.setattr(Textures, "find", no_offset)


def plant_in_opencl(fault, monkeypatch):
    from hetmem_opencl._textures import BoundTexture

    def stale(self, queue, real=BoundTexture.image_on):
        self.first = getattr(self, "first", None) or real(self, queue)
        return self.first

    def no_offset(self, queue, real=BoundTexture.image_on):
        self._offset = 0
        return real(self, queue)

    monkeypatch.setattr(BoundTexture, "image_on", stale if fault == "stale" else no_offset)


@pytest.mark.parametrize(
    ("name", "fault"), [("texture.current", "stale"), ("texture.formats", "no offset")]
)
def test_a_planted_fault_breaks_its_rule(textured, name, fault, monkeypatch):
    (plant_in_cuda if textured.backend == "cuda" else plant_in_opencl)(fault, monkeypatch)
    with pytest.raises(Violation, match="after 1 changes" if fault == "stale" else "at offset"):
        RULES[name].check(Subject(textured))
