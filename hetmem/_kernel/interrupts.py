"""Keeps `except` clauses from taking a signal handler's exception for the one that they expect."""

from hetmem._errors import is_interrupt


def raise_if_interrupt(error: Exception) -> None:
    """Call this first in an `except` clause. A handler may raise any type, as `TimeoutError`."""
    # A handler adds a frame, so an error straight from a C function needs no slower look.
    if error.__traceback__ and error.__traceback__.tb_next and is_interrupt(error):
        raise error
