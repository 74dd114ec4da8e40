"""Keeping a forked child's finalisers away from its parent's driver."""

from __future__ import annotations

import ctypes
import os
import weakref

# Not a WeakSet, whose callback is Python code: an interrupt that lands in one is dropped.
_holders: set[weakref.ref[object]] = set()
_forget = _holders.discard


def abandon_after_fork(holder: object) -> None:
    """Never finalise `holder`, or what it holds, in a forked child.

    A driver's threads do not survive a fork, so even releasing a handle there can hang.
    The child also skips the C exit handlers that it inherited.
    `holder` is hashable and can be weakly referenced; this process collects it as usual.
    """
    _holders.add(weakref.ref(holder, _forget))


def _abandon() -> None:
    if not _holders:
        return
    # A reference that nobody owns outlasts even the clearing of modules at exit.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object([holder() for holder in list(_holders)]))
    # Intel's runtime aborts in its C exit handlers if the fork caught it at work. So, once Python
    # has finished, the child skips the handlers that it inherited, as multiprocessing's do.
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):
        libc.on_exit(libc["_exit"], None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon)
