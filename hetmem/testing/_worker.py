"""The process in which rules run, so that a backend's hang or crash ends nothing else.

It reads one JSON request a line, and answers each with one line.
"""

from __future__ import annotations

import faulthandler
import json
import os
import sys
import traceback
from typing import Any

import hetmem as hm
from hetmem._api.discovery import select
from hetmem.testing._rule import NotApplicable, Violation
from hetmem.testing._rules import RULES
from hetmem.testing._subject import Subject

_subjects: dict[str, Subject] = {}


def _discover(selector: str) -> dict[str, Any]:
    try:
        found = select(selector, whole_backends=True)
    except (hm.HetmemError, ValueError) as error:
        return {"status": "failed", "detail": str(error)}
    return {"status": "passed", "accelerators": {a.id: a.name for a in found}}


def _check(accelerator: str, rule: str) -> dict[str, Any]:
    outcome = {"status": "passed", "detail": ""}
    try:
        if accelerator not in _subjects:
            _subjects[accelerator] = Subject(hm.accelerator(accelerator))
        subject = _subjects[accelerator]
        try:
            RULES[rule].check(subject)
        except NotApplicable as lack:
            outcome = {"status": "skipped", "detail": str(lack)}
        except BaseException:
            subject.finish(passed=False)
            raise
        subject.finish(passed=True)
    except Violation as violation:
        return {"status": "failed", "detail": str(violation)}
    except Exception as error:
        surprise = Violation("the rule's calls", "no error", repr(error))
        return {"status": "failed", "detail": f"{surprise}\n{traceback.format_exc()}".rstrip()}
    return outcome


def main() -> None:
    # Drivers print, so answers go down a private copy of stdout and stdout joins stderr.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    faulthandler.enable()
    for line in sys.stdin:
        request = json.loads(line)
        # This watchdog needs no GIL, and says where each thread is stuck.
        faulthandler.dump_traceback_later(request.pop("timeout"), exit=True)
        answer = _check(**request) if "rule" in request else _discover(**request)
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(answer), file=answers, flush=True)
    faulthandler.dump_traceback_later(10, exit=True)


if __name__ == "__main__":
    main()
