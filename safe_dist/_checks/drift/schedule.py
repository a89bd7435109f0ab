"""The schedule says at which ticks a model's weights are checked."""

USUAL_GAP = 100
SHARE = 0.001
"""The checks get this share of the job's time."""
_EARLY = 400
_FOR_EARLY_CHECKS = 1.0
"""Most faults are there from the start, so the early checks get this many seconds besides."""


def next_tick(tick: int, gap: float) -> int:
    """Every rank's ticks come from one series, so ranks that choose different gaps still meet.

    The series is 1, 2, 4, ..., 64 and then the hundreds, of which a longer gap takes every second,
    every fourth, and so on.
    """
    early = 1 << tick.bit_length()
    while early < gap:
        early *= 2
    if early < USUAL_GAP:
        return early
    stride = USUAL_GAP
    while stride < gap:
        stride *= 2
    return (tick // stride + 1) * stride


class Schedule:
    """It reads no clock. The thread that steps the optimizer uses it."""

    def __init__(self) -> None:
        self.next = 0
        self._spent = 0.0
        self._cost = 0.0
        self._last: tuple[int, float] | None = None

    def checked(self, tick: int, now: float, cost: float) -> None:
        gap = 0.0
        self._spent += cost
        if self._last and (tick >= _EARLY or self._spent > _FOR_EARLY_CHECKS):
            then, began = self._last
            seconds_a_tick = max(now - began - self._cost, 1e-6) / max(tick - then, 1)
            # One check that was slow by chance should not put off the next.
            gap = min(cost, self._cost) / (SHARE * seconds_a_tick)
        self._last = tick, now
        self._cost = cost
        self.next = next_tick(tick, gap)
