"""safe_dist's own lines go to stderr, and to handlers that were added to the `safe_dist` logger.

Any thread may call these functions. None of them waits for long, whatever has become of stderr.
"""

import logging
import os
import re
import select
import sys
import threading
import time

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_PATIENCE = 1.0
_NEVER_BLOCKS = 4096
"""A pipe that has any room takes this many bytes."""
DEBUG_VARIABLE = "SAFE_DIST_DEBUG"
YES = ("1", "true", "yes", "y", "on")

_logger = logging.getLogger("safe_dist")
_logger.propagate = False  # The root logger would print every line a second time.
_logger.setLevel(_logger.level or logging.INFO)
_logger.addHandler(logging.NullHandler())


def printable(text: str) -> str:
    """Users' text can hold escape sequences, which a terminal would obey."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def _has_room(deadline: float) -> bool:
    if not hasattr(select, "poll"):
        return True
    poll = select.poll()
    poll.register(2, select.POLLOUT)
    return poll.poll(max(deadline - time.monotonic(), 0) * 1000) == [(2, select.POLLOUT)]


def write(text: str) -> None:
    # A stuck thread can hold the lock of sys.stderr, and torch's excepthook swaps that out.
    data = (printable(text) + "\n").encode()
    deadline = time.monotonic() + _PATIENCE
    try:
        # Once stderr is closed, the next file takes its number. Python's files are not inherited.
        while data and sys.__stderr__ and os.get_inheritable(2) and _has_room(deadline):
            data = data[os.write(2, data[:_NEVER_BLOCKS]) :]
    except OSError as error:
        if error.errno is None:  # A signal handler raised it.
            raise


def forward(text: str, level: int, event: str = "") -> None:
    handled = any(not isinstance(h, logging.NullHandler) for h in _logger.handlers)
    if not (_logger.isEnabledFor(level) and (handled or _logger.propagate)):
        return
    # A handler can block, or raise, and neither may befall the thread that has something to say.
    thread = threading.Thread(
        target=_logger.log,
        args=(level, "%s", printable(text)),
        kwargs={"extra": {"safe_dist_event": event}},
        name="safe_dist-log",
        daemon=True,
    )
    try:
        thread.start()
    except RuntimeError as error:
        if not str(error).startswith("can't"):  # A signal handler raised it.
            raise
        return thread.run()  # Python is exiting, or the process has all the threads it may.
    thread.join(_PATIENCE)


def say(text: str, level: int = logging.WARNING, event: str = "") -> None:
    """Print and log a line. Adapters find `event` as the log record's `safe_dist_event`."""
    write(f"safe-dist: {text}")
    forward(f"safe-dist: {text}", level, event)


def is_debugging() -> bool:
    return os.environ.get(DEBUG_VARIABLE, "").strip().lower() in YES


def debug(text: str) -> None:
    line = f"safe-dist: debug: {text} (pid {os.getpid()}, {threading.current_thread().name})"
    if is_debugging():
        write(line)
    forward(line, logging.DEBUG)
