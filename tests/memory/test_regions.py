"""Strided sets agree with a plain array of bytes."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hetmem._memory import regions
from hetmem._memory.layout import (
    Layout,
    boxes,
    footprint,
    locate,
    locate_pieces,
    overlaps_itself,
    region_of,
)

SPACE = 1200


@st.composite
def layouts(draw):
    shape = tuple(draw(st.lists(st.integers(1, 7), max_size=3)))
    strides = tuple(draw(st.sampled_from([0, 1, 2, 3, 4, 6, 7, 8, 12, 24, 25])) for _ in shape)
    strides = tuple(stride * draw(st.sampled_from([1, -1])) for stride in strides)
    return Layout(
        draw(st.integers(500, 560)), shape, strides, np.dtype(f"V{draw(st.integers(1, 4))}")
    )


def addresses(layout):
    out = np.array(layout.address)
    for count, stride in zip(layout.shape, layout.strides, strict=True):
        out = out[..., None] + np.arange(count) * stride
    return out[..., None] + np.arange(layout.dtype.itemsize)


def listed(region):
    return sorted(int(a) for box in boxes(region) for a in addresses(box.as_bytes()).ravel())


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.tuples(layouts(), st.integers(0, 2)), min_size=1, max_size=6), layouts())
def test_painting_and_selecting_match_a_byte_array(strokes, probe):
    model, segments = np.zeros(SPACE, int), []
    for layout, colour in strokes:
        model[addresses(layout)] = colour
        regions.paint(segments, region_of(layout), lambda _, colour=colour: colour or None)
    inside = np.unique(addresses(probe))
    assert {v or 0 for v in regions.values(segments, region_of(probe))} == set(model[inside])
    chosen = regions.select(segments, region_of(probe), lambda v: True if v == 1 else None)
    assert listed(chosen) == list(inside[model[inside] == 1])
    assert regions.size(chosen) == np.count_nonzero(model[inside] == 1)
    assert overlaps_itself(probe) == (inside.size < addresses(probe).size)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(layouts(), layouts())
def test_located_bytes_are_where_packing_puts_them(whole, part):
    within = footprint(whole)
    packed = addresses(within.as_bytes()).ravel()
    for layout in (whole, part):
        found = locate(layout, within)
        if found is not None:
            moved = layout._replace(address=found[0], strides=found[1])
            assert (packed[addresses(moved)] == addresses(layout)).all()
    common = regions.select(region_of(whole), region_of(part), lambda value: value)
    for box in boxes(common):
        for piece, offset, strides in locate_pieces(box.as_bytes(), within):
            moved = piece._replace(address=offset, strides=strides)
            assert (packed[addresses(moved)] == addresses(piece)).all()


def test_a_column_of_a_huge_matrix_stays_a_few_segments():
    segments = []
    column = region_of(Layout(4096, (10**9,), (4000,), np.dtype("f4")))
    regions.paint(segments, column, lambda _: "device")
    assert len(segments) <= 3
    assert regions.size(regions.select(segments, column, bool)) == 4 * 10**9


def test_unrelated_strides_are_refused_before_they_grow_long():
    segments = []
    regions.paint(segments, region_of(Layout(0, (10**6,), (100003,), np.dtype("u1"))), lambda _: 1)
    with pytest.raises(regions.TooIntricateError):
        regions.values(
            segments, region_of(Layout(0, (10**6,), (99991,), np.dtype("u1"))), bounded=True
        )
