"""safe_dist's own lines go to stderr, and to handlers that were added to the `safe_dist` logger.

Any thread may call these functions. None of them waits for long, whatever has become of stderr.
"""

import functools
import logging
import os
import re
import select
import sys
import time

from safe_dist import _threads

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_TIMEOUT_S = 1.0
_PIPE_BUF_BYTES = 4096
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


def has_stderr() -> bool:
    """Return whether descriptor 2 is still stderr. Once that is closed, any file can take it."""
    try:
        return bool(sys.__stderr__) and os.get_inheritable(2)  # Python's own files are not.
    except OSError as error:
        if error.errno is None:  # A signal handler raised it.
            raise
        return False


def write(text: str) -> None:
    # A stuck thread can hold the lock of sys.stderr, and torch's excepthook swaps that out.
    data = (printable(text) + "\n").encode()
    deadline = time.monotonic() + _TIMEOUT_S
    try:
        while data and has_stderr() and _has_room(deadline):
            data = data[os.write(2, data[:_PIPE_BUF_BYTES]) :]
    except OSError as error:
        if error.errno is None:  # A signal handler raised it.
            raise


def forward(text: str, level: int, event: str = "") -> None:
    handled = any(not isinstance(h, logging.NullHandler) for h in _logger.handlers)
    if not (_logger.isEnabledFor(level) and (handled or _logger.propagate)):
        return
    # A handler can block, or raise, and neither may befall the thread that has something to say.
    log = functools.partial(
        _logger.log, level, "%s", printable(text), extra={"safe_dist_event": event}
    )
    if logged := _threads.start(log):
        logged.wait(_TIMEOUT_S)
    else:
        log()


def say(text: str, level: int = logging.WARNING, event: str = "") -> None:
    """Print and log a line. Adapters find `event` as the log record's `safe_dist_event`."""
    write(f"safe-dist: {text}")
    forward(f"safe-dist: {text}", level, event)


def is_debugging() -> bool:
    return os.environ.get(DEBUG_VARIABLE, "").strip().lower() in YES


def debug(text: str) -> None:
    line = f"safe-dist: debug: {text} (pid {os.getpid()})"
    if is_debugging():
        write(line)
    forward(line, logging.DEBUG)
