"""Running conformance rules in a process that may hang or crash."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from hetmem._errors import AcceleratorNotFoundError
from hetmem.testing._rule import Rule, Violation

TIMEOUT = 60.0
_START_SECONDS = 30
_MOST_HANGS = 2
_LOG_LINES = 40


@dataclass(frozen=True)
class Outcome:
    rule: str
    statement: str
    status: Literal["passed", "failed", "skipped"]
    detail: str
    seconds: float

    def __str__(self) -> str:
        return f"{self.rule}: {self.statement}\n{self.detail}"


class Runner:
    """Keeps one worker process, and starts another when that one is lost."""

    def __init__(self, timeout: float = TIMEOUT) -> None:
        self._timeout = timeout
        self._worker: subprocess.Popen[str] | None = None
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self._hangs: Counter[str] = Counter()

    def __enter__(self) -> Runner:
        return self

    def __exit__(self, kind: object, *details: object) -> None:
        if kind is not None and self._worker is not None:
            self._worker.kill()
        self.close()

    def close(self) -> None:
        """End the worker. The next request starts a new one."""
        if self._worker is not None:
            with suppress(subprocess.TimeoutExpired):
                self._worker.communicate(timeout=_START_SECONDS)
            self._worker.kill()
            self._worker.wait()
        if self._folder is not None:
            self._folder.cleanup()
        self._worker = self._folder = None

    def accelerators(self, selector: str) -> dict[str, str]:
        """The names, by id, of a backend's accelerators, or of the one that is selected."""
        answer = self._discover(selector)
        if answer["status"] != "passed":
            raise AcceleratorNotFoundError(answer["detail"])
        return dict(answer["accelerators"])

    def run(self, accelerator: str, rule: Rule) -> Outcome:
        if self._hangs[accelerator] >= _MOST_HANGS:
            detail = f"not run, since {_MOST_HANGS} rules have hung on this accelerator"
            return Outcome(rule.name, rule.statement, "skipped", detail, 0.0)
        start = time.monotonic()
        # A new worker first starts the driver, which is not on the rule's clock.
        answer: dict[str, Any] = {"status": "passed"}
        if self._worker is None:
            answer = self._discover(accelerator)
        if answer["status"] == "passed":
            answer = self._ask(self._timeout, accelerator=accelerator, rule=rule.name)
        self._hangs[accelerator] += answer.get("hung", False)
        seconds = round(time.monotonic() - start, 3)
        return Outcome(rule.name, rule.statement, answer["status"], answer["detail"], seconds)

    def _discover(self, selector: str) -> dict[str, Any]:
        return self._ask(max(self._timeout, _START_SECONDS), selector=selector)

    def _start(self) -> subprocess.Popen[str]:
        self._folder = tempfile.TemporaryDirectory(prefix="hetmem-", ignore_cleanup_errors=True)
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            # A binary cached before the author's last edit would hide that edit.
            "HETMEM_CACHE_DIR": self._folder.name,
        }
        with self._log.open("ab") as log:
            return subprocess.Popen(
                [sys.executable, "-P", "-m", "hetmem.testing._worker"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=environment,
                text=True,
            )

    @property
    def _log(self) -> Path:
        assert self._folder is not None
        return Path(self._folder.name, "worker.log")

    def _ask(self, timeout: float, **request: str) -> dict[str, Any]:
        worker = self._worker = self._worker or self._start()
        assert worker.stdin is not None and worker.stdout is not None
        logged, start = self._log.stat().st_size, time.monotonic()
        # The worker has a watchdog of its own. This is for one that cannot even run that.
        backstop = threading.Timer(timeout + _START_SECONDS, worker.kill)
        backstop.daemon = True
        backstop.start()
        try:
            with suppress(OSError):
                print(json.dumps({**request, "timeout": timeout}), file=worker.stdin, flush=True)
            line = worker.stdout.readline()
            if line.endswith("\n"):
                return dict(json.loads(line))
            status = worker.wait()
        except BaseException:
            worker.kill()  # Its late answer would be taken for that of the next request.
            self.close()
            raise
        finally:
            backstop.cancel()
        hung = time.monotonic() - start >= timeout and status in (1, -9)
        fate = f"a hang of {timeout:g} s" if hung else f"a crash, with exit status {status}"
        output = self._log.read_bytes()[logged:].decode(errors="replace").splitlines()
        self.close()
        lines = [str(Violation("the backend's process", "an answer", fate)), *output[-_LOG_LINES:]]
        return {"status": "failed", "detail": "\n".join(lines), "hung": hung}
