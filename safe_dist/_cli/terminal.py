"""This module prints the commands' answers and names their exit statuses."""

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
_LAST_LINES = 4

_STYLES = (
    (re.compile(r"(?<=^safe-dist: )error\[[a-z-]+\]", re.MULTILINE), "1;31"),
    (re.compile(r"(?<=^safe-dist: )warning\[[a-z-]+\]", re.MULTILINE), "1;33"),
    (re.compile(r"^> .*", re.MULTILINE), "1;33"),
    (re.compile(r"^(  (why|fix|proven|likely|next)|most awaited):", re.MULTILINE), "1"),
)


class InputError(Exception):
    """The message is meant for the user."""


def obeys_escapes() -> bool:
    return sys.stdout.isatty() and os.environ.get("TERM") != "dumb"


def _harmless(text: str) -> str:
    encoding = sys.stdout.encoding or "utf-8"
    return printable(text).encode(encoding, "backslashreplace").decode(encoding)


def _coloured(text: str) -> str:
    if obeys_escapes() and not os.environ.get("NO_COLOR"):
        for pattern, style in _STYLES:
            text = pattern.sub(f"\x1b[{style}m\\g<0>\x1b[0m", text)
    return text


def show(text: str) -> None:
    print(_coloured(_harmless(text)), flush=True)


def clear() -> None:
    print("\x1b[2J", end="")


def redraw(text: str) -> None:
    """Text that scrolled could not be overwritten, so its middle gives way to its conclusion."""
    columns, rows = shutil.get_terminal_size()
    lines = _harmless(text).splitlines()
    room = max(rows - 1, _LAST_LINES + 2)
    if (excess := len(lines) - room) > 0:
        lines[-_LAST_LINES - excess - 1 : -_LAST_LINES] = [f"... {excess + 1} more lines"]
    fitted = _coloured("\n".join(line[: columns - 1] for line in lines) + "\n")
    print("\x1b[H" + fitted.replace("\n", "\x1b[K\n") + "\x1b[J", end="", flush=True)


def answer(text: str, data: Mapping[str, object], *, as_json: bool) -> None:
    if as_json:
        print(json.dumps({"format": JSON_FORMAT, **data, "text": printable(text)}), flush=True)
    else:
        show(text)


def complain(text: str) -> None:
    print(printable(f"safe-dist: {text}"), file=sys.stderr)
