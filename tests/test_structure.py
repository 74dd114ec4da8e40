"""The package's modules import one another in one direction only."""

import ast
import graphlib
from pathlib import Path

import pytest

import hetmem

PACKAGES = Path(hetmem.__file__).parent.parent
ROOTS = [PACKAGES, PACKAGES / "plugins"]


def imports_of(text, modules):
    """All that a source imports, in functions and under TYPE_CHECKING too."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                whole = f"{node.module}.{alias.name}"
                yield whole if whole in modules else node.module


def check_for_cycles(sources):
    graph = {name: set(imports_of(text, sources)) - {name} for name, text in sources.items()}
    graphlib.TopologicalSorter(graph).prepare()


def test_no_modules_import_each_other_in_a_cycle():
    sources = {
        ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): (
            path.read_text(encoding="utf-8")
        )
        for root in ROOTS
        for path in root.glob("hetmem*/**/*.py")
    }
    assert len(sources) > 100
    check_for_cycles(sources)


def test_a_cycle_through_a_function_is_found():
    with pytest.raises(graphlib.CycleError):
        check_for_cycles({"p.a": "from p import b", "p.b": "def f():\n    from p.a import x"})
