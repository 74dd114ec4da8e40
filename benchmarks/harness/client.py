"""A worker process, as its parent sees it."""

from __future__ import annotations

import json
import queue
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]

# The repository goes last on the path: the hetmem to measure is the installed one.
_START = "import sys; sys.path.append(sys.argv[1]); import benchmarks.harness.server as s; s.main()"
_LONGEST_CALL = 300


class WorkerError(Exception):
    """The worker raised, crashed or hung. It is stopped, and the next call starts a new one."""


class Worker:
    """Calls the methods of `server.Server`."""

    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        self._environment = environment
        self._process: subprocess.Popen[str] | None = None
        self._replies: queue.SimpleQueue[str] = queue.SimpleQueue()

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def call(self, method: str, **arguments: Any) -> Any:
        process = self._process or self._start()
        assert process.stdin
        with suppress(OSError):  # A dead worker shows as the end of its replies.
            print(json.dumps([method, arguments]), file=process.stdin, flush=True)
        try:
            line = self._replies.get(timeout=_LONGEST_CALL)
        except queue.Empty:
            process.kill()
            self.stop()
            raise WorkerError(f"the worker gave no answer in {_LONGEST_CALL} s") from None
        if not line:
            self.stop()
            raise WorkerError(f"the worker ended with status {process.returncode}")
        error, value = json.loads(line)
        if error:
            self.stop()
            raise WorkerError(error)
        return value

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is None:
            return
        assert process.stdin
        with suppress(OSError):
            process.stdin.close()
        try:
            process.wait(20)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()

    def _start(self) -> subprocess.Popen[str]:
        process = self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _START, str(ROOT)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=self._environment,
        )
        replies = self._replies = queue.SimpleQueue()

        def listen() -> None:
            assert process.stdout
            with process.stdout:
                for line in process.stdout:
                    replies.put(line)
            replies.put("")

        threading.Thread(target=listen, daemon=True).start()
        return process
