"""Finding plugins through their entry points, and accelerators through the plugins."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

from hetmem._api.accelerator import Accelerator
from hetmem._api.provenance import fingerprint
from hetmem._errors import AcceleratorNotFoundError, is_from_a_handler
from hetmem._kernel import programs
from hetmem._memory import process
from hetmem._options import SELECTED_TYPES, as_list, as_word
from hetmem.backend import INTERFACE_VERSION, Backend, _hook

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

_TYPES = ("discrete_gpu", "integrated_gpu", "cpu", "other")
_lock = threading.RLock()  # guards `_findings`, so that a driver is started once
_findings: dict[str, Finding] = {}


@dataclass(frozen=True)
class Finding:
    """What one backend offers, or why it offers nothing."""

    name: str
    accelerators: tuple[Accelerator, ...] = ()
    problem: str | None = None
    notes: tuple[str, ...] = ()
    priority: int = 0


@cache
def _entry_points() -> dict[str, list[EntryPoint]]:
    """By name. Of several with one name, hetmem's own comes first."""
    from importlib.metadata import entry_points

    found: dict[str, dict[str, EntryPoint]] = {}
    for point in sorted(
        entry_points(group="hetmem"), key=lambda p: (_origin(p) != "hetmem", _origin(p))
    ):
        found.setdefault(point.name, {}).setdefault(point.value, point)
    return {name: list(points.values()) for name, points in sorted(found.items())}


def _origin(point: EntryPoint) -> str:
    return point.dist.name if point.dist is not None else point.value


def _describe(point: EntryPoint) -> Backend:
    import pluggy

    manager = pluggy.PluginManager("hetmem")  # one each, so that none can break another's call
    manager.add_hookspecs(_hook)
    manager.register(point.load(), point.name)
    manager.check_pending()
    backends = manager.hook.hetmem_backend()
    if len(backends) != 1 or not isinstance(backends[0], Backend):
        raise AcceleratorNotFoundError(
            "its plugin must have one @hookimpl hetmem_backend() that returns a Backend."
        )
    if backends[0].interface > INTERFACE_VERSION:
        raise AcceleratorNotFoundError(
            f"its plugin wants interface {backends[0].interface}, and this hetmem has "
            f"{INTERFACE_VERSION}. Upgrade hetmem."
        )
    return backends[0]


def _start(name: str, point: EntryPoint) -> Finding:
    if as_word(name) in as_list(as_word(os.environ.get("HETMEM_DISABLE", ""))):
        return Finding(name, problem="it is left out by HETMEM_DISABLE.")
    doing = "load"
    try:
        backend = _describe(point)
        doing, process.STATE.started = "list its devices", True
        devices = list(backend.discover())
        programs.PLUGINS[name] = fingerprint(point, devices)
        found = tuple(Accelerator(name, index, device) for index, device in enumerate(devices))
        problem = None if found else "it found no device."
        return Finding(name, found, problem, tuple(backend.notes()), backend.priority)
    except AcceleratorNotFoundError as error:
        return Finding(name, problem=str(error))
    except (Exception, SystemExit) as error:
        if is_from_a_handler(error):
            raise
        cause = f"{type(error).__name__}: {error}"
        return Finding(
            name,
            problem=f"its plugin failed to {doing} ({cause}). Repair or uninstall "
            f"{_origin(point)}, or set HETMEM_DISABLE={name}.",
        )


def _backend_named(text: str) -> str | None:
    """The installed backend of this name, in any letter case. The exact name comes first."""
    if text in _entry_points():
        return text
    return next((name for name in _entry_points() if as_word(name) == as_word(text)), None)


def find(name: str) -> Finding:
    """Start one backend."""
    process.check()
    points = _entry_points().get(name)
    if points is None:
        installed = ", ".join(_entry_points()) or "none; install hetmem with pip"
        return Finding(name, problem=f"no such backend is installed (installed: {installed}).")
    with _lock:
        if name not in _findings:
            _findings[name] = _start(name, points[0])
        return _findings[name]


def survey() -> list[Finding]:
    """Start every backend."""
    findings = []
    for name, (first, *others) in _entry_points().items():
        findings.append(find(name))
        findings += [
            Finding(
                name,
                problem=f"the plugin {other.value} of {_origin(other)} repeats a name that "
                f"{_origin(first)} has taken, and is left out. Rename its entry point.",
            )
            for other in others
        ]
    return findings


def _ranked(findings: Iterable[Finding]) -> list[Accelerator]:
    ranked = [
        ((max(-finding.priority, 0), _TYPES.index(found.type), -finding.priority), found)
        for finding in findings
        for found in finding.accelerators
    ]
    return [found for _, found in sorted(ranked, key=lambda item: item[0])]


def accelerators() -> list[Accelerator]:
    """All that work, best first: discrete GPUs, integrated GPUs, CPUs, the reference."""
    return _ranked(survey())


def _offer(finding: Finding) -> str:
    offered = ", ".join(f"{found.id} ({found.type})" for found in finding.accelerators)
    return f"{finding.name}: {finding.problem or f'it offers {offered}.'}"


def _offers() -> str:
    offers = "".join(f"\n  {_offer(finding)}" for finding in survey())
    return offers or " No backend is registered: install hetmem with pip."


def accelerator(selector: str | None = None) -> Accelerator:
    """The one selected; else that in HETMEM_ACCELERATOR; else the best.

    A selector is an id ("cuda:0"), a backend's best ("sycl"), its best of a type ("sycl:gpu",
    "opencl:cpu") or the best GPU ("gpu"). Letter case and outer spaces are ignored.
    """
    if selector is None:
        selector = os.environ.get("HETMEM_ACCELERATOR", "").strip() or None
        if selector is not None and ("," in selector or as_word(selector) == "all"):
            return select(selector)[0]  # the default queue uses the others too
    if selector is None:
        for best in accelerators():
            return best
        raise AcceleratorNotFoundError(f"no accelerator works.{_offers()}")
    if not isinstance(selector, str):
        raise TypeError(f'a selector is a string such as "cuda:0" or "sycl", not {selector!r}')
    name, colon, which = (part.strip() for part in selector.partition(":"))
    backend, unmatched = _backend_named(name), f"no accelerator matches {selector!r}."
    if backend is None and as_word(selector) == "gpu":
        for found in accelerators():
            if found.type in SELECTED_TYPES["gpu"]:
                return found
        raise AcceleratorNotFoundError(f"{unmatched} No backend found a GPU.{_offers()}")
    finding = find(backend or name)
    types = SELECTED_TYPES.get(as_word(which), ())
    for found in _ranked([finding]) if types else finding.accelerators:
        if not colon or found.type in types or found.id == f"{backend or name}:{which}":
            return found
    if "," in selector or (backend is None and as_word(selector) == "all"):
        raise AcceleratorNotFoundError(
            f'{unmatched} Only one can be selected here, such as "gpu" or "cuda:0".'
        )
    if backend is None and as_word(name) in ("", "gpu"):
        raise AcceleratorNotFoundError(
            f'{unmatched} Write "gpu" for the best GPU, or name a backend, as in "cuda:0" '
            f"(installed: {', '.join(_entry_points()) or 'none'})."
        )
    raise AcceleratorNotFoundError(f"{unmatched} {_offer(finding)}")


def select(selectors: str, whole_backends: bool = False) -> list[Accelerator]:
    """What a list with commas selects, each once. It may hold "all", and an empty one means that.

    With `whole_backends`, a backend's name stands for all of its accelerators.
    """
    chosen: list[Accelerator] = []
    for selector in as_list(selectors) or ["all"]:
        backend = _backend_named(selector)
        if backend is None and as_word(selector) == "all":
            if not (everything := accelerators()):
                raise AcceleratorNotFoundError(f"no accelerator works.{_offers()}")
            chosen += everything
        else:
            best = accelerator(selector)  # One that is missing is an error, never a silent skip.
            chosen += find(backend).accelerators if backend and whole_backends else [best]
    return list(dict.fromkeys(chosen))
