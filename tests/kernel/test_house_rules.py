"""The compiler's modules form no cycle, and none of its stages passes over an unknown node."""

import ast
import dataclasses
import graphlib
from pathlib import Path

import pytest

import hetmem._kernel
from hetmem._kernel import ir
from hetmem._kernel.analysis.survey import Survey
from hetmem.backend import CUDA_C
from tests.kernel.launches import Launch, Shaped, gpu
from tests.kernel.random_programs import define

FOLDER = Path(hetmem._kernel.__file__).parent
TREES = {
    ".".join(("hetmem._kernel", *path.relative_to(FOLDER).with_suffix("").parts)).removesuffix(
        ".__init__"
    ): ast.parse(path.read_text())
    for path in FOLDER.rglob("*.py")
}


def imported(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield name if name in TREES else node.module


def test_no_imports_form_a_cycle():
    graphlib.TopologicalSorter({name: set(imported(t)) for name, t in TREES.items()}).prepare()


def test_every_match_over_the_ir_ends_in_assert_never():
    matches = [
        (name, node)
        for name, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Match)
        and (name.endswith(".ir") or ast.unparse(node.cases[0].pattern).startswith("ir."))
    ]
    assert len(matches) > 8
    for name, node in matches:
        assert "assert_never" in ast.unparse(node.cases[-1]), f"{name}, line {node.lineno}"


@dataclasses.dataclass(frozen=True)
class Unknown:
    pass


@pytest.mark.parametrize("dialect", [CUDA_C, None])
def test_an_unknown_statement_is_not_dropped(dialect, monkeypatch):
    launch = Launch(define("def generated(i, y):\n    y[i] = 1\n"), (4,), Shaped((4,)))
    launch.analysis()
    launch.spec.body += (Unknown(),)
    # The stages before the last would refuse it first.
    children = ir.children
    monkeypatch.setattr(ir, "children", lambda node: () if node == Unknown() else children(node))
    monkeypatch.setattr(Survey, "__init__", lambda *_: None)
    monkeypatch.setattr(Survey, "bounds", lambda _: {})
    monkeypatch.setattr("hetmem._kernel.emit.variants.copy", lambda program: program)
    with pytest.raises(AssertionError, match=r"unreachable.*Unknown") as caught:
        launch.code(gpu(dialect))
    assert caught.traceback[-2].name == "_statement"
