"""Every kind of submission, each beside what NumPy says that it does.

A `Workbench` holds named arrays of every kind. An action is a short list of calls on them, and
a model is a dict from the same names to the values that they should hold.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

import hetmem as hm
from tests.runtime.work import delay, slow_copy

SMALL, LARGE = 4096, 300_000
ALL = slice(None)

BUFFERS = ("wrapping", "pinned wrapping", "bare", "other bare")
ALLOCATIONS = ("device", "shared")
PLAIN = ("plain", "other plain")
PINNED = ("pinned", "other pinned")
LARGE_PLAIN = ("large plain", "other large plain")
LARGE_BUFFER = "large buffer"
HOST_ARRAYS = PLAIN + PINNED + LARGE_PLAIN


@hm.kernel
def mix(i, x, y):
    """Running it twice, or out of order, gives another result."""
    y[i] = 3 * y[i] + x[i]


@hm.kernel
def shift(i, x, y, offset):
    assert x[i] | 1  # always true, but only the kernel can tell, so the launch has a report
    y[i] = x[i + offset]


@hm.kernel
def duplicate(i, x, y):
    y[i] = x[i]


@dataclass(frozen=True)
class Call:
    text: str
    run: Callable[[], object]
    uses: tuple[str, ...] = ()
    writes: str | None = None
    where: slice | None = None
    values: Callable[[dict], object] | None = None
    """From the model before the call: what it writes, or else what it returns."""
    has_block: bool = False
    """Whether it has a `with` block, whose `__exit__` an interrupt can make Python skip."""

    def after(self, model):
        if self.writes is None:
            return model
        written = model[self.writes].copy()
        written[self.where or ALL] = self.values(model)
        return model | {self.writes: written}


class Workbench:
    def __init__(self, acc, random):
        self.acc, self.random = acc, random
        self.queue, self.second_queue = hm.Queue(acc), hm.Queue(acc)
        self.in_order = hm.Queue(acc, in_order=True)
        self.queues = self.queue, self.second_queue, self.in_order
        self._noise = np.random.default_rng(0).integers(-(2**31), 2**31, 2 * LARGE, "i4")
        self._slow_rounds = max(delay(acc, 3e-4), np.int32(1))
        self.arrays = {
            "wrapping": hm.Buffer(np.zeros(SMALL, "i4")),
            "pinned wrapping": hm.Buffer(hm.empty(SMALL, "i4", on=acc)),
            "bare": hm.Buffer(shape=SMALL, dtype="i4"),
            "other bare": hm.Buffer(shape=SMALL, dtype="i4"),
            "device": acc.allocate(SMALL, "i4", cpu_access="none"),
            "shared": acc.allocate(SMALL, "i4", kind="shared"),
            LARGE_BUFFER: hm.Buffer(np.zeros(LARGE, "i4")),
            **{name: np.zeros(SMALL, "i4") for name in PLAIN},
            **{name: hm.empty(SMALL, "i4", on=acc) for name in PINNED},
            **{name: np.zeros(LARGE, "i4") for name in LARGE_PLAIN},
        }

    def close(self):
        for name in (*BUFFERS, LARGE_BUFFER):
            self.arrays[name].close()
        for name in ALLOCATIONS:
            self.arrays[name].free()

    def on_host(self, name):
        if name != "device":
            return np.array(self.arrays[name])
        values = np.empty(SMALL, "i4")
        self.queue.copy(self.arrays[name], values)
        return values

    def through_a_kernel(self, name):
        values = np.empty(len(self.arrays[name]), "i4")
        self.queue.parallel_for(len(values), duplicate, self.arrays[name], values, placement="copy")
        return values

    def noise(self, count):
        start = self.random.randrange(LARGE)
        return self._noise[start : start + count]

    def one(self, names=BUFFERS):
        return self.random.choice(names)

    def pair(self, sources=BUFFERS, targets=BUFFERS):
        source = self.one(sources)
        return source, self.one([name for name in targets if name != source])

    def part(self):
        start = self.random.randrange(SMALL - 64)
        return slice(start, self.random.randrange(start + 64, SMALL), self.random.choice((1, 1, 2)))

    def placement(self):
        return self.random.choice(("copy", "auto"))

    def view(self, name, where):
        return self.arrays[name] if where == ALL else self.arrays[name][where]

    # Each method from here on gives one call. Its views are made when it runs.

    def launch(self, source, target, where=ALL, queue=None, **options):
        queue, options = queue or self.queue, {"placement": self.placement()} | options
        count = len(range(len(self.arrays[target]))[where])
        return Call(
            f"mix {source} into {target}, {where}, {options['placement']}",
            lambda: queue.parallel_for(
                count, mix, self.view(source, where), self.view(target, where), **options
            ),
            (source, target),
            target,
            where,
            lambda model: 3 * model[target][where] + model[source][where],
        )

    def launch_with_int(self, source, target):
        x, y, placement = self.arrays[source], self.arrays[target], self.placement()
        offset, count = self.random.randrange(SMALL // 2), self.random.randrange(1, SMALL // 2)
        return Call(
            f"shift {count} of {source} by {offset} into {target}, {placement}",
            lambda: self.queue.parallel_for(count, shift, x, y, offset, placement=placement),
            (source, target),
            target,
            slice(count),
            lambda model: model[source][offset : offset + count],
        )

    def launch_with_accessors(self, source, target):
        x, y = self.arrays[source], self.arrays[target]
        return replace(
            self.launch(source, target),
            text=f"mix {source} into {target}, through accessors",
            run=lambda: self.queue.parallel_for(
                SMALL, mix, x.access("read"), y.access("read_write", placement="copy")
            ),
        )

    def slow_launch(self, source, target):
        x, y, rounds = self.arrays[source], self.arrays[target], self._slow_rounds
        return Call(
            f"slowly copy the start of {source} to {target}",
            lambda: self.queue.parallel_for(8, slow_copy, x, y, rounds, placement="copy"),
            (source, target),
            target,
            slice(8),
            lambda model: model[source][:8],
        )

    def through_a_temporary(self, source, target, make):
        x, y, placement = self.arrays[source], self.arrays[target], self.placement()

        def run():
            with make() as between:
                self.queue.parallel_for(SMALL, duplicate, x, between, placement=placement)
                self.queue.parallel_for(SMALL, mix, between, y, placement=placement)

        text = f"mix {source} into {target} through a temporary, {placement}"
        return replace(self.launch(source, target), text=text, run=run, has_block=True)

    def through_a_dropped_buffer(self, source, target):
        x, y = self.arrays[source], self.arrays[target]

        def run():
            between = hm.Buffer(shape=SMALL, dtype="i4")
            self.queue.parallel_for(SMALL, duplicate, x, between, placement="copy")
            self.queue.parallel_for(SMALL, mix, between, y, placement="copy")

        text = f"mix {source} into {target} through a buffer that is never closed"
        return replace(self.launch(source, target), text=text, run=run)

    def wrap_and_close(self, source, target):
        x, y, placement = self.arrays[source], self.arrays[target], self.placement()

        def run():
            with hm.Buffer(y) as wrapper:
                self.queue.parallel_for(SMALL, mix, x, wrapper, placement=placement)

        text = f"mix {source} into a buffer over {target}, {placement}"
        return replace(self.launch(source, target), text=text, run=run, has_block=True)

    def copy(self, source, target, where=ALL):
        return Call(
            f"copy {source} to {target}, {where}",
            lambda: self.queue.copy(self.view(source, where), self.view(target, where)),
            (source, target),
            target,
            where,
            lambda model: model[source][where],
        )

    def _write(self, text, target, where, values, run):
        return Call(f"{text} {target}, {where}", run, (target,), target, where, lambda _: values)

    def fill(self, target, where=ALL):
        value = self.random.randrange(2**31)
        return self._write(
            "fill", target, where, value, lambda: self.queue.fill(self.view(target, where), value)
        )

    def assign(self, target, where=ALL):
        array = self.arrays[target]
        values = self.noise(len(range(len(array))[where]))

        def run():
            array[where] = values

        return self._write("assign to", target, where, values, run)

    def upload(self, target):
        array = self.arrays[target]
        values = self.noise(len(array))
        return self._write("copy to", target, ALL, values, lambda: self.queue.copy(values, array))

    def overwrite(self, target):
        """Any of the ways to replace all of its contents."""
        if target in HOST_ARRAYS:
            return self.assign(target)
        ways = [self.fill, self.upload] + [self.assign] * (target != "device")
        return self.random.choice(ways)(target)

    def read_element(self, name):
        array, at = self.arrays[name], self.random.randrange(SMALL)
        return Call(f"read {name}[{at}]", lambda: array[at], (name,), values=lambda m: m[name][at])

    def snapshot(self, name, where=ALL):
        return Call(
            f"np.array of {name}, {where}",
            lambda: np.array(self.view(name, where)),
            (name,),
            values=lambda model: model[name][where],
        )

    def read_on_host(self, name, where=ALL):
        def run():
            with self.view(name, where).access("read") as values:
                return values.copy()

        text = f"read {name} through an accessor, {where}"
        return replace(self.snapshot(name, where), text=text, run=run, has_block=True)

    def write_on_host(self, name, where=ALL):
        mode = self.random.choice(("write", "read_write"))
        assignment = self.assign(name, where)
        values = assignment.values({})

        def run():
            with self.view(name, where).access(mode) as array:
                array[...] = values

        text = f"{mode} {name} through an accessor, {where}"
        return replace(assignment, text=text, run=run, has_block=True)

    def open_on_device(self, name):
        mode = self.random.choice(("read", "read_write"))

        def run():
            with self.arrays[name].access(mode, on=self.acc):
                pass

        call = Call(f"open {name} on the device, {mode}", run, (name,), has_block=True)
        return call if mode == "read" else replace(call, writes=name, values=lambda m: m[name])

    def synchronize(self, name, where=ALL):
        return Call(f"synchronize {name}", lambda: self.view(name, where).synchronize(), (name,))

    def synchronize_async(self, name):
        return Call(f"synchronize_async {name}", self.arrays[name].synchronize_async, (name,))

    def stir(self):
        """A call that leaves data current on one side only, or work still queued."""
        return self.random.choice(
            (
                lambda: self.launch(*self.pair(), placement="copy"),
                lambda: self.launch(*self.pair(), self.part(), placement="copy"),
                lambda: self.launch(*self.pair(ALLOCATIONS, BUFFERS + ALLOCATIONS)),
                lambda: self.slow_launch(*self.pair()),
                lambda: self.assign(self.one(), self.random.choice((ALL, self.part()))),
            )
        )()


def waited(call):
    return replace(call, text=f"{call.text}, and wait", run=lambda: call.run().wait())


def chained(w):
    """Launches on two queues, each after the events of those before."""
    events = []

    def link(queue):
        call = w.launch(*w.pair(), queue=queue, after=events)
        return replace(call, run=lambda: events.append(call.run()))

    return [link(queue) for queue in (w.queue, w.second_queue, w.queue)]


def _bare():
    return lambda: hm.Buffer(shape=SMALL, dtype="i4")


def _allocated(w):
    return lambda: w.acc.allocate(SMALL, "i4", cpu_access="none")


def _in_place(w):
    return "zero_copy" if w.acc.supports_cpu_shared_memory else "auto"


_HELD = BUFFERS + ALLOCATIONS
_READABLE = (*BUFFERS, "shared")
_LARGE = (*LARGE_PLAIN, LARGE_BUFFER)

ACTIONS = {
    "buffers": lambda w: [w.launch(*w.pair()) for _ in range(3)],
    "repeats": lambda w: [w.launch(*w.pair())] * 8,
    "views": lambda w: [w.launch(*w.pair(), w.part()) for _ in range(3)],
    "new ints": lambda w: [w.launch_with_int(*w.pair()) for _ in range(3)],
    "allocations": lambda w: [w.launch(*w.pair(_HELD, ALLOCATIONS)) for _ in range(2)],
    "plain": lambda w: [w.launch(*w.pair(PLAIN, PLAIN))] * 2,
    "new lengths": lambda w: [w.launch(*w.pair(PLAIN, PLAIN), w.part()) for _ in range(2)],
    "pinned": lambda w: [w.launch(*w.pair(PINNED, PINNED), placement=_in_place(w))] * 2,
    "mixed": lambda w: [w.launch(*w.pair(PLAIN, _HELD)), w.launch(*w.pair(_HELD, PLAIN))],
    "streamed": lambda w: [w.launch(*w.pair(PLAIN, PLAIN), placement="stream")],
    "large streamed": lambda w: [w.launch(*w.pair(_LARGE, _LARGE), placement="stream")],
    "large auto": lambda w: [w.launch(*w.pair(_LARGE, _LARGE), placement="auto")],
    "after": chained,
    "in order": lambda w: [w.launch(*w.pair(_HELD, _HELD), queue=w.in_order) for _ in range(3)],
    "accessor arguments": lambda w: [w.launch_with_accessors(*w.pair())],
    "temporary buffer": lambda w: [w.through_a_temporary(*w.pair(), _bare())],
    "temporary allocation": lambda w: [w.through_a_temporary(*w.pair(), _allocated(w))],
    "dropped buffer": lambda w: [w.through_a_dropped_buffer(*w.pair())],
    "close": lambda w: [w.wrap_and_close(*w.pair(BUFFERS, PLAIN))],
    "uploads": lambda w: [w.copy(*w.pair(PLAIN + PINNED, _HELD)) for _ in range(2)],
    "downloads": lambda w: [w.copy(*w.pair(_HELD, PLAIN + PINNED)) for _ in range(2)],
    "device copies": lambda w: [w.copy(*w.pair(_HELD, _HELD)) for _ in range(2)],
    "partial copies": lambda w: [w.copy(*w.pair(_HELD + PLAIN, _HELD + PLAIN), w.part())],
    "large copies": lambda w: [w.copy(*w.pair(_LARGE, _LARGE))],
    "fills": lambda w: [w.fill(w.one(_HELD)), w.fill(w.one(_HELD), w.part())],
    "element reads": lambda w: [w.launch(*w.pair()), *map(w.read_element, _READABLE)],
    "snapshots": lambda w: [w.snapshot(w.one(), w.part()), w.snapshot(w.one(_READABLE))],
    "assignments": lambda w: [w.assign(w.one(), w.part()), w.assign(w.one(_READABLE))],
    "host accessors": lambda w: [w.read_on_host(w.one()), w.write_on_host(w.one(), w.part())],
    "device accessors": lambda w: [w.open_on_device(w.one())],
    "synchronize": lambda w: [w.synchronize(w.one(), w.part()), w.synchronize(w.one())],
    "synchronize_async": lambda w: [
        w.synchronize_async(w.one()),
        waited(w.synchronize_async(w.one())),
    ],
    "event waits": lambda w: [waited(w.slow_launch(*w.pair())), waited(w.fill(w.one()))],
    "queue waits": lambda w: [w.slow_launch(*w.pair()), Call("wait", w.queue.wait)],
    "trim": lambda w: [Call("trim", w.acc.trim), w.launch(*w.pair(PLAIN, BUFFERS))],
}
"""By kind: what makes an action of that kind, given a `Workbench`."""
