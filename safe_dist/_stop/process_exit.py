"""Under `on_error="stop"`, sees to it that the process ends, and not with status 0."""

import contextlib
import ctypes
import multiprocessing
import os
import sys
import threading
from collections.abc import Iterator
from typing import NoReturn

from safe_dist._native.libc import AVAILABLE, KernelTimer, address_of, libc
from safe_dist._native.sigterm import deferral

_LAST_RESORT = 3.0


def exit_now(status: int = 1) -> NoReturn:
    def flush() -> None:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()

    # A stuck thread may hold a stream's lock.
    flusher = threading.Thread(target=flush, daemon=True)
    with contextlib.suppress(RuntimeError):
        flusher.start()
        flusher.join(0.5)
    # As multiprocessing does at exit: a stuck loader worker would otherwise stay for good.
    with contextlib.suppress(Exception):
        for child in multiprocessing.active_children():
            if child.daemon:
                child.kill()
    os._exit(status)


class ProcessExit:
    """One for the process, since it outlives the group whose error began it."""

    def __init__(self) -> None:
        self._cancelled: threading.Event | None = None
        self._timer: KernelTimer | None = None

    @property
    def begun(self) -> bool:
        return self._cancelled is not None

    def begin(self, grace: float) -> None:
        if self.begun:
            return
        self._cancelled = cancelled = threading.Event()
        # The thread needs the GIL, and an interpreter that is still running.
        self._timer = KernelTimer()
        self._timer.set(grace + _LAST_RESORT)
        with contextlib.suppress(RuntimeError):
            threading.Thread(
                target=lambda: cancelled.wait(grace) or exit_now(),
                name="safe_dist-grace",
                daemon=True,
            ).start()

    @contextlib.contextmanager
    def within(self, seconds: float) -> Iterator[None]:
        """Kills the process if the block takes longer, as torch would. Zero is no limit."""
        timer = KernelTimer()
        timer.set(seconds)
        try:
            yield
        finally:
            timer.delete()

    def cancel(self) -> None:
        if self._cancelled and self._timer:
            self._cancelled.set()
            self._timer.delete()
            deferral.release()
        self.forget()

    def forget(self) -> None:
        self._cancelled = self._timer = None

    def fail_the_exit(self, *, after_python: bool) -> None:
        """Where it can, lets the script's other exit handlers run first."""
        at_exit = getattr(libc, "__cxa_atexit", None) if AVAILABLE and after_python else None
        if at_exit is None or at_exit(ctypes.c_void_p(address_of(libc._exit)), 1, None):
            exit_now()


process_exit = ProcessExit()
