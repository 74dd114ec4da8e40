"""Every example and workload builds with Intel's GPU compiler, which needs no GPU.

They run on a CPU driver that poses as a GPU without doubles, to record what such a GPU is sent.
"""

import re
import shutil
import subprocess
from dataclasses import replace

import pytest

import hetmem as hm
from hetmem._bench import arrays
from hetmem._bench.case import Arena, Case
from hetmem._bench.workloads import WORKLOADS
from hetmem.backend import OPENCL_C
from tests.test_examples import EXAMPLES, run_example

pytestmark = pytest.mark.skipif(not shutil.which("ocloc"), reason="needs Intel's ocloc")


class Recorder:
    def __init__(self, device):
        self._device = device
        self.info = replace(device.info, name="recorder", type="integrated_gpu", doubles=False)
        self.texts = []

    def compile(self, source, binary):
        self.texts.append(source.text)
        return self._device.compile(source, binary)

    def __getattr__(self, name):
        return getattr(self._device, name)


@pytest.fixture(scope="module")
def texts():
    hosts = [acc for acc in hm.accelerators() if acc._engine.info.dialect == OPENCL_C]
    if not hosts:
        pytest.skip("needs an accelerator that takes OpenCL C")
    recorder = Recorder(hosts[0]._engine.device)
    acc = hm.Accelerator("recorder", 0, recorder)
    for path in EXAMPLES:
        run_example(path, acc)
    for workload in WORKLOADS.values():
        with Case(Arena(acc), workload.pose(arrays.seeded(1 << 16))) as case:
            case.poison()
            case.run("copy")
            assert case.check() is None, workload.name
    return recorder.texts


def ocloc(text, device, folder):
    (folder / "kernels.cl").write_text(text)
    command = ["ocloc", "compile", "-file", "kernels.cl", "-device", device]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_every_kernel_of_the_examples_and_workloads_was_recorded(texts):
    source = "".join(path.read_text() for path in EXAMPLES)
    names = set(re.findall(r"@hm.kernel\ndef (\w+)", source))
    for workload in WORKLOADS.values():
        problem = workload.pose(arrays.seeded(1 << 16))
        outputs = [problem.expected] * (1 + problem.iterates)
        names |= {launch[1].__name__ for launch in problem.launches(*problem.inputs, *outputs)}
    assert len(names) > 20
    assert names <= set(re.findall(r"\bk_(\w+)_kernel\(", "".join(texts)))


@pytest.mark.parametrize("device", ["tgllp", "dg2", "pvc"])  # Iris Xe, Arc, Data Center Max
def test_ocloc_builds_them_all(texts, device, tmp_path):
    # The compiler is slow to start, so they go in one file, each with its own names.
    batch = "\n".join(re.sub(r"\b(hm|k)_", rf"\g<1>{n}_", text) for n, text in enumerate(texts))
    ended = ocloc(batch, device, tmp_path)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    (binary,) = (path.read_bytes() for path in tmp_path.glob("*.bin"))
    assert all(name.encode() in binary for name in re.findall(r"\bk\d+_\w+_kernel", batch))


def test_ocloc_would_refuse_a_double(tmp_path):
    ended = ocloc("__kernel void k(__global double *x) { x[0] *= x[1]; }", "tgllp", tmp_path)
    assert ended.returncode != 0
    assert "double" in ended.stdout + ended.stderr
