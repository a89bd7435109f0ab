"""One kind of message, and how to recognise it."""

import re
from typing import NamedTuple

RAISED = r"(?:RuntimeError|Dist[A-Z][a-z]+Error): "


class Sign(NamedTuple):
    kind: str
    cue: str  # Plain text that the line must hold. Each distinct cue costs a pass over the log.
    pattern: re.Pattern[str]


def signs(kind: str, cue: str, *patterns: str) -> list[Sign]:
    # "#" stands for a number, short enough that int() accepts it.
    return [Sign(kind, cue, re.compile(p.replace("#", r"\d{1,20}"), re.ASCII)) for p in patterns]
