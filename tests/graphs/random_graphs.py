"""Random graphs, each checked against the same calls on a queue.

`python -m tests.graphs.random_graphs ACCELERATOR FIRST STOP` checks a range of seeds.
"""

import random
import sys
from collections import Counter
from contextlib import ExitStack
from unittest import mock

import numpy as np

import hetmem as hm
from hetmem._memory.series import REPLAYED_FROM
from hetmem._plan import stages
from hetmem.backend import Device


@hm.kernel
def affine(i, x, y, k):
    y[i] = x[i] * 0.75 + k


@hm.kernel
def blend(i, x, z, y):
    y[i] = 0.5 * x[i] - 0.25 * z[i]


@hm.kernel
def accumulate(i, x, y):
    if x[i] > 40:
        return
    y[i] = 0.5 * y[i] + x[i]


@hm.kernel
def clamped(i, x, y, low, high):
    r, c = i
    y[r, c] = 0.5 * x[max(r - low, 0), c] + 0.25 * x[min(r + high, len(x) - 1), 0]


@hm.kernel
def interior(i, x, y):
    r, c = i[0] + 1, i[1] + 1
    y[r, c] = 0.25 * x[r - 1, c] + 0.25 * x[r + 1, c] + 0.5 * x[r, c - 1]


@hm.kernel
def periodic(i, x, y, k):
    r, c = i
    y[r, c] = 0.5 * x[r - 1, c] + 0.25 * x[(r + k) % len(x), c]


@hm.kernel
def rotate(i, x, y):
    y[(i[0] + 2) % len(y), i[1]] = x[i]


@hm.kernel
def two_outputs(i, x, y, z):
    r, c = i
    y[i] = x[min(r + 1, len(x) - 1), c]
    z[i] = 0.5 * z[i] + x[i]


@hm.kernel
def shrink(i, x, y):
    r, c = i
    y[r, c] = 0.5 * x[max(2 * r - 1, 0), c] + 0.25 * x[2 * r + 1, c]


@hm.kernel
def grow(i, x, y):
    r, c = i
    y[2 * r, c] = x[r, c]
    y[2 * r + 1, c] = 0.5 * x[min(r + 1, len(x) - 1), c]


@hm.kernel
def along_columns(r, x, y):
    for c in range(len(x)):
        y[c, r] = 0.5 * x[c, max(r - 1, 0)] + c


@hm.kernel
def in_groups(i, x, y):
    y[i] = x[i] * 0.5 + hm.group_max(np.float32(x[i])) * 0.25


@hm.kernel
def looked_up(i, x, table, y):
    y[i] = table[int(min(abs(x[i]), 1000)) % 7] + x[i] * 0.5


@hm.kernel
def reversed_rows(i, x, y):
    y[i] = x[len(x) - 1 - i[0], i[1]]


@hm.kernel
def count(i, x, total):
    total[0] += np.int64(x[i]) & 3


@hm.kernel
def float_sum(i, x, total):
    total[0] += min(abs(np.float32(x[i])), np.float32(100))


@hm.kernel
def row_sums(i, x, y):
    y[i[0], 0] += np.int32(x[i]) & 1


@hm.kernel
def less_total(i, x, total, y):
    y[i] = x[i] - np.float32(total[0] % 5)


KINDS = ["plain"] * 4 + ["temporary"] * 5 + ["fortran", "gaps", "wrapped", "new", "allocation"]


class Program:
    """Arrays, and calls on views of them. An argument that is a tuple is an array and a view."""

    def __init__(self, seed):
        self.random = pick = random.Random(seed)
        self.rows, self.columns = pick.choice([24, 96, 96, 200]), pick.choice([4, 16])
        self.arrays, self.defined, self.calls = [], set(), []
        self._dtypes = pick.choice([["f4"], ["f4"], ["f4", "i4"], ["f4", "f2", "u1"]])
        self._kinds = pick.choice([KINDS, KINDS, KINDS[:9]])
        self._latest = self._new((self.rows, self.columns), kind="plain")
        self.streams = pick.random() < 0.15
        makers = [getattr(self, name) for name in dir(self) if name.startswith("call_")]
        makers = [*pick.sample(makers, pick.choice([2, 4, len(makers)])), self.call_clamped]
        for _ in range(pick.randint(2, 9)):
            pick.choice(makers)()
        shape = self.arrays[self._latest][0]
        self._launch(shape, affine, self._of(self._latest), self._of(self._new(shape, "plain")), 1)

    def _new(self, shape, kind=None, dtype=None, defined=True):
        kinds = [kind for kind in self._kinds if kind != "temporary" or not defined]
        kind, dtype = kind or self.random.choice(kinds), dtype or self.random.choice(self._dtypes)
        self.arrays.append((shape, dtype, kind))
        if kind != "temporary":
            self.defined.add(len(self.arrays) - 1)
        return len(self.arrays) - 1

    @staticmethod
    def _of(number, view=lambda array: array):
        return number, view

    def _like(self, shape, dtype=None):
        found = [k for k in sorted(self.defined) if self.arrays[k][0] == shape]
        return [k for k in found if dtype in (None, self.arrays[k][1])]

    def _input(self):
        if self.random.random() < 0.25:
            self._latest = self.random.choice(self._like(self.arrays[self._latest][0]))
        return self._latest, self.arrays[self._latest][0]

    def _output(self, shape, *others, partly=False, dtype=None):
        """One that is none of the `others`. If it is written only `partly`, it has contents."""
        old = [k for k in self._like(shape, dtype) if k not in others]
        if old and self.random.random() < 0.45:
            number = self.random.choice(old)
        else:
            number = self._new(shape, dtype=dtype, defined=False)
            if partly and number not in self.defined:
                self.calls.append(("fill", (self._of(number), 3), {}))
        self.defined.add(number)
        self._latest = number
        return number

    def _launch(self, extent, kernel, *args, **named):
        if self.streams and kernel is not reversed_rows and self.random.random() < 0.7:
            named["placement"] = "stream"
        self.calls.append(("parallel_for", (extent, kernel, *args), named))

    def _stencil(self, kernel, *more, partly=False, extent=None):
        x, shape = self._input()
        y = self._output(shape, x, partly=partly)
        self._launch(extent(shape) if extent else shape, kernel, self._of(x), self._of(y), *more)

    def call_affine(self):
        x, shape = self._input()
        self._launch(
            shape, affine, self._of(x), self._of(self._output(shape)), self.random.random()
        )

    def call_blend(self):
        x, shape = self._input()
        z = self.random.choice(self._like(shape))
        self._launch(shape, blend, *map(self._of, (x, z, self._output(shape))))

    def call_accumulate(self):
        x, shape = self._input()
        self._launch(shape, accumulate, self._of(x), self._of(self._output(shape, partly=True)))

    def call_clamped(self):
        self._stencil(clamped, self.random.randint(0, 3), self.random.randint(0, 2))

    def call_sweeps(self):
        a, (rows, columns) = self._input()
        b = self._output((rows, columns), a, partly=True)
        for _ in range(self.random.randint(1, 5)):
            self._launch((rows - 2, columns - 1), interior, self._of(a), self._of(b))
            a, b = b, a

    def call_periodic(self):
        self._stencil(periodic, self.random.randint(1, 2))

    def call_rotate(self):
        self._stencil(rotate, partly=True)

    def call_reversed(self):
        self._stencil(reversed_rows)

    def call_two_outputs(self):
        x, shape = self._input()
        z = self._output(shape, x, partly=True)
        self._launch(shape, two_outputs, *map(self._of, (x, self._output(shape, x, z), z)))

    def call_resize(self):
        x, (rows, columns) = self._input()
        half = rows // 2, columns
        if rows > self.rows or (rows == self.rows and self.random.random() < 0.6):
            self._launch(half, shrink, self._of(x), self._of(self._output(half)))
        else:
            y = self._output((2 * rows, columns))
            self._launch((rows, columns), grow, self._of(x), self._of(y))

    def call_transposed(self):
        x, shape = self._input()
        views = (self._of(k, lambda a: a.T) for k in (x, self._output(shape, x)))
        self._launch(shape[0], along_columns, *views)

    def call_flat(self):
        x, shape = self._input()
        y = self._output(shape)
        if any(self.arrays[k][2] in ("fortran", "gaps") for k in (x, y)):
            self._launch(shape, affine, self._of(x), self._of(y), 2)
        else:
            views = (self._of(k, lambda a: a.reshape(-1)) for k in (x, y))
            self._launch(shape[0] * shape[1], affine, *views, 2)

    def call_slices(self):
        x, (rows, columns) = self._input()
        extent, *keys = self.random.choice(
            [
                ((rows - 1, columns), np.s_[1:], np.s_[:-1], np.s_[1:]),
                ((rows - 3, columns), np.s_[3:], np.s_[1:-2], np.s_[:-3]),
                ((rows // 2, columns), np.s_[::2], np.s_[1::2], np.s_[rows // 2 :]),
                ((rows, columns // 2), np.s_[:, ::2], np.s_[:, 1::2], np.s_[:, : columns // 2]),
                ((rows, columns), np.s_[::-1], np.s_[:, ::-1], np.s_[:]),
                ((rows, columns), np.s_[:], np.s_[:], np.s_[:, ::-1]),
            ]
        )
        numbers = x, x, self._output((rows, columns), partly=True)
        views = (
            self._of(k, lambda a, key=key: a[key]) for k, key in zip(numbers, keys, strict=True)
        )
        self._launch(extent, blend, *views)

    def call_in_groups(self):
        x, shape = self._input()
        group = self.random.choice([1, 2, 4]), 2
        self._launch(shape, in_groups, self._of(x), self._of(self._output(shape)), group=group)

    def call_looked_up(self):
        x, shape = self._input()
        table = self._new((7,), dtype="f4")
        self._launch(shape, looked_up, *map(self._of, (x, table, self._output(shape))))

    def call_total(self):
        x, shape = self._input()
        total = self._new((1,), dtype="i8", defined=False)
        self.calls.append(("fill", (self._of(total), 0), {}))
        self._launch(shape, count, self._of(x), self._of(total))
        if self.random.random() < 0.6:
            self._launch(shape, less_total, *map(self._of, (x, total, self._output(shape))))

    def call_float_sum(self):
        x, shape = self._input()
        self._launch(shape, float_sum, self._of(x), self._of(self._new((1,), dtype="f4")))

    def call_row_sums(self):
        x, shape = self._input()
        y = self._output(shape, x, partly=True, dtype="i4")
        self._launch(shape, row_sums, self._of(x), self._of(y))

    def call_copy(self):
        x, shape = self._input()
        shifts = self.random.random() < 0.3
        y = self._output(shape, partly=shifts, dtype=self.arrays[x][1])
        views = self._of(x, lambda a: a[2:]), self._of(y, lambda a: a[:-2])
        self.calls.append(("copy", views if shifts else (self._of(x), self._of(y)), {}))

    def call_fill(self):
        key = self.random.choice([np.s_[:], np.s_[0], np.s_[5:9], np.s_[:, 1], np.s_[3, 2, ...]])
        self.calls.append(("fill", (self._of(self._input()[0], lambda a: a[key]), 7), {}))

    def make_resident(self):
        """Have buffers in place of the plain arrays, and keep them on the device."""
        plain = ("plain", "fortran", "gaps")
        self.arrays = [(*each, "new" if kind in plain else kind) for *each, kind in self.arrays]
        for name, _, named in self.calls:
            if name == "parallel_for":
                named["placement"] = "copy"

    def outcome(self, acc, as_graph, limit=None, runs=1, waits=0):
        """The contents of all but the temporaries, and the graph's plan.

        It waits for each of the graph's first `waits` runs.
        """
        queue, data, plan = hm.Queue(acc), np.random.default_rng(0), ""
        target = hm.Graph(queue) if as_graph else queue
        with ExitStack() as stack:
            made = [_array(stack, target, queue, acc, data, *each) for each in self.arrays]
            if limit is not None:
                stack.callback(setattr, acc, "memory_limit", None)
                acc.memory_limit = acc._engine.reserved + limit
            for _ in range(1 if as_graph else runs):
                for name, args, named in self.calls:
                    given = [a[1](made[a[0]]) if _is_view(a) else a for a in args]
                    getattr(target, name)(*given, **named)
            for run in range(runs if as_graph else 0):
                plan = plan if waits else target.explain()
                event = target.run()
                if run < waits:
                    event.wait()
            queue.wait()
            kept = (a for a, each in zip(made, self.arrays, strict=True) if each[2] != "temporary")
            return [_contents(queue, array) for array in kept], plan


def _contents(queue, array):
    """With any gaps between its elements, which must stay as they were."""
    if isinstance(array, np.ndarray):
        return array if array.base is None else array.base
    queue.copy(array, found := np.empty(array.shape, array.dtype))
    return found


def _is_view(argument):
    return isinstance(argument, tuple) and callable(argument[-1])


def _array(stack, target, queue, acc, data, shape, dtype, kind):
    values = (data.random(shape) * 50).astype(dtype)
    if kind == "temporary" and target is not queue:
        return target.temporary(shape, dtype)
    if kind == "gaps":
        return np.repeat(values, 2, -1).copy()[..., ::2]
    if kind in ("plain", "fortran"):
        return values.copy("F" if kind == "fortran" else "C")
    if kind == "wrapped":
        return stack.enter_context(hm.Buffer(values))
    new = (
        acc.allocate(shape, dtype) if kind == "allocation" else hm.Buffer(shape=shape, dtype=dtype)
    )
    queue.copy(values, stack.enter_context(new))
    return new


def check(acc, seed):
    """Gives the plan. The graph may be refused only if the same calls are, under the same limit."""
    program = Program(seed)
    pick = program.random
    limit = pick.choice([None, 1, 1, 2, 3, 6])
    limit = limit and max(4096, limit * program.rows * program.columns * pick.choice([2, 4]))
    runs, least = pick.choice([1, 1, 2]), pick.choice([0, stages.WORTH_CALIBRATING])
    try:
        expected, _ = program.outcome(acc, False, None, runs)
    except hm.UnsupportedError:  # nothing in a call that was to stream follows the index
        return "refused"
    try:
        with mock.patch.object(stages, "WORTH_CALIBRATING", least):
            found, plan = program.outcome(acc, True, limit, runs)
    except hm.OutOfMemoryError:
        try:
            program.outcome(acc, False, limit, runs)
        except hm.OutOfMemoryError:
            return "refused"
        raise
    compare(found, expected, seed, plan)
    return plan


def check_replays(acc, seed):
    """Run the graph on buffers until it is replayed. Says whether the device bound a sequence."""
    program, device, bound = Program(seed), acc._engine.device, []
    program.make_resident()
    expected, _ = program.outcome(acc, False, runs=REPLAYED_FROM + 2)

    def bind_sequence(launches, real=device.bind_sequence):
        bound.append(real(launches))
        return bound[-1]

    with mock.patch.object(device, "bind_sequence", bind_sequence):
        found, _ = program.outcome(acc, True, runs=REPLAYED_FROM + 2, waits=REPLAYED_FROM)
    compare(found, expected, seed, "run on buffers, until it is replayed")
    return bool(bound)


def compare(found, expected, seed, plan):
    for ours, theirs in zip(found, expected, strict=True):
        if ours.shape in ((1,), (2,)) and ours.dtype == "f4":
            assert np.allclose(ours, theirs, rtol=1e-3), f"seed {seed}\n{plan}"
        else:
            assert ours.tobytes() == theirs.tobytes(), f"seed {seed}\n{plan}"


FEATURES = ("stream together", "run whole", "in registers", "a chunk at a time", "halo", "refused")


def check_all(acc, seeds):
    """Counts the graphs whose plans have each feature, and those that were replayed."""
    seen, device = Counter(), acc._engine.device
    replays = getattr(device, "replays", type(device).bind_sequence is not Device.bind_sequence)
    for seed in seeds:
        try:
            plan = check(acc, seed)
            if replays and device.info.dialect is not None and seed % 2:
                seen["replayed"] += check_replays(acc, seed)
        except Exception as error:
            error.add_note(f"in the random graph of seed {seed}")
            raise
        seen.update(feature for feature in FEATURES if feature in plan)
    return seen


if __name__ == "__main__":
    print(check_all(hm.accelerator(sys.argv[1]), range(*map(int, sys.argv[2:]))))
