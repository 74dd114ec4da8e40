"""A compiled kernel is used again only by the plugin that built it, unchanged."""

import importlib.metadata
import sys

import pytest

from hetmem._api import discovery
from hetmem._kernel import programs

PLUGIN = """
import hetmem_cpu
from hetmem import backend as hb
from .flags import FLAGS

def discover():
    device = hetmem_cpu.hetmem_backend().discover()[0]
    device.compile = lambda source, binary: Program(binary)
    return [device]

class Program:
    def __init__(self, binary):
        self.cached, self.binary = binary is not None, binary or FLAGS.encode()

@hb.hookimpl
def hetmem_backend():
    return hb.Backend(interface=1, discover=discover)
"""


class Source(str):
    function = None


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    """Install a plugin, start it afresh, and compile one kernel."""
    monkeypatch.setenv("HETMEM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def run(flags, version):
        files = {"cached/__init__.py": PLUGIN, "cached/flags.py": f"FLAGS = {flags!r}"}
        files["cached.dist-info/METADATA"] = f"Name: cached\nVersion: {version}\n"
        files["cached.dist-info/entry_points.txt"] = "[cached]\ncached = cached\n"
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        importlib.invalidate_caches()
        (point,) = importlib.metadata.Distribution.at(tmp_path / "cached.dist-info").entry_points
        (acc,) = discovery._start("cached", point).accelerators
        program = acc.__hetmem__.programs.get(Source("a kernel"))
        del sys.modules["cached"], sys.modules["cached.flags"], programs.PLUGINS["cached"]
        return program.binary, program.cached

    return run


def test_a_new_source_or_version_of_the_plugin_compiles_again(compiled):
    assert compiled("-O2", "1") == (b"-O2", False)
    assert compiled("-O2", "1") == (b"-O2", True)
    assert compiled("-O0", "1") == (b"-O0", False)
    assert compiled("-O0", "2") == (b"-O0", False)
