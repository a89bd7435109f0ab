"""A section's work may keep the GIL from its first instant, so the other ranks hear of it first."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterator

_IN_A_ROW = 8
_BETWEEN_OPENINGS = 10.0
"""A script that opens a section in every step must not wait for the store in each."""
_PATIENCE = 1.0


class Openings:
    """A thread that opens a section waits here for the watchdog. A lost update does no harm."""

    def __init__(self, beat: float, wake: Callable[[], None]) -> None:
        self._cost = max(_BETWEEN_OPENINGS, 2 * beat)
        self._wake = wake
        self._paid_until = 0.0
        self._waiting: queue.SimpleQueue[threading.Event] = queue.SimpleQueue()

    def tell(self) -> None:
        now = time.monotonic()
        paid_until = max(self._paid_until, now) + self._cost
        if paid_until - now > _IN_A_ROW * self._cost:
            return
        self._paid_until = paid_until
        self._waiting.put(told := threading.Event())
        self._wake()
        told.wait(_PATIENCE)

    @contextlib.contextmanager
    def held(self) -> Iterator[bool]:
        """This yields whether any thread is waiting. They go on when the block ends."""
        waiting = [self._waiting.get() for _ in range(self._waiting.qsize())]
        try:
            yield bool(waiting)
        finally:
            for told in waiting:
                told.set()
