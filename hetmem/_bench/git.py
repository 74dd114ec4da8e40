"""Asking git, and running the other programs that a benchmark needs."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path


class CommandError(Exception):
    """A program is absent, or it failed."""


def run(*command: str | Path, cwd: Path = Path(), **variables: str) -> str:
    env, closed = os.environ | variables, subprocess.DEVNULL
    try:
        done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, stdin=closed)
    except FileNotFoundError:
        raise CommandError(f"`{command[0]}` is not on the PATH. Install it.") from None
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip()[-2000:]
        raise CommandError(f"`{' '.join(map(str, command))}` failed:\n{cause}")
    return done.stdout.decode(errors="surrogateescape").removesuffix("\n")


def ask(*arguments: str) -> str:
    """What git answers here, or nothing if it has no answer."""
    with suppress(CommandError):
        return run("git", *arguments)
    return ""


def resolve(revision: str) -> str:
    """In two steps, since `:/text` would take a suffix for part of its text."""
    found = ask("rev-parse", "--verify", "--end-of-options", revision.strip())
    return ask("rev-parse", "--verify", f"{found}^{{commit}}") if found.isalnum() else ""


def title(commit: str) -> str:
    """The short hash and, if the repository here has that commit, its subject."""
    options = "-1", "--no-show-signature", "--format=%s", "--end-of-options"
    subject = ask("log", *options, commit, "--")
    return commit[:8] + f' "{subject}"' * bool(subject)


def depth(commit: str) -> int:
    return int(ask("rev-list", "--count", "--end-of-options", commit, "--") or 0)
