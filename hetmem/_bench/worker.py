"""A process that calls functions for its parent. It alone starts a driver, and it may crash."""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from time import monotonic
from typing import Any, TypeVar

from hetmem._bench import overlay
from hetmem._bench.timing import explained

_T = TypeVar("_T")
_START = f"import runpy, sys; runpy.run_path(sys.argv[1]); import hetmem.bench, {__name__} as w; "
_REPLY = b"reply\n"


class WorkerError(Exception):
    """The worker raised, crashed or hung. It is stopped, and the next call starts a new one."""


class Worker(AbstractContextManager["Worker"]):
    """It imports from the folders `first`, and then from where its parent does."""

    patience = 300.0
    """The seconds after which a call is taken to hang."""

    def __init__(self, variables: Mapping[str, str] = {}, first: Sequence[Path] = ()) -> None:
        path = os.pathsep.join(map(os.path.abspath, [*map(str, first), *sys.path]))
        self._environment = {**os.environ, "PYTHONPATH": path, **variables}
        self.process: subprocess.Popen[bytes] | None = None

    def __exit__(self, kind: object, *_: object) -> None:
        self.stop(0 if kind else 20)

    def call(self, function: Callable[..., _T], *arguments: Any) -> _T:
        """The function, its arguments and its result are pickled."""
        process = self.process or self._start()
        assert process.stdin and process.stdout
        start, watchdog = monotonic(), threading.Timer(self.patience, process.kill)
        value: _T
        try:
            watchdog.start()
            with suppress(OSError):  # A dead worker shows as the end of its replies.
                process.stdin.write(pickle.dumps((function, arguments)))
                process.stdin.flush()
            while process.stdout.readline() not in (_REPLY, b""):
                pass  # Something printed while the worker was starting.
            error, value = pickle.load(process.stdout)
        except (EOFError, pickle.UnpicklingError):
            hung = monotonic() - start >= self.patience
            error = f"the worker gave no answer in {self.patience:g} s" * hung
        finally:
            watchdog.cancel()
        if error is not None:
            self.stop()
            raise WorkerError(error or f"the worker ended with status {process.returncode}")
        return value

    def stop(self, patience: float = 20) -> None:
        process, self.process = self.process, None
        if process and process.stdin:
            with suppress(OSError):
                process.stdin.close()
            with suppress(subprocess.TimeoutExpired):
                process.wait(patience)
            with process:
                process.kill()

    def _start(self) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-P", "-c", f"{_START}w.serve()", overlay.__file__]
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=self._environment)
        return self.process


def serve() -> None:
    # Drivers and users' code print, so the replies get a descriptor of their own.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            function, arguments = pickle.load(sys.stdin.buffer)
            try:
                reply = pickle.dumps((None, function(*arguments)))
            except Exception as error:
                reply = pickle.dumps((explained(error), None))
            replies.write(b"\n" + _REPLY + reply)
            replies.flush()
