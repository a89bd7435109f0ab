"""A `Code` is one entry in the table of finding codes."""

from typing import NamedTuple

ERROR = "error"
WARNING = "warning"
NOTE = "note"


class Code(NamedTuple):
    name: str
    summary: str
    meaning: str
    causes: tuple[str, ...]
    fix: str
    severity: str = ERROR
    retry: bool | None = None
    """True means that a restart may help, False that the fault will recur, and None either."""
