"""The ranks share a diagnosis, and the user gets it as a finding."""

from dataclasses import dataclass
from typing import NamedTuple

from safe_dist._model.calls import Frame
from safe_dist._model.codes import CODES, ERROR, WARNING

WARNINGS = (*(name for name, code in CODES.items() if code.severity == WARNING), "value-mismatch")
"""A finding with one of these codes can be a warning, which `ignore` turns off."""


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
    groups: tuple[str, ...] = ()
    """The ranks' own calls prove that these groups cannot go on."""
    level: str = ""
    """This is the severity, where it is not the usual one for the code."""

    @property
    def severity(self) -> str:
        # A rank that runs a later release can send a code that this one lacks.
        return self.level or (CODES[self.code].severity if self.code in CODES else ERROR)


@dataclass(frozen=True)
class Finding:
    """A finding is something that safe_dist found wrong with a job."""

    code: str
    """The code is stable, such as `deadlock`; `safe-dist explain CODE` prints its manual entry."""
    severity: str
    """The severity is `error` or `warning`."""
    culprits: list[int]
    """These are global ranks. The list is empty where the evidence singles out none."""
    summary: str
    """This is the report's headline."""
    text: str
    """This is the whole report, as printed."""
