"""What each GPU is taken to be, with all of Intel's software installed and with parts missing."""

import json

import pytest

from tests.intel.simulator import GPU, run

GIB = 1 << 30


def test_the_type_and_the_limits_are_the_drivers(acc):
    assert acc.type == ("integrated_gpu" if GPU == "xe" else "discrete_gpu")
    assert acc._engine.info.doubles == (GPU == "max")
    assert (acc.limits.max_allocation > 4 * GIB) == (GPU == "max")
    assert acc.limits.max_allocation > 3 * GIB
    assert acc.limits.group_size == (1024 if GPU == "max" else 512)
    assert acc.limits.local_memory == (128 if GPU == "max" else 64) << 10


def test_the_gpu_through_sycl_is_the_default(level_zero):
    import hetmem as hm

    assert hm.accelerator() is level_zero
    assert [acc.id for acc in hm.accelerators()[:2]] == ["sycl:0", "opencl:0"]


@pytest.mark.gpus("xe", "arc")
def test_level_zero_alone_tells_the_type(tmp_path):
    script = """
        import dpctl
        acc = hm.accelerator("sycl")
        assert not dpctl.get_devices("opencl", "gpu")
        print(acc.type)
    """
    kind = "integrated_gpu" if GPU == "xe" else "discrete_gpu"
    assert run(script, OCL_ICD_VENDORS=str(tmp_path)).split() == [kind]


@pytest.mark.gpus("arc")
def test_without_ocloc_kernels_take_dpnps_default_arrays(tmp_path):
    script = """
        acc = hm.accelerator("sycl")
        import dpnp
        x = dpnp.empty(64, dtype="f4")
        print(x.sycl_device.backend.name, *placed(acc, affine, x, dpnp.empty_like(x)))
        broken = hm.NativeKernel("k", {"opencl-c": "__kernel void k() { oops; }"}, ())
        try:
            acc.queue.parallel_for(1, broken).wait()
        except hm.KernelError as error:
            print(error)
    """
    said = run(script, PATH=str(tmp_path), HETMEM_CACHE_DIR=str(tmp_path))
    assert said.startswith("level_zero zero_copy zero_copy")
    assert "undeclared identifier 'oops'" in said


@pytest.mark.gpus("xe")
@pytest.mark.parametrize("stage", ["ignoring", "caching"])
def test_devices_and_doctor_say_when_ordinary_arrays_are_copied(stage):
    """The driver ignores the pages that it is given, or keeps them after they are freed."""
    script = """
        import hetmem_opencl._memory
        from hetmem._api.discovery import find
        from hetmem._cli import main
        hetmem_opencl._memory.is_in_place = lambda address, repeat: True
        print(*find("sycl").notes)
        main(["devices"])
        main(["devices", "--json"])
    """
    text, brace, rest = run(script, STAGE=stage, COLUMNS="200").partition("{")
    assert "copies ordinary arrays, since" in text.splitlines()[0]
    assert "sycl:0 native native native hm.empty" in " ".join(text.split())
    assert "For zero-copy, use opencl:0, or make them with hm.empty()." in text
    first = json.loads(brace + rest)["accelerators"][0]
    assert first["supports_cpu_shared_memory"] and not first["ordinary_arrays_in_place"]


@pytest.mark.gpus("arc")
def test_reading_shared_memory_is_not_reported_as_a_crash():
    script = """
        import os
        os.environ.pop("CL_DISABLE_STACK_TRACE", None)
        os.dup2(1, 2)
        acc = hm.accelerator("sycl")
        x = acc.allocate(1 << 18, "f4", "shared")
        acc.queue.parallel_for(len(x), affine, x, x)
        print(np.asarray(x[:1]).copy().shape)
    """
    assert run(script) == "(1,)\n"


@pytest.mark.gpus("arc")
@pytest.mark.parametrize("how", [1, 2, 3], ids=["every call", "only waits", "only long waits"])
def test_a_lost_device_is_an_error_and_the_program_ends(how):
    script = f"""
        import ctypes, pytest
        from tests.intel.simulator import wrapper
        acc = hm.accelerator("sycl")
        x, y = hm.empty(64, "f4", acc), hm.empty(64, "f4", acc)
        acc.queue.parallel_for(64, affine, x, y, placement="zero_copy")
        wrapper(ctypes.c_int, "lost").value = {how}
        with pytest.raises(hm.DeviceError) as caught:
            acc.queue.parallel_for(64, affine, x, y, placement="zero_copy")
        print(caught.value)
    """
    assert "the device is lost" in run(script)
