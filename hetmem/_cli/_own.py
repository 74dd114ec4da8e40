"""Loading the user's `Workload`, from `FILE.py:NAME` or `module:NAME`."""

import os
import sys
from importlib import import_module
from pathlib import Path
from runpy import run_path

from hetmem._bench.timing import explained
from hetmem._bench.workloads import Named, Workload
from hetmem._cli._output import UsageError


def is_own(text: str) -> bool:
    return ":" in text or text.lower().endswith(".py")


def load(text: str) -> Named:
    """A file's path may hold colons too. A file's only workload needs no name."""
    source, _, name = (text, "", "") if text.lower().endswith(".py") else text.rpartition(":")
    source, name = source.strip(), name.strip()
    path = Path(source).expanduser()
    is_file = source.lower().endswith(".py") or path.name != source or path.is_file()
    if is_file and not path.is_file():
        raise UsageError(f"{source} is not a file. Write --workload FILE.py:NAME or module:NAME.")
    # As for `python FILE.py` and `python -m module`, its neighbours can be imported.
    sys.path.insert(0, str(path.resolve().parent) if is_file else os.getcwd())
    try:
        members = run_path(str(path.resolve())) if is_file else vars(import_module(source))
    except (Exception, SystemExit) as error:
        raise UsageError(f"{source} cannot be imported: {explained(error)}") from None
    found = [key for key, value in members.items() if isinstance(value, Workload)]
    matches = [name] if name in found else [k for k in found if name.lower() in (k.lower(), "")]
    if len(matches) != 1:
        way = f"Name one of: {', '.join(found)}." if found else "Define NAME = Workload(run, make)."
        what = f"no hetmem.bench.Workload named {name!r}" if name else f"{len(found)} workloads"
        raise UsageError(f"{source} has {what}. {way}")
    own = members[matches[0]]
    return Named(own.run, own.make, own.expected, name=matches[0])
