"""What tells one build of a plugin from another, so that the kernel cache never mixes them."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from hetmem._errors import is_interrupt
from hetmem._folders import fetch
from hetmem.backend import Device

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

_LARGEST_READ = 1 << 20
"""A larger file, such as a bundled compiler, counts by its size and its time of change."""


def fingerprint(point: EntryPoint, devices: Iterable[Device]) -> str:
    """A hash of the plugin's version, and of the files of its packages as they are now.

    Call it as the plugin loads. Later, the files may be newer than the code that is running.
    """
    digest = hashlib.sha256()
    modules = {point.module} | {base.__module__ for d in devices for base in type(d).__mro__}
    if (dist := point.dist) is not None:
        digest.update(f"{dist.version} {dist.read_text('RECORD')}".encode())
        if dist.name != "hetmem":  # Its other packages are other plugins.
            modules.update((dist.read_text("top_level.txt") or "").split())
    packages = {module.partition(".")[0] for module in modules} - {"hetmem", "abc", "builtins"}
    for file in (file for package in sorted(packages) for file in _files(package)):
        facts = file.stat()
        content = fetch(file) if facts.st_size <= _LARGEST_READ else None
        digest.update(f"\0{file.name}\0{facts.st_size}\0".encode(errors="replace"))
        digest.update(str(facts.st_mtime_ns).encode() if content is None else content)
    return digest.hexdigest()


def _files(package: str) -> Iterator[Path]:
    try:
        spec = find_spec(package)
    except ValueError as error:  # A module that was made in memory has no spec.
        if is_interrupt(error):
            raise
        return
    found = [Path(spec.origin)] if spec and spec.origin else []
    for folder in (spec and spec.submodule_search_locations) or ():
        found += Path(folder).rglob("*")
    yield from sorted({f for f in found if f.parent.name != "__pycache__" and f.is_file()})
