"""`hetmem devices`: the accelerators, their memory kinds and their limits."""

from __future__ import annotations

import argparse
from dataclasses import asdict
from typing import Any

import hetmem as hm
from hetmem._cli import _options
from hetmem._cli._output import console, print_json, printable, table
from hetmem._units import size_text

_EMULATED = {"host": "mirrored", "shared": "migrated"}


def add_parser(subparsers: Any) -> None:
    summary = "list the accelerators, best first, with their memory kinds and limits"
    _options.add_json(subparsers.add_parser("devices", help=summary, description=summary))


def run(args: argparse.Namespace) -> int:
    found = [_facts(acc) for acc in _options.accelerators(None)]
    if args.json:
        print_json({"format": "hetmem-devices", "version": 1, "accelerators": found})
        return 0
    names, memory, limits = table(), table(), table()
    for heading in ("accelerator", "type", "name", "driver"):
        names.add_column(heading, overflow="fold", no_wrap=heading in ("accelerator", "type"))
    for heading in (
        "accelerator",
        "device",
        "host",
        "shared",
        "zero-copy",
        "CPU access",
        "doubles",
    ):
        memory.add_column(heading)
    limits.add_column("accelerator")
    for heading in ("memory", "one allocation", "constant", "local", "group size"):
        limits.add_column(heading, justify="right")
    for facts in found:
        name = printable(facts["id"])
        names.add_row(name, *(printable(facts[key]) for key in ("type", "name", "driver")))
        memory.add_row(
            name,
            *facts["kinds"].values(),
            "yes" if facts["supports_cpu_shared_memory"] else "no",
            facts["default_cpu_access"],
            "yes" if facts["doubles"] else "no",
        )
        *sizes, group_size = facts["limits"].values()
        limits.add_row(name, *map(size_text, sizes), str(group_size))
    for part in (names, "", memory, "", limits, "", "Is one missing? Run `hetmem doctor`."):
        console().print(part)
    return 0


def _facts(acc: hm.Accelerator) -> dict[str, Any]:
    info = acc.__hetmem__.info
    return {
        "id": acc.id,
        "backend": acc.backend,
        "name": acc.name,
        "type": acc.type,
        "driver": info.driver,
        "kinds": {"device": "native"}
        | {kind: "native" if kind in info.kinds else how for kind, how in _EMULATED.items()},
        "supports_cpu_shared_memory": acc.supports_cpu_shared_memory,
        "default_cpu_access": acc.default_cpu_access,
        "doubles": info.doubles,
        "limits": asdict(acc.limits),
    }
