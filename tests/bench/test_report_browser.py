"""The report's page, in a real browser that has no network."""

import os
import shutil
from importlib.util import find_spec

import pytest

from hetmem._cli import main
from tests.bench.result_files import NEW, TIME, asv_run, compare_run

SCRIPT = "<script>document.title='ran'</script><img src=x>"
FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--disable-dev-shm-usage",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--window-size=1200,900",
)


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    programs = {name: shutil.which(name) for name in ("chromium", "chromedriver")}
    lacking = [name for name, path in programs.items() if not path]
    lacking += [name for name in ("selenium", "matplotlib") if not find_spec(name)]
    if lacking:
        stop = pytest.fail if os.environ.get("HETMEM_EXPECT_BROWSER") == "1" else pytest.skip
        stop(f"needs {', '.join(lacking)}")
    from selenium import webdriver

    def change(name, parameters, value):
        if name == TIME and parameters[:3] == ("auto", "1MiB", "passes_8"):
            return None
        return 1.5 * value if name == TIME and parameters[0] == "copy" else value

    folder = tmp_path_factory.mktemp("report")
    asv_run(folder, device=SCRIPT)
    asv_run(folder, NEW, device=SCRIPT, change=change)
    compare_run(folder / "compare.json", device="=1+1", workload="<b>bold")
    (folder / "<i>cut.json").write_text("{")
    assert main(["report", str(folder), "--html", str(folder / "page.html")]) == 0
    # Alone in a folder, the page cannot lean on any other file.
    alone = (folder / "page.html").rename(tmp_path_factory.mktemp("alone") / "page.html")

    options = webdriver.ChromeOptions()
    options.binary_location = programs["chromium"]
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0
    profile = f"--user-data-dir={tmp_path_factory.mktemp('profile')}"
    for flag in (*FLAGS, profile, *["--no-sandbox"] * as_root):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(programs["chromedriver"])) as browser:
        browser.set_network_conditions(offline=True, latency=0, throughput=0)
        browser.get(alone.as_uri())
        yield browser


def select(page, selector):
    return page.find_elements("css selector", selector)


def test_the_plots_are_drawn_and_nothing_is_fetched(page):
    images = select(page, "#accelerator-0 img")
    titles = [image.get_attribute("alt") for image in images]
    assert titles == ["Crossover", "The limit and the peers", "History"]
    assert all(image.get_property("naturalWidth") > 400 for image in images)
    assert page.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert page.get_log("browser") == []


def test_the_map_gives_each_winner_its_own_colour(page):
    (once, *_), (often, *_) = (select(page, f".map .{name}") for name in ("zero_copy", "copy"))
    assert once.text.startswith("zero_copy 3.0x")
    assert often.text.startswith("copy 2.7x")
    colours = {cell.value_of_css_property("background-color") for cell in (once, often)}
    assert len(colours - {"rgba(0, 0, 0, 0)"}) == 2


def test_names_stay_text(page):
    assert [name.text for name in select(page, "#summary dt span")] == [SCRIPT, "=1+1"]
    assert "<b>bold" in select(page, "#accelerator-1")[0].text
    assert page.title == "hetmem on box"
    assert select(page, "script, i, td b, img:not([alt])") == []


def test_what_was_left_out_and_what_got_worse_are_in_view(page):
    left_out = select(page, "#problems")[0].text
    assert "<i>cut.json" in left_out
    assert "passes_8 auto 1 MiB pinned" in left_out
    assert "1.50x" in select(page, "#changes")[0].text


def test_links_and_folds_work(page):
    select(page, "#summary a")[1].click()
    assert page.execute_script("return scrollY") > 0
    (table,) = select(page, "#accelerator-1 details table")
    assert not table.is_displayed()
    select(page, "#accelerator-1 summary")[0].click()
    assert "2 MiB" in table.text


def test_it_fits_a_narrow_window(page):
    page.set_window_size(500, 900)
    try:
        assert page.execute_script("return document.body.scrollWidth <= innerWidth")
    finally:
        page.set_window_size(1200, 900)
