"""`hetmem compare`, as a user runs it."""

import json
import os
import pickle
import re
import sys
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import hetmem as hm
from hetmem._bench.case import Arena
from hetmem._bench.cells import Series
from hetmem._bench.results import Result, ranking, tied
from hetmem._bench.timing import Contest, Timing
from hetmem._bench.workloads import WORKLOADS
from hetmem._cli import _options, main
from hetmem._cli._npy import load_values

QUICK = ["--accelerator", "cpu:0", "--workload", "touch_once"]


def compare(capsys, *arguments):
    status = main(["compare", *map(str, arguments)])
    return status, *capsys.readouterr()


def test_the_table_names_the_winner_the_reasons_and_what_was_skipped(capsys):
    status, out, err = compare(capsys, *QUICK, "--accelerator", "cpu:1", "--size", "16KiB")
    assert status == 0
    for text in ("cpu:0", "cpu:1", "winner", "auto chose", "zero_copy skipped: ", "All 7 results"):
        assert text in out
    assert "cpu:1: touch_once" in err


def test_it_ends_with_where_to_run_each_workload(capsys):
    chosen = "--accelerator", "cpu:1,cpu:0", "--workload", "touch_once", "--size", "4KiB"
    status, out, _ = compare(capsys, *chosen)
    *_, header, _, row = out.splitlines()
    assert status == 0 and header.split()[-3:] == ["default", "queue", "NumPy"]
    assert re.fullmatch(r"touch_once +4 KiB( +cpu:[01] +[\d.]+ .s){2} +[\d.]+ .s *", row)


def test_the_json_has_the_fields_of_the_stored_sample(capsys):
    sample = json.loads(Path(__file__).with_name("compare-v1.json").read_text())
    status, out, _ = compare(capsys, *QUICK, "--size", "16KiB", "--json")
    document = json.loads(out)

    def fields(value):
        if isinstance(value, dict):
            return {key: fields(item) for key, item in value.items()}
        return [fields(value[0])] if isinstance(value, list) else type(value)

    assert (status, document["format"], document["version"]) == (0, "hetmem-compare", 1)
    assert fields(document) == fields(sample)
    moved = {r["placement"]: r["bytes_to_device"] for r in document["results"]}
    assert (moved["copy"], moved["zero_copy"]) == (16384, 0)


def test_a_wrong_result_is_named_and_fails_the_command(capsys, monkeypatch):
    right = WORKLOADS["touch_once"]
    wrong = replace(right, pose=lambda values: replace(right.pose(values), expected=values + 9))
    monkeypatch.setitem(WORKLOADS, "touch_once", wrong)
    status, out, _ = compare(capsys, *QUICK, "--size", "4KiB")
    assert status == 1
    assert "WRONG: cpu:0, touch_once" in out and "match NumPy" not in out


@pytest.mark.parametrize(
    ("patience", "size"), [(0.001, 16 << 10), (0.25, 1 << 20), (np.inf, 4 << 20)]
)
def test_a_slow_device_stops_at_a_smaller_size(monkeypatch, patience, size):
    def measured(contest, names, *_):
        nbytes = contest._prepared.__wrapped__.keywords["size"]
        return {name: Timing(samples=[nbytes / 2e7]) for name in names}

    monkeypatch.setattr(Contest, "once", measured)
    where = Arena(hm.accelerator("cpu:0")), WORKLOADS["touch_once"]
    assert Series(*where).largest(4 << 20, patience)[0].nbytes == size
    assert [*Series(*where).every(4 << 20, patience)][-1][0].nbytes == size


@pytest.mark.parametrize(
    ("samples", "tie"), [((10.4,) * 3, True), ((8, 12, 13), True), ((11, 12, 13), False)]
)
def test_a_lead_that_is_small_or_within_the_noise_is_a_tie(samples, tie):
    same = {"accelerator": "a", "workload": "w", "reuse": 1, "nbytes": 1, "data": "pageable"}
    cell = [
        Result(**same, placement=name, status="ok", seconds=times[1], samples=times)
        for name, times in {"copy": samples, "stream": (10, 10, 10)}.items()
    ]
    assert tied(ranking(cell)) is tie


def test_the_plot_has_a_cell_for_each_size_and_workload(capsys, tmp_path):
    matplotlib = pytest.importorskip("matplotlib")
    plot = tmp_path / "wins.svg"
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        status, *_ = compare(
            capsys, *QUICK, "--workload", "gather", "--size", "64K", "--plot", plot
        )
    texts = [text.strip() for text in ElementTree.parse(plot).getroot().itertext()]
    assert status == 0
    assert {"16 KiB", "64 KiB", "gather (0.001)", "touch_once (1)", "zero_copy"} <= set(texts)
    assert sum(text.startswith("auto ") for text in texts) == 4


def test_a_user_s_file_is_what_is_compared(capsys, tmp_path):
    file = tmp_path / "[red]mine.npy"
    np.save(file, np.arange(3000, dtype=">i2").reshape(30, 100))
    status, out, _ = compare(capsys, file, *QUICK, "--json")
    document = json.loads(out)
    assert (status, document["file"]) == (0, str(file))
    assert {(r["nbytes"], r["status"]) for r in document["results"]} == {(8192, "ok")}


@pytest.mark.parametrize(
    ("array", "start"),
    [
        (np.float64(3), [3, 3, 3]),
        (np.array([True, False]), [1, 0, 1]),
        (np.array([1 + 2j], ">c16"), [1, 2, 1]),
        (np.array([1e300, np.nan]), [np.inf, np.nan, np.inf]),
        (np.arange(4000, dtype="u8").reshape(40, 100).T, [0, 1, 2]),
    ],
)
def test_any_numbers_become_float32(tmp_path, array, start):
    np.save(tmp_path / "a.npy", array)
    values = load_values(tmp_path / "a.npy", None, 1 << 20)
    assert (type(values), values.dtype, values.nbytes % 4096) == (np.ndarray, np.float32, 0)
    np.testing.assert_array_equal(values[:3], start)


def cut(length):
    def write(path):
        np.save(path, np.zeros(1000))
        path.write_bytes(path.read_bytes()[:length])

    return write


def archive(length=None, **arrays):
    def write(path):
        with path.open("wb") as file:
            np.savez_compressed(file, **arrays)
        path.write_bytes(path.read_bytes()[:length])

    return write


BAD_FILES = {
    "No such file": lambda path: None,
    "not an ordinary file": Path.mkdir,
    "is empty": Path.touch,
    "not a .npy file": lambda path: path.write_text("1,2,3\n"),
    "is cut short: it has 872 of its 8000 bytes": cut(1000),
    "header that is damaged": cut(40),
    "is a pickle": lambda path: path.write_bytes(pickle.dumps([1, 2])),
    "pickled objects": lambda path: np.save(path, np.array([{}, 1], object)),
    "not numeric: its dtype is <U1": lambda path: np.save(path, np.array(["a"])),
    "not numeric: its dtype is datetime64": lambda path: np.save(path, np.zeros(3, "M8[s]")),
    "no elements": lambda path: np.save(path, np.zeros((3, 0))),
    "has 2 arrays. Write FILE.npz:NAME, with one of: a, b": archive(a=[1], b=[2]),
    "an archive with no arrays": archive(),
    "a damaged archive": archive(100, a=np.zeros(3)),
    "holds pickled objects": archive(a=np.array([{}], object)),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_gets_one_line(capsys, tmp_path, cause):
    control, spelt = ("\x85", r"\x85") if os.name == "nt" else ("\n", r"\n")
    path = tmp_path / f"[b]old{control}.npy"
    BAD_FILES[cause](path)
    status, out, err = compare(capsys, path)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err and f"[b]old{spelt}.npy" in err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--size", "12"], "the least is 4KiB"),
        (["--size", "900TiB"], "memory"),
        (["--plot", "wins.txt"], ".png"),
        (["--plot", "absent/wins.png"], "cannot be written"),
        (["--accelerator", "absent"], "absent"),
    ],
)
def test_a_bad_option_is_refused_before_any_work(capsys, arguments, cause):
    status, out, err = compare(capsys, *arguments)
    assert status and not out
    assert err.startswith("hetmem: ") and cause in err


@pytest.mark.parametrize(
    ("text", "nbytes"), [("4096", 4096), ("64MiB", 64 << 20), ("2k", 2048), ("1.5 GB", 15 * 10**8)]
)
def test_sizes_are_read_with_their_units(text, nbytes):
    assert _options.size(text) == nbytes


@pytest.mark.parametrize("text", ["", "big", "-4KiB", "nan", "4 iB"])
def test_what_is_not_a_size_is_refused(capsys, text):
    with pytest.raises(SystemExit, match="2"):
        main(["compare", f"--size={text}"])
    assert "like 64MiB" in capsys.readouterr().err


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_archive_gives_its_only_array_or_the_one_named(capsys, tmp_path, save):
    save(tmp_path / "one.npz", np.full(2048, 5, "i2"))
    save(tmp_path / "my data.npz", Left=[1.0], **{"b:c": [2.0]})
    several = (tmp_path / "my data.npz").rename(tmp_path / "my data.NPZ")
    for name, first in [(tmp_path / "one.npz", 5), (f"{several}:left", 1), (f"{several}:b:c", 2)]:
        assert load_values(Path(name), None, 1 << 20)[0] == first
    status, _, err = compare(capsys, f"{several}:right")
    assert status == 2 and "no array named 'right'" in err and "Left, b:c" in err


WORK = """
import numpy as np
import hetmem as hm
from hetmem.bench import Workload
from neighbour_of_work import STEP

print("loading")

@hm.kernel
def bump(i, x):
    x[i] += STEP

def run(queue, x):
    queue.parallel_for(len(x), bump, x)

def make(nbytes):
    return np.arange(nbytes // 4, dtype="int32")

Bump = Workload(run, make, lambda x: np.add(x, STEP, out=x))
off = Workload(run, make, lambda x: np.add(x, 1, out=x))
unmade = Workload(run, lambda nbytes: 1 / 0)
"""


@pytest.fixture
def work(tmp_path, monkeypatch):
    """A file as Windows saves it, in a folder with a space and, where it can have one, a colon."""
    folder = tmp_path / ("my work" if os.name == "nt" else "C:my work")
    folder.mkdir()
    (folder / "neighbour_of_work.py").write_text("STEP = 3")
    (folder / "my_work.py").write_text(WORK, encoding="utf-8-sig", newline="\r\n")
    (folder / "broken.py").write_text("\nimport not_installed")
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return folder


def own(capsys, text, *more):
    return compare(capsys, "--accelerator=cpu:0", "--size=4KiB", "--workload", text, *more)


@pytest.mark.parametrize(
    ("text", "data", "uploaded"),
    [("{}/my_work.py:Bump", "pageable", 4096), (" my_work:bump ", "resident", 0)],
)
def test_a_user_s_workload_is_measured_and_checked(capsys, work, text, data, uploaded):
    status, out, _ = own(capsys, text.format(work), "--data", data, "--json")
    copied, *_ = results = json.loads(out)["results"]
    assert (status, {(r["workload"], r["status"]) for r in results}) == (0, {("Bump", "ok")})
    assert copied["bytes_to_device"] == uploaded


@pytest.mark.parametrize(
    ("text", "code", "words"),
    [
        ("my_work.py:off", 1, "x[0] is 3; `expected` gives 1"),
        ("my_work.py:unmade", 1, "ZeroDivisionError: division by zero (my_work.py, line 21)"),
        ("my_work.py:run", 2, "Name one of: Bump, off, unmade"),
        ("my_work.py", 2, "has 3 workloads"),
        (r"D:\absent\work.py:Bump", 2, r"D:\absent\work.py is not a file"),
        ("broken.py:Bump", 2, "'not_installed' (broken.py, line 2)"),
        ("absent_module:Bump", 2, "No module named 'absent_module'"),
    ],
)
def test_a_workload_that_is_wrong_or_absent_is_explained(capsys, work, text, code, words):
    status, out, err = own(capsys, text)
    assert status == code and words in out + err
