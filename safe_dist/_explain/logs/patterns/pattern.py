"""A regular expression that recognises one kind of message."""

import re
from typing import NamedTuple

RAISED = r"(?:RuntimeError|Dist[A-Z][a-z]+Error): "


class Pattern(NamedTuple):
    kind: str
    cue: str  # Plain text that the line must hold. Each distinct cue costs a pass over the log.
    regex: re.Pattern[str]


def patterns(kind: str, cue: str, *regexes: str) -> list[Pattern]:
    """Compile the wordings of one kind of event, whose lines all contain `cue`."""
    # "#" stands for a number, short enough that int() accepts it.
    return [Pattern(kind, cue, re.compile(r.replace("#", r"\d{1,20}"), re.ASCII)) for r in regexes]
