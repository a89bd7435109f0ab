"""safe_dist's own lines: to stderr, and to handlers added to the `safe_dist` logger."""

import contextlib
import logging
import os
import re

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

_logger = logging.getLogger("safe_dist")
_logger.propagate = False  # The root logger would print every line a second time.
_logger.setLevel(logging.INFO)
_logger.addHandler(logging.NullHandler())


def printable(text: str) -> str:
    """Users' text can hold escape sequences, which a terminal would obey."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def write(text: str) -> None:
    # Not sys.stderr: a stuck thread can hold its lock, and torch's excepthook swaps it out.
    data = (printable(text) + "\n").encode()
    with contextlib.suppress(OSError):
        while data:
            data = data[os.write(2, data) :]


def forward(text: str, level: int) -> None:
    with contextlib.suppress(Exception):
        _logger.log(level, "%s", printable(text))


def say(text: str, level: int = logging.WARNING) -> None:
    write(f"safe-dist: {text}")
    forward(f"safe-dist: {text}", level)
