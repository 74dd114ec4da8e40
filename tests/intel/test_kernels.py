"""What is built for each GPU, by the driver's own compiler."""

import ctypes
import re
from itertools import chain

import numpy as np
import pytest

import hetmem as hm
from hetmem._bench import arrays
from hetmem._bench.case import Arena, Case
from hetmem._bench.workloads import WORKLOADS
from tests.intel.simulator import GPU, wrapper
from tests.intel.work import accumulate, affine, traced
from tests.test_examples import EXAMPLES, SMALLER


def mainly_on(route):
    """The routes share the driver's compiler, so on the others the test is `long`."""
    routes = [
        pytest.param(each, marks=[pytest.mark.long] * (each != route))
        for each in ("sycl", "opencl", "sycl-opencl")
    ]
    return pytest.mark.parametrize("acc", routes, indirect=True)


@pytest.fixture
def submitted(monkeypatch):
    """The names of the kernels that reach a driver's queue."""
    from hetmem_opencl._stream import OpenCLStream
    from hetmem_sycl._stream import SyclStream

    names = set()

    def spy(launch):
        def record(self, bound):
            launch(self, bound)
            name = getattr(bound[0], "name", None) or bound[0]._name
            names.add(name.removeprefix("k_").removesuffix("_kernel"))

        return record

    for stream in (OpenCLStream, SyclStream):
        monkeypatch.setattr(stream, "launch", spy(stream.launch))
    return names


class _MetAtOnce:
    """A tolerance that any finite error meets, since an error that no kernel wrote is noise."""

    def __lt__(self, error):
        return error is np.inf

    __array_ufunc__ = None


def fresh(acc):
    """Its streams are made after `submitted` has begun to watch."""
    return hm.Accelerator(acc.backend, 7, acc._engine.device)


@mainly_on("sycl")
def test_every_example_is_compiled_and_submitted(acc, submitted, monkeypatch):
    for check in ("assert_array_equal", "assert_allclose"):
        monkeypatch.setattr(np.testing, check, lambda *arrays, **tolerances: None)
    acc = fresh(acc)
    for path in EXAMPLES:
        text, names = path.read_text(), {"__name__": path.stem}
        exec(compile(text, path, "exec", optimize=1), names)  # without its checks of results
        names["TOLERANCE"] = _MetAtOnce()
        submitted.clear()
        names["main"](acc, **SMALLER.get(path.stem, {}))
        defined = re.findall(r"@hm.(?:kernel|vectorize)\ndef (\w+)", text)
        assert submitted >= (set(defined) or {None}), path.name


@mainly_on("opencl")
def test_every_workload_is_compiled_and_submitted(acc, submitted):
    acc = fresh(acc)
    for workload in WORKLOADS.values():
        problem = workload.pose(arrays.seeded(1 << 16))
        with Case(Arena(acc), problem) as case:
            case.run("copy")
        outputs = [problem.expected] * (1 + problem.iterates)
        launches = problem.launches(*chain(problem.inputs, outputs))
        assert submitted >= {launch[1].__name__ for launch in launches}, workload.name


@pytest.mark.gpus("xe", "arc")
def test_a_gpu_without_doubles_refuses_them_by_name(acc):
    with pytest.raises(hm.UnsupportedError, match="float32"):
        traced(acc, affine, np.ones(4), np.ones(4))


def test_correct_rounding_is_asked_for_only_where_a_driver_offers_it(level_zero):
    traced(level_zero, affine, np.ones(3, "u2"), np.ones(3, "u2"))
    flags = wrapper(ctypes.c_char * 1024, "build_flags").value
    assert (b"correctly-rounded" in flags) == (GPU != "xe")


@pytest.mark.gpus("xe")
def test_level_zero_alone_is_not_taken_to_round_correctly(tmp_path):
    from tests.intel.simulator import run

    script = """
        import ctypes
        from tests.intel.simulator import wrapper
        acc = hm.accelerator("sycl")
        x = hm.empty(64, "f4", acc)
        traced(acc, affine, x, x, placement="zero_copy")
        print(wrapper(ctypes.c_char * 1024, "build_flags").value.decode())
    """
    assert "correctly-rounded" not in run(script, OCL_ICD_VENDORS=str(tmp_path))


@pytest.mark.parametrize("dtype", ["f4", "f8"] if GPU == "max" else ["f4"])
def test_float_sums_use_the_atomic_that_the_driver_offers(level_zero, dtype, monkeypatch):
    import hetmem_sycl._program as program

    modules, build = [], program.create_program_from_spirv

    def spy(queue, module, options):
        modules.append(module)
        return build(queue, module, options)

    monkeypatch.setattr(program, "create_program_from_spirv", spy)
    traced(level_zero, accumulate, np.ones(9, dtype), np.ones(9, dtype), placement="copy")
    (module,) = modules
    assert (b"SPV_EXT_shader_atomic_float_add" in module) == (GPU != "xe")


@pytest.mark.parametrize("acc", ["opencl"], indirect=True)
def test_a_texture_is_submitted_where_the_gpu_has_them(acc):
    from tests.kernel.test_textures import sample

    points, out = np.zeros((4, 2), "f4"), np.zeros(4, "f4")
    for columns in (5, 256):
        image = hm.Image(np.ones((4, columns), "u1"), exact=False)
        acc.queue.parallel_for(4, sample, image, points, out, placement="copy")
    assert ("Textures:" in sample.explain(4, image, points, out, on=acc)) == (GPU != "max")
