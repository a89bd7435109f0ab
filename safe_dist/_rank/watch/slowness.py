"""Rate-limit the requests of a lagging rank for a job-wide scan."""

_BEATS_TO_ASK = 8
"""A rank needs a few beats to take the lead and read everyone."""
_LONGEST_PAUSE = 3600.0


class Slowness:
    def __init__(self, beat: float) -> None:
        self._beat = beat
        self._asking_until = self._next_ask = self._pause = 0.0

    def suspect(self, warn_after: float, now: float) -> None:
        if now >= self._next_ask:
            self._asking_until = now + _BEATS_TO_ASK * self._beat
            self._pause = min(max(2 * self._pause, warn_after / 4), _LONGEST_PAUSE)
            self._next_ask = self._asking_until + self._pause

    def lags(self, now: float) -> bool:
        return now < self._asking_until
