"""The manual's text for one finding code."""

from typing import NamedTuple


class Page(NamedTuple):
    code: str
    summary: str
    meaning: str
    causes: tuple[str, ...]
    fix: str
