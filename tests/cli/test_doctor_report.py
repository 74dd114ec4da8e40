"""`hetmem doctor --report`: what the file holds, and what it must not."""

import json
import subprocess
from pathlib import Path

import pytest

from hetmem._cli import _checkup, _redaction, main

SAMPLE = json.loads(Path(__file__).with_name("doctor-report-v1.json").read_text(encoding="utf-8"))


def fields(value, at=""):
    """The names of a document's fields, at every depth."""
    if isinstance(value, list):
        return {at}.union(*(fields(item, at) for item in value))
    if isinstance(value, dict) and at != "/packages":
        return {at}.union(*(fields(item, f"{at}/{key}") for key, item in value.items()))
    return {at}


def test_the_report_has_the_fields_of_version_1_and_no_path(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HETMEM_DISABLE", "sycl,opencl,cuda,multicore")
    monkeypatch.setenv("HETMEM_CACHE_DIR", str(tmp_path / "Jane Doe"))
    monkeypatch.setitem(_checkup._CHECKS, "conform", ["conform", "--rule=copy.offset"])
    compare = ["compare", "--size=4KiB", "--workload=gather", "--accelerator"]
    monkeypatch.setitem(_checkup._CHECKS, "compare", compare)
    run = _checkup._run

    def run_with_one_device(*arguments):
        result = run(*arguments)
        if arguments == ("devices",):
            del result["accelerators"][0]
        return result

    monkeypatch.setattr(_checkup, "_run", run_with_one_device)
    assert main(["doctor", "--report", str(tmp_path / "report.json")]) == 0
    assert "cpu:1 conform: 1 passed" in capsys.readouterr().out
    text = (tmp_path / "report.json").read_text(encoding="utf-8")
    report = json.loads(text)
    assert (report["format"], report["version"]) == (SAMPLE["format"], SAMPLE["version"])
    assert fields(SAMPLE) <= fields(report)
    assert report["complete"] and report["passed"] and "numpy" in report["packages"]
    assert [(check["accelerator"], check["command"]) for check in report["checks"]] == [
        ("cpu:1", command) for command in ("conform", "compare")
    ]
    assert report["doctor"]["host"]["cache_folder"] == "<path>"
    assert "Doe" not in text and '"machine"' not in text


@pytest.mark.parametrize("fate", ["crash", "hang", "interrupt"])
def test_what_was_found_outlives_a_driver(tmp_path, monkeypatch, fate):
    def run(command, timeout, **options):
        name, errors = command[4], b'Fatal error\n  File "/home/jane/x.py", line 3'
        if name in ("doctor", "devices"):
            printed = f"a driver's {{noise}}\n{json.dumps(SAMPLE[name])}\nand more"
            printed = printed.replace('"exit_status": 0, ', "").replace('{"format', '{\n"format')
            return subprocess.CompletedProcess(command, 0, printed.encode(), b"")
        if fate == "crash":
            return subprocess.CompletedProcess(command, -11, b"", errors)
        if fate == "hang":
            raise subprocess.TimeoutExpired(command, timeout, stderr=errors)
        raise KeyboardInterrupt

    monkeypatch.setattr(subprocess, "run", run)
    status = main(["doctor", "--report", str(tmp_path / "report.json")])
    report = json.loads((tmp_path / "report.json").read_text(encoding="utf-8"))
    assert (report["devices"], report["passed"]) == (SAMPLE["devices"], False)
    if fate == "interrupt":
        assert (status, report["complete"], report["checks"]) == (130, False, [])
    else:
        result = report["checks"][-1]["result"]
        assert (status, result["exit_status"]) == (1, -11 if fate == "crash" else None)
        assert result["error"].endswith('Fatal error\n  File "<path>", line 3')


@pytest.mark.parametrize("name", [".", "missing/report.json"])
def test_a_file_that_cannot_be_written_is_refused_before_any_check(
    tmp_path, monkeypatch, capsys, name
):
    monkeypatch.setattr(_checkup, "_run", pytest.fail)
    assert main(["doctor", "--report", str(tmp_path / name)]) == 2
    assert "cannot be written" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("points to /opt/x/lib.so, which", "points to <path>, which"),
        ("set OCL_ICD_FILENAMES=/a/b.so:/c/d.so.", "set OCL_ICD_FILENAMES=<path>."),
        ("(/mnt/Ann B Smith/x.so: no such file)", "(<path>: no such file)"),
        (r"in C:\Users\Ann Smith\x.dll today", "in <path> today"),
        (r"'D:\\Ann Smith' is full", "'<path>' is full"),
        (r"\\server\ann\x or ~ann/x", "<path>"),
        ("see ./ann/x and then file:///home/ann", "see <path>"),
        ("-I/home/ann/include", "-I<path>"),
        ("/home/o'neil/x.so fails", "<path> fails"),
        ("jane@lab-7 and jane_env", "<name>@<name> and <name>_env"),
        *[(kept, kept) for kept in ("12 GB/s, a / b, (a)/b", "janet's cpu:0", "/* C */ // x")],
    ],
)
def test_paths_and_names_are_taken_out_and_the_rest_is_kept(monkeypatch, text, expected):
    monkeypatch.setattr(_redaction.getpass, "getuser", lambda: "jane")
    monkeypatch.setattr(_redaction.platform, "node", lambda: "lab-7.example.org")
    document = {"notes": [text], "id": "jane:0", "count": 1}
    assert _redaction.redacted(document) == document | {"notes": [expected]}
