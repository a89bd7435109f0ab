"""Copies safe_dist's notices and findings into the runner's log."""

import logging
import sys
import weakref
from collections import deque
from typing import Any

_FOR_A_BUSY_HANDLER = 0.5


def _is_console(handler: logging.Handler) -> bool:
    consoles = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    return isinstance(handler, logging.StreamHandler) and handler.stream in consoles


def _deliver(logger: logging.Logger, level: int, text: str) -> None:
    # The text is the message, with no arguments: MMEngine drops a warning whose message repeats.
    record = logger.makeRecord(logger.name, level, "safe_dist", 0, text, (), None, "report")
    for handler in logger.handlers:
        if level < handler.level or _is_console(handler):  # safe_dist has printed it already.
            continue
        # This is the watchdog's thread, and a stuck thread may hold the handler's lock.
        lock: Any = handler.lock
        if lock is None:
            handler.handle(record)
        elif lock.acquire(timeout=_FOR_A_BUSY_HANDLER):
            try:
                handler.handle(record)
            finally:
                lock.release()


class _Relay(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.attachments = 0
        """How often safe_dist has said that it joined a group that was already there."""
        self._runner: weakref.ref[Any] | None = None
        self._logger: logging.Logger | None = None
        self._held: deque[tuple[int, str]] = deque(maxlen=100)

    def follow(self, runner: Any) -> None:
        self._runner, self._logger = weakref.ref(runner), None
        self.flush()

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        self.attachments += text.startswith("safe-dist: attached")
        self._held.append((record.levelno, text))
        self.flush()

    def flush(self) -> None:
        """A runner makes its logger only after the group, so the first lines have to wait."""
        self.acquire()
        try:
            if self._logger is None and self._runner:
                self._logger = getattr(self._runner(), "logger", None)
            while self._logger and self._held:
                _deliver(self._logger, *self._held.popleft())
        finally:
            self.release()


relay = _Relay()
