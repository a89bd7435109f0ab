"""Under `on_error="stop"`, this module sees to it that the process ends, and not with status 0."""

import contextlib
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

from safe_dist import _log
from safe_dist._faults import handler_names, tolerate
from safe_dist._model.durations import spell
from safe_dist._model.protocol import verdict_within
from safe_dist._rank.stop import backstop, libc
from safe_dist._rank.stop.sigterm import deferral
from safe_dist._rank.trace.activity import activity
from safe_dist._settings import Settings

_LOOK_EVERY = 0.05
_BEYOND_A_VERDICT = 0.5
"""The other ranks must first read the verdict, from a store that may go with this process."""
_LONGEST_STEP = 0.5
"""A longer gap between looks means that this thread could not see what the others did."""


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with tolerate("flushing a stream", AttributeError, OSError, ValueError):
            stream.flush()


def _exit_now() -> NoReturn:
    # A stuck thread may hold a stream's lock.
    flusher = threading.Thread(target=_flush, name="safe_dist-flush", daemon=True)
    with tolerate("flushing the streams", RuntimeError):
        flusher.start()
        flusher.join(0.5)
    # multiprocessing does this at exit: a stuck loader worker would otherwise stay for good.
    with tolerate("ending the daemonic children", Exception):
        for child in multiprocessing.active_children():
            if child.daemon:
                child.kill()
    os._exit(1)


def _kill_timer(line: str, until: float) -> libc.KernelTimer:
    """The timer leaves spared work alone `until` that time."""
    return backstop.timer("end", os.getpid(), activity.stack_file, until, line, *handler_names())


@contextlib.contextmanager
def killed_after(seconds: float, line: str) -> Iterator[None]:
    """The process is killed if the block takes longer, as torch would. Zero is no limit."""
    if not seconds:
        yield
        return
    timer = _kill_timer(line, 0)
    timer.set(seconds)
    try:
        yield
    finally:
        timer.delete()


class _Countdown:
    """Its thread counts the grace, and its kernel timer stands in when that cannot run."""

    def __init__(self, rank: int, code: str, settings: Settings) -> None:
        self.rank = rank
        self.code = code
        self.cancelled = threading.Event()
        self._grace = settings.grace.total_seconds()
        self._line = (
            f"ending rank {rank}: it is still running after error[{code}] "
            f"(on_error=stop, grace={spell(self._grace)})"
        )
        self._spare_until = time.monotonic() + settings.section_timeout.total_seconds()
        self._spares = True
        self.timer = _kill_timer(self._line, self._spare_until)

    def _replace_timer(self) -> None:
        spent = self.timer
        self.timer = _kill_timer(self._line, self._spare_until if self._spares else 0)
        spent.delete()
        self.allow(0)

    def hurry(self, why: str, world: int) -> None:
        """A save that keeps the GIL is waiting for the device, so the new timer spares none."""
        line = f"ending rank {self.rank} after error[{self.code}]: {why} (on_error=stop)"
        if line != self._line:
            self._line = line
            self._grace = min(self._grace, verdict_within(world) + _BEYOND_A_VERDICT)
            self._spare_until = 0
            self._replace_timer()

    def spare_if_frozen(self, spares: bool) -> None:
        if spares != self._spares:
            self._spares = spares
            self._replace_timer()

    def allow(self, seconds: float) -> None:
        period = self._grace + backstop.MARGIN
        self.timer.set(seconds * self._spares + period, then_every=int(period))

    def run(self, spared_for: Callable[[], float]) -> None:
        used = 0.0
        looked = time.monotonic()
        while not self.cancelled.wait(_LOOK_EVERY):
            step = min(time.monotonic() - looked, _LONGEST_STEP)
            looked = time.monotonic()
            allowance = spared_for()
            used = 0 if allowance else used + step
            self.allow(allowance)
            if used > self._grace:
                _log.say(self._line)
                _exit_now()


class ProcessExit:
    """The process has one, since it outlives the group whose error began it.

    Any thread may begin it, under the lock. The main thread cancels it.
    """

    def __init__(self) -> None:
        self.forget()
        activity.section_opened = self._section_opened

    def forget(self) -> None:
        """A forked child has neither the thread nor the timer."""
        self._lock = threading.RLock()
        self._countdown: _Countdown | None = None

    @property
    def begun(self) -> bool:
        return self._countdown is not None

    def begin(
        self, rank: int, code: str, settings: Settings, spared_for: Callable[[], float]
    ) -> None:
        """The grace starts anew whenever `spared_for` gives the process more time."""
        with self._lock:
            if self._countdown:
                return
            countdown = self._countdown = _Countdown(rank, code, settings)
        _log.debug(f"rank {rank} is to end, after error[{code}]")
        countdown.allow(spared_for())
        with tolerate("starting the grace thread", RuntimeError):  # The interpreter is exiting.
            threading.Thread(
                target=countdown.run, args=(spared_for,), name="safe_dist-grace", daemon=True
            ).start()

    def hurry(self, why: str, world: int) -> None:
        """No exception will reach the script, so the grace would serve nothing."""
        if countdown := self._countdown:
            countdown.hurry(why, world)

    def spare_if_frozen(self, spares: bool) -> None:
        """Work that keeps the GIL while a doomed call holds its device will never finish."""
        if countdown := self._countdown:
            countdown.spare_if_frozen(spares)

    def _section_opened(self, limit: float) -> None:
        """The section's work may keep the GIL before the grace thread has seen it."""
        if countdown := self._countdown:
            countdown.allow(limit or Settings.section_timeout.total_seconds())

    def cancel(self) -> None:
        with self._lock:
            if countdown := self._countdown:
                _log.debug(f"rank {countdown.rank} goes on, with a new group")
                countdown.cancelled.set()
                countdown.timer.delete()
                deferral.hold(False)
            self._countdown = None

    def fail_the_exit(self, *, after_python: bool) -> None:
        """The script is exiting, likely with status 0. Its exit handlers run where they can."""
        if countdown := self._countdown:
            why = f"the script went on after error[{countdown.code}] (on_error=stop)"
            _log.say(f"ending rank {countdown.rank} with status 1, if its own is 0: {why}")
            if not (after_python and libc.fail_after_python()):
                _exit_now()


process_exit = ProcessExit()
