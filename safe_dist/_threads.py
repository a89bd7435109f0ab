"""Run safe_dist's background work on threads that `threading.enumerate()` does not list.

A script that joins or counts its threads would otherwise wait for safe_dist's for ever.
"""

import _thread
import threading
from collections.abc import Callable

idents: set[int] = set()
"""The threads that `start` has started and that are still running."""


def start(work: Callable[[], object]) -> threading.Event | None:
    """Start a daemon thread, and return an event that is set when it ends.

    Returns None if the interpreter is exiting, or the process has all the threads it may.
    """
    ended = threading.Event()

    def run() -> None:
        idents.add(threading.get_ident())
        try:
            work()
        finally:
            unlist()
            idents.discard(threading.get_ident())
            ended.set()

    try:
        _thread.start_new_thread(run, ())
    except RuntimeError as error:
        if not str(error).startswith("can't"):  # A signal handler raised it.
            raise
        return None
    return ended


def unlist() -> None:
    """Remove the entry that `threading.current_thread()` makes for this thread, as logging does."""
    getattr(threading, "_active", {}).pop(threading.get_ident(), None)
