"""The conclusion drawn from a log, as text and as JSON."""

import textwrap
from dataclasses import dataclass, field
from types import EllipsisType

from safe_dist._model.codes import NO_FAULT
from safe_dist._model.finding import usual_retry

_WIDTH_CHARS = 100
_LABEL_WIDTH_CHARS = 14


@dataclass
class Reading:
    """A log's diagnosis. `proven` holds only what the log states, and `likely` any inference."""

    code: str
    summary: str
    proven: list[str] = field(default_factory=list)
    likely: list[str] = field(default_factory=list)
    bystanders: list[str] = field(default_factory=list)
    misleading: list[str] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)
    next_steps: list[str] = field(default_factory=list)
    culprits: set[int] = field(default_factory=set)
    victims: set[int] = field(default_factory=set)
    hosts: set[str] = field(default_factory=set)
    """The culprits' machines, as the log names them."""
    retry: bool | EllipsisType | None = ...
    """Whether a restart may help, where the log shows that better than the code's default."""

    @property
    def found(self) -> bool:
        """Whether the log shows a fault."""
        return self.code != NO_FAULT

    def text(self) -> str:
        """Return the summary, followed by the statements under their labels."""
        lines = [self.summary, ""]
        for label, statements in (
            ("proven", self.proven),
            ("likely", self.likely),
            ("victims", self.bystanders),
            ("misleading", self.misleading),
            ("unknown", self.unknown),
            ("next", self.next_steps),
        ):
            for index, statement in enumerate(statements):
                lead = f"  {label}:" if index == 0 else ""
                lines += textwrap.wrap(
                    statement,
                    _WIDTH_CHARS,
                    initial_indent=lead.ljust(_LABEL_WIDTH_CHARS),
                    subsequent_indent=" " * (_LABEL_WIDTH_CHARS + 2),
                    break_on_hyphens=False,
                    break_long_words=False,
                )
        return "\n".join(lines)

    def as_json(self) -> dict[str, object]:
        return {
            "format": 1,
            "found": self.found,
            "code": self.code,
            "summary": self.summary,
            "culprits": sorted(self.culprits),
            "victims": sorted(self.victims),
            "hosts": sorted(self.hosts),
            "time": "",
            "step": None,
            "retry": usual_retry(self.code) if self.retry is ... else self.retry,
            "text": self.text(),
        }
