"""Memory outlives the work and the views that use it, and no longer."""

import gc
import pickle
import sys
import weakref
from queue import SimpleQueue
from threading import Event, get_ident

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hetmem as hm
from hetmem._execute import lifetime
from hetmem._locks import is_held
from hetmem._memory.process import LOCK
from tests.runtime.work import delay, f, finish_program, increment, ints, slow_copy, start_program

KINDS = ["device", "host", "shared"]


def test_a_queued_copy_outlives_its_source(anywhere):
    queue, target = hm.Queue(anywhere), hm.Buffer(shape=1 << 16, dtype="i4")
    one = hm.Buffer(ints())
    queue.parallel_for(8, slow_copy, one, target[:8], delay(anywhere))
    source = hm.Buffer(ints(1 << 16))
    queue.copy(source, target)
    del source
    litter = [np.full(1 << 16, -1, "i4") for _ in range(4)]
    assert_array_equal(target, ints(1 << 16))
    del litter


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("held_back", [False, True])
def test_a_freed_allocation_is_not_reused_under_a_kernel(anywhere, kind, held_back):
    x, y, gate = anywhere.allocate(8, "i4", kind), hm.Buffer(ints() * 0), hm.Buffer(ints())
    anywhere.queue.copy(ints(), x)
    with (y if held_back else gate).access("write"):
        hm.Queue(anywhere).parallel_for(8, slow_copy, x, y, delay(anywhere))
        x.free()
        again = anywhere.allocate(8, "i4", kind)
        anywhere.queue.fill(again, -1).wait()
    assert_array_equal(y, ints())


@pytest.mark.parametrize("kind", ["host", "shared", "buffer"])
def test_an_accessors_array_is_safe_after_its_owner_is_gone(anywhere, kind):
    count = 1 << 18
    if kind == "buffer":
        owner = hm.Buffer(shape=count, dtype="i4")
    else:
        owner = anywhere.allocate(count, "i4", kind)
    with owner.access("discard_write") as array:
        array[:] = 7
    owner.close() if kind == "buffer" else owner.free()
    del owner
    anywhere.trim()
    anywhere.queue.fill(anywhere.allocate(count, "i4", "host"), -1).wait()
    assert_array_equal(array, 7)


def test_nothing_keeps_an_array_once_its_work_is_over(placed):
    x, y = placed.array(ints()), placed.array(ints())
    b = hm.Buffer(y)
    references = [weakref.ref(thing) for thing in (x, y, b)]
    for _ in range(3):
        placed(8, increment, x)
        placed(8, f, x, b)
    for _ in range(3):
        placed(8, increment, b)
    del x, y, b
    placed.queue.wait()
    assert [reference() for reference in references] == [None] * 3


def test_a_buffer_in_a_cycle_writes_back_when_collected(anywhere):
    array = ints()
    cycle = [hm.Buffer(array)]
    cycle.append(cycle)
    anywhere.queue.parallel_for(8, increment, cycle[0], placement="copy")
    del cycle
    gc.collect()
    assert_array_equal(array, ints() + 1)


def test_everything_refuses_a_closed_buffer(anywhere):
    b = hm.Buffer(ints())
    view, accessor, queue = b[2:], b.access(), anywhere.queue
    for _ in range(3):
        queue.parallel_for(8, increment, b)
    b.close()
    for use in (
        lambda: queue.parallel_for(8, increment, b),
        lambda: queue.parallel_for(8, increment, accessor),
        lambda: queue.copy(ints(), b),
        lambda: queue.fill(view, 0),
        lambda: view[0],
        lambda: np.asarray(b),
        accessor.__enter__,
        b.synchronize,
        b.refresh,
        b.discard,
    ):
        with pytest.raises(hm.AccessError, match="closed"):
            use()


def test_what_belongs_to_one_process_says_so_when_pickled():
    acc, b = hm.accelerator("cpu:1"), hm.Buffer(ints())
    for thing in (acc, acc.queue, acc.allocate(1), b.access(), acc.queue.fill(b, 0)):
        with pytest.raises(TypeError, match="cannot be pickled"):
            pickle.dumps(thing)


def test_a_program_may_end_with_live_buffers_and_queued_work(acc, tmp_path):
    path = tmp_path / "mapped"
    program = f"""
        mapped = np.memmap({str(path)!r}, "i4", "w+", shape=8)
        x, y, z = hm.Buffer(ints()), hm.Buffer(mapped), acc.allocate(8, "i4")
        acc.queue.parallel_for(8, slow_copy, x, z, delay(acc, 0.2))
        acc.queue.parallel_for(8, f, z, y, placement="copy")
        hm.Queue(hm.accelerator("cpu:1")).parallel_for(8, increment, y)
        held = hm.Buffer(ints())
        accessor = held.access()
        accessor.__enter__()
        acc.queue.parallel_for(8, increment, held)
    """
    finish_program(start_program(tmp_path, acc, program))
    assert_array_equal(np.fromfile(path, "i4"), 2 * ints() + 2)


def test_launching_without_ever_waiting_keeps_memory_flat(acc):
    total = 40_000 if acc._engine.info.dialect else 400
    queue, b = hm.Queue(acc), hm.Buffer(ints() * 0)
    blocks = []
    for _ in range(4):
        for _ in range(total // 4):
            queue.parallel_for(8, increment, b, placement="copy")
        blocks.append(sys.getallocatedblocks())
    assert b[7] == total
    assert blocks[-1] - blocks[1] < 8000


@pytest.mark.interpreted
def test_work_that_helpers_issue_does_not_pile_up(monkeypatch):
    monkeypatch.setattr("hetmem._execute.executor._MOST_HANDED_ON", 16)
    acc = hm.accelerator("cpu:1")
    queue, x, b = hm.Queue(acc), hm.Buffer(ints()), hm.Buffer(ints())
    hm.accelerator("cpu:0").queue.parallel_for(8, slow_copy, x, b, delay(acc, 0.5))
    events = [queue.parallel_for(8, increment, b, placement="stream") for _ in range(60)]
    assert sum(not event.done() for event in events) <= 17
    assert b[0] == 60


def test_quick_launches_do_not_let_many_slow_ones_of_their_kernel_pile_up():
    @hm.kernel
    def advance(i, x, end):
        t = 0.0
        while t < end:
            x[i], t = np.sin(x[i]) + 1, t + 1

    queue, x = hm.Queue(hm.accelerator("multicore")), hm.Buffer(np.zeros(64))
    for _ in range(5):
        queue.parallel_for(64, advance, x, 1.0).wait()
    longest = 0
    for _ in range(70):
        queue.parallel_for(64, advance, x, 4000.0)
        longest = max(longest, len(queue.__hetmem__.backlog.tasks))
    queue.wait()
    assert longest <= 40


@pytest.mark.parametrize("written", [True, False])
def test_a_buffers_array_is_not_freed_under_the_lock(anywhere, written):
    """Another library's memory calls its driver as it goes, and that may wait for a device."""
    array, held = ints(), []
    weakref.finalize(array, lambda: held.append(is_held(LOCK)))
    with hm.Buffer(array) as b, hm.Buffer(ints()) as other:
        del array
        anywhere.queue.parallel_for(8, f, *((other, b) if written else (b, other)))
    del b
    anywhere.trim()
    assert held == [False]


def test_a_closed_buffer_keeps_no_host_memory(anywhere):
    with hm.Buffer(shape=1024, dtype="i4") as b:
        pages = weakref.ref(b._storage.owner)
        anywhere.queue.parallel_for(1024, f, hm.Buffer(ints(1024)), b).wait()
    del b
    anywhere.trim()
    assert pages() is None


@pytest.mark.interpreted
@pytest.mark.parametrize("where", ["under the lock", "on a stream's thread"])
def test_a_buffer_that_is_collected_where_others_wait_is_closed_elsewhere(where, monkeypatch):
    closers, collectors, close = SimpleQueue(), SimpleQueue(), lifetime.close
    buffer = hm.Buffer(ints())
    storage = buffer._storage

    def watched_close(closed):
        if closed is storage:
            closers.put(get_ident())
        close(closed)

    monkeypatch.setattr(lifetime, "close", watched_close)
    weakref.finalize(buffer, lambda: collectors.put(get_ident()))
    if where == "under the lock":
        with LOCK:
            del buffer
    else:
        stream, dropped = hm.accelerator("cpu:1")._engine.device.create_stream(), Event()
        stream.submit(dropped.wait)
        stream.submit(buffer.__len__)  # the thread drops it between two commands
        del buffer
        dropped.set()
    assert closers.get(timeout=30) != collectors.get(timeout=30)


@pytest.mark.parametrize("dtype", ["i8", "c16", "f8,f8,f8"])
def test_an_element_outlasts_the_operation_that_read_it(dtype):
    array = np.arange(200).astype(dtype)
    with hm.Buffer(array.copy()) as b:
        assert [b[i] for i in range(200)] == list(array)
