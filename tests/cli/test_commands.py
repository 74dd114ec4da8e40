"""`devices`, `doctor` and `calibrate`, and how every command ends."""

import json
import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from hetmem_cpu import hetmem_backend

import hetmem as hm
from hetmem._api.discovery import Finding
from hetmem._cli import calibrate, doctor, main

COMMAND = [sys.executable, "-m", "hetmem"]
NAME = "[red]:smile:[/x]\x1b[2J"
NAME_AS_TEXT = r"[red]:smile:[/x]\x1b[2J"


@pytest.fixture
def device():
    device = hetmem_backend().discover()[0]
    device.info = replace(device.info, name=NAME)
    return device


def test_no_command_prints_the_commands(capsys):
    assert main([]) == 0
    out = capsys.readouterr().out
    assert all(name in out for name in ("devices", "compare", "doctor", "report", "conform"))


def test_devices_gives_people_and_programs_every_accelerator(capsys):
    assert main(["devices", "--json"]) == 0
    listed = json.loads(capsys.readouterr().out)["accelerators"]
    assert [(a["id"], a["limits"]["memory"]) for a in listed] == [
        (acc.id, acc.limits.memory) for acc in hm.accelerators()
    ]
    assert listed[-1]["kinds"] == {"device": "native", "host": "mirrored", "shared": "migrated"}
    assert main(["devices"]) == 0
    out = capsys.readouterr().out
    assert all(out.count(a["id"]) == 3 for a in listed)


@pytest.mark.parametrize(
    "arguments", [["devices"], ["doctor"], ["compare", "--workload", "gather", "--size", "4KiB"]]
)
def test_a_device_s_name_stays_text(capsys, monkeypatch, device, arguments):
    acc = hm.Accelerator("odd", 0, device)
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setattr(hm, "accelerators", lambda: [acc])
    monkeypatch.setattr(doctor, "survey", lambda: [Finding("odd", (acc,), None, ())])
    assert main(arguments) == 0
    assert NAME_AS_TEXT in capsys.readouterr().out


def test_doctor_tells_a_missing_backend_from_a_broken_device(capsys, monkeypatch, device):
    def refuse(source, binary):
        raise hm.KernelError("no linker")

    device.compile = refuse
    findings = [
        Finding("absent", (), "Install [its] driver.", ()),
        Finding("broken", (hm.Accelerator("broken", 0, device),), None, ("Some advice.",)),
    ]
    monkeypatch.setattr(doctor, "survey", lambda: findings)
    assert main(["doctor"]) == 1
    out = capsys.readouterr().out
    for text in (
        "absent: not available",
        "[its] driver",
        "0 is broken",
        "no linker",
        "Some advice",
    ):
        assert text in out


def test_doctor_names_a_disabled_backend_and_an_unwritable_cache(tmp_path):
    (tmp_path / "file").touch()
    settings = {"HETMEM_DISABLE": "sycl,opencl,cuda", "HETMEM_CACHE_DIR": str(tmp_path / "file/x")}
    out = subprocess.check_output([*COMMAND, "doctor", "--json"], env=os.environ | settings)
    document = json.loads(out)
    backends = {backend["name"]: backend for backend in document["backends"]}
    assert "HETMEM_DISABLE" in backends["sycl"]["problem"]
    assert [acc["problem"] for acc in backends["cpu"]["accelerators"]] == [None, None]
    assert any("HETMEM_CACHE_DIR" in note for note in document["host"]["notes"])


@pytest.mark.parametrize("writable", [True, False])
def test_calibrate_says_whether_it_stored_the_profile(
    capsys, monkeypatch, tmp_path, device, writable
):
    (tmp_path / "file").touch()
    measure = calibrate.calibrate
    monkeypatch.setattr(
        calibrate,
        "calibrate",
        lambda engine, thorough, progress: measure(engine, thorough=False, progress=progress),
    )
    monkeypatch.setenv("HETMEM_CACHE_DIR", str(tmp_path / ("cache" if writable else "file/cache")))
    monkeypatch.setattr(hm, "accelerators", lambda: [hm.Accelerator("odd", 0, device)])
    assert main(["calibrate", "--json"]) == (0 if writable else 1)
    [entry] = json.loads(capsys.readouterr().out)["accelerators"]
    assert entry["profile"]
    assert Path(entry["path"]).exists() == (entry["problem"] is None) == writable


@pytest.mark.parametrize("arguments", [["devices"], ["devices", "--json"]])
def test_a_closed_pipe_is_quiet(arguments):
    reader, writer = os.pipe()
    os.close(reader)
    settings = os.environ | {"HETMEM_DISABLE": "sycl,opencl,cuda"}
    done = subprocess.run(COMMAND + arguments, stdout=writer, stderr=subprocess.PIPE, env=settings)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def test_ctrl_c_within_an_exec_gives_the_same_status(tmp_path):
    (tmp_path / "interrupted.py").write_text(
        "from hetmem._cli import devices, main\n"
        "devices.run = lambda args: exec('raise KeyboardInterrupt')\n"
        "raise SystemExit(main(['devices']))\n"
    )
    done = subprocess.run([sys.executable, "-m", "interrupted"], cwd=tmp_path, capture_output=True)
    assert (done.returncode, done.stderr) == (130, b"")


@pytest.mark.skipif(os.name == "nt", reason="Windows cannot send SIGINT to one process")
def test_ctrl_c_is_quiet():
    arguments = ["compare", "--accelerator", "cpu:0", "--workload", "all"]
    with subprocess.Popen(
        COMMAND + arguments,
        stderr=subprocess.PIPE,
        text=True,
        # A shell starts background jobs with SIGINT ignored, and children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert process.stderr.readline().startswith("[1/")
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
        assert all(line.startswith("[") for line in process.stderr)


def test_commands_take_lists_as_people_type_them(capsys):
    options = ["--workload", " Gather", "--data", "PAGEABLE", "--size", "4KiB", "--json"]
    assert main(["compare", "--accelerator", "CPU:1, cpu", "--accelerator=cpu:1", *options]) == 0
    listed = json.loads(capsys.readouterr().out)["accelerators"]
    assert [acc["id"] for acc in listed] == ["cpu:1", "cpu:0"]
    assert main(["conform", " cpu:1,CPU", "--rule", "Copy.Offset", "--json"]) == 0
    listed = json.loads(capsys.readouterr().out)["accelerators"]
    assert [acc["id"] for acc in listed] == ["cpu:1", "cpu:0"]


@pytest.mark.parametrize("command", [["compare", "--accelerator"], ["conform"]])
def test_an_empty_list_is_not_taken_for_all(capsys, command):
    with pytest.raises(SystemExit, match="2"):
        main([*command, " ,"])
    assert "names no accelerator" in capsys.readouterr().err
