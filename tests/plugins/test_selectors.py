"""Selectors, on a machine with made-up backends."""

from dataclasses import replace

import pytest
from hetmem_cpu import hetmem_backend

import hetmem as hm
from hetmem._api import discovery
from hetmem._api.discovery import Finding, select


@pytest.fixture
def install(monkeypatch):
    """Replaces the backends by these, and gives the names of those that have been started."""

    def install(**backends):
        started = []

        def start(name, point):
            started.append(name)
            devices = [hetmem_backend().discover()[0] for _ in backends[name]]
            for device, kind in zip(devices, backends[name], strict=True):
                device.info = replace(device.info, type=kind)
            return Finding(name, tuple(hm.Accelerator(name, *pair) for pair in enumerate(devices)))

        monkeypatch.setattr(discovery, "_entry_points", lambda: {n: [None] for n in backends})
        monkeypatch.setattr(discovery, "_findings", {})
        monkeypatch.setattr(discovery, "_start", start)
        return started

    return install


@pytest.fixture
def machine(install):
    return install(one=["cpu", "integrated_gpu"], Two=["integrated_gpu", "discrete_gpu", "cpu"])


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        ("gpu", "Two:1"),
        (" GPU\n", "Two:1"),
        ("one", "one:0"),
        ("ONE:1", "one:1"),
        (" two : 2 ", "Two:2"),
        ("one:gpu", "one:1"),
        ("two:GPU", "Two:1"),
        ("Two:cpu", "Two:2"),
    ],
)
def test_a_selector_finds_its_accelerator(machine, monkeypatch, selector, expected):
    monkeypatch.setenv("HETMEM_ACCELERATOR", selector)
    assert hm.accelerator(selector).id == hm.accelerator().id == expected


def test_a_backends_selector_starts_no_other(machine):
    hm.accelerator("ONE:gpu")
    assert machine == ["one"]


@pytest.mark.parametrize(
    ("selectors", "best", "whole"),
    [
        ("one, GPU,", "one:0 Two:1", "one:0 one:1 Two:1"),
        ("two:cpu,Two:2,one:gpu", "Two:2 one:1", "Two:2 one:1"),
        ("one:0, All", *["one:0 Two:1 one:1 Two:0 Two:2"] * 2),
    ],
)
def test_a_list_selects_each_once_in_its_order(machine, selectors, best, whole):
    assert [acc.id for acc in select(selectors)] == best.split()
    assert [acc.id for acc in select(selectors, whole_backends=True)] == whole.split()


@pytest.mark.parametrize(
    ("selector", "message"),
    [
        ("gpu", r"No backend found a GPU.\s+one: it offers one:0 \(cpu\)"),
        ("one:gpu", r"one: it offers one:0 \(cpu\)"),
        ("one:1", "it offers one:0"),
        ("one:", "it offers one:0"),
        ("other", r"no such backend is installed \(installed: one\)"),
        ("GPU:0", r'Write "gpu" .*\(installed: one\)'),
        ("", r"name a backend.*\(installed: one\)"),
        ("one,one", "Only one can be selected here"),
        ("all", "Only one can be selected here"),
    ],
)
def test_a_selector_that_finds_nothing_says_what_there_is(install, selector, message):
    install(one=["cpu"])
    with pytest.raises(hm.AcceleratorNotFoundError, match=message):
        hm.accelerator(selector)


def test_a_backend_keeps_its_exact_name(install):
    install(gpu=["cpu"], all=["cpu"], ONE=["discrete_gpu"], one=["cpu"])
    assert [acc.id for acc in select("gpu,all,one,ONE")] == ["gpu:0", "all:0", "one:0", "ONE:0"]


def test_a_backend_is_disabled_in_any_letter_case(monkeypatch):
    monkeypatch.setattr(discovery, "_findings", {})
    monkeypatch.setenv("HETMEM_DISABLE", "sycl, CPU ")
    with pytest.raises(hm.AcceleratorNotFoundError, match="left out by HETMEM_DISABLE"):
        hm.accelerator("cpu")


def test_dask_spreads_workers_over_the_best_gpu_and_its_like(install):
    pytest.importorskip("distributed")
    from hetmem.dask import _candidates

    install(one=["discrete_gpu", "cpu", "discrete_gpu"])
    assert _candidates(("GPU",)) == _candidates((" ONE",)) == ["one:0", "one:2"]
