"""Options that several commands share."""

from __future__ import annotations

import argparse
import re

import hetmem as hm
from hetmem._api.discovery import select
from hetmem._options import as_list

_SIZE = re.compile(r"(\d{1,15}(?:\.\d+)?) ?(?:([kmgt])(i?))?(b?)", re.IGNORECASE)


def size(text: str) -> int:
    """Bytes, from `4096`, `64MiB`, `64M` (the same) or `1.5GB` (powers of ten)."""
    match = _SIZE.fullmatch(text.strip())
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size; write one like 64MiB")
    number, prefix, binary, suffix = match.groups()
    base: int = 1000 if suffix and not binary else 1024
    return int(float(number) * base ** " kmgt".index((prefix or " ").lower()))


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON, for programs")


def selectors(text: str) -> str:
    """A list that names something, so that an unset shell variable does not pass for `all`."""
    if not as_list(text):
        raise argparse.ArgumentTypeError(f"{text!r} names no accelerator; write gpu, cuda:0 or all")
    return text


def add_accelerator(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--accelerator",
        action="append",
        type=selectors,
        metavar="A",
        help="such as gpu, cuda:0 or sycl,opencl:cpu; may be repeated (default: all)",
    )


def accelerators(lists: list[str] | None) -> list[hm.Accelerator]:
    """Those selected, or else all. With none at all, the error says why."""
    return select(",".join(lists)) if lists else hm.accelerators() or [hm.accelerator()]
