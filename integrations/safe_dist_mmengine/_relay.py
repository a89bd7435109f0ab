"""Copy safe_dist's notices and findings into the runner's log."""

import logging
import sys
import weakref
from collections import deque
from typing import Any, NamedTuple

from _safe_dist_shared import debug

_HANDLER_LOCK_TIMEOUT_S = 0.5


class _Line(NamedTuple):
    level: int
    text: str


def _is_console(handler: logging.Handler) -> bool:
    """Return whether a handler writes to stdout or stderr."""
    consoles = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    return isinstance(handler, logging.StreamHandler) and handler.stream in consoles


def _deliver(logger: logging.Logger, line: _Line) -> None:
    """Pass a line to a logger's handlers, except those that print to the console or stay busy."""
    # The text is the message, with no arguments: MMEngine drops a warning whose message repeats.
    record = logger.makeRecord(
        logger.name, line.level, "safe_dist", 0, line.text, (), None, "report"
    )
    for handler in logger.handlers:
        if line.level < handler.level or _is_console(handler):  # safe_dist has printed it.
            continue
        # A stuck thread may hold the handler's lock, so the wait for it is bounded.
        lock: Any = handler.lock
        if lock is None:
            handler.handle(record)
        elif lock.acquire(timeout=_HANDLER_LOCK_TIMEOUT_S):
            try:
                handler.handle(record)
            finally:
                lock.release()
        else:
            debug(f"a busy handler of the runner's log missed a line: {handler!r}")


class _Relay(logging.Handler):
    """A handler on safe_dist's logger that forwards its lines to the runner's logger.

    Any thread may log, so the handler's own lock guards the lines that are held.
    """

    def __init__(self) -> None:
        super().__init__(logging.INFO)  # The debug log is not for the runner's.
        self.attachments = 0
        """The number of times that safe_dist has attached to an existing group."""
        self._runner: weakref.ref[Any] | None = None
        self._logger: logging.Logger | None = None
        self._held: deque[_Line] = deque(maxlen=100)

    def follow(self, runner: Any) -> None:
        """Forward lines to this runner's logger from now on."""
        self._runner = weakref.ref(runner)
        self._logger = None
        self.flush()

    def emit(self, record: logging.LogRecord) -> None:
        """Queue one of safe_dist's lines, and deliver it if the runner has a logger."""
        if getattr(record, "safe_dist_event", "") == "attached":
            self.attachments += 1
        self._held.append(_Line(record.levelno, record.getMessage()))
        self.flush()

    def flush(self) -> None:
        """Deliver the held lines, if the runner has a logger yet. It makes one after the group."""
        self.acquire()
        try:
            if self._logger is None and self._runner:
                self._logger = getattr(self._runner(), "logger", None)
            while self._logger and self._held:
                _deliver(self._logger, self._held.popleft())
        finally:
            self.release()


relay = _Relay()
