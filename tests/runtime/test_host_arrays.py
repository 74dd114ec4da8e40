"""What can serve as an array, what is refused by name, and that each refusal's advice works."""

import datetime
import re
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import hetmem as hm
from hetmem._execute.host_arrays import host_array

MODULES = {"pa": "pyarrow", "pl": "polars", "pint": "pint", "u": "astropy.units", "unyt": "unyt"}
MODULES |= {"xr": "xarray", "sparse": "scipy.sparse", "da": "dask.array", "table": "astropy.table"}
NAMES = {"np": np, "pd": pd, "datetime": datetime, "Decimal": Decimal, "Fraction": Fraction}
BIG = 2**53 + 1


def make(code):
    """A case is its source, so that it is skipped where its library is not installed."""
    used = {
        k: pytest.importorskip(name) for k, name in MODULES.items() if re.search(rf"\b{k}\.", code)
    }
    if "pyarrow]" in code:
        pytest.importorskip("pyarrow")
    return eval(code, {**NAMES, **used, "BIG": BIG})


@hm.kernel
def same(i, x, y):
    y[i] = x[i]


# The source, what the message names, and what following its advice gives.
LOSSY = [
    ("pa.array([BIG, None])", "nulls", [BIG, 0]),
    ("pa.array([1.5, None])", "nulls", [1.5, 0]),
    ("pa.array([True, None])", "nulls", [True, False]),
    ("pa.chunked_array([[BIG], [None]])", "nulls", [BIG, 0]),
    ("pa.array([5, None]).dictionary_encode()", "nulls", [5, 0]),
    ("pa.array([5, None]).dictionary_encode('encode')", "nulls", None),
    ("pa.RunEndEncodedArray.from_arrays([1, 2], [5, None])", "nulls", None),
    ("pa.array([1, None], pa.timestamp('s'))", "nulls", np.array([1, 0], "M8[s]")),
    ("pa.array([1, 2], pa.timestamp('s', 'CET'))", "time zone", np.array([1, 2], "M8[s]")),
    ("pa.table({'x': [1, 2], 'y': [3, None]})", "nulls", [3, 0]),
    ("pd.Series([BIG, None], dtype='Int64')", "missing values", [BIG, 0]),
    ("pd.Series([BIG, None], dtype='int64[pyarrow]')", "missing values", [BIG, 0]),
    (
        "pd.Series([1, None], dtype='timestamp[s][pyarrow]')",
        "missing",
        np.array([1, "NaT"], "M8[s]"),
    ),
    ("pd.array([True, None])", "missing values", [True, False]),
    ("pd.Index([1.5, None], dtype='Float32')", "missing values", [1.5, 0]),
    ("pd.DataFrame({'x': [1, 2], 'y': pd.array([3, None])})", "missing values", [3, 0]),
    ("type('Mine', (pd.Series,), {})([1, None], dtype='Int8')", "missing values", [1, 0]),
    ("pd.Series(['b', 'a'], dtype='category')", "categories", [1, 0]),
    ("pd.Series(['b', 'a'], dtype='string')", "dtype str", [0, 1]),
    ("pd.to_datetime([1, 2], utc=True).tz_convert('CET')", "time zone", np.array([1, 2], "M8[ns]")),
    ("pl.Series([BIG, None])", "nulls", [BIG, 0]),
    ("pl.Series([True, None])", "nulls", [True, False]),
    ("pl.Series([[1, None]], dtype=pl.Array(pl.Int64, 2))", "nulls", None),
    ("pl.DataFrame({'x': [1, None]})", "nulls", [1, 0]),
    ("np.ma.array([1, 2], mask=[0, 1])", "mask", [1, 0]),
    ("da.from_array(np.ma.array([1, 2], mask=[0, 1]))", "mask", [1, 0]),
    ("pint.Quantity(np.array([1.0, 2.0]), 'km')", "units", [1000, 2000]),
    ("pint.Quantity(2.0, 'km')", "units", None),
    ("np.array([1.0, 2.0]) * u.km", "units", [1000, 2000]),
    ("table.Column([1, 2], unit='km')", "units", [1, 2]),
    ("unyt.unyt_array([1.0, 2.0], 'km')", "units", [1000, 2000]),
    ("xr.DataArray(pint.Quantity(np.array([1.0, 2.0]), 'km'))", "units", [1000, 2000]),
]
NOT_ARRAYS = [
    ("sparse.csr_matrix(np.eye(2))", np.eye(2)),
    ("sparse.coo_array(np.eye(2))", np.eye(2)),
    ("pd.Timestamp(5)", np.datetime64(5, "ns")),
    ("pd.Timedelta(5)", np.timedelta64(5, "ns")),
    ("datetime.datetime(2020, 1, 2, 3)", np.datetime64("2020-01-02T03")),
    ("datetime.date(2020, 1, 2)", np.datetime64("2020-01-02")),
    ("datetime.timedelta(2)", np.timedelta64(2, "D")),
    ("[1, 2]", [1, 2]),
    ("range(2)", [0, 1]),
    ("{3}", [3]),
    ("{'x': 1, 'y': 2}", [1, 2]),
    ("'ab'", [97, 98]),
    ("2.5", 2.5),
    ("Decimal('0.5')", 0.5),
    ("Fraction(1, 4)", 0.25),
]
COLUMNS = [
    "pa.array([BIG, 2, 3])",
    "pa.array([None, BIG, 2, 3])[1:]",
    "pa.array([BIG, 2, 3]).dictionary_encode()",
    "pa.chunked_array([[BIG, 2, 3]])",
    "pa.chunked_array([[BIG], [2, 3]])",
    "pd.Series([BIG, 2, 3], dtype='Int64')",
    "pd.Series([BIG, 2, 3], dtype='int64[pyarrow]')",
    "pd.Series([BIG, 2, 3], dtype='Sparse[int64]')",
    "pd.Series(pd.arrays.ArrowExtensionArray(pa.chunked_array([[BIG], [2, 3]])))",
    "pd.array([BIG, 2, 3])",
    "pd.Index([BIG, 2, 3], dtype='Int64')",
    "pl.Series([BIG, 2, 3])",
    "pl.concat([pl.Series([BIG]), pl.Series([2, 3])], rechunk=False)",
    "xr.DataArray([BIG, 2, 3], attrs={'units': 'km'})",
    "table.Column([BIG, 2, 3])",
]


def refusal(value, cause):
    with pytest.raises(TypeError, match=f"^`x` is .*{cause}") as caught:
        host_array(value, "`x`")
    return str(caught.value)


def follow(message, value):
    advice = re.findall("`(.*?)`", message)[1]
    return np.array(hm.Buffer(eval(advice, {**NAMES, "a": value, "unit": "m"})))


@pytest.mark.parametrize("code, cause, expected", LOSSY, ids=[case[0] for case in LOSSY])
def test_what_bytes_would_lose_is_named_and_the_advice_works(code, cause, expected):
    message = refusal(value := make(code), cause)
    if expected is not None:
        assert_array_equal(follow(message, value), expected)


@pytest.mark.parametrize("code, expected", NOT_ARRAYS, ids=[case[0] for case in NOT_ARRAYS])
def test_the_advice_for_what_is_no_array_works(code, expected):
    value = make(code)
    assert_array_equal(follow(refusal(value, "not an array"), value), expected)


@pytest.mark.parametrize(
    "value, advice",
    [
        (None, "Pass an ndarray"),
        (object(), "Pass an ndarray"),
        (make, "@hm.function"),
        (np.sin, "@hm.function"),
        (np.ndarray, "a value of that class"),
    ],
)
def test_what_no_conversion_helps_is_not_told_to_convert(value, advice):
    assert "np.asarray" not in refusal(value, advice)


@pytest.mark.parametrize(
    "code, cause", [case[:2] for case in LOSSY], ids=[case[0] for case in LOSSY]
)
def test_every_way_in_refuses_before_anything_moves(acc, code, cause):
    value, out = make(code), np.zeros(2)
    with hm.trace() as trace:
        for use in (
            lambda: hm.Buffer(value),
            lambda: hm.Constant(value),
            lambda: acc.queue.copy(value, out),
            lambda: acc.queue.parallel_for(2, same, value, out),
        ):
            with pytest.raises(TypeError, match=cause):
                use()
    assert not trace.transfers


@pytest.mark.parametrize("code", COLUMNS)
def test_a_column_with_no_nulls_is_taken_exactly(acc, code):
    out = np.zeros(3, "i8")
    with hm.trace() as trace:
        acc.queue.parallel_for(3, same, make(code), out, placement="copy")
    assert out.tolist() == [BIG, 2, 3]
    assert (trace.bytes_to_device, trace.bytes_to_host) == (24, 24)


@pytest.mark.parametrize("code", COLUMNS)
def test_a_result_reaches_its_column_or_is_refused(code):
    column = make(code)
    try:
        hm.accelerator("cpu:1").queue.parallel_for(3, same, np.arange(3), column)
    except hm.AccessError as error:
        assert "read-only" in str(error)
    else:
        assert np.asarray(column).tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "code, expected",
    [
        ("pa.array([True, False])", np.array([True, False])),
        ("pa.array([1, 2], pa.timestamp('s'))", np.array([1, 2], "M8[s]")),
        ("pa.chunked_array([], pa.int8())", np.array([], "i1")),
        ("pd.Series([True, False], dtype='boolean')", np.array([True, False])),
        ("pd.Series([True, False], dtype='bool[pyarrow]')", np.array([True, False])),
        ("pd.Series([1, 2], dtype='timestamp[s][pyarrow]')", np.array([1, 2], "M8[s]")),
        ("pd.Series([1.5, np.nan])", np.array([1.5, np.nan])),
        ("pd.to_datetime([1, None])", np.array([1, "NaT"], "M8[ns]")),
        ("pd.DataFrame({'x': [1], 'y': [2]}, dtype='Int16')", np.array([[1, 2]], "i2")),
    ],
)
def test_a_column_keeps_its_dtype(acc, code, expected):
    out = np.empty_like(expected)
    acc.queue.copy(make(code), out)
    assert_array_equal(out, expected, strict=True)


@pytest.mark.parametrize("code", ["pa.array([1, 2])", "pd.Series([1, 2], dtype='Int64')"])
def test_a_column_in_one_piece_is_not_copied(code):
    column = make(code)
    assert np.shares_memory(host_array(column, "x"), host_array(column, "x"))


def test_a_mask_that_only_conversion_shows_is_refused():
    class Variable:
        def __array__(self, dtype=None, copy=None):
            return np.ma.array([1, 2], mask=[0, 1])

    refusal(Variable(), "mask")
