"""Kernels on Dask arrays: in this process, and on two worker processes on loopback."""

import os
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest

import hetmem as hm

da = pytest.importorskip("dask.array")
distributed = pytest.importorskip("distributed")

import hetmem.dask as hd  # noqa: E402

X = np.arange(60 * 70, dtype="float32").reshape(60, 70)
OFFSET = 1


@hm.kernel
def axpy(i, a, x, y, out):
    out[i] = a * x[i] + y[i]


@hm.kernel
def look_up(i, x, table, out):
    out[i] = table[x[i]]


@pytest.fixture
def reference(monkeypatch):
    monkeypatch.setenv("HETMEM_ACCELERATOR", "cpu:1")


def test_blocks_match_numpy_however_they_are_cut(acc, monkeypatch):
    monkeypatch.setenv("HETMEM_ACCELERATOR", acc.id)
    x, y = da.from_array(X, chunks=(25, 35)), da.from_array(X[::-1], chunks=(40, 70))
    result = hd.map_blocks(axpy, 2.0, x, y)
    assert (result.chunks, result.dtype) == (x.chunks, x.dtype)
    np.testing.assert_array_equal(result.compute(), 2 * X + X[::-1], strict=True)


@pytest.mark.parametrize("wrap", [np.array, hm.Buffer, hm.Constant])
def test_other_arrays_go_whole_to_every_block(wrap, reference):
    x, table = np.arange(50, dtype="uint8") % 7, np.linspace(0, 1, 7, dtype="float32")
    result = hd.map_blocks(look_up, da.from_array(x, chunks=8), wrap(table), dtype="float32")
    np.testing.assert_array_equal(result.compute(), table[x], strict=True)


def test_empty_blocks_and_unknown_lengths_work(reference):
    x = da.arange(40, chunks=10)
    kept = x[x > 25]
    np.testing.assert_array_equal(hd.map_blocks(axpy, 2, kept, kept), 3 * np.arange(26, 40))


def test_the_index_counts_within_the_block_and_out_starts_as_zeros(reference):
    @hm.kernel
    def mark(i, x, out):
        if i > 0:
            out[i] += i

    assert hd.map_blocks(mark, da.ones(6, chunks=3)).compute().tolist() == [0, 1, 2, 0, 1, 2]


def test_a_result_is_named_after_all_that_it_depends_on(reference, monkeypatch):
    @hm.kernel
    def shift(i, x, c, out):
        out[i] = x[i] + c[0] + OFFSET

    def shifted(c, dtype=None):
        return hd.map_blocks(shift, da.zeros(2), hm.Constant([c]), dtype=dtype)

    one = shifted(0)
    assert one.name.startswith("shift-")
    assert one.name == shifted(0).name
    assert len({one.name, shifted(1).name, shifted(0, "int32").name}) == 3
    monkeypatch.setitem(globals(), "OFFSET", 5)
    assert (shifted(0) - one).compute().tolist() == [4, 4]


def test_a_kernel_cannot_change_a_block_that_other_tasks_share(reference):
    @hm.kernel
    def clobber(i, x, out):
        x[i] = out[i] = 1

    x = da.zeros(8, chunks=4).map_blocks(np.array).persist()
    with pytest.raises(hm.AccessError, match="read-only"):
        hd.map_blocks(clobber, x).compute()
    assert not x.compute().any()


def test_bad_arguments_are_refused_before_anything_runs():
    x = da.ones(4)
    for error, text, arguments in [
        (TypeError, "@hm.kernel", (len, x)),
        (TypeError, "needs a Dask array", (axpy, 2, X, X)),
        (ValueError, r"\(4,\) and \(5,\)", (axpy, 2, x, da.ones(5))),
        (ValueError, "4 axes", (axpy, da.ones((1, 1, 1, 1)))),
        (TypeError, "Python objects", (axpy, x.astype(object))),
        (TypeError, "Allocation", (look_up, x, hm.accelerator("cpu").allocate(4))),
    ]:
        with pytest.raises(error, match=text):
            hd.map_blocks(*arguments)
    with pytest.raises(TypeError, match="selector"):
        hd.AcceleratorPlugin(["cpu:0"])


def test_a_backend_stands_for_its_gpus_of_the_best_type(monkeypatch):
    types = ["discrete_gpu", "discrete_gpu", "integrated_gpu", "cpu"]
    found = [SimpleNamespace(id=f"g:{k}", backend="g", type=t) for k, t in enumerate(types)]
    finding = hd.discovery.Finding("g", tuple(found))
    monkeypatch.setattr(hd.discovery, "find", lambda name: finding)
    monkeypatch.setattr(hd.discovery, "survey", lambda: [finding])
    monkeypatch.delenv("HETMEM_ACCELERATOR", raising=False)
    assert hd._candidates(()) == hd._candidates(("g",)) == ["g:0", "g:1"]
    assert hd._candidates(("g:3", "g:1")) == ["g:3", "g:1"]
    monkeypatch.setenv("HETMEM_ACCELERATOR", "g:1")
    assert hd._candidates(()) == ["g:1"]


def test_without_dask_the_import_says_what_to_install():
    script = "import sys; sys.modules['dask'] = None; import hetmem.dask"
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert 'pip install "dask[array,distributed]"' in ended.stderr.splitlines()[-1]


@pytest.fixture(scope="module")
def client():
    with (
        distributed.LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


def accelerators_in_use(client):
    ids = [
        client.submit(lambda: hd.current_accelerator().id, workers=[address], pure=False)
        for address in client.nthreads()
    ]
    return sorted(client.gather(ids))


def test_workers_run_a_kernel_on_their_default_accelerator(client):
    x = da.from_array(X, chunks=(20, 70))
    result = client.compute(hd.map_blocks(axpy, 2.0, x, x)).result()
    np.testing.assert_array_equal(result, 3 * X, strict=True)


def test_a_kernel_error_reaches_the_client_with_its_line(client):
    client.register_plugin(hd.AcceleratorPlugin("cpu"))
    assert accelerators_in_use(client) == ["cpu:0", "cpu:0"]
    with pytest.raises(hm.KernelError, match=r"table\[x\[i\]\]"):
        client.compute(hd.map_blocks(look_up, da.arange(9, chunks=3), np.arange(4))).result()


def test_a_missing_accelerator_is_reported_at_registration(client):
    with pytest.raises(hm.AcceleratorNotFoundError, match="cpu:7"):
        client.register_plugin(hd.AcceleratorPlugin("cpu:7"))


def test_workers_are_spread_and_one_killed_midway_is_replaced(client, tmp_path):
    client.register_plugin(hd.AcceleratorPlugin("cpu:0", "cpu:1"))
    assert accelerators_in_use(client) == ["cpu:0", "cpu:1"]
    before = set(client.run(os.getpid).values())

    def die_once(block):
        """Kill this worker, and the results that it holds, at its third block."""
        if hd.current_accelerator().id == "cpu:1" and not (tmp_path / "killed").exists():
            with open(tmp_path / "seen", "a") as seen:
                seen.write(".")
            if len((tmp_path / "seen").read_text()) == 3:
                (tmp_path / "killed").touch()
                os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
        time.sleep(0.05)
        return block

    x = da.from_array(X, chunks=(2, 70))
    halfway = hd.map_blocks(axpy, 2.0, x, x).map_blocks(die_once, meta=X)
    result = client.compute(hd.map_blocks(axpy, 2.0, halfway, x)).result()
    assert (tmp_path / "killed").exists()
    np.testing.assert_array_equal(result, 7 * X, strict=True)

    client.wait_for_workers(2, timeout=120)
    assert len(before & set(client.run(os.getpid).values())) == 1
    assert accelerators_in_use(client) == ["cpu:0", "cpu:1"]
