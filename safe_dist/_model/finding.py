"""The ranks share a diagnosis, and the user gets it as a finding."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from safe_dist._model.calls import Frame
from safe_dist._model.codes import CODES, ERROR, WARNING

WARNINGS = (*(name for name, code in CODES.items() if code.severity == WARNING), "value-mismatch")
"""A finding with one of these codes can be a warning, which `ignore` turns off."""


def usual_retry(code: str) -> bool | None:
    return CODES[code].retry if code in CODES else None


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
    hosts: tuple[str, ...] = ()
    """These are the culprits' machines. A rule may leave this and `step` to be filled in."""
    step: int | None = None
    retry_override: bool | None = None
    """The evidence shows better than the code does whether a restart may help."""
    departed: tuple[int, ...] = ()
    """These ranks have left, whether or not the fault is theirs."""

    def abridged(self) -> "Diagnosis":
        """Its size no longer grows with the job, so that every rank can read it from the store."""
        return self._replace(culprits=self.culprits[:1024], hosts=self.hosts[:128])

    @property
    def severity(self) -> str:
        # `status` reads what any job on the machine has printed, and a file can hold any code.
        return self.level or (CODES[self.code].severity if self.code in CODES else ERROR)

    @property
    def retry(self) -> bool | None:
        return usual_retry(self.code) if self.retry_override is None else self.retry_override


class Advice(NamedTuple):
    """The end of a report, for messages that repeat it without the evidence."""

    lines: tuple[str, ...]
    """The `why`, `fix` and `saved` lines, as printed."""
    fix: str


@dataclass(frozen=True)
class Finding:
    """Something that safe_dist found wrong with a job."""

    # `_advice` holds the `Advice` of a finding that this process rendered. As a slot it stays out
    # of `vars()`, the JSON and pickles.
    __slots__ = ("__dict__", "__weakref__", "_advice")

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
    hosts: list[str] = field(default_factory=list)
    """These are the names of the culprits' machines, as far as they are known."""
    time: str = ""
    """This says when it was found, in ISO 8601 with the offset from UTC."""
    step: int | None = None
    """So many optimizer steps had been made. It is None if none was seen."""
    retry: bool | None = None
    """True means that a restart may help, False that the fault will recur, and None either."""

    def __getstate__(self) -> dict[str, Any]:
        return dict(vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """An earlier release's pickle lacks the later fields, and the class has no `hosts`."""
        vars(self).update({"hosts": [], **state})
