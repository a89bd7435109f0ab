"""The clock and the ways to wait that the monitor's tasks share."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from safe_dist import _threads

_R = TypeVar("_R")
_LONGEST_STEP_S = 1.0


class Clock:
    """Counts the seconds in which this process ran, so that a suspended job times nothing out."""

    def __init__(self) -> None:
        self._elapsed = 0.0
        self._read_at = time.monotonic()

    def __call__(self) -> float:
        now = time.monotonic()
        self._elapsed += min(now - self._read_at, _LONGEST_STEP_S)
        self._read_at = now
        return self._elapsed


class Wakeup:
    """Ends one task's sleep early. A call of `set` before the sleep is not lost."""

    def __init__(self) -> None:
        self._is_set = False
        self._sleeper: asyncio.Future[None] | None = None

    def set(self) -> None:
        self._is_set = True
        if self._sleeper and not self._sleeper.done():
            self._sleeper.set_result(None)

    async def sleep(self, seconds: float = math.inf) -> None:
        if self._is_set:
            await asyncio.sleep(0)
        else:
            loop = asyncio.get_running_loop()
            self._sleeper = loop.create_future()
            timer = loop.call_later(seconds, self.set) if seconds < math.inf else None
            await self._sleeper
            if timer:
                timer.cancel()
        self._is_set = False


class Tasks:
    """Holds the running tasks, and passes the first exception of any to `failure`."""

    def __init__(self) -> None:
        self.failure: BaseException | None = None
        self._running: set[asyncio.Task[Any]] = set()

    def start(self, work: Coroutine[Any, Any, _R]) -> "asyncio.Task[_R]":
        task = asyncio.ensure_future(work)
        self._running.add(task)
        task.add_done_callback(self._ended)
        return task

    def _ended(self, task: "asyncio.Task[Any]") -> None:
        self._running.discard(task)
        self.failure = self.failure or (None if task.cancelled() else task.exception())

    async def cancel(self) -> None:
        while running := list(self._running):
            for task in running:
                task.cancel()
            await asyncio.wait(running)


def in_thread(work: Callable[..., _R], *arguments: Any) -> "asyncio.Future[_R]":
    """Run work that may block for good, such as a write to a hung folder, off the event loop.

    An executor would be joined at exit, and its threads would be visible to a script.
    """
    loop = asyncio.get_running_loop()
    future: asyncio.Future[_R] = loop.create_future()

    def settle(setter: Callable[[Any], None], outcome: object) -> None:
        if not future.cancelled():
            setter(outcome)

    def run() -> None:
        outcome: tuple[Callable[[Any], None], object]
        try:
            outcome = future.set_result, work(*arguments)
        except Exception as error:
            outcome = future.set_exception, error
        with contextlib.suppress(RuntimeError):  # The loop has been closed.
            loop.call_soon_threadsafe(settle, *outcome)

    if not _threads.start(run):
        run()
    return future


async def within(seconds: float, future: "asyncio.Future[_R]") -> _R | None:
    """Return the future's result, or None if it takes longer. The work then goes on."""
    await asyncio.wait([future], timeout=seconds)
    return future.result() if future.done() else None


async def until(condition: Callable[[], object], seconds: float, *, every: float = 0.01) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(every)
