"""Puts off SIGTERM's default action for a moment.

torchrun ends the other ranks a tenth of a second after one dies, before any could say why. A
Python handler cannot help, since it does not run while the main thread is blocked in torch, and
the wakeup descriptor belongs to asyncio. So faulthandler's C handler writes to a pipe, which
`signal.getsignal` does not show and which a handler set by the user simply replaces.

The process must still die if its GIL is held. A native thread sees to that: it runs a fixed list
of C library calls, chained with `makecontext`, and never enters Python.
"""

import ctypes
import faulthandler
import os
import signal
import threading

from safe_dist._native.libc import AVAILABLE, address_of, allocate, libc
from safe_dist._native.process import catches

LONGEST_DELAY = 3.0
_CONTEXT_SIZE, _STACK_SIZE = 8192, 65536


def _start_native_thread(calls: list[tuple[int, ...]]) -> bool:
    following = 0
    for function, *arguments in reversed(calls):
        context = allocate(_CONTEXT_SIZE)
        libc.getcontext(ctypes.c_void_p(context))
        words = (ctypes.c_size_t * 5).from_address(context)
        words[1], words[2], words[4] = following, allocate(_STACK_SIZE), _STACK_SIZE
        pointers = [ctypes.c_void_p(value) for value in (context, function, *arguments)]
        libc.makecontext(*pointers[:2], len(arguments), *pointers[2:])
        following = context
    thread, start = ctypes.c_ulong(), ctypes.c_void_p(address_of(libc.setcontext))
    return not libc.pthread_create(ctypes.byref(thread), None, start, ctypes.c_void_p(following))


class _Deferral:
    def __init__(self) -> None:
        self._notice: int | None = None
        self._writer = -1
        self._gate = 0
        self._active = self._held = False
        self._forking = threading.local()
        if AVAILABLE:
            os.register_at_fork(
                before=self._before_fork,
                after_in_parent=self._after_fork,
                after_in_child=self._in_child,
            )

    def start(self) -> int | None:
        """Returns a descriptor that becomes readable on SIGTERM, unless the signal is in use."""
        # Process 1 ignores a SIGTERM that it does not handle.
        if not AVAILABLE or os.getpid() == 1 or not self._is_default():
            return None
        if not self._active:
            if catches(os.getpid(), signal.SIGTERM) or not self._prepare():
                return None
            # Walking other threads' stacks can crash. But then nothing is written if the signal
            # lands on a thread that is not Python's, so the handler also chains to `alarm`, which
            # takes the signal's number for seconds and ends the process after 15.
            libc.signal(signal.SIGTERM, libc.alarm)
            self._register(with_alarm=True)
            self._active = True
        return self._notice

    def _register(self, *, with_alarm: bool) -> None:
        faulthandler.register(signal.SIGTERM, self._writer, all_threads=False, chain=with_alarm)

    def stop(self) -> None:
        # Unregistering would put the default back over a handler that the user has set since.
        if self._active and self._is_default():
            faulthandler.unregister(signal.SIGTERM)
            libc.signal(signal.SIGTERM, None)
            self._active = False

    def hold(self, *, signalled: bool) -> None:
        """The caller has another way to end the process in time."""
        if self._active:
            self._register(with_alarm=False)
            if signalled:
                libc.alarm(0)
        if self._gate and not self._held:
            self._held = not libc.sem_trywait(ctypes.c_void_p(self._gate))

    def release(self) -> None:
        if self._active:
            self._register(with_alarm=True)
        if self._held:
            self._held = False
            libc.sem_post(ctypes.c_void_p(self._gate))

    def die(self) -> None:
        libc.signal(signal.SIGTERM, None)
        os.kill(os.getpid(), signal.SIGTERM)

    @staticmethod
    def _is_default() -> bool:
        return signal.getsignal(signal.SIGTERM) == signal.SIG_DFL

    def _prepare(self) -> bool:
        if self._notice is not None:
            return True
        notice, self._writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        try:
            # Open for writing too, so that no closed descriptor can ever end the read.
            trigger = os.open(f"/proc/self/fd/{notice}", os.O_RDWR)
        except OSError:
            return False
        self._gate = allocate(64)
        libc.sem_init(ctypes.c_void_p(self._gate), 0, 1)
        calls: list[tuple[int, ...]] = [
            (address_of(libc.read), trigger, allocate(1), 1),
            (address_of(libc.usleep), int(LONGEST_DELAY * 1e6)),
            (address_of(libc.sem_wait), self._gate),
            (address_of(libc.signal), signal.SIGTERM, 0),
            (address_of(libc.kill), os.getpid(), signal.SIGTERM),
            (address_of(libc.pause),),
        ]
        # The thread inherits the mask: a signal handled there would end its read.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            self._notice = notice if _start_native_thread(calls) else None
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return self._notice is not None

    def _before_fork(self) -> None:
        # Until the child has dropped the handler, its SIGTERM would look like the parent's.
        self._forking.unblock = self._active and signal.SIGTERM not in signal.pthread_sigmask(
            signal.SIG_BLOCK, [signal.SIGTERM]
        )

    def _after_fork(self) -> None:
        if getattr(self._forking, "unblock", False):
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])

    def _in_child(self) -> None:
        self.stop()
        self._notice, self._active = None, False
        self._after_fork()


deferral = _Deferral()
