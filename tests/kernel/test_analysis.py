"""What the analysis says of common kernels, and that it never says anything false."""

import cProfile
from collections import Counter

import numpy as np
import pytest

from tests.kernel.launches import Launch, Shaped
from tests.kernel.random_programs import EFFORT, Writer, define, run_in_python

N = 1000


def analysed(body, extent=(N,), x=(N,), y=(N,), n=N, group=None, dtype="float32"):
    lines = "".join(f"    {line}\n" for line in body.split("; "))
    kernel = define(f"def generated(i, x, y, d, n):\n{lines}")
    arguments = Shaped(x), Shaped(y, dtype), Shaped((N,), "int32"), n
    return Launch(kernel, extent, *arguments, group=group).analysis()


ROWS = {"x": (N, 8), "y": (N, 8)}
RECORD = np.dtype([("a", "f4"), ("b", "i2", (2,))])
PADDED = np.dtype([("a", "f4"), ("b", "i2")], align=True)


@pytest.mark.parametrize(
    ("body", "launch", "expected"),
    [
        ("y[i] = x[i]", {}, True),
        ("y[i] = x[i]", {"extent": (N - 1,)}, False),
        ("y[i] += 1", {}, False),
        ("y[i] = 0; for k in range(3):;     y[i] += x[k]", {}, True),
        ("if i < len(y):;     y[i] = 1", {"extent": (1024,), "group": (256,)}, True),
        ("if i >= n:;     return; y[i] = 1", {"extent": (1024,)}, True),
        ("if i < n:;     y[i] = 1", {"n": N - 1}, False),
        ("if x[i] > 0:;     y[i] = 1", {}, False),
        ("if x[i] > 0:;     y[i] = 1; else:;     y[i] = 2", {}, True),
        ("if x[i] > 0 and d[i] == 3:;     y[i] = 1;     return; y[i] = 2", {}, True),
        ("if 0 < i < n - 1:;     y[i] = 1; else:;     y[i] = 2", {}, True),
        ("if 0 < i < n - 1:;     y[i] = 1", {}, False),
        ("for k in range(3):;     if x[k] > 0:;         return; y[i] = 1", {}, False),
        ("for k in range(3):;     if x[k] > 0:;         break; y[i] = 1", {}, True),
        ("if x[i] > 0:;     y[i] = 1; y[i] += 1", {}, False),
        ("if x[i] > 0:;     y[i] = 1; else:;     y[i] = 2; y[i] += 1", {}, True),
        ("y[n - 1 - i] = 1", {}, True),
        ("y[-1 - i] = 1", {}, True),
        ("y[d[i]] = 1", {}, False),
        ("y[2 * i] = 1", {"extent": (N // 2,)}, False),
        ("y[2 * i] = 1; y[2 * i + 1] = 1", {"extent": (N // 2,)}, True),
        ("for k in range(i, len(y), 64):;     y[k] = 1", {"extent": (64,)}, True),
        ("for k in range(i, len(y), 65):;     y[k] = 1", {"extent": (64,)}, False),
        ("for c in range(y.shape[1]):;     y[i, c] = 1", ROWS, True),
        ("for c in range(8):;     if x[i, c] < 0:;         break;     y[i, c] = 1", ROWS, False),
        ("r, c = i; y[c, r] = x[i]", {"extent": (N, 8), "x": (N, 8), "y": (8, N)}, True),
        ("r, c = i; y[r * 8 + c] = 1", {"extent": (N // 8, 8)}, True),
        ("y[i, i] = 1", {"y": (N, N)}, False),
        ("y[hm.group_id() * hm.group_size() + hm.local_id()] = 1", {"group": (50,)}, True),
        ("if hm.local_id() == 0:;     y[hm.group_id()] = 1", {"group": (50,), "y": (20,)}, True),
        ("y[()] = 1", {"extent": (1,), "y": ()}, True),
        ("y[i]['a'] = 1; y[i]['b'][0] = 1", {"dtype": RECORD}, False),
        ("y[i]['a'] = 1; for k in range(2):;     y[i]['b'][k] = 1", {"dtype": RECORD}, True),
        ("y[i]['a'] = 1; y[i]['b'] = 1", {"dtype": PADDED}, False),
    ],
)
def test_an_overwrite_is_seen_just_when_every_byte_is_stored(body, launch, expected):
    assert analysed(body, **launch).usages[1].overwrites is expected


@pytest.mark.parametrize(
    ("body", "halo", "wraps"),
    [
        ("y[i] = x[i]", (0, 0), False),
        ("if 0 < i < n - 2:;     y[i] = x[i - 1] + x[i + 2]", (-1, 2), False),
        ("y[i] = x[i - 1]", (-1, -1), True),
        ("y[i] = x[max(i - 2, 0)] + x[min(i + 1, len(x) - 1)]", (-2, 1), False),
        ("y[i] = x[i - 1 if i > 0 else 0]", (-1, 0), False),
        ("y[i] = x[abs(i - 1)]", (-1, 1), False),
        ("y[i] = x[(i + 1) % n] + x[(i + n - 1) % len(x)]", (-1, 1), True),
        ("y[i] = x[n - 1 if i == 0 else i - 1]", (-1, -1), True),
        ("for k in range(-3, 4):;     y[i] += x[min(max(i + k, 0), n - 1)]", (-3, 3), False),
        (
            "for k in range(3):;     j = i - k;     if j < 0:;         j = 0;     y[i] = x[j]",
            (-2, 0),
            False,
        ),
        ("for k in range(max(i - 2, 0), min(i + 3, n)):;     y[i] += x[k]", (-2, 2), False),
        ("y[i] = x[i + (d[i] & 3)]", (0, 3), False),
        ("if i == 0:;     y[0] = x[1]; else:;     y[i] = x[i]", (0, 1), False),
        ("y[i] = x[i] - x[0]", None, True),
        ("y[i] = x[d[i]]", None, True),
        ("y[i] = x[i + d[i]]", None, True),
        ("y[i] = x[i // 2]", None, True),
        ("y[i] = x[n - 1 - i]", None, True),
        ("y[i] = x[(i + 1) % 7]", None, True),
    ],
)
def test_a_halo_is_as_tight_as_the_accesses(body, halo, wraps):
    usages = analysed(body).usages
    assert (usages[0].halo, usages[0].wraps) == (halo, wraps)
    assert (usages[1].halo, usages[1].wraps) == ((0, 0), False)


@pytest.mark.parametrize(
    ("body", "rate", "halo"),
    [
        ("y[i] = x[2 * i] + x[2 * i + 1]", 2, (0, 1)),
        ("for k in range(4):;     y[i] += x[4 * i + k]", 4, (0, 3)),
        ("y[i] = x[max(2 * i - 1, 0)] + x[min(2 * i + 2, len(x) - 1)]", 2, (-1, 2)),
        ("y[i] = x[2 * i] + x[3 * i]", 1, None),
        ("y[i] = x[2 * i] + x[i]", 1, None),
    ],
)
def test_a_subscript_may_follow_a_multiple_of_the_index(body, rate, halo):
    usage = analysed(body, extent=(100,), x=(400,), y=(100,)).usages[0]
    assert (usage.rate, usage.halo) == (rate, halo)


def test_rows_follow_an_index_that_is_rebuilt_from_the_group():
    body = "j = hm.group_id() * hm.group_size() + hm.local_id(); if j < n:;     y[j] = 1"
    usage = analysed(body, extent=(1024,), group=(256,)).usages[1]
    assert (usage.halo, usage.wraps) == ((0, 0), False)


def test_modes_tell_loads_stores_and_atomics_apart():
    usages = analysed("hm.atomic_add(y, d[i], 1.0); x[i] = 2").usages
    modes = [(u.reads, u.writes, u.atomic) for u in usages.values()]
    assert modes == [(False, True, False), (True, True, True), (True, False, False)]


def test_reuse_and_order_are_estimated():
    body = "r, c = i; s = 0.0; for k in range(n):;     s += x[r, k] * x[k, c]; y[c, r] = s"
    analysis = analysed(body, extent=(64, 64), x=(64, 64), y=(64, 64), n=64)
    x, y, _ = analysis.usages.values()
    assert (x.touches, x.sequential) == (2 * 64**3, True)
    assert (y.touches, y.sequential) == (64**2, False)
    assert 2 * 64**3 <= analysis.operations <= 4 * 64**3
    assert not analysed("y[i] = x[d[i]]").usages[0].sequential


def test_only_a_loop_that_the_data_ends_has_no_estimate():
    halving = analysed("s = 128; while s > 0:;     y[i] += x[s];     s //= 2")
    assert halving.usages[0].touches == pytest.approx(8 * N)
    searching = analysed("j = 0; while x[j] > 0:;     j += 1; y[i] = j")
    assert searching.operations is None
    assert [usage.touches for usage in searching.usages.values()] == [None, N, 0]


@pytest.mark.parametrize(
    ("body", "n", "steers"),
    [
        ("y[i] = x[i] * n", 3, False),
        ("y[i] = i + n", 3, False),
        ("if d[i] > n:;     y[i] = 1", 3, False),
        ("if i < n:;     y[i] = 1", 3.0, False),
        ("y[i] = 1.0 if i < n else 2.0", 3, False),
        ("if i < n:;     y[i] = 1", 3, True),
        ("if n:;     y[i] = 1", True, True),
        ("j = i + n; y[i] = x[j]", 3, True),
        ("for k in range(n):;     y[i] += 1", 3, True),
    ],
)
def test_it_depends_only_on_scalars_that_steer_accesses(body, n, steers):
    assert analysed(body, n=n).depends_on == ({3} if steers else set())


def test_deeply_nested_counting_loops_are_analysed():
    lines = ["j = 0"] + [f"{'    ' * k}for k{k} in range(2):" for k in range(18)]
    usage = analysed("; ".join([*lines, "    " * 18 + "j += 1", "y[i] = j"])).usages[1]
    assert usage.overwrites


class Toucher(Writer):
    def subscript(self):
        near = self.pick("r", "r", "r", "r - 1", "r + 1", "j", self.names[-1], self.number())
        scaled = self.pick("2 * r", "2 * r - 1", "3 * r + c", "min(2 * r + 1, n)", "(2 * r) % n")
        parts = [
            self.pick(*[near] * 7, scaled),
            self.pick("c", "c", "0", "-1", self.names[-1], self.number(1)),
        ]
        return ", ".join(parts[:: self.pick(*[1] * 9, -1)])

    def touch(self):
        store, load = f"y[{self.subscript()}] = 1", f"v = x[{self.subscript()}]"
        return [self.pick(store, store, store, load, load, f"v = y[{self.subscript()}]")]


class Recorder:
    """An array that notes the accesses within its bounds. The others are faults."""

    def __init__(self, shape):
        self.shape, self.item = shape, None
        self.written, self.rows, self.read_old = set(), set(), False

    def __len__(self):
        return self.shape[0]

    def _element(self, key):
        if not all(-n <= k < n for k, n in zip(key, self.shape, strict=True)):
            return None
        self.rows.add((self.item[0], key))
        return self.item, (key[0] % self.shape[0], key[1] % self.shape[1])

    def __getitem__(self, key):
        element = self._element(key)
        self.read_old |= element is not None and element not in self.written

    def __setitem__(self, key, value):
        self.written |= {self._element(key)} - {None}


def check_claims(source, extent, group, shapes, n, data, claims):
    arguments = *map(Shaped, shapes), data, n
    usages = Launch(define(source), extent, *arguments, group=group).analysis().usages
    arrays = [Recorder(shape) for shape in shapes]

    def before_item(index):
        for array in arrays:
            array.item = index

    run_in_python(source, extent, group, (*arrays, data, n), before_item)
    for position, array in enumerate(arrays):
        usage, (length, width) = usages[position], array.shape
        context = f"{source}{extent=} {group=} {shapes=} {n=} {data=} {position=} {usage}"
        assert usage.reads or not array.read_old, context
        assert usage.writes or not array.written, context
        if usage.overwrites:
            claims["overwrites"] += 1
            assert len({element for _, element in array.written}) == length * width, context
        if usage.halo is not None:
            claims["halo"] += 1
            claims["scaled"] += usage.rate > 1
            claims["later"] += usage.axis > 0
            (low, high), length = usage.halo, array.shape[usage.axis]
            for item, key in array.rows:
                first, row = usage.rate * item, key[usage.axis]
                assert (row - first - low) % length <= high - low, context
                assert usage.wraps or low <= row % length - first <= high, context


def test_no_claim_about_a_random_kernel_is_false():
    claims = Counter()
    for seed in range(500 * EFFORT):
        writer = Toucher(seed, rank=1 + seed % 2, grouped=seed % 3 == 0)
        source, pick = writer.source(), writer.pick
        rows, columns = pick(4, 6, 12), pick(1, 2)
        extent = (rows, columns)[: writer.rank]
        group = (pick(1, 2, rows), pick(1, columns))[: writer.rank] if writer.grouped else None
        shapes = [(rows + pick(0, 0, 0, -1, 1, -3), pick(1, columns)) for _ in "xy"]
        data = np.array([pick(-2, 0, 1, 5) for _ in range(5)], np.int32)
        check_claims(source, extent, group, shapes, pick(1, 2, 3, rows), data, claims)
    assert claims["overwrites"] > 15 and claims["halo"] > 150
    assert claims["scaled"] > 5 and claims["later"] > 5


@pytest.mark.parametrize(
    "step",
    [
        "if i + int(x[i]) == {k}:\n        return",
        "v{k} = i + {k}\n    if v{k} % 7 == 3 and x[i] > 0:\n        y[i] += v{k}",
    ],
    ids=["guards", "variables"],
)
def test_the_work_of_analysis_grows_with_the_source_and_no_faster(step):
    def calls(count):
        lines = "".join(f"    {step.format(k=k)}\n" for k in range(count))
        source = f"def generated(i, x, y):\n{lines}    y[i] = 1\n"
        launch, profile = (
            Launch(define(source), (4096,), *[Shaped((4096,))] * 2),
            cProfile.Profile(),
        )
        profile.runcall(launch.analysis)
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(200) < 5 * calls(50)
