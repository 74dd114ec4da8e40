"""`help()` and the docs describe every field that a plugin fills in, and the rules match them."""

import dataclasses
import pydoc
import re
from fnmatch import filter as matching
from pathlib import Path

import pytest

from hetmem import backend as hb
from hetmem.testing._functions import ULPS
from hetmem.testing._rules import RULES

DOCS = Path(__file__).parents[2] / "docs"
RECORDS = [hb.Backend, hb.DeviceInfo, hb.Limits, hb.Source, hb.Dialect]


def section(page, title):
    text = (DOCS / page).read_text(encoding="utf-8")
    return re.search(rf"^#+ {title}\n(.*?)^#+ ", text, re.M | re.S)[1]


def fields(record):
    return [field.name for field in dataclasses.fields(record)]


def described_by_help(record):
    text = pydoc.render_doc(record, renderer=pydoc.plaintext)
    return re.findall(r"^ \| {6}(\w+): \S", text.partition("Attributes:")[2], re.M)


@pytest.mark.parametrize("record", [*RECORDS, hb.Memory, hb.DeviceArray])
def test_help_describes_every_field(record):
    assert described_by_help(record) == fields(record)


def test_help_describes_what_a_program_sets():
    assert described_by_help(hb.Program) == list(hb.Program.__annotations__)


@pytest.mark.parametrize("record", RECORDS)
def test_the_page_describes_every_field(record):
    table = section("plugins.md", record.__name__)
    assert re.findall(r"^\| `(\w+)` \|", table, re.M) == fields(record)


def test_the_page_names_only_rules_that_exist():
    text = (DOCS / "plugins.md").read_text(encoding="utf-8")
    areas = "|".join({name.partition(".")[0] for name in RULES} - {"info", "device"})
    named = re.findall(rf"`((?:{areas})\.[\w*-]+)`", text)
    assert named and [each for each in named if not matching(RULES, each)] == []


def test_each_function_of_the_language_is_held_to_its_stated_ulps():
    called = {
        found[1]: ulps for text, ulps in ULPS.items() if (found := re.match(r"\w+\.(\w+)", text))
    }
    listed = re.search(r"^\| `math` and NumPy .*\n.*", section("kernels.md", "Functions"), re.M)[0]
    assert set(re.findall(r"`(\w+)`", listed)) - {"math"} <= set(called)
    rows = re.findall(r"^\| (\d+) \|(.*)", section("kernels.md", "Accuracy"), re.M)
    stated = {name: int(n) for n, names in rows for name in re.findall(r"`(\S+)`", names)}
    stated["pow"] = stated.pop("**")
    assert stated == {name: ulps for name, ulps in called.items() if ulps}
