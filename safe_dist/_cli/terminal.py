"""Print the commands' output, and define their exit statuses."""

import json
import os
import re
import shutil
import sys
from collections.abc import Mapping

from safe_dist._log import printable

OK = 0
FAULT = 1
BAD_INPUT = 2
CANNOT_TELL = 3
JSON_FORMAT = 1
_TAIL_LINES_KEPT = 4

_STYLES = (
    (re.compile(r"(?<=^safe-dist: )error\[[a-z-]+\]", re.MULTILINE), "1;31"),
    (re.compile(r"(?<=^safe-dist: )warning\[[a-z-]+\]", re.MULTILINE), "1;33"),
    (re.compile(r"^> .*", re.MULTILINE), "1;33"),
    (re.compile(r"^(  (why|fix|proven|likely|next)|most awaited):", re.MULTILINE), "1"),
)


class InputError(Exception):
    """Bad arguments or input. The message is printed for the user."""


def supports_ansi() -> bool:
    """Return whether stdout is a terminal that handles ANSI escape sequences."""
    return sys.stdout.isatty() and os.environ.get("TERM") != "dumb"


def _escaped(text: str) -> str:
    """Escape control characters, and characters that stdout cannot encode."""
    encoding = sys.stdout.encoding or "utf-8"
    return printable(text).encode(encoding, "backslashreplace").decode(encoding)


def _coloured(text: str) -> str:
    """Highlight a report's labels, if stdout is a terminal and `NO_COLOR` is unset."""
    if supports_ansi() and not os.environ.get("NO_COLOR"):
        for pattern, style in _STYLES:
            text = pattern.sub(f"\x1b[{style}m\\g<0>\x1b[0m", text)
    return text


def show(text: str) -> None:
    """Print text to stdout, escaped and highlighted."""
    print(_coloured(_escaped(text)), flush=True)


def clear() -> None:
    """Clear the terminal."""
    print("\x1b[2J", end="")


def redraw(text: str) -> None:
    """Overwrite the screen with `text`, cutting lines from its middle to fit the window.

    Text that scrolled could not be overwritten, and the last lines hold the conclusion.
    """
    columns, rows = shutil.get_terminal_size()
    lines = _escaped(text).splitlines()
    room = max(rows - 1, _TAIL_LINES_KEPT + 2)
    if (excess := len(lines) - room) > 0:
        lines[-_TAIL_LINES_KEPT - excess - 1 : -_TAIL_LINES_KEPT] = [f"... {excess + 1} more lines"]
    fitted = _coloured("\n".join(line[: columns - 1] for line in lines) + "\n")
    print("\x1b[H" + fitted.replace("\n", "\x1b[K\n") + "\x1b[J", end="", flush=True)


def print_result(text: str, data: Mapping[str, object], *, as_json: bool) -> None:
    """Print a command's result as text, or as JSON that also holds the text."""
    if as_json:
        print(json.dumps({"format": JSON_FORMAT, **data, "text": printable(text)}), flush=True)
    else:
        show(text)


def print_error(text: str) -> None:
    """Print an error message to stderr."""
    print(printable(f"safe-dist: {text}"), file=sys.stderr)
