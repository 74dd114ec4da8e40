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
            _zero_copy(facts),
            facts["default_cpu_access"],
            "yes" if facts["doubles"] else "no",
        )
        *sizes, group_size = facts["limits"].values()
        limits.add_row(name, *map(size_text, sizes), str(group_size))
    advice = [line for facts in found if (line := _advice(facts, found))]
    advice.append("Is one missing? Run `hetmem doctor`.")
    for part in (names, "", memory, "", limits, "", *advice):
        console().print(part)
    return 0


def _zero_copy(facts: dict[str, Any]) -> str:
    if facts["ordinary_arrays_in_place"]:
        return "yes"
    return "hm.empty" if facts["kinds"]["host"] == "native" else "no"


def _advice(facts: dict[str, Any], found: list[dict[str, Any]]) -> str | None:
    """For an accelerator that copies ordinary arrays: the ways to use its hardware in place."""
    if facts["ordinary_arrays_in_place"]:
        return None
    ways = [
        f"use {other['id']}"
        for other in found
        if other["name"] == facts["name"] and other["ordinary_arrays_in_place"]
    ]
    ways += ["make them with hm.empty()"] * (facts["kinds"]["host"] == "native")
    text = f"{facts['id']} copies ordinary arrays. For zero-copy, {', or '.join(ways)}."
    return printable(text) if ways else None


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
        "ordinary_arrays_in_place": bool(info.shares_host_memory),
        "default_cpu_access": acc.default_cpu_access,
        "doubles": info.doubles,
        "limits": asdict(acc.limits),
    }
