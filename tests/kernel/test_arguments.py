"""A kernel takes its arguments, and its outside names, as a Python function does."""

import dataclasses
import gc
import pickle
import warnings
import weakref
from typing import NamedTuple

import numpy as np
import pytest

import hetmem as hm
from tests.kernel.interpreting import define


@pytest.fixture
def queue():
    return hm.Queue(hm.accelerator("cpu:1"))


class Line(NamedTuple):
    slope: float
    offsets: np.ndarray


@dataclasses.dataclass
class Model:
    line: Line
    limits: tuple
    mode: str = "clip"


@hm.function
def double(v):
    return 2 * v


@hm.function
def negate(v):
    return -v


@hm.kernel
def evaluate(i, x, model, bias=None, finish=double, *, gain=1):
    v = model.line.slope * x[i] + model.line[1][i]
    low, high = model.limits
    if model.mode == "clip":
        v = min(max(v, low), high)
    if bias is not None:
        v += bias[i]
    x[i] = gain * finish(v)


def test_defaults_keywords_tuples_dataclasses_none_and_helpers(acc):
    model = Model(Line(2.0, np.arange(4.0)), (1, 6))
    calls = [
        ((model,), {}),
        ((model, np.ones(4)), {"gain": 3}),
        ((), {"model": dataclasses.replace(model, mode="free"), "finish": negate}),
        ((dataclasses.replace(model, limits=(2, 4)),), {}),
    ]
    for args, named in calls:
        x, expected = np.arange(4.0), np.arange(4.0)
        for i in range(4):
            evaluate.__wrapped__(i, expected, *args, **named)
        acc.queue.parallel_for(4, evaluate, x, *args, **named)
        assert x.tolist() == expected.tolist()


def test_one_parameter_takes_an_array_a_tuple_and_none_in_turn(queue):
    kernel, x = define("def k(i, x, a):\n    x[i] = -1 if a is None else a[i]"), np.zeros(2)
    for given in [np.array([1, 2]), np.array([3, 4]), (5, 6), None, np.array([7, 8]), (9, 0.5)]:
        queue.parallel_for(2, kernel, x, given)
        assert x.tolist() == ([-1, -1] if given is None else list(given))


@pytest.mark.parametrize(
    ("args", "named", "message"),
    [
        ((), {}, "`a` is missing"),
        ((1, 2, 3), {}, "`c` must be given by keyword"),
        ((1,), {"a": 1}, "`a` is given twice"),
        ((1,), {"grup": 1}, "`grup` is unexpected"),
        ((1,), {"group": 1}, "`group=` is a keyword of parallel_for"),
        (([1, 2],), {}, "`a` is a list"),
        (((1, {}),), {}, r"`a\[1\]` is a dict"),
        ((lambda v: v,), {}, "`a` is a .*@hm.function"),
        ((np.ma.masked_array([1.0]),), {}, "`a` is a MaskedArray"),
    ],
)
def test_a_wrong_call_is_refused_by_the_parameters_name(queue, args, named, message):
    kernel, x = define("def k(i, x, a, group=2, *, c=3):\n    x[i] = group + c"), np.zeros(1)
    for _ in range(2):
        queue.parallel_for(1, kernel, x, 1)
    with pytest.raises(TypeError, match=message):
        queue.parallel_for(1, kernel, x, *args, **named)
    queue.parallel_for(1, kernel, x, 1, 5, group=1)
    assert x[0] == 8


def test_a_method_is_told_what_to_write(queue):
    class Stepper:
        @hm.kernel
        def step(self, i, x):
            x[i] = 1

        def plain(self, i, x):
            x[i] = 1

    with pytest.raises(TypeError, match="inside a method"):
        queue.parallel_for(1, Stepper().step, np.zeros(1))
    with pytest.raises(TypeError, match="inside a method"):
        hm.kernel(Stepper().plain)


def outside(body, **names):
    """A kernel of `x`, and its globals."""
    kernel = define(f"def k(i, x):\n    {body}", **names)
    return kernel, kernel.__wrapped__.__globals__


def result(queue, kernel):
    x = np.zeros(2)
    queue.parallel_for(2, kernel, x)
    return x.tolist()


def test_a_helper_that_is_redefined_is_followed(queue):
    kernel, names = outside("x[i] = f(GAIN)", f=double, GAIN=3)
    assert result(queue, kernel) == result(queue, kernel) == [6, 6]
    names["f"] = negate
    assert result(queue, kernel) == [-3, -3]
    names["f"] = "a name that is now used for something else"
    assert result(queue, kernel) == [-3, -3]
    del names["f"]
    assert result(queue, kernel) == [-3, -3]


def test_so_is_a_name_that_stood_for_a_librarys_function(queue):
    kernel, names = outside("x[i] = f(-3)", f=abs)
    for function, expected in ((abs, 3), (double, -6), (np.square, 9), (negate, 3)):
        names["f"] = function
        assert result(queue, kernel) == result(queue, kernel) == [expected] * 2


def test_helpers_that_are_spelt_alike_keep_their_own_arrays(queue):
    def reading(table):
        @hm.function
        def read(k):
            return table[k]

        return read

    kernel, x = define("def k(i, x, f):\n    x[i] = f(i)"), np.zeros(1)
    helpers = {value: reading(np.full(1, value)) for value in (1.0, 2.0)}
    for value in (1.0, 2.0, 1.0, 2.0):
        queue.parallel_for(1, kernel, x, helpers[value])
        assert x[0] == value


def test_a_dataclass_that_is_changed_in_place_warns(queue):
    model = Model(None, (1, 2))
    kernel, _ = outside("whole = MODEL; x[i] = whole.limits[i]", MODEL=model)
    assert result(queue, kernel) == result(queue, kernel) == [1, 2]
    model.limits = (3, 4)
    with pytest.warns(hm.KernelWarning, match="`MODEL` has changed"):
        assert result(queue, kernel) == [1, 2]


def test_a_pandas_index_cannot_be_written(queue):
    index = pytest.importorskip("pandas").Index([3, 4])
    with pytest.raises(hm.AccessError, match="read-only"):
        queue.parallel_for(2, define("def k(i, x):\n    x[i] = 9"), index)


def test_so_is_a_helper_of_a_helper(queue):
    inner = double

    @hm.function
    def outer(v):
        return inner(v) + 1

    kernel, _ = outside("x[i] = f(3)", f=outer)
    assert result(queue, kernel) == result(queue, kernel) == [7, 7]
    inner = negate
    assert result(queue, kernel) == [-2, -2]


def test_an_outside_number_stays_fixed_and_warns_once(queue):
    kernel, names = outside("x[i] = f(GAIN)", f=double, GAIN=1000.0)
    with warnings.catch_warnings(action="error"):
        assert result(queue, kernel) == [2000, 2000]
        names["GAIN"] = float("1000")
        assert result(queue, kernel) == [2000, 2000]
    names["GAIN"] = 5
    with pytest.warns(hm.KernelWarning, match=r"(?s)`GAIN` has changed.*line 2") as seen:
        assert result(queue, kernel) == [2000, 2000]
        names |= {"GAIN": 6, "f": negate}
        assert result(queue, kernel) == [-1000, -1000]
    assert len(seen) == 1


def test_an_outside_array_is_read_afresh(acc):
    table = np.array([1.0, 2])
    kernel, names = outside("x[i] = TABLE[i] + TABLE.shape[0] + 0 * TABLE.size", TABLE=table)
    assert result(acc.queue, kernel) == [3, 4]
    table[0] = 5
    assert result(acc.queue, kernel) == [7, 4]
    for replacement in (np.array([1.0, 2, 3]), hm.Buffer(np.array([1.0, 2, 3]))):
        names["TABLE"] = replacement
        assert result(acc.queue, kernel) == [4, 5]


def test_the_length_of_an_outside_array_is_an_ordinary_number(queue):
    kernel, _ = outside("x[i] = HUGE.shape[0] + HUGE.size", HUGE=np.zeros(1000))
    with hm.trace() as trace:
        assert result(queue, kernel) == result(queue, kernel) == [2000, 2000]
    assert sum(transfer.nbytes for transfer in trace.transfers) == 32


def test_a_pickle_has_the_settings_the_defaults_and_the_outside_arrays(queue):
    table = np.array([1.0, 2])

    @hm.kernel(check_bounds=False)
    def lookup(i, x, f=negate):
        x[i] = f(table[int(x[i]) + i])

    restored = pickle.loads(pickle.dumps(lookup))
    token = lookup.__dask_tokenize__()
    table[0] = 9
    assert result(queue, restored) == [-1, -2] and lookup.__dask_tokenize__() != token
    queue.parallel_for(2, restored, x := np.zeros(2), double)
    assert x.tolist() == [2, 4]
    assert "axis 0" not in restored.explain(2, x, on=hm.accelerator("cpu:1"))


class Owner:
    def __init__(self):
        self.rate, self.table, self.state = 2.0, np.array([1.0, 2]), np.ones(1000)

    def kernel(self):
        @hm.kernel
        def k(i, x):
            x[i] = self.rate * self.table[i]

        return k


def test_a_kernel_keeps_the_values_that_it_names_and_not_their_owner(queue):
    owner = Owner()
    kernel, state = owner.kernel(), weakref.ref(owner.state)
    assert result(queue, kernel) == [2, 4]
    owner.table = np.array([3.0, 4])
    assert result(queue, kernel) == [6, 8]
    del owner
    gc.collect()
    assert state() is None and result(queue, kernel) == [6, 8]
    assert result(queue, pickle.loads(pickle.dumps(kernel))) == [6, 8]


def test_a_variable_that_gets_another_owner_is_followed(queue):
    owner = Owner()

    @hm.kernel
    def k(i, x):
        x[i] = owner.table[i]

    assert result(queue, k) == [1, 2]
    owner = Owner()
    owner.table[0] = 5
    assert result(queue, k) == [5, 2]


def test_dropped_kernels_free_their_programs_and_like_ones_share_one(acc, monkeypatch):
    if acc.backend in ("cpu", "cuda"):
        pytest.skip("it has no programs to free")
    device, made = acc.__hetmem__.device, []
    compile_ = device.compile

    def counted(source, binary):
        made.append(weakref.ref(program := compile_(source, binary)))
        return program

    monkeypatch.setattr(device, "compile", counted)
    programs = acc.__hetmem__.programs
    monkeypatch.setattr(programs, "_recent", type(programs._recent)(maxlen=2))
    for value in (0.125, 0.125, 0.125, 0.25, 0.375, 0.625):
        assert result(acc.queue, outside("x[i] = A", A=value)[0]) == [value] * 2
    gc.collect()
    assert [program() is not None for program in made] == [False, False, True, True]
