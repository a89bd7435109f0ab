"""This module reaches the C library, for timers that the kernel keeps."""

import ctypes
import platform
import sys
import threading
from typing import Any

# The structures here are laid out as glibc has them on these processors.
_KNOWN = sys.platform == "linux" and platform.machine() in ("x86_64", "aarch64")
# PyDLL keeps the GIL: these calls are short, and giving it up would cost the caller its turn.
libc: Any = ctypes.PyDLL(None) if _KNOWN else None
AVAILABLE = all(hasattr(libc, name) for name in ("timer_create", "makecontext", "system"))

_MONOTONIC = 1
_BY_THREAD = 2
_Times = ctypes.c_long * 4


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def allocate(size: int) -> int:
    """The memory is never freed: native threads can use it after the interpreter has gone."""
    libc.calloc.restype = ctypes.c_void_p
    return int(libc.calloc(1, size))


def exit_after_python(status: int) -> bool:
    """This replaces the exit status, once the interpreter has run the script's exit handlers."""
    at_exit = getattr(libc, "__cxa_atexit", None) if AVAILABLE else None
    return at_exit is not None and not at_exit(
        ctypes.c_void_p(address_of(libc._exit)), status, None
    )


class _Event(ctypes.Structure):
    _fields_ = (
        ("value", ctypes.c_void_p),
        ("signal", ctypes.c_int),
        ("notify", ctypes.c_int),
        ("function", ctypes.c_void_p),
        ("rest", ctypes.c_char * 40),
    )


class KernelTimer:
    """The timer runs a shell command, whoever holds the GIL. Threads use it under the lock."""

    def __init__(self, command: bytes) -> None:
        self._id = ctypes.c_void_p()
        self._times = _Times()
        self._lock = threading.RLock()
        self._exists = False
        if AVAILABLE:
            text = allocate(len(command) + 1)
            ctypes.memmove(text, command, len(command))
            event = _Event(value=text, notify=_BY_THREAD, function=address_of(libc.system))
            failed = libc.timer_create(_MONOTONIC, ctypes.byref(event), ctypes.byref(self._id))
            self._exists = not failed

    def set(self, seconds: float, *, then_every: int = 0) -> None:
        """Zero seconds stop the timer."""
        with self._lock:
            if self._exists:
                self._times[:] = [then_every, 0, int(seconds), int(seconds % 1 * 1e9)]
                libc.timer_settime(self._id, 0, self._times, None)

    def delete(self) -> None:
        with self._lock:
            if self._exists:
                self._exists = False
                libc.timer_delete(self._id)
