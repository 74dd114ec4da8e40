"""`hetmem.bench.compare` on a user's own function."""

import array
import json
import sys
from collections import namedtuple
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import hetmem as hm
from hetmem._bench import arrays
from hetmem._cli import main
from hetmem.bench import Workload, asv_class, compare
from tests.cli.conftest import _brief  # noqa: F401

PLACEMENTS = ["copy", "zero_copy", "stream", "auto"]


@hm.kernel
def accumulate(i, x, y):
    y[i] += x[i]


def run(queue, x, y):
    queue.parallel_for(x.shape, accumulate, x, y, placement="copy")


def expected(x, y):
    y += x


def data():
    return np.arange(12, dtype="float32").reshape(3, 4), np.ones((3, 4), "float32")


def statuses(result):
    return list(result.to_frame()["status"])


def under(placement, fault):
    def faulty(queue, x, y):
        with hm.trace() as trace:
            run(queue, x, y)
        if queue._forced.get("placement") == placement == trace.decisions[0].placement:
            fault(y)

    return faulty


def test_each_placement_is_forced_timed_and_checked_and_the_arrays_are_put_back():
    x, y = data()
    result = compare(run, x, y, accelerators=["CPU:0", hm.accelerator("cpu:1")], expected=expected)
    frame = result.to_frame().set_index(["accelerator", "placement"])
    assert statuses(result) == ["ok"] * 5 + ["skipped", "ok", "ok"]
    for placement in PLACEMENTS[:3]:
        row = frame.loc["cpu:0", placement]
        assert row.seconds > 0 and {d["placement"] for d in row.decisions} == {placement}
    assert list(frame.loc["cpu:0"].bytes_to_device[:2]) == [96, 0]
    assert "winner" in str(result) and "All 7 results match `expected`" in str(result)
    np.testing.assert_array_equal((x, y), data())


def test_a_placement_that_differs_is_named_with_the_first_element():
    x, y = data()
    result = compare(under("stream", lambda y: y[1:, 2].fill(-1)), x, y, accelerators="cpu:0")
    assert statuses(result) == ["ok", "ok", "wrong", "ok"]
    assert "stream: y[1, 2] is -1.0; copy on cpu:0 gives 7.0" in str(result)
    np.testing.assert_array_equal((x, y), data())


def test_a_run_that_raises_is_named_with_its_line():
    x, y = data()
    result = compare(under("zero_copy", lambda y: y[99]), x, y, accelerators="cpu:0")
    assert statuses(result) == ["ok", "failed", "ok", "ok"]
    assert "zero_copy: IndexError" in str(result) and "test_compare_api.py, line" in str(result)
    np.testing.assert_array_equal((x, y), data())


def test_a_buffer_that_a_failed_run_left_open_does_not_write_back_later():
    def leaky(queue, x, y):
        left_open.append(hm.Buffer(y))
        run(queue, x, left_open[-1])
        raise ValueError

    (x, y), left_open = data(), []
    assert "ok" not in statuses(compare(leaky, x, y, accelerators="cpu:1"))
    for buffer in left_open:
        buffer.close()
    np.testing.assert_array_equal((x, y), data())


def test_ctrl_c_leaves_the_arrays_as_they_were():
    def interrupt(y):
        raise KeyboardInterrupt

    x, y = data()
    with pytest.raises(KeyboardInterrupt):
        compare(under("stream", interrupt), x, y, accelerators="cpu:0")
    np.testing.assert_array_equal((x, y), data())


@dataclass(frozen=True)
class Holder:
    inner: object


Pair = namedtuple("Pair", "x y")


@pytest.mark.parametrize(
    "wrap",
    [
        hm.Buffer,
        lambda a: np.asfortranarray(a)[::-1],
        lambda a: a.astype(">f4"),
        lambda a: hm.accelerator("cpu:1").allocate(a.shape, a.dtype, "shared"),
    ],
)
def test_arrays_of_any_kind_are_found_inside_other_arguments(wrap):
    x, y = data()
    x.flags.writeable = False
    wrapped = wrap(y)
    wrapped[...] = 1
    nested = {"key": [Holder(Pair(hm.Buffer(x), wrapped))]}
    result = compare(
        lambda queue, nested: run(queue, *nested["key"][0].inner),
        nested,
        accelerators="cpu:1",
        expected=lambda nested: expected(*nested["key"][0].inner),
    )
    assert statuses(result)[::3] == ["ok", "ok"], result
    assert (np.array(wrapped) == 1).all()


class Model:
    def __init__(self, **members):
        vars(self).update(members, labels=np.array(["a", None]), me=self, library=np)


@pytest.mark.parametrize("kind", [Model, SimpleNamespace, dict])
def test_a_run_may_swap_the_arrays_of_an_object_which_ends_as_it_began(kind):
    def stepping(launch, state, log):
        members = state if kind is dict else vars(state)
        launch(members["x"], members["y"])
        members.update(x=members["y"], y=members["x"])
        log.append(np.ones(1))

    (x, y), log = data(), []
    state = kind(x=x, y=y)
    result = compare(
        lambda queue, *args: stepping(lambda *pair: run(queue, *pair), *args),
        *(state, log),
        accelerators="cpu:1",
        expected=lambda *args: stepping(expected, *args),
    )
    assert "All 3 results match `expected`" in str(result) and len(log) > 3
    assert (state if kind is dict else vars(state))["x"] is x
    np.testing.assert_array_equal((x, y), data())


def test_expected_gets_a_constant_as_an_ndarray_and_python_s_array_is_put_back():
    def flat(queue, x, y):
        queue.parallel_for(2, accumulate, x, y)

    y = array.array("d", [1, 1])
    result = compare(flat, hm.Constant([2.0, 3.0]), y, accelerators="cpu:1", expected=expected)
    assert "results match `expected`" in str(result) and list(y) == [1, 1]


def test_a_run_that_changes_no_array_is_not_said_to_be_right():
    with pytest.warns(UserWarning, match="changed no array"):
        result = compare(lambda queue, x: run(queue, x, x.copy()), data()[0], accelerators="cpu:1")
    assert "results are unchecked" in str(result)


def test_a_column_and_overlapping_views_are_checked_as_numpy_has_them():
    whole, column = np.arange(9.0), pd.Series(np.arange(4.0))

    def both(queue, column, y, rest):
        run(queue, column, y)

    args = column, whole[:4], whole[2:]
    result = compare(both, *args, accelerators="cpu:1", expected=lambda x, y, _: expected(x, y))
    assert statuses(result)[0] == "ok" and list(whole) == list(range(9))


@pytest.mark.parametrize(
    ("actual", "wanted", "words"),
    [
        ([1.0, np.nan, np.inf], [1 + 1e-13, np.nan, np.inf], None),
        (np.float32([1e-7, 1, 1]), np.float32([0, 1, 1]), None),
        (np.float32([1, 1.001]), np.float32([1, 1]), "a[1] is 1.001"),
        ([1.0, 1e300], [1.0, np.inf], "a[1] is 1e+300"),
        (np.float32([1e-20]), np.float32([2e-20]), "a[0]"),
        ([2**62], [2**62 + 1], "a[0]"),
        (np.array(1j), np.array(2j), "a[()] is 1j"),
        (np.array([(1, 2)], "i1,f8"), np.array([(1, 3)], "i1,f8"), "a['f1'][0] is 2.0"),
        (np.array(["NaT", 1], "M8[s]"), np.array(["NaT", 2], "M8[s]"), "a[1]"),
        ([], [], None),
    ],
)
def test_only_rounding_is_allowed_for(actual, wanted, words):
    found = arrays.mismatch("a", np.asarray(actual), np.asarray(wanted), "it")
    assert found is None if words is None else words in found


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: compare(accumulate, *data()), TypeError, "For a kernel, write"),
        (lambda: compare(lambda x, y: 0, *data()), TypeError, "cannot take a queue"),
        (lambda: compare(run, *data(), expected=np.subtract), ValueError, "changed no array"),
        (lambda: compare(run, *data(), accelerators=[]), ValueError, "is empty"),
        (lambda: compare(run, *data(), accelerators=0), TypeError, "selectors"),
        (lambda: compare(run, *data(), accelerators="tpu"), hm.AcceleratorNotFoundError, "tpu"),
        (lambda: compare(run, np.array([{}]), 1), TypeError, "`x`"),
        (lambda: compare(run, *data(), expected=data()[0]), TypeError, "is a function"),
        (lambda: compare(run, 1, hm.Buffer(data()[0]).access()), TypeError, "Pass its buffer"),
        (lambda: Workload(run, data()), TypeError, "make is a function"),
        (lambda: asv_class(run), TypeError, "takes a Workload"),
    ],
)
def test_a_mistake_is_refused_with_the_way_out(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_a_run_that_ignores_its_queue_is_warned_of():
    with pytest.warns(UserWarning, match="launched no kernel"):
        compare(lambda _, *a: run(hm.accelerator("cpu:0").queue, *a), *data(), accelerators="cpu:0")


def test_the_report_reads_what_was_saved_now_and_before(tmp_path, capsys):
    compare(run, *data(), accelerators="cpu:0").save(tmp_path / "my run.json")
    for file in (tmp_path / "my run.json", Path(__file__).with_name("compare-own-v1.json")):
        assert main(["report", str(file), "--strict", "--json"]) == 0
        (winner,) = json.loads(capsys.readouterr().out)["winners"]
        assert (winner["workload"], winner["nbytes"], winner["reuse"]) == ("run", 48, None)


def test_a_notebook_shows_the_table_and_the_plot_and_names_stay_text():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    named = under("none", None)
    named.__name__ = "a<script>b"
    result = compare(named, *data(), accelerators="cpu:1")
    page = result._repr_html_()
    assert "<table>" in page and "data:image/png;base64," in page
    assert "a&lt;script&gt;b" in page and "<script>" not in page
    figure = result.plot()
    times = result.to_frame()["seconds"].fillna(0)
    assert [bar.get_width() for bar in figure.axes[0].patches] == list(times)
    pyplot.close(figure)


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_only_on_a_terminal(capsys, monkeypatch, terminal):
    for variable in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    monkeypatch.setattr("hetmem._terminal._REDRAW_SECONDS", -1)
    compare(run, *data(), accelerators="cpu:1")
    out, err = capsys.readouterr()
    assert not out and ("cpu:1: stream" in err if terminal else not err)
