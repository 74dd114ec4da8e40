"""The package's modules import one another in one direction only."""

import ast
import graphlib
from pathlib import Path

import pytest

import hetmem

PACKAGES = Path(hetmem.__file__).parent.parent
ROOTS = [PACKAGES, PACKAGES / "plugins"]


def imports_of(text, modules):
    """All that a source imports: in functions, under TYPE_CHECKING and by a literal name too."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                whole = f"{node.module}.{alias.name}"
                yield whole if whole in modules else node.module
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            yield from (name.value for name in node.args if isinstance(name, ast.Constant))


def check_for_cycles(sources):
    graph = {name: set(imports_of(text, sources)) - {name} for name, text in sources.items()}
    # `Kernel.explain` needs an accelerator, and those are built on kernels.
    graph.get("hetmem._kernel.language", set()).discard("hetmem._api.explain")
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


@pytest.mark.parametrize("statement", ["from p.a import x", "importlib.import_module('p.a')"])
def test_a_cycle_through_a_function_is_found(statement):
    with pytest.raises(graphlib.CycleError):
        check_for_cycles({"p.a": "from p import b", "p.b": f"def f():\n    {statement}"})
