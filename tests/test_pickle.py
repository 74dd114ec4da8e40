"""What is sent to other processes or stored: pickles and saved traces, new and old."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import hetmem as hm
from hetmem._api import buffer

SAMPLES = Path(__file__).parent / "samples"
TWICE = "__kernel void twice(__global float *x, float a) { x[get_global_id(0)] *= a; }"
SENDER = """
import pickle, sys
import hetmem as hm

BIAS = 3

@hm.function
def biased(v):
    return v + BIAS

@hm.kernel
def work(i, x):
    x[i] = biased(2 * x[i])

sys.stdout.buffer.write(pickle.dumps(work, 5))
"""


@hm.kernel
def add(i, x, c):
    x[i] += c[0]


@pytest.fixture
def queue():
    return hm.accelerator("cpu:1").queue


def sample(name):
    return pickle.loads((SAMPLES / name).read_bytes())


def out_of_band(value):
    """The value after a round trip, and the memory that it was loaded from."""
    buffers = []
    header = pickle.dumps(value, 5, buffer_callback=buffers.append)
    (received,) = (bytearray(buffer) for buffer in buffers)
    assert len(header) < 500 < len(received)
    return pickle.loads(header, buffers=[received]), np.frombuffer(received, "uint8")


@pytest.mark.parametrize("how", ["script", "-c"])
def test_a_kernel_from_another_programs_main_runs_here(how, queue, tmp_path):
    script = tmp_path / "sender.py"
    script.write_text(SENDER)
    arguments = [script] if how == "script" else ["-c", SENDER]
    sent = subprocess.check_output([sys.executable, *arguments])
    script.unlink()
    x = np.arange(4)
    queue.parallel_for(4, pickle.loads(sent), x)
    assert x.tolist() == [3, 5, 7, 9]


def test_a_buffer_travels_out_of_band_with_the_devices_newest_data(acc):
    with hm.Buffer(np.arange(4096, dtype="int32")) as b:
        acc.queue.parallel_for(4096, add, b, np.int32([1]), placement="copy")
        loaded, received = out_of_band(b)
        b[:] = 0
    assert np.shares_memory(np.asarray(loaded), received)
    acc.queue.parallel_for(4096, add, loaded, np.int32([1]))
    np.testing.assert_array_equal(loaded, np.arange(4096, dtype="int32") + 2, strict=True)


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("dtype", [">f4", "datetime64[s]", "i2,f8"])
def test_a_view_pickles_as_a_buffer_of_its_own_elements(protocol, dtype):
    array = np.arange(24).reshape(4, 6).astype(dtype)
    loaded = pickle.loads(pickle.dumps(hm.Buffer(array)[::-1, 1::2], protocol))
    assert type(loaded) is hm.Buffer
    np.testing.assert_array_equal(loaded, array[::-1, 1::2])


def test_a_buffer_loaded_from_read_only_memory_can_be_written():
    buffers = []
    header = pickle.dumps(hm.Buffer(np.zeros(8)), 5, buffer_callback=buffers.append)
    loaded = pickle.loads(header, buffers=[bytes(buffer) for buffer in buffers])
    loaded[3] = 1
    assert loaded[3] == 1


def test_a_pinned_array_is_sent_out_of_band_with_no_copy(acc):
    pinned, buffers = hm.empty((64, 64), "float32", on=acc), []
    pinned[...] = np.arange(64)
    pickle.dumps(pinned, 5, buffer_callback=buffers.append)
    assert np.shares_memory(np.asarray(buffers[0]), pinned)
    np.testing.assert_array_equal(out_of_band(pinned)[0], pinned, strict=True)


def test_a_constant_travels_out_of_band(queue):
    x = np.zeros(2)
    queue.parallel_for(2, add, x, out_of_band(hm.Constant(np.full(1000, 7.0)))[0])
    assert x.tolist() == [7, 7]


def test_what_belongs_to_one_process_refuses_with_the_way_out():
    acc, closed = hm.accelerator("cpu"), hm.Buffer(np.zeros(2))
    closed.close()
    for value, error, text in [
        (acc, TypeError, "Pass its id"),
        (acc.allocate(2), TypeError, "Use a Buffer"),
        (closed, hm.AccessError, "closed"),
    ]:
        with pytest.raises(error, match=text):
            pickle.dumps(value)


def test_a_stored_buffer_loads():
    expected = np.arange(6, dtype="float32").reshape(2, 3)
    np.testing.assert_array_equal(sample("buffer-1.pickle"), expected, strict=True)


def test_a_buffer_from_a_later_format_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(buffer, "PICKLE_VERSION", buffer.PICKLE_VERSION + 1)
        later = pickle.dumps(hm.Buffer(np.zeros(2)))
    with pytest.raises(ValueError, match="Upgrade hetmem"):
        pickle.loads(later)


def test_a_stored_constant_loads(queue):
    x = np.zeros(2, "float32")
    queue.parallel_for(2, add, x, sample("constant-1.pickle"))
    assert x.tolist() == [1.5, 1.5]


def test_a_stored_native_kernel_loads():
    sources = {"opencl-c": TWICE, "spirv": b"\x03\x02#\x07"}
    expected = hm.NativeKernel("twice", sources, ["read_write", None])
    assert vars(sample("native-kernel-1.pickle")) == vars(expected)


def test_a_saved_trace_has_all_that_the_stored_one_has(queue, tmp_path):
    with hm.trace() as trace:
        queue.parallel_for(4, add, np.zeros(4), np.ones(1), placement="copy")
    trace.save(tmp_path / "trace.json")
    new, old = (
        json.loads(path.read_text()) for path in (tmp_path / "trace.json", SAMPLES / "trace-1.json")
    )
    assert new["otherData"] == old["otherData"] == {"hetmem_trace": 1}
    for now, then in zip(new["traceEvents"], old["traceEvents"], strict=True):
        assert {key: type(now[key]) for key in then} == {key: type(then[key]) for key in then}
        assert [now[key] for key in ("name", "cat", "ph")] == [
            then[key] for key in ("name", "cat", "ph")
        ]
        assert now["args"].items() >= (then["args"] | {"reason": now["args"]["reason"]}).items()


def test_public_names_and_records_of_the_first_release_load():
    stored = sample("names-1.pickle")
    assert all(stored[name] is getattr(hm, name) for name in stored.keys() & set(hm.__all__))
    assert len(stored) > 30 and stored["stats"].peak == 0 and stored["span"].memory.nbytes == 64


def test_pickles_name_the_modules_of_their_format():
    for value in (hm.Buffer(np.zeros(2)), hm.Constant([1]), hm.Local(2, "f4")):
        assert b"hetmem._runtime." in pickle.dumps(value)
