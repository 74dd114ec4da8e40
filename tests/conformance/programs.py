"""Running hetmem in a child process, with plugins that are installed only for it."""

import json
import os
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "hetmem_c"


def install(folder, distribution, entry_points):
    """Leave in `folder` the metadata through which an installed package announces its plugins."""
    metadata = folder / f"{distribution}-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(
        f"Metadata-Version: 2.1\nName: {distribution}\nVersion: 1.0\n"
    )
    lines = [f"{name} = {module}\n" for name, module in entry_points.items()]
    (metadata / "entry_points.txt").write_text("".join(["[hetmem]\n", *lines]))


def python(*arguments, path=(), cwd=None, launcher=(), **variables):
    environment = os.environ | variables
    folders = [*map(str, path), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment["PYTHONPATH"] = os.pathsep.join(folders)
    return subprocess.run(
        [*launcher, sys.executable, *map(str, arguments)],
        env=environment,
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=280,
    )


def hetmem(*arguments, **options):
    return python("-m", "hetmem", *arguments, **options)


def conforming(*arguments, **options):
    """Run `hetmem conform`, which must pass, and give the names of the rules that were held."""
    ended = hetmem("conform", *arguments, "--json", **options)
    assert ended.returncode in (0, 1), ended.stderr
    rules = [rule for a in json.loads(ended.stdout)["accelerators"] for rule in a["rules"]]
    assert not [f"{r['rule']}: {r['detail']}" for r in rules if r["status"] == "failed"]
    assert ended.returncode == 0
    return {rule["rule"] for rule in rules if rule["status"] == "passed"}
