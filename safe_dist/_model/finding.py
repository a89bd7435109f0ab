"""A diagnosis, as the ranks share it, and a finding, as the user gets it."""

from dataclasses import dataclass
from typing import NamedTuple

from safe_dist._model.calls import Frame
from safe_dist._model.codes import CODES, ERROR, WARNING

WARNINGS = tuple(name for name, code in CODES.items() if code.severity == WARNING)


class Entry(NamedTuple):
    heading: str
    frames: tuple[Frame, ...] = ()
    lines: tuple[str, ...] = ()


class Diagnosis(NamedTuple):
    code: str
    culprits: tuple[int, ...]
    summary: str
    context: str = ""
    entries: tuple[Entry, ...] = ()
    why: str = ""
    fix: str = ""
    undecided: bool = False
    """Ranks that have not arrived yet could change who is blamed."""

    @property
    def severity(self) -> str:
        # A rank that runs a later release can send a code that this one lacks.
        return CODES[self.code].severity if self.code in CODES else ERROR


@dataclass(frozen=True)
class Finding:
    """Something that safe_dist found wrong with a job."""

    code: str
    """Stable, such as `collective-mismatch`; `safe-dist explain CODE` prints its manual entry."""
    severity: str
    """`error` or `warning`."""
    culprits: list[int]
    """Global ranks; empty where the evidence singles out none."""
    summary: str
    """The headline."""
    text: str
    """The whole report, as printed."""
