"""End the process, or keep a script that swallowed a fatal error from exiting with status 0."""

import contextlib
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import NoReturn

from safe_dist import _log, _threads
from safe_dist._faults import tolerate

_FLUSH_TIMEOUT_S = 0.5


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with tolerate("flushing a stream", AttributeError, OSError, ValueError):
            stream.flush()


def exit_now() -> NoReturn:
    """Exit with status 1, and run no more of the script."""
    # A stuck thread may hold a stream's lock.
    if flushed := _threads.start(_flush):
        flushed.wait(_FLUSH_TIMEOUT_S)
    # multiprocessing does this at exit: a stuck loader worker would otherwise stay for good.
    with tolerate("ending the daemonic children", Exception):
        for child in multiprocessing.active_children():
            if child.daemon:
                child.kill()
    os._exit(1)


@contextlib.contextmanager
def ended_after(seconds: float, line: str) -> Iterator[None]:
    """End the process if the block takes longer, as torch would. Zero is no limit."""
    over = threading.Event()

    def end_when_due() -> None:
        if not over.wait(seconds):
            _log.say(line)
            exit_now()

    if seconds:
        _threads.start(end_when_due)
    try:
        yield
    finally:
        over.set()


class _ExitWhenFreed:
    """Python frees `sys` after every other module, and so after the script's files are flushed."""

    def __del__(self, leave: Callable[[int], NoReturn] = os._exit) -> None:
        leave(1)


def fail_the_exit(rank: int, code: str, *, python_finalizes: bool) -> None:
    """Turn the status of a process that is exiting with 0 into 1."""
    why = f"the script went on after error[{code}] (on_error=stop)"
    _log.say(f"ending rank {rank} with status 1: {why}")
    if not python_finalizes:
        exit_now()
    vars(sys)["_safe_dist_exit"] = _ExitWhenFreed()
