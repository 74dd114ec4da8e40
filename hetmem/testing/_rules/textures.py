"""Rules for textures, which a device offers through `texture_limit`."""

from __future__ import annotations

from itertools import product
from typing import Any

import numpy as np

import hetmem as hm
from hetmem._kernel.emit.c_textures import SCALES
from hetmem.backend import Span, Texture
from hetmem.testing import _kernels
from hetmem.testing._rule import expect, needs, rule
from hetmem.testing._subject import Subject, noise, values

_POINTS = 64
_LONGEST = 1 << 16
"""Beyond it, a float32 coordinate is itself too coarse for the tolerance."""
_ROUNDING = {"float32": 1e-6, "float16": 1e-3}
"""Of a blend, as a share of the largest pixel. One of integers may be off by 1."""


def _formats(s: Subject) -> list[tuple[np.dtype[Any], int]]:
    found = [each for each in product(SCALES, range(1, 5)) if all(s.device.texture_limit(*each))]
    needs(found, "`texture_limit` offers no textures")
    return found


def _pixels(shape: tuple[int, ...], dtype: np.dtype[Any], seed: int = 0) -> Any:
    pixels = noise(int(np.prod(shape)), dtype, seed).reshape(shape)
    return pixels * dtype.type(251) if dtype == np.uint16 else pixels


def _points(shape: tuple[int, ...]) -> Any:
    """The four corners, and others anywhere between them."""
    shares = np.random.default_rng(0).random((_POINTS, 2))
    shares[:4] = list(product((0, 1), repeat=2))
    return (shares * np.subtract(shape[:2], 1)).astype("f4")


def _check(what: str, found: Any, pixels: Any, points: Any) -> None:
    """Points beyond the edge wrap round."""
    first = np.floor(points).astype(int)
    (row, column), (down, across) = first.T, (points - first).T[..., None]
    near = [(row + r, column + c) for r, c in product((0, 1), repeat=2)]
    four = np.array([pixels[r % len(pixels), c % pixels.shape[1]] for r, c in near], "f8")
    weights = [a * b for a, b in product((1 - down, down), (1 - across, across))]
    model = (four * weights).sum(0)
    share = _ROUNDING.get(pixels.dtype.name)
    allowed = np.ptp(four, axis=0) / 100 + (1 if share is None else share * four.max(0))
    for k in np.flatnonzero(~(abs(found - model) <= allowed).all(1))[:1]:
        where = f"{what}, {pixels.dtype}{list(pixels.shape)}, at {points[k].tolist()}"
        expect(False, where, f"{model[k]}, within {allowed[k]}", found[k])


def _sample(s: Subject, pixels: Any, offset: int, what: str, changes: int = 0) -> None:
    """Each change gives the same block new pixels, for the same binding to see."""
    (rows, columns, channels), dtype, points = pixels.shape, pixels.dtype, _points(pixels.shape)
    start, out = Span(s.allocate(offset + pixels.nbytes), offset), s.allocate(16 * _POINTS)
    texture = Texture(start, rows, columns, channels, dtype)
    arguments: Any = Span(s.put(points)), texture, Span(out), values(channels)
    bound = s.program("sample").bind((_POINTS, 1, 1), (1, 1, 1), arguments)
    for change in range(changes + 1):
        pixels = _pixels(pixels.shape, dtype, change) if change else pixels
        s.stream.copy(s.address(pixels), start, pixels.nbytes)
        s.stream.launch(bound)
        found = s.get(out, channels * _POINTS, "f4").reshape(_POINTS, channels) * SCALES[dtype]
        _check(f"{what}, after {change} changes" if changes else what, found, pixels, points)


@rule("texture.formats")
def formats(s: Subject) -> None:
    """Each dtype and count of channels that `texture_limit` offers is blended within the tolerance,
    at any width and from any pixel of a block."""
    for dtype, channels in _formats(s):
        pixel = channels * dtype.itemsize
        for shape, offset in (
            ((5, 7), 3 * pixel),
            ((3, 256), 4096),
            ((2, 256), pixel),
            ((1, 1), 0),
        ):
            _sample(s, _pixels((*shape, channels), dtype), offset, f"a texture at offset {offset}")


@rule("texture.current")
def current(s: Subject) -> None:
    """Each launch of a binding samples the bytes that its texture's block holds then."""
    dtype, channels = _formats(s)[0]
    for shape in ((5, 7), (3, 256)):
        _sample(s, _pixels((*shape, channels), dtype), 0, "a texture", changes=2)


@rule("texture.limit")
def limit(s: Subject) -> None:
    """A texture can have as many rows, or as many columns, as `texture_limit` says."""
    dtype, channels = _formats(s)[0]
    rows, columns = (min(most, _LONGEST) for most in s.device.texture_limit(dtype, channels))
    for shape in ((rows, 2), (2, columns)):
        _sample(s, _pixels((*shape, channels), dtype), 0, "the longest texture")


@rule("texture.image")
def image(s: Subject) -> None:
    """An `hm.Image` with `exact=False` is within the tolerance, inside its edges and beyond them,
    and is copied to the device."""
    dtype, channels = _formats(s)[0]
    pixels = _pixels((9, 11, channels), dtype)
    points, out = _points(pixels.shape) * 1.5 - 2, np.zeros((_POINTS, channels), "f4")
    with hm.trace() as trace:
        given = hm.Image(pixels, address="wrap", exact=False)
        s.run(_POINTS, _kernels.resample, given, points, out, placement="auto")
    _check("an image", out, pixels, points)
    placed = [each.placement for each in trace.decisions if each.argument == "image"]
    expect(placed == ["copy"], "the image's placement", ["copy"], placed)
