"""Taking paths, and the names of the user and the host, out of a document that will be shared."""

from __future__ import annotations

import getpass
import os
import platform
import re
import sys
import tempfile
from contextlib import suppress
from typing import Any

from hetmem._folders import cache_folder

_FIXED = {
    "format",
    "id",
    "accelerator",
    "backend",
    "command",
    "type",
    "rule",
    "statement",
    "status",
}
"""The keys whose values are hetmem's own words. A user called `cpu` must not garble those."""
_START = r"""(?:(?:(?<![\w)\]*/<])|(?<=-[IL]))(?:~\w*|\.{1,2})?/(?![\s/*=])|(?<!\w)[A-Za-z]:[\\/]|\\\\|file://)"""
_WORD = r"""(?:[^\s"'`<>|,;]|[',;](?=\w))"""
# A path may hold spaces, so it takes in any of the next three words that has a separator.
_REST = rf"{_WORD}*(?:(?: {_WORD}+){{0,2}} {_WORD}*[\\/]{_WORD}*)*"
_QUOTED = "|".join(rf"(?<={mark}){_START}[^{mark}\n]*(?={mark}(?!\w))" for mark in "\"'`")


def _folders() -> set[str]:
    """Paths that are known whole, and so are found whatever characters they hold."""
    known = {os.path.expanduser("~"), tempfile.gettempdir(), sys.prefix, *sys.path}
    known |= {part for value in os.environ.values() for part in value.split(os.pathsep)}
    with suppress(OSError):
        known.add(os.getcwd())
    return {path for path in known if os.path.isabs(path) and len(path) > 3} | {str(cache_folder())}


def _names() -> set[str]:
    host = platform.node()
    names = {host, host.partition(".")[0], os.path.basename(os.path.expanduser("~"))}
    with suppress(OSError, KeyError, ImportError):  # A container's user may have no name.
        names.add(getpass.getuser())
    return names - {""}


def _any_of(texts: set[str]) -> str:
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


def redacted(document: Any) -> Any:
    """A copy of JSON data, with `<path>` for each path and `<name>` for the user and the host."""
    paths = re.compile(rf"{_QUOTED}|(?:(?<!\w)(?:{_any_of(_folders())})(?!\w)|{_START}){_REST}")
    names = re.compile(rf"(?<![^\W_])(?:{_any_of(_names())})(?![^\W_])")

    def hide_path(path: re.Match[str]) -> str:
        return "<path>" + path[0][len(path[0].rstrip(".:)")) :]

    def copy(value: Any, key: str = "") -> Any:
        if isinstance(value, dict):
            return {name: copy(item, name) for name, item in value.items()}
        if isinstance(value, list):
            return [copy(item, key) for item in value]
        if isinstance(value, str) and key not in _FIXED:
            return names.sub("<name>", paths.sub(hide_path, value))
        return value

    return copy(document)
