"""This module prints the commands' answers and names their exit statuses."""

import json
import os
import re
import sys
from collections.abc import Mapping

from safe_dist._log import printable

OK = 0
FAULT = 1
BAD_INPUT = 2
CANNOT_TELL = 3
JSON_FORMAT = 1

_STYLES = (
    (re.compile(r"(?<=^safe-dist: )error\[[a-z-]+\]", re.MULTILINE), "1;31"),
    (re.compile(r"(?<=^safe-dist: )warning\[[a-z-]+\]", re.MULTILINE), "1;33"),
    (re.compile(r"^> .*", re.MULTILINE), "1;33"),
    (re.compile(r"^(  (why|fix|proven|likely|next)|most awaited):", re.MULTILINE), "1"),
)


class InputError(Exception):
    """The message is meant for the user."""


def show(text: str) -> None:
    text = printable(text)
    if sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb":
        for pattern, style in _STYLES:
            text = pattern.sub(f"\x1b[{style}m\\g<0>\x1b[0m", text)
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def answer(text: str, data: Mapping[str, object], *, as_json: bool) -> None:
    if as_json:
        print(json.dumps({"format": JSON_FORMAT, **data, "text": printable(text)}), flush=True)
    else:
        show(text)


def complain(text: str) -> None:
    print(printable(f"safe-dist: {text}"), file=sys.stderr)
