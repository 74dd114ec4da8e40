"""The emitted source builds with NVIDIA's and Intel's GPU compilers, which need no GPU."""

import re
import shutil
import subprocess

import pytest

from hetmem.backend import CUDA_C, OPENCL_C
from tests.kernel import features
from tests.kernel.launches import Launch, Shaped, gpu
from tests.kernel.random_programs import define


def test_nvrtc_builds_every_feature():
    pytest.importorskip("cuda.bindings.nvrtc")
    from hetmem_cuda._compiler import build

    for name, launch, options in features.launches(doubles=True):
        image = build(launch.code(gpu(CUDA_C), **options).source, "sm_90").image
        assert image.startswith(b"\x7fELF"), name
        assert (b"hm_constant_1" in image) == (name in ("memories", "folded"))


def test_nvrtc_takes_no_load_of_an_output_to_be_constant():
    pytest.importorskip("cuda.bindings.nvrtc")
    from hetmem_cuda._compiler import build

    function = define(
        "def generated(i, x, k, y):\n"
        "    for u in range(k[i]):\n"
        "        y[i, 0] = k[0] if x[u % 4] > 0 else y[i, 0]\n"
        "        y[i, 1] += u * y[i, 1]\n"
    )
    launch = Launch(function, (8,), Shaped((8,)), Shaped((8,), "i8"), Shaped((8, 2), "i8"))
    ptx = build(launch.code(gpu(CUDA_C)).source, "compute_90").image.decode()
    chosen = set(re.findall(r"selp\.b64\s+(%rd\d+)", ptx))
    assert not chosen & set(re.findall(r"ld\.global\.nc.*\[(%rd\d+)", ptx))


def test_a_device_without_doubles_is_sent_none():
    for name, launch, options in features.launches(doubles=False):
        assert "double" not in launch.code(gpu(OPENCL_C), **options).source.text, name


@pytest.mark.skipif(not shutil.which("ocloc"), reason="needs Intel's ocloc")
@pytest.mark.parametrize("device", ["tgllp", pytest.param("dg2", marks=pytest.mark.long), "pvc"])
def test_ocloc_builds_every_feature_without_doubles(device, tmp_path):
    textured = [("texture", features.sampling(False), {"textures": frozenset({1})})]
    for name, launch, options in [*features.launches(False), *textured * (device != "pvc")]:
        (tmp_path / "kernel.cl").write_text(launch.code(gpu(OPENCL_C), **options).source.text)
        command = ["ocloc", "compile", "-file", "kernel.cl", "-device", device]
        command += ["-options", "-cl-std=CL1.2 -Werror -Dhm_intel_sub_groups"]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, f"{name}: {result.stdout}{result.stderr}"
