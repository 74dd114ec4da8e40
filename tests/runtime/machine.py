"""A state machine that does to hetmem and to plain NumPy the same random things."""

import random
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

import hetmem as hm

SHAPE = (16, 12)
SMALL = (8, 4)
ROOT_BYTES = 768
PLACEMENTS = ("auto", "auto", "copy", "copy", "zero_copy", "stream")
MODES = ("read", "write", "read_write", "discard_write")
WRAPPINGS = (
    lambda a: a,
    lambda a: a,
    lambda a: a[3:13],
    lambda a: a[::2],
    lambda a: a[:, 1::2],
    lambda a: a[::-1, ::3],
    lambda a: a.T,
)


@hm.kernel
def assign(i, x, y, k):
    y[i] = 3 * x[i] + k


@hm.kernel
def update(i, x, y, k):
    y[i] = 5 * y[i] + x[i] + k


@hm.kernel
def where_odd(i, x, y, k):
    if x[i] & 1:
        y[i] = k


@hm.kernel
def neighbours(i, x, y, k):
    r, c = i
    y[r, c] = x[r - 1, c] + x[min(r + 1, x.shape[0] - 1), c] + k


def outcome(kernel, x, y, k):
    """The values that a launch leaves in y, and which of them are defined."""
    if kernel is assign:
        return 3 * x.values + k, x.known.copy()
    if kernel is update:
        return 5 * y.values + x.values + k, x.known & y.known
    if kernel is where_odd:
        odd = x.values & 1 == 1
        return np.where(odd, k, y.values), x.known & (odd | y.known)
    rows = np.arange(len(x.values))
    up, down = rows - 1, np.minimum(rows + 1, rows[-1])
    return x.values[up] + x.values[down] + k, x.known[up] & x.known[down]


@dataclass(eq=False)
class Thing:
    """A buffer, an allocation or an ndarray, with the same view of the model."""

    real: object
    values: np.ndarray
    known: np.ndarray
    host: np.ndarray | None = None
    root: object = None

    def __getitem__(self, key):
        host = None if self.host is None else self.host[key]
        return Thing(self.real[key], self.values[key], self.known[key], host, self.root or self)

    def set(self, values, known=True):
        self.values[...], self.known[...] = values, known

    def check(self, found):
        np.testing.assert_array_equal(np.where(self.known, found, self.values), self.values)

    @property
    def cpu_access(self):
        return getattr(self.real, "cpu_access", "read_write")

    def runs_on(self, acc):
        return getattr(self.real, "accelerator", acc) is acc


def step(method):
    """A rule whose details come from one drawn seed, which keeps long runs cheap."""

    def run(self, seed):
        self.random.seed(self.seed + seed * 7919 + self.taken)
        self.taken += 1
        self.counts[method.__name__] += 1
        method(self)

    run.__name__ = method.__name__
    return precondition(lambda self: self.arrays)(rule(seed=st.integers(0, 255))(run))


def machine_for(*chosen, few_builds, base=None):
    """With `few_builds`, kernels get only whole runs of a row, and so need few variants."""

    class Machine(base or Coherence):
        accelerators = chosen

    Machine.counts, Machine.few_builds = Counter(), few_builds
    return Machine


class Coherence(RuleBasedStateMachine):
    accelerators = ()
    counts = few_builds = None

    def __init__(self):
        super().__init__()
        self.random, self.seed, self.taken = random.Random(), 0, 0
        self.arrays, self.things, self.launches, self.events, self.live = [], [], [], [], []
        self.queues = [
            (acc, self.new_queue(acc, in_order))
            for acc in (*self.accelerators, self.accelerators[0])
            for in_order in (False, True)
        ]

    def new_queue(self, acc, in_order):
        return hm.Queue(acc, in_order)

    @initialize(seed=st.integers(0, 2**32), tight=st.booleans())
    def begin(self, seed, tight):
        self.seed = seed << 20
        self.random.seed(seed)
        for acc in self.accelerators:
            # Two allocations and one launch's arrays fit; the buffers together do not.
            acc.memory_limit = acc.memory_stats().in_use + 7 * ROOT_BYTES if tight else None
        for array in (np.empty(SHAPE, "i4"), hm.empty(SHAPE, "i4", on=self.accelerators[0])):
            array[...] = self.noise(SHAPE)
            self.arrays.append(Thing(array, array.copy(), np.ones(SHAPE, bool), array))
        for _ in range(6):
            self.add_buffer()
        self.add_allocation()
        self.iterate()
        self.on_fresh_arrays()

    def noise(self, shape):
        generator = np.random.default_rng(self.random.getrandbits(32))
        return generator.integers(-99, 99, shape, dtype="i4")

    def add_buffer(self):
        if self.random.random() < 0.25:
            made = hm.Buffer(shape=SHAPE, dtype="i4")
            self.add_unwritten(made)
            return
        array, view = self.random.choice(self.arrays), self.random.choice(WRAPPINGS)
        host = view(array.host)
        self.things.append(Thing(hm.Buffer(host), view(array.values), view(array.known), host))

    def add_allocation(self):
        acc = self.random.choice(self.accelerators)
        kind, access = self.random.choice(
            [("device", "none"), ("device", "auto"), ("host", "auto"), ("shared", "auto")]
        )
        self.add_unwritten(acc.allocate(SHAPE, "i4", kind, access))

    def add_unwritten(self, made):
        thing = Thing(made, np.zeros(SHAPE, "i4"), np.zeros(SHAPE, bool))
        self.things.append(thing)
        if self.random.random() < 0.8:
            thing.set(self.noise(SHAPE))
            self.random.choice(self.queues)[1].copy(thing.values.copy(), made)

    def shape(self):
        pick = self.random
        return pick.choice([SHAPE, SMALL, (pick.randint(1, 8), pick.randint(1, 4))])

    def view(self, shape=None, accepts=lambda thing: True, plain=0.0, runs=False):
        """A view of this shape, with random steps, of something that `accepts` takes."""
        shape, pick = shape or self.shape(), self.random
        pool = self.arrays if pick.random() < plain else self.things
        fit = [t for t in pool if accepts(t) and np.less_equal(shape, t.values.shape).all()]
        fit = [t for t in fit if not runs or t.values.strides[1] == 4]
        if not fit:
            return None
        thing, key = pick.choice(fit), []
        for count, length in zip(shape, thing.values.shape, strict=True):
            stride = pick.choice([s for s in (1, 1, 1, 2, 3) if (count - 1) * s < length])
            low = pick.randrange(length - (count - 1) * stride)
            high = low + (count - 1) * stride
            backward = slice(high, low - 1 if low else None, -stride)
            key.append(backward if pick.random() < 0.2 else slice(low, high + 1, stride))
        return thing[key[0], slice(low, low + count) if runs else key[1]]

    def buffer_view(self):
        return self.view(accepts=lambda thing: isinstance(thing.real, hm.Buffer))

    def host_view(self):
        return self.view(accepts=lambda thing: thing.cpu_access == "read_write")

    def after(self):
        return self.random.sample(self.events, min(len(self.events), self.random.choice([0, 0, 2])))

    def note(self, event):
        self.events = [*self.events[-3:], event]

    def wait(self):
        for _, queue in self.queues:
            queue.wait()

    def draw_launch(self, plain, placements=PLACEMENTS, queues=None):
        pick, shape = self.random, self.shape()
        acc, queue = pick.choice(queues or self.queues)
        runs = self.few_builds and acc is self.accelerators[0]
        shape = (max(shape[0], 2), max(shape[1], 2)) if runs else shape
        x, y = (self.view(shape, lambda thing: thing.runs_on(acc), plain, runs) for _ in "xy")
        kernel = pick.choice([assign, update, where_odd, neighbours])
        if x is None or y is None:
            return None
        x = y if pick.random() < 0.1 else x
        same = x.values.__array_interface__["data"] == y.values.__array_interface__["data"]
        mode = None
        if same and kernel is neighbours:  # on one array, that would be a race
            kernel = update
        elif not same and not isinstance(y.real, np.ndarray) and pick.random() < 0.3:
            mode = pick.choice(MODES[1:]) if kernel is not update else "read_write"
        return queue, kernel, x, y, mode, pick.choice(placements)

    def run_launch(self, launch, k, after=()):
        queue, kernel, x, y, mode, placement = launch
        target = y.real.access(mode) if mode else y.real
        try:
            event = queue.parallel_for(
                y.values.shape, kernel, x.real, target, k, placement=placement, after=after
            )
        except hm.UnsupportedError:
            assert placement in ("zero_copy", "stream")
            return
        if mode == "discard_write":
            y = replace(y, known=np.zeros_like(y.known)), y
            y[1].set(*outcome(kernel, x, y[0], k))
        else:
            y.set(*outcome(kernel, x, y, k))
        self.note(event)

    def launch(self, plain):
        launch = self.draw_launch(plain)
        if launch is not None:
            self.run_launch(launch, 1, self.after())
            self.launches = [*self.launches[-4:], launch]

    @step
    def launch_on_views(self):
        for _ in range(self.random.randint(1, 3)):
            self.launch(plain=0)

    @step
    def launch_with_plain_arrays(self):
        self.launch(plain=0.6)

    @step
    def launch_again(self):
        if not self.launches:
            self.launch(plain=0)
        some = self.random.sample(self.launches, min(len(self.launches), self.random.randint(1, 3)))
        for _ in range(self.random.randint(1, 4)):
            for launch in some:
                self.run_launch(launch, self.random.choice([1, 1, 7]))

    def iterate(self):
        """A loop that leaves its data on the device, so that its launches find it settled."""
        queues = self.random.sample(
            self.queues[:2] + self.queues[-2:], self.random.choice([1, 1, 2])
        )
        body = [self.draw_launch(0, ("copy",), queues) for _ in range(self.random.randint(1, 3))]
        for turn in range(5):
            for launch in filter(None, body):
                self.run_launch(launch, 1 + turn // 4)
            if turn < 2:
                self.wait()
        self.launches = [*self.launches[-2:], *filter(None, body)]

    @step
    def loop(self):
        self.iterate()

    @step
    def launch_on_fresh_arrays(self):
        self.on_fresh_arrays()

    def on_fresh_arrays(self):
        (_, queue), shape = self.random.choice(self.queues), SMALL
        kernel, placement = self.random.choice([assign, update]), self.random.choice(PLACEMENTS)
        for k in range(3):
            array = self.noise((16, 4))
            both = Thing(array, array.copy(), np.ones(array.shape, bool))
            x, y = (
                both[first : first + shape[0]] for first in (self.random.choice([0, 0, 5, 8]), 8)
            )
            self.run_launch((queue, kernel, x, y, None, placement), k)
            both.check(array)

    @step
    def copy(self):
        shape = self.shape()
        source, target = (self.view(shape, plain=0.2) for _ in range(2))
        if source is not None and target is not None:
            queue = self.random.choice(self.queues)[1]
            self.note(queue.copy(source.real, target.real, self.after()))
            target.set(source.values.copy(), source.known.copy())

    @step
    def fill(self):
        if target := self.view(plain=0.1):
            value = self.random.randrange(100)
            self.note(self.random.choice(self.queues)[1].fill(target.real, value, self.after()))
            target.set(value)

    @step
    def read(self):
        if view := self.view():
            self.check(view)

    def check(self, view):
        way = self.random.randrange(4) if view.cpu_access != "none" else 0
        if way == 0:
            found = np.empty(view.values.shape, "i4")
            self.random.choice(self.queues)[1].copy(view.real, found)
            view.check(found)
        elif way == 1:
            view[-1:, -1:].check(view.real[-1, -1])
        else:
            view.check(np.array(view.real) if way == 2 else np.asarray(view.real))

    @step
    def assign_on_host(self):
        if view := self.host_view():
            values = self.noise(view.values.shape)
            view.real[...] = values
            view.set(values)

    def use(self, view, mode, array):
        if mode != "discard_write":
            view.check(array)
        if mode != "read":
            rows = slice(None, None, 1 if mode == "discard_write" else 2)
            array[rows] = values = self.noise(array[rows].shape)
            view[rows].set(values)

    @step
    def access_on_host(self):
        if view := self.host_view():
            mode = self.random.choice(MODES)
            with view.real.access(mode) as array:
                self.use(view, mode, array)

    @step
    def queue_behind_an_accessor(self):
        if view := self.host_view():
            mode = self.random.choice(MODES[1:])
            with view.real.access(mode) as array:
                self.use(view, mode, array)
                last, array[...] = array.copy(), -1
                for _ in range(3):
                    if launch := self.draw_launch(0, ("auto", "copy", "stream")):
                        self.run_launch(launch, 2)
                array[...] = last

    @step
    def access_on_device(self):
        acc = self.random.choice(self.accelerators)
        if view := self.view(accepts=lambda thing: thing.runs_on(acc)):
            mode, placement = self.random.choice(MODES), self.random.choice(["auto", "copy"])
            # Not every library's arrays can have every layout.
            with suppress(hm.UnsupportedError), view.real.access(mode, acc, placement) as array:
                if isinstance(array, np.ndarray):
                    self.use(view, mode, array)
                elif mode == "discard_write":
                    view.known[...] = False

    @step
    def use_a_live_view(self):
        seen = [t for t in self.things if isinstance(t.real, hm.Allocation)]
        seen = [t for t in seen if t.cpu_access == "read_write"]
        if seen and not self.live:
            view = self.view(SMALL, lambda thing: thing in seen)
            self.live.append((view, np.asarray(view.real)))
        for view, array in self.live:
            self.wait()
            self.use(view, "read_write", array)
        if self.random.random() < 0.3:
            self.live.clear()

    @step
    def synchronize(self):
        if view := self.buffer_view():
            way = self.random.randrange(3)
            view.real.synchronize() if way else view.real.synchronize_async().wait()
            if view.host is not None:
                self.use(view, "read_write" if way == 2 else "read", view.host)
                if way == 2:
                    view.real.refresh()

    @step
    def discard(self):
        if (view := self.buffer_view()) and self.random.random() < 0.4:
            view.real.discard()
            view.known[...] = False

    @step
    def replace_one(self):
        thing = self.things.pop(self.random.randrange(len(self.things)))
        self.launches = [a for a in self.launches if thing not in (a[2].root, a[3].root)]
        self.live = [(view, array) for view, array in self.live if view.root is not thing]
        if isinstance(thing.real, hm.Allocation):
            thing.real.free()
            self.wait()  # until its queued work is issued, it counts against the limit
            self.add_allocation()
            return
        if self.random.random() < 0.5:
            thing.real.close()
        thing.real = None
        if thing.host is not None:
            thing.check(thing.host)
            others = (t.host for t in self.things if t.host is not None)
            if not any(np.shares_memory(thing.host, other) for other in others):
                self.use(replace(thing, real=thing.host), "discard_write", thing.host)
        self.add_buffer()
        if sum(isinstance(t.real, hm.Allocation) for t in self.things) < 2:
            self.add_allocation()

    @step
    def wait_or_trim(self):
        if self.events and self.random.random() < 0.7:
            self.random.choice(self.events).wait()
        else:
            self.random.choice(self.accelerators).trim()

    def teardown(self):
        try:
            for thing in self.things:
                found = np.empty(thing.values.shape, "i4")
                self.queues[0][1].copy(thing.real, found)
                thing.check(found)
            self.wait()
            for acc in self.accelerators:
                assert acc.memory_stats().peak <= acc.memory_limit
        finally:
            self.live.clear()
            for thing in self.things:
                thing.real.free() if isinstance(thing.real, hm.Allocation) else thing.real.close()
            for acc in self.accelerators:
                acc.memory_limit = None
        for array in self.arrays:
            array.check(array.host)
