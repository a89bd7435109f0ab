"""This module spaces a leader's looks, so that a healthy job with long waits pays little."""

import math

from safe_dist._model.protocol import BEAT

_STORE_TIME_FOR_A_REPORT = 150e-6
_SHARE_OF_THE_STORE = 0.015
_SHARE_OF_THE_GIL = 0.05
_SAVED_UP = 6
"""So many looks can follow each other at once. Only news may use the last half of them."""
_LONGEST_GAP = 1.0


class Looks:
    """Each look is paid for by a time without one. Only the watchdog's thread uses this."""

    def __init__(self) -> None:
        self._last = -math.inf
        self._gap = BEAT / 4
        self._price = 0.0
        self._paid_until = -math.inf
        self._due = math.inf
        self._harmless = 0.0
        self.not_before = -math.inf

    def in_debt(self, now: float) -> bool:
        """A new leader would know nothing of the debt, so this one stays meanwhile."""
        return now < self._paid_until

    def next(self, *, news: bool, waited: float) -> float:
        """A rank on the leader's machine has been waiting for `waited` seconds."""
        if news:
            wanted = self._paid_until - (_SAVED_UP - 1) * self._price
        else:
            routine = self._paid_until - (_SAVED_UP // 2 - 1) * self._price
            wanted = max(routine, self._last + self._gap)
        unusual = waited > 2 * self._harmless + BEAT
        soonest = min(wanted, self._due, self._last + BEAT if unusual else math.inf)
        return max(soonest, self.not_before)

    def taken(self, now: float, *, reports: int, cpu: float, waited: float, due: float) -> None:
        """The oldest wait was `waited` seconds old, and the next limit runs out in `due`."""
        store = reports * _STORE_TIME_FOR_A_REPORT
        self._price = max(store / _SHARE_OF_THE_STORE, cpu / _SHARE_OF_THE_GIL)
        self._paid_until = min(
            max(self._paid_until, now) + self._price, now + _SAVED_UP * self._price
        )
        self._last = now
        self._gap = min(1.5 * self._gap, _LONGEST_GAP)
        self._due = now + max(due, BEAT / 2)
        self._harmless = max(waited, self._harmless / 2)
