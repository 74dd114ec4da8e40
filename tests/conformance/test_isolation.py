"""A broken plugin is left out, the others work, and `doctor` says why."""

import json
import textwrap

import pytest

from tests.conformance.programs import hetmem, install, python

GOOD = """
    from hetmem.backend import Backend, hookimpl
    from hetmem_cpu._device import ReferenceDevice

    def discover():
        return [ReferenceDevice(shares=True)]

    @hookimpl
    def hetmem_backend():
        return Backend(interface=1, discover=discover)
"""
DISCOVERY = "return [ReferenceDevice(shares=True)]"

# Each plugin's source, and what its problem must mention.
BROKEN = {
    "unimportable": ("import a_missing_driver", "a_missing_driver"),
    "garbled": ("def (", "SyntaxError"),
    "exiting": ("raise SystemExit('no licence server')", "no licence server"),
    "raising": (GOOD.replace(DISCOVERY, "raise OSError('the bus is down')"), "the bus is down"),
    "newer": (GOOD.replace("interface=1", "interface=99"), "99"),
    "misspelt": (GOOD.replace("def hetmem_backend", "def hetmem_bakend"), "hetmem_bakend"),
    "hookless": ("", "hetmem_backend"),
    "confused": (GOOD.replace("Backend(interface=1, discover=discover)", "42"), "Backend"),
    "deviceless": (GOOD.replace(DISCOVERY, "return [42]"), "failed to list its devices"),
    "disabled": ("open(__file__ + '.imported', 'w').close()", "HETMEM_DISABLE"),
}

PROGRAM = """
import json, numpy as np, hetmem as hm
from hetmem.testing._kernels import affine

results, errors = {}, {}
for acc in hm.accelerators():
    acc.queue.parallel_for(4, affine, np.ones(4, "f4"), y := np.zeros(4, "f4"), placement="copy")
    results[acc.id] = y.tolist()
for name in %r:
    try:
        hm.accelerator(name)
    except hm.AcceleratorNotFoundError as error:
        errors[name] = str(error)
print(json.dumps([results, errors]))
"""


@pytest.fixture(scope="module")
def setting(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugins")
    sources = {name: source for name, (source, _) in BROKEN.items()} | {"good": GOOD}
    for name, source in sources.items():
        (folder / f"plugin_{name}.py").write_text(textwrap.dedent(source))
        install(folder, f"package_{name}", {name: f"plugin_{name}"})
    # It comes earlier on the path than hetmem, and still must not take the reference's name.
    (folder / "plugin_impostor.py").write_text(textwrap.dedent(GOOD))
    install(folder, "impostor", {"cpu": "plugin_impostor"})
    return {"path": [folder], "HETMEM_DISABLE": "cuda,multicore,opencl,sycl,disabled"}


@pytest.fixture(scope="module")
def program(setting):
    ended = python("-c", PROGRAM % list(BROKEN), **setting)
    assert (ended.returncode, ended.stderr) == (0, "")
    return json.loads(ended.stdout)


@pytest.fixture(scope="module")
def doctor(setting):
    ended = hetmem("doctor", COLUMNS="1000", **setting)
    assert "Traceback" not in ended.stderr
    return ended.stdout


def test_the_other_backends_work(program):
    assert program[0] == {name: [3, 3, 3, 3] for name in ("good:0", "cpu:0", "cpu:1")}


@pytest.mark.parametrize("name", BROKEN)
def test_selecting_a_broken_backend_says_why(program, name):
    assert BROKEN[name][1] in program[1][name]


@pytest.mark.parametrize("name", BROKEN)
def test_doctor_says_why(doctor, name):
    assert BROKEN[name][1] in doctor[doctor.index(name) :][:600]


def test_doctor_names_the_package_that_repeats_a_name(doctor):
    assert "impostor" in doctor


def test_a_disabled_plugin_is_never_imported(setting, program, doctor):
    marker = setting["path"][0] / "plugin_disabled.py.imported"
    assert not marker.exists()
    hetmem("devices", path=setting["path"], HETMEM_DISABLE="cuda,multicore,opencl,sycl")
    assert marker.exists()
