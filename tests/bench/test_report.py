"""`hetmem report`, as a user runs it."""

import csv
import json
import math
from pathlib import Path
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from hetmem._cli import main
from tests.bench.result_files import MOVED, NEW, OLD, TIME, TRIP, asv_run, commit, compare_run

CASE = ("copy", "16MiB", "passes_8", "pinned")


@pytest.fixture
def report(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        assert main(["report", *map(str, arguments)]) == status
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in arguments and status < 2 else out + err

    return run


@pytest.fixture
def results(tmp_path):
    return tmp_path / ".asv" / "results"


def setting(benchmark, parameters, value):
    return lambda name, found, old: value if (name, found) == (benchmark, parameters) else old


def problems(document):
    return [(problem["kind"], problem["subject"]) for problem in document["problems"]]


def winner(document, workload, nbytes=16 << 20):
    (found,) = [
        w for w in document["winners"] if (w["workload"], w["nbytes"]) == (workload, nbytes)
    ]
    return found


def test_it_finds_the_winners_the_share_of_the_limit_and_the_ratios(report, results):
    asv_run(results)
    document = report("--json", "--strict")
    once, often = winner(document, "passes_1"), winner(document, "passes_8")
    assert (once["winner"], once["lead"], once["tie"]) == ("zero_copy", 2, False)
    assert (often["winner"], often["lead"], often["seconds"]) == ("copy", 4, 0.032)
    assert often["auto_loss"] == pytest.approx(1.1)
    assert {(r["data"], r["share"]) for r in document["limits"]} == {
        ("pageable", 0.5),
        ("pinned", 0.8),
    }
    assert {(r["peer"], r["speedup"]) for r in document["peers"]} == {("numpy", 6), ("cupy", 4)}
    text = " ".join(report().split())
    for words in ("zero_copy wins 2", "copy 4.0x", "80% from pinned", "4.00x the speed", "cupy"):
        assert words in text


def test_a_slight_lead_is_a_tie(report, results):
    asv_run(results, change=setting(TIME, CASE, 0.125))
    assert winner(report("--json"), "passes_8")["tie"]


def test_the_json_has_the_fields_of_the_stored_sample(report, results):
    asv_run(results)
    asv_run(results, NEW, change=setting(TIME, CASE, 0.064))
    asv_run(results, machine="abroad")
    document = report("--json", "--machine", "box")
    sample = json.loads(Path(__file__).with_name("report-v1.json").read_text())
    assert (document["format"], document["version"]) == (sample["format"], sample["version"])
    assert document.keys() == sample.keys()
    for name, value in sample.items():
        if isinstance(value, list):
            assert document[name][0].keys() == value[0].keys()


@pytest.mark.parametrize(
    ("benchmark", "parameters", "value", "worse"),
    [
        (TIME, CASE, 0.032 * 1.3, [True]),
        (TIME, CASE, 0.032 * 1.1, []),
        (TIME, CASE, 0.016, [False]),
        (MOVED, CASE, (32 << 20) + 4096, [True]),
        (MOVED, ("zero_copy", *CASE[1:]), 4096, [True]),
        (MOVED, ("auto", *CASE[1:]), 0, []),
        (TRIP, ("hetmem", "1MiB"), 0.004, [True]),
        (TRIP, ("numpy", "1MiB"), 0.1, []),
    ],
)
def test_changes_are_against_the_commit_before(
    report, results, benchmark, parameters, value, worse
):
    asv_run(results)
    asv_run(results, NEW, change=setting(benchmark, parameters, value))
    changes = report("--json")["changes"]
    assert [change["worse"] for change in changes] == worse
    assert all((c["value"], c["commit_before"]) == (pytest.approx(value), OLD) for c in changes)
    assert ("What got worse" in report()) == (worse == [True])


def test_the_commit_and_the_baseline_can_be_chosen(report, results):
    asv_run(results)
    for later in (NEW, "c" * 40):
        asv_run(results, later, change=setting(TIME, CASE, 0.064))
    assert report("--json")["changes"] == []
    assert [c["ratio"] for c in report("--json", "--baseline", "aa")["changes"]] == [2]
    assert [c["ratio"] for c in report("--json", "--commit", "bb")["changes"]] == [2]
    assert winner(report("--json", "--commit", "aa"), "passes_8")["lead"] == 4


def test_a_failure_is_named_and_an_older_figure_does_not_stand_in(report, results):
    asv_run(results)
    asv_run(results, NEW, change=setting(TIME, CASE, None))
    document = report("--json", "--strict", status=1)
    assert problems(document) == [("failed", f"{TIME} on cuda:0")]
    assert "passes_8 copy 16 MiB pinned" in document["problems"][0]["detail"]
    found = winner(document, "passes_8")
    assert (found["winner"], found["lead"], found["failed"]) == ("zero_copy", None, True)


def test_what_is_no_longer_measured_is_missing(report, results):
    asv_run(results)
    path = asv_run(results, NEW, change=setting(TIME, CASE, math.nan))
    document = json.loads(path.read_text())
    del document["results"][TRIP]
    path.write_text(json.dumps(document))
    found = report("--json", "--strict", status=1)
    assert problems(found) == [("missing", f"{TIME} on cuda:0"), ("missing", TRIP)]
    assert found["peers"] == []


def test_an_expected_backend_must_have_given_times(report, results):
    asv_run(results)
    report("--expect", "cuda,cuda:0")
    assert "missing: sycl" in report("--expect", "cuda,sycl", status=1)
    asv_run(results, change=lambda *_: math.nan)
    assert "missing: cuda" in report("--expect", "cuda", status=1)


@pytest.mark.parametrize("other", [{"machine": "abroad"}, {"cpu": "Another chip"}])
def test_another_machine_is_named_and_left_out(report, results, other):
    foreign = asv_run(results, change=lambda *_: 1e-9, **other)
    asv_run(results, NEW)
    document = report("--json", "--strict")
    assert problems(document) == [("foreign", str(foreign.relative_to(Path.cwd())))]
    assert {row["commit"] for row in document["results"]} == {NEW}


def test_another_card_or_version_is_not_compared(report, results):
    asv_run(results, device="Old card", change=lambda *_: 1e-9)
    asv_run(results, NEW, version="0", change=lambda *_: 1e-9)
    asv_run(results, "c" * 40)
    document = report("--json")
    assert document["changes"] == []
    assert ("outdated", TIME) in problems(document)
    assert {found["device"] for found in document["winners"]} == {"GPU"}


@pytest.mark.parametrize(
    "spoil",
    [
        lambda text: text[: len(text) // 2],
        lambda text: "[]",
        lambda text: "{}",
        lambda text: "[" * 100_000,
        lambda text: text.replace('"version": 2', '"version": 3'),
        lambda text: text.replace("0.002,", "", 1),
        lambda text: text.replace("0.002,", "-0.002,", 1),
        lambda text: text.replace("0.002,", "0,", 1),
        lambda text: text.replace("0.002,", "Infinity,", 1),
        lambda text: text.replace("0.002,", '"0.002",', 1),
        lambda text: text.replace("'1MiB'", "open('x', 'w')"),
        lambda text: text.replace('"commit_hash"', '"hash"'),
    ],
)
def test_a_damaged_file_is_named_and_left_out_whole(report, results, spoil):
    asv_run(results)
    path = asv_run(results, NEW)
    path.write_text(spoil(path.read_text()))
    document = report(results, "--json", "--strict", status=1)
    assert problems(document) == [("damaged", str(path))]
    assert {row["commit"] for row in document["results"]} == {OLD}


def test_compare_and_asv_meet_in_one_frame(report, results, tmp_path):
    asv_run(results)
    document = report(results, compare_run(tmp_path / "c.json"), "--json", "--csv", "all.csv")
    found = winner(document, "touch_once", 1 << 20)
    assert (found["accelerator"], found["winner"], found["lead"]) == ("cpu:1", "copy", 1.5)
    with open("all.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == len(document["results"]) == 16 + 16 + 10 + 4 + 3
    assert {row["environment"] for row in rows} == {"env", "hetmem compare"}
    narrowed = report(results, "c.json", "--json", "--accelerator", "cpu")
    assert {row["accelerator"] for row in narrowed["results"]} == {"cpu:1"}


def test_a_wrong_result_never_wins(report, tmp_path):
    path = compare_run(tmp_path / "c.json", status="wrong", reason="element 3 is 0", seconds=1e-9)
    document = report(path, "--json")
    assert winner(document, "touch_once", 1 << 20)["winner"] == "stream"
    assert "wrong result: element 3 is 0" in document["problems"][0]["detail"]


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(1)", " =1+1", '=a,"b"'])
def test_a_name_is_no_formula_in_the_csv(report, results, name):
    asv_run(results, device=name)
    report("--csv", "all.csv")
    with open("all.csv", newline="") as file:
        assert {row["device"] for row in csv.DictReader(file)} == {"'" + name}


def test_a_name_is_text_in_the_terminal_and_in_the_plot(report, results):
    pytest.importorskip("matplotlib")
    asv_run(results, device="[red]<script>$\\x$\x1b[2J")
    shown = r"[red]<script>$\x$\x1b[2J"
    assert shown in report("--plot", "plot.svg")
    words = "".join(ElementTree.parse("plot.svg").getroot().itertext())
    assert shown in words
    assert "copy overtakes zero_copy" in words


def test_a_page_can_be_made_when_everything_failed(report, results):
    pytest.importorskip("matplotlib")
    asv_run(results, change=lambda *_: None)
    report("--html", "page.html")
    assert "No workload was timed" in Path("page.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["nowhere"], "Run `asv run` first"),
        (["empty"], "no usable results"),
        (["--machine", "other"], "Choose from: box"),
        (["--commit", "f"], "aaaaaaaa"),
        (["--baseline", "f"], "aaaaaaaa"),
        (["--accelerator", "sycl"], "cuda:0"),
        (["--csv", "no/such.csv"], "cannot be written"),
        (["--csv", ".asv/results/box/aaaaaaaa-env.json"], "is an input"),
        (["--plot", "plot.txt"], ".png"),
        (["--markdown", "no/such.md"], "cannot be written"),
    ],
)
def test_a_bad_request_says_the_way_out(report, results, arguments, words):
    asv_run(results)
    Path("empty").mkdir()
    assert words in report(*arguments, status=2)


@pytest.mark.parametrize(("value", "status"), [(0.064, 1), (None, 1), (0.035, 0), (0.016, 0)])
def test_a_figure_that_got_worse_or_broke_is_a_regression(report, results, value, status):
    asv_run(results)
    report("--fail-on-regression")
    asv_run(results, NEW, change=setting(TIME, CASE, value))
    report()
    report("--fail-on-regression", status=status)


def test_a_run_that_was_narrowed_passes_strict(report, results):
    asv_run(results)
    path = asv_run(results, NEW, change=lambda _, found, v: v if found[0] == "copy" else math.nan)
    document = json.loads(path.read_text())
    del document["results"][TRIP]
    path.write_text(json.dumps(document))
    assert ("missing", TRIP) in problems(report("--json", "--strict"))


def test_commits_are_git_revisions_and_the_markdown_names_them_as_text(report, results, tmp_path):
    subject = "Use -O0 | <img src=x> [a](http://b) @you #1 *now* x[1:100:2]"
    old, new = commit(tmp_path, "Start"), commit(tmp_path, subject)
    # The newer is measured first, as asv does it, and both have one date.
    asv_run(results, new, change=setting(TIME, CASE, 0.064), date=0, measured=1000)
    asv_run(results, old, date=0, measured=9000)
    assert report("--json")["commit"] == new
    assert report("--json", "--commit", "HEAD~1", "--baseline", new.upper()[:7])["commit"] == old
    report("--commit", "HEAD", "--baseline", ":/Start", "--markdown", "pr.md")
    page = MarkdownIt("commonmark").enable("table").render(Path("pr.md").read_text("utf-8"))
    root = ElementTree.fromstring(f"<p>{page}</p>".replace("\u200b", ""))
    assert root.find("h3").text == f'Benchmarks of {new[:8]} "{subject}" against {old[:8]} "Start"'
    row = [cell.text for cell in root.iter("td")]
    assert (row[1], row[-1]) == ("cuda:0 passes_8 copy 16 MiB pinned", "2.00x")
    assert not any(markup in page for markup in ("@you", "http://", ":100:"))
    commit(tmp_path, "Not measured")
    assert "which has no results" in report("--commit", "HEAD", status=2)


def test_a_repository_s_other_benchmarks_are_read_beside_hetmem_s(report, results):
    for name, seconds in (OLD, 1.0), (NEW, 2.0):
        path = asv_run(results, name)
        document = json.loads(path.read_text())
        params = [["1000", "<function f>"]]
        document["results"]["mine.track_it"] = [[seconds, -1], params, "1", document["date"]]
        path.write_text(json.dumps(document))
    index = json.loads((results / "benchmarks.json").read_text())
    index["mine.track_it"] = {"param_names": ["size"], "unit": "seconds", "version": "1"}
    (results / "benchmarks.json").write_text(json.dumps(index))
    (change,) = report("--json", "--strict")["changes"]
    assert (change["benchmark"], change["variant"], change["ratio"]) == ("mine.track_it", "1000", 2)
