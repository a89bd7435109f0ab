"""This module reaches the C library, for timers that the kernel keeps."""

import ctypes
import mmap
import platform
import struct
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


def executable(code: bytes) -> int:
    """This returns the code's address, or 0 where the system lets no new code run."""
    page = -(-allocate(2 * mmap.PAGESIZE) // mmap.PAGESIZE) * mmap.PAGESIZE
    ctypes.memmove(page, code, len(code))
    refused = libc.mprotect(ctypes.c_void_p(page), mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_EXEC)
    return 0 if refused else page


def fail_after_python() -> bool:
    """This turns an exit status of 0 into 1, once the interpreter has run the exit handlers.

    Only the C library learns the status of `raise SystemExit(75)`, and by then no Python can run.
    """
    if not (AVAILABLE and hasattr(libc, "on_exit")):
        return False
    leave = address_of(libc._exit)
    if platform.machine() == "x86_64":
        # endbr64; test dil, dil; jz +1; ret; mov edi, 1; movabs rax, leave; jmp rax
        opening = b"\xf3\x0f\x1e\xfa\x40\x84\xff\x74\x01\xc3\xbf\x01\x00\x00\x00\x48\xb8"
        code = opening + struct.pack("<Q", leave) + b"\xff\xe0"
    else:
        # tst w0, #255; b.eq +8; ret; mov w0, #1; ldr x16, leave; br x16
        words = 0x72001C1F, 0x54000040, 0xD65F03C0, 0x52800020, 0x58000050, 0xD61F0200
        code = struct.pack("<6IQ", *words, leave)
    handler = executable(code)
    return bool(handler) and not libc.on_exit(ctypes.c_void_p(handler), None)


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
