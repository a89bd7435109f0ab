"""This module puts off SIGTERM's default action for a moment.

torchrun ends the other ranks a tenth of a second after one dies, before any could say why. A
Python handler cannot help, since it does not run while the main thread is blocked in torch. The
wakeup descriptor belongs to asyncio, and faulthandler ignores a signal that lands on one of gloo's
threads. So the handler is three machine instructions that call `sem_post`. `signal.getsignal` does
not show it, and a handler that the script sets simply replaces it.

The process must still die if its GIL is held. A native thread sees to that: it runs a fixed list
of C library calls, chained with `makecontext`, and never enters Python.
"""

import ctypes
import os
import platform
import signal
import struct
import threading

from safe_dist import _log
from safe_dist._rank.stop.libc import AVAILABLE, address_of, allocate, executable, libc

_CONTEXT_SIZE = 8192
_STACK_SIZE = 65536


def _handler_that_posts(semaphore: int) -> int:
    """This returns the handler's address, or 0 where the system lets no new code run."""
    post = address_of(libc.sem_post)
    if platform.machine() == "x86_64":
        # endbr64; movabs rdi, semaphore; movabs rax, post; jmp rax
        parts = b"\xf3\x0f\x1e\xfa\x48\xbf", semaphore, b"\x48\xb8", post, b"\xff\xe0"
        code = struct.pack("<6sQ2sQ2s", *parts)
    else:
        # ldr x0, semaphore; ldr x16, post; br x16; nop
        code = struct.pack("<4I2Q", 0x58000080, 0x580000B0, 0xD61F0200, 0xD503201F, semaphore, post)
    return executable(code)


def _semaphore(value: int) -> int:
    semaphore = allocate(64)
    libc.sem_init(ctypes.c_void_p(semaphore), 0, value)
    return semaphore


def _start_native_thread(calls: list[tuple[int, ...]]) -> bool:
    # The thread and its contexts inherit the mask: a signal handled there would end its wait.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        return _chain_and_start(calls)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _chain_and_start(calls: list[tuple[int, ...]]) -> bool:
    following = 0
    for function, *arguments in reversed(calls):
        context = allocate(_CONTEXT_SIZE)
        libc.getcontext(ctypes.c_void_p(context))
        words = (ctypes.c_size_t * 5).from_address(context)
        words[1] = following  # uc_link
        words[2] = allocate(_STACK_SIZE)  # uc_stack.ss_sp
        words[4] = _STACK_SIZE  # uc_stack.ss_size
        pointers = [ctypes.c_void_p(value) for value in (context, function, *arguments)]
        libc.makecontext(*pointers[:2], len(arguments), *pointers[2:])
        following = context
    thread = ctypes.c_ulong()
    start = ctypes.c_void_p(address_of(libc.setcontext))
    return not libc.pthread_create(ctypes.byref(thread), None, start, ctypes.c_void_p(following))


def _dying() -> list[tuple[int, ...]]:
    return [
        (address_of(libc.signal), signal.SIGTERM, 0),
        (address_of(libc.kill), os.getpid(), signal.SIGTERM),
        (address_of(libc.pause),),
    ]


def _installed_handler() -> int:
    action = (ctypes.c_size_t * 32)()
    libc.sigaction(signal.SIGTERM, None, action)
    return int(action[0])


class _Deferral:
    """The process has one. Its watchdog and its main thread use it, under the lock."""

    def __init__(self) -> None:
        self._reset()
        self._forking = threading.local()
        if AVAILABLE:
            os.register_at_fork(
                before=self._before_fork,
                after_in_parent=self._after_fork,
                after_in_child=self._in_child,
            )

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._notice: int | None = None
        self._handler = 0
        self._signalled = 0
        self._gate = 0
        self._delay = 0
        """This is the address of the `timespec` that the native thread sleeps for."""
        self._held = False

    @property
    def _active(self) -> bool:
        return bool(self._handler) and _installed_handler() == self._handler

    def start(self, longest: float) -> int | None:
        """This returns a descriptor that SIGTERM makes readable, unless the signal is in use.

        The signal takes effect after `longest` seconds at the latest, unless it is held.
        """
        with self._lock:
            # Process 1 ignores a SIGTERM that it does not handle.
            unhandled = AVAILABLE and os.getpid() != 1 and not _installed_handler()
            if unhandled and (self._handler or self._prepare()):
                self._set_delay(longest)
                libc.signal(signal.SIGTERM, ctypes.c_void_p(self._handler))
            elif self._active:
                self._set_delay(longest)
            else:
                _log.debug("SIGTERM is left as it is")
            return self._notice if self._active else None

    def _set_delay(self, seconds: float) -> None:
        (ctypes.c_long * 2).from_address(self._delay)[:] = [*divmod(int(seconds * 1e9), 10**9)]

    def stop(self) -> None:
        """A handler that the script has set meanwhile stays, be it Python's or a native one."""
        self.hold(False)
        if self._active:
            libc.signal(signal.SIGTERM, None)

    def hold(self, held: bool) -> None:
        """While SIGTERM is held, the caller must have another way to end the process in time."""
        with self._lock:
            if self._gate and held and not self._held:
                self._held = not libc.sem_trywait(ctypes.c_void_p(self._gate))
            elif self._held and not held:
                self._held = False
                libc.sem_post(ctypes.c_void_p(self._gate))

    def die(self) -> None:
        libc.signal(signal.SIGTERM, None)
        os.kill(os.getpid(), signal.SIGTERM)

    def _prepare(self) -> bool:
        signalled = self._signalled = _semaphore(0)
        if not (handler := _handler_that_posts(signalled)):
            return False
        self._notice, writer = os.pipe()
        self._gate = _semaphore(1)
        self._delay = allocate(16)
        calls: list[tuple[int, ...]] = [
            (address_of(libc.sem_wait), signalled),
            (address_of(libc.write), writer, allocate(1), 1),
            (address_of(libc.nanosleep), self._delay, 0),
            (address_of(libc.sem_wait), self._gate),
            *_dying(),
        ]
        self._handler = handler if _start_native_thread(calls) else 0
        return bool(self._handler)

    def _before_fork(self) -> None:
        # The child has no native thread, so until it has dropped the handler it would lose SIGTERM.
        self._forking.unblock = self._active and signal.SIGTERM not in signal.pthread_sigmask(
            signal.SIG_BLOCK, [signal.SIGTERM]
        )

    def _after_fork(self) -> None:
        if getattr(self._forking, "unblock", False):
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])

    def _in_child(self) -> None:
        if self._active:
            libc.signal(signal.SIGTERM, None)
        elif self._handler and _installed_handler() and not signal.getsignal(signal.SIGTERM):
            # A native handler that was set over this one may pass the signal on to it.
            _start_native_thread([(address_of(libc.sem_wait), self._signalled), *_dying()])
        self._reset()
        self._after_fork()


deferral = _Deferral()
