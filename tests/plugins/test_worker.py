"""The worker-thread stream, and the reference devices that are built on it."""

import gc
import threading
import weakref

import numpy as np
import pytest

from hetmem.backend import DeviceError, Source, Span
from tests.plugins.drivers import devices, run


@pytest.fixture
def stream():
    return devices("cpu")[0].create_stream()


def test_a_command_runs_while_the_caller_goes_on(stream):
    gate = threading.Event()
    stream.submit(gate.wait)
    fence = stream.fence()
    assert not fence.done()
    gate.set()
    fence.wait()


def test_the_thread_starts_with_the_first_command_and_ends_with_the_stream():
    before = set(threading.enumerate())
    stream = devices("cpu")[0].create_stream()
    assert stream.fence().done()
    assert not set(threading.enumerate()) - before
    stream.submit(int)
    (thread,) = set(threading.enumerate()) - before
    del stream
    thread.join(30)
    assert not thread.is_alive()


def test_an_idle_stream_does_not_hold_its_last_command(stream):
    data = np.zeros(1)
    alive = weakref.ref(data)
    stream.submit(data.sum)
    del data
    stream.fence().wait()
    gc.collect()
    assert alive() is None


def test_commands_run_at_once_when_python_refuses_a_thread(stream, monkeypatch):
    def refuse(self):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    ran = []
    stream.submit(lambda: ran.append(1))
    stream.submit(lambda: 1 / 0)
    assert ran == [1]
    with pytest.raises(ZeroDivisionError):
        stream.fence().wait()


def test_streams_work_during_atexit_and_finalisation():
    result = run("""
        import atexit, os, hetmem_cpu
        device = hetmem_cpu.hetmem_backend().discover()[0]
        def say(stream, word, write=os.write):
            stream.submit(lambda: write(1, word))
            stream.fence().wait()
        class Late:
            def __del__(self, say=say, stream=device.create_stream()):
                say(stream, b"late")
        old, late = device.create_stream(), Late()
        say(old, b"old ")
        atexit.register(say, device.create_stream(), b"new ")
        atexit.register(say, old, b"old ")
    """)
    assert (result.stdout, result.stderr) == ("old old new late", "")


def test_using_freed_memory_is_an_error_and_not_a_crash(stream):
    device = devices("cpu")[0]
    memory = device.allocate(64, "device", False)
    source = Source(name="k", language="python", parameters=("global",), function=print)
    bound = device.compile(source, None).bind((1, 1, 1), (1, 1, 1), [Span(memory)])
    device.free(memory)
    stream.launch(bound)
    with pytest.raises(DeviceError, match="freed"):
        stream.fence().wait()
