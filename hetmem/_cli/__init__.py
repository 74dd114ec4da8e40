"""The command line. Each command is a module with `add_parser(subparsers)` and `run(args)`."""

from __future__ import annotations

import argparse
import errno
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from hetmem._cli._output import UsageError, printable
from hetmem._errors import HetmemError

_COMMANDS = ("devices", "compare", "calibrate", "doctor", "report", "gate", "conform")
_INTERRUPTED, _BROKEN_PIPE = 130, 141  # What a shell reports for SIGINT and SIGPIPE.


def main(argv: Sequence[str] | None = None) -> int:
    try:
        try:
            return _dispatch(argv)
        finally:
            sys.stdout.flush()
    except KeyboardInterrupt:
        # If it passed through an `exec`, as when a dataclass is made, Python has noted it as
        # unhandled, and would end by SIGINT. The next `exec` clears that note.
        exec("")
        return _INTERRUPTED
    except (UsageError, HetmemError, OSError, MemoryError) as error:
        if _is_broken_pipe(error):
            # Python flushes once more at exit, and would complain there.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return _BROKEN_PIPE
        lines = (str(error) or type(error).__name__).split("\n")
        print("hetmem:", "\n".join(map(printable, lines)), file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1


def _is_broken_pipe(error: Exception) -> bool:
    """Windows reports it as an invalid argument."""
    invalid = isinstance(error, OSError) and (error.errno, error.filename) == (errno.EINVAL, None)
    return isinstance(error, BrokenPipeError) or (invalid and os.name == "nt")


def _dispatch(argv: Sequence[str] | None) -> int:
    parser = argparse.ArgumentParser(
        prog="hetmem",
        description="Find this machine's accelerators, and what it costs to get data to them.",
    )
    parser.add_argument("--version", action="store_true", help="print the version")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND")
    commands = {name: import_module(f"{__name__}.{name}") for name in _COMMANDS}
    for command in commands.values():
        command.add_parser(subparsers)
    args = parser.parse_args(argv)
    if args.version:
        from importlib.metadata import version

        print("hetmem", version("hetmem"))
        return 0
    if args.command is None:
        parser.print_help()
        return 0
    status: int = commands[args.command].run(args)
    return status
