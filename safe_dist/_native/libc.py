"""The C library, and timers that the kernel keeps."""

import ctypes
import platform
import signal
import sys
from typing import Any

# The structures here are laid out as glibc has them on these processors.
_KNOWN = sys.platform == "linux" and platform.machine() in ("x86_64", "aarch64")
# PyDLL keeps the GIL: these calls are short, and giving it up would cost the caller its turn.
libc: Any = ctypes.PyDLL(None) if _KNOWN else None
AVAILABLE = all(hasattr(libc, name) for name in ("timer_create", "makecontext", "system"))

_MONOTONIC, _BY_SIGNAL, _BY_THREAD = 1, 0, 2


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def allocate(size: int) -> int:
    """Never freed: native threads can use it after the interpreter has gone."""
    libc.calloc.restype = ctypes.c_void_p
    return int(libc.calloc(1, size))


class _Event(ctypes.Structure):
    _fields_ = (
        ("value", ctypes.c_void_p),
        ("signal", ctypes.c_int),
        ("notify", ctypes.c_int),
        ("function", ctypes.c_void_p),
        ("rest", ctypes.c_char * 40),
    )


class KernelTimer:
    """Fires whoever holds the GIL: it runs a shell command, or else kills this process."""

    def __init__(self, command: bytes | None = None) -> None:
        self._id = ctypes.c_void_p()
        self._times = (ctypes.c_long * 4)()
        self._exists = False
        if not AVAILABLE:
            return
        event = _Event(signal=signal.SIGKILL, notify=_BY_SIGNAL)
        if command is not None:
            text = allocate(len(command) + 1)
            ctypes.memmove(text, command, len(command))
            event = _Event(value=text, notify=_BY_THREAD, function=address_of(libc.system))
        self._exists = not libc.timer_create(
            _MONOTONIC, ctypes.byref(event), ctypes.byref(self._id)
        )

    def set(self, seconds: float) -> None:
        """Zero stops it."""
        if self._exists:
            self._times[2], self._times[3] = int(seconds), int(seconds % 1 * 1e9)
            libc.timer_settime(self._id, 0, self._times, None)

    def delete(self) -> None:
        if self._exists:
            self._exists = False
            libc.timer_delete(self._id)
