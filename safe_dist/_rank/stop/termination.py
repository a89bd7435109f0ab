"""This module decides how long a SIGTERM that the script does not handle is put off."""

import contextlib
import socket
import time
from collections.abc import Iterator

from safe_dist import _log, _process
from safe_dist._model.protocol import verdict_within
from safe_dist._rank.evidence.threads import main_exception
from safe_dist._rank.stop.process_exit import process_exit
from safe_dist._rank.stop.sigterm import deferral
from safe_dist._rank.stop.spared import SAVE, WRITE, doing
from safe_dist._rank.stop.stopper import Stopper
from safe_dist._rank.trace.recorder import Recorder

_WHILE_IN_A_CALL = 0.3
_BEYOND_A_VERDICT = 1.5
_LONGEST = 9.5
"""A scheduler often kills 30 s after the signal, and what runs after the rank needs its share."""
_FOR_THE_WATCHDOG = 0.5
"""The native thread lets the signal take effect this much later than the watchdog would."""


def _time_to_explain(world: int) -> float:
    return min(verdict_within(world) + _BEYOND_A_VERDICT, _LONGEST)


def _saves() -> set[tuple[int, str]]:
    return {(thread, kind) for thread, kind in doing().items() if kind in (SAVE, WRITE)}


@contextlib.contextmanager
def sigterm_put_off() -> Iterator[None]:
    """This stands in for a watchdog. The block must have a time limit of its own."""
    descriptor = deferral.start(_time_to_explain(1) + _FOR_THE_WATCHDOG)
    deferral.hold(True)
    try:
        yield
    finally:
        deferral.stop()
        if descriptor is not None and _process.readable([descriptor], 0):
            deferral.die()


class Termination:
    """Only the watchdog's thread uses this, once it is made."""

    def __init__(self, recorder: Recorder, stopper: Stopper) -> None:
        self._recorder = recorder
        self._stopper = stopper
        self._descriptor = deferral.start(_time_to_explain(stopper.world) + _FOR_THE_WATCHDOG)
        self.since: float | None = None
        self._earlier_saves: set[tuple[int, str]] = set()
        self.came_at = 0.0
        """SIGTERM is taken to have come at this time, which is compared between ranks."""
        self._listened_until = time.time()

    def sleep(self, seconds: float, alarm: socket.socket) -> bool:
        """The alarm ends the sleep, and so does SIGTERM. This returns whether SIGTERM did."""
        listening = [self._descriptor] if self._descriptor is not None and not self.since else []
        came_during_the_beat = bool(listening and _process.readable(listening, 0))
        ready = _process.readable([alarm.fileno(), *listening], seconds)
        earliest = self._listened_until
        self._listened_until = time.time()
        if alarm.fileno() in ready:
            alarm.recv(4096)
        if signalled := self._descriptor in ready:
            _log.debug("SIGTERM has come")
            self.since = time.monotonic()
            # A rank that waits has long beats, and must not seem to have got the signal late.
            waiting = came_during_the_beat and self._recorder.pending
            self.came_at = earliest if waiting else self._listened_until
            self._earlier_saves = _saves()
        return signalled

    def consider(self, *, spared: bool, trouble: bool, waiting: bool, blocked: bool) -> None:
        """The launcher's SIGTERM follows from our own error, so it must not cost a checkpoint.

        A rank is `waiting` while a call is unfinished, and `blocked` while one holds up its script.
        """
        now = time.monotonic()
        errors = self._stopper.errors
        settings = self._recorder.settings
        just_reported = bool(errors) and now - errors[-1].time < settings.grace.total_seconds()
        protected = spared or (just_reported and main_exception() is not None)
        # On stock torch, a save that began after the signal would not have touched its file.
        if self.since is not None:
            saves = _saves()
            self._earlier_saves &= saves
            in_time = now - self.since < settings.section_timeout.total_seconds()
            protected |= in_time and saves != self._earlier_saves
        deferral.hold(protected or process_exit.begun)
        if self.since is None or protected:
            return
        explains = trouble and not (just_reported or self._stopper.fatal)
        # A script that runs on may begin to overwrite its checkpoint, so it gets no more time in a
        # large job than in a small one.
        world = self._stopper.world if blocked else 1
        delay = _time_to_explain(world) if explains else _WHILE_IN_A_CALL * waiting
        if now - self.since >= delay:
            self._die()

    def _die(self) -> None:
        _log.debug("SIGTERM takes its effect")
        # Otherwise the journal stays: a job that is ended from outside may have been hanging.
        if self._stopper.errors and self._stopper.findings.trace_saved:
            self._recorder.journal.unlink()
        deferral.die()

    def close(self) -> None:
        if process_exit.begun:
            deferral.hold(True)  # `finally` blocks keep their grace when a faster rank has exited.
            return
        deferral.stop()
        if self._descriptor is not None and _process.readable([self._descriptor], 0):
            self._die()
