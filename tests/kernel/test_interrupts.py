"""An exception from a signal handler leaves the compiler as itself, and does no lasting harm."""

import gc
import itertools
import sys
import threading

import numpy as np
import pytest

import hetmem as hm
from hetmem._kernel.programs import Programs
from hetmem.backend import CUDA_C, Source
from tests.kernel.launches import Launch, Shaped, gpu
from tests.kernel.tracing import Traced

SOURCE = Source(name="k", language="cuda-c", parameters=(), text="")
GAIN = 3


def interrupted(run, point, error):
    """Whether `run` got to this call or return from C, where a handler then raised `error`."""
    points = itertools.count()

    def handler(frame, event, _):
        # Like a real handler, this is given the frame that called it. Python itself discards
        # what is raised in a finaliser, or in a generator that is being closed.
        resumed = frame.f_code.co_flags & 0x20 or frame.f_code.co_name == "remove"
        if event in ("call", "c_return") and not resumed and next(points) == point:
            raised.append(error)
            raise error

    raised = []
    gc.disable()  # It would run other tests' finalisers, and Hypothesis's callback.
    try:
        sys.setprofile(handler)
        try:
            run()
        finally:
            sys.setprofile(None)
            gc.enable()
    except type(error) as caught:
        assert caught is error
        return True
    assert not raised, f"swallowed at point {point}"
    return False


class Built:
    binary = b"code"


class Compiler:
    info = gpu(CUDA_C)

    def compile(self, source, binary):
        return Built()


@pytest.mark.parametrize("kind", [KeyboardInterrupt, TimeoutError])
def test_the_program_cache_survives_an_interrupt_anywhere(kind, tmp_path, monkeypatch):
    for point in itertools.count():
        monkeypatch.setenv("HETMEM_CACHE_DIR", str(tmp_path / str(point)))
        programs, found = Programs("test", Compiler()), []
        if not interrupted(lambda programs=programs: programs.get(SOURCE), point, kind()):
            break
        thread = threading.Thread(
            target=lambda p=programs, found=found: found.append(p.get(SOURCE)), daemon=True
        )
        thread.start()
        thread.join(30)
        assert found == [programs.get(SOURCE)]
    assert point > 20 and not list(tmp_path.rglob("*.tmp"))


def test_a_failed_build_is_typed_and_is_tried_again():
    compiler = Compiler()
    programs, compiler.compile = Programs("test", compiler), lambda *_: 1 / 0
    with pytest.raises(hm.DeviceError, match="ZeroDivisionError"):
        programs.get(SOURCE)
    del compiler.compile
    assert programs.get(SOURCE) is programs.get(SOURCE)


def scaled(i, y, n):
    y[i] = np.float32(GAIN * 2) * abs(y[i]) + n


@pytest.mark.parametrize("kind", [TimeoutError, ValueError])
def test_compiling_a_kernel_survives_an_interrupt(kind):
    def build(kernels):
        kernels[:] = kernels or [hm.kernel(scaled)]
        launch = Launch(kernels[0], (8,), Shaped((8,)), 5)
        Traced(launch).analysis(launch)
        return Traced(launch, gpu(CUDA_C)).binding(launch, 0, 8)[0].source.text

    expected, state = build([]), np.geterr()
    for point in itertools.count(0, 97):
        kernels = []
        if not interrupted(lambda kernels=kernels: build(kernels), point, kind()):
            break
        assert build(kernels) == expected and np.geterr() == state
    assert point > 1000
