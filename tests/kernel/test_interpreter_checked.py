"""Checked mode reports each kind of fault with its line, and nothing for correct kernels."""

import itertools
import textwrap

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hetmem._errors import KernelError
from hetmem._kernel.interpreter import batch
from tests.kernel.interpreting import define, run

HEAD = "def k(i, x, y):\n    me = hm.local_id(); tile = hm.local(4, 'i8')\n"


@pytest.fixture(params=[4, 1 << 16], ids=["a group a batch", "one batch"])
def batched(request, monkeypatch):
    monkeypatch.setattr(batch, "_MOST_LANES", request.param)


def check(*lines, written=None):
    kernel = define(HEAD + textwrap.indent("\n".join(lines), "    "))
    x, y = np.arange(12), np.zeros(12, int)
    run(12, kernel, x, y, group=4, checked=True, written=written)
    return y


@pytest.mark.usefixtures("batched")
@pytest.mark.parametrize(
    ("lines", "report"),
    [
        (["y[0] = i"], r"writes y\[0\], .* data race"),
        (["y[me] = i"], "another work-item writes it.* data race"),
        (["y[x[i] // 2] += 1"], "data race"),
        (["v = y[i - 1]", "y[i] = v"], r"reads it \(latest at line 3"),
        (["y[i] = 1", "hm.barrier()", "v = y[(i + 4) % 12]"], "data race"),
        (["hm.atomic_add(y, 0, 1)", "v = y[0]"], "atomically updates it"),
        (["tile[me] = i", "y[i] = tile[3 - me]"], r"reads tile\[3\].*Put hm.barrier\(\)"),
        (
            ["tile[me] = i", "hm.barrier()", "v = tile[3 - me]", "tile[me] = v"],
            r"writes tile\[0\].*Put hm.barrier\(\)",
        ),
        (["if me < 3:", "    hm.barrier()"], "only 3 of the 4"),
        (["if i == 9: return", "hm.barrier()"], "work-item 8 waits at a divergent barrier"),
        (["for k in range(me + 1):", "    hm.barrier()"], "divergent barrier"),
        (["if me: tile[me] = 1", "hm.barrier()", "v = tile[me]"], r"tile\[0\].*never written"),
        (["if i < 4: tile[me] = 1", "v = tile[me]"], "work-item 4 reads .*never written"),
        (["hm.atomic_add(tile, 0, 1)"], "never written"),
        (["t = hm.private(2, int)", "t[0] = 1", "v = t[i % 2]"], r"1 reads t\[1\].*never written"),
    ],
)
def test_a_fault_is_reported_with_its_line(lines, report):
    with pytest.raises(KernelError, match=report) as caught:
        check(*lines)
    if "(i + 4)" not in lines[-1]:  # a race between groups is seen at whichever access is later
        assert f"line {len(lines) + 2}\n    {lines[-1].strip()}" in str(caught.value)


@pytest.mark.usefixtures("batched")
def test_a_reduction_with_group_wide_branches_is_clean():
    y = check(
        "if hm.group_id() == 1: return",
        "tile[me] = x[i]",
        "step = 2",
        "while step:",
        "    hm.barrier()",
        "    if me < step: tile[me] += tile[me + step]",
        "    step //= 2",
        "for k in range(hm.group_id() + 1): hm.barrier()",
        "hm.atomic_add(y, 0, tile[0])",
    )
    assert y[0] == 4 * (6 + 38)


def test_fields_of_one_record_do_not_race():
    kernel = define("def k(i, p):\n    p[i]['a'] = 1\n    p[i - 1]['b'] = 2")
    p = np.zeros(3, [("a", "u1"), ("b", "u1")])
    run(3, kernel, p, checked=True)
    assert p.tolist() == [(1, 2)] * 3


def test_the_written_mask_is_obeyed_and_kept_up():
    mask = np.zeros(12, bool)
    check("if i % 2: y[i] = 1; y[i] += 1", written={1: mask})
    assert mask.tolist() == [False, True] * 6
    check("v = y[i | 1]", written={1: mask})
    with pytest.raises(KernelError, match=r"work-item 0 reads y\[0\].*never written"):
        check("y[i] += 1", written={1: mask})


STEPS = {"read": "v = y[{}]", "write": "y[{}] = i", "atomic": "hm.atomic_add(y, {}, 1)"}
ACCESS = st.tuples(
    st.sampled_from(sorted(STEPS)),
    st.dictionaries(st.integers(0, 7), st.integers(-2, 1), max_size=2),
)


@settings(max_examples=120, derandomize=True, deadline=None)
@given(st.lists(st.none() | ACCESS, max_size=6), st.sampled_from([2, 1 << 16]))
def test_races_are_reported_just_when_some_pair_of_accesses_races(steps, lanes):
    lines, events, epoch = ["def k(i, at, y):", "hm.group_id()"], [], 0
    at = np.full((len(steps), 8), 99)
    for number, step in enumerate(steps):
        if step is None:
            lines.append("hm.barrier()")
            epoch += 1
            continue
        lines.append(f"if at[{number}, i] < 99: " + STEPS[step[0]].format(f"at[{number}, i]"))
        for item, element in step[1].items():
            at[number, item] = element
            events.append((step[0], item, element % 2, epoch))
    racy = any(
        a[1] != b[1] and a[2] == b[2] and (a[0] != b[0] or a[0] == "write")
        for a, b in itertools.combinations(events, 2)
        if a[1] // 4 != b[1] // 4 or a[3] == b[3]
    )
    reported = False
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(batch, "_MOST_LANES", lanes)
        try:
            run(8, define("\n    ".join(lines)), at, np.zeros(2, int), group=4, checked=True)
        except KernelError as error:
            reported = "data race" in str(error)
    assert reported == racy
