"""The source shows in which arms of which branching statements a line lies."""

import ast
import re
import warnings
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from safe_dist._faults import swallow
from safe_dist._model.calls import Frame, Site
from safe_dist._trace import source


class _Arm(NamedTuple):
    first_line: int
    last_line: int
    branch: int
    number: int
    rank_test: str


_PARSED = "<safe_dist>"
_QUIET = "ignore", None, Warning, re.compile(_PARSED), 0
_LEAVING = (ast.Return, ast.Continue, ast.Break, ast.Raise)
# Not `local_rank != -1`, which only asks whether the job is distributed.
_SINGLES_OUT_A_RANK = re.compile(
    r"(rank|process_index)(\(\))? [=!]= \d|(main|master)_process|is_(global_|\w+_process_)zero"
    r"|is_(main|master|primary|rank_?(0|zero))\b",
    re.IGNORECASE,
)


def _alternatives(node: ast.stmt) -> list[list[ast.stmt]]:
    if isinstance(node, ast.If):
        return [node.body, node.orelse]
    if isinstance(node, ast.Try):
        return [node.body + node.orelse, *(handler.body for handler in node.handlers)]
    return [case.body for case in node.cases] if isinstance(node, ast.Match) else []


def _rank_test(node: ast.stmt) -> str:
    test = ast.unparse(node.test) if isinstance(node, ast.If) else ""
    return test[:120] if _SINGLES_OUT_A_RANK.search(test) else ""


def _arms_in(block: list[ast.stmt]) -> Iterator[_Arm]:
    for index, node in enumerate(block):
        test = _rank_test(node)
        for number, arm in enumerate(_alternatives(node)):
            yield from (_Arm(s.lineno, s.end_lineno or 0, node.lineno, number, test) for s in arm)
            # What follows an arm that leaves is an alternative to it.
            if arm and isinstance(arm[-1], _LEAVING) and (rest := block[index + 1 :]):
                end = arm[-1].lineno
                yield _Arm(arm[0].lineno, end, -end, 0, test)
                yield _Arm(rest[0].lineno, rest[-1].end_lineno or 0, -end, 1, test)


def _parse(text: str) -> ast.Module:
    """Python has already warned of the file. `catch_warnings` would revive once-only warnings."""
    filters: Any = warnings.filters
    filters.insert(0, _QUIET)
    try:
        return ast.parse(text, _PARSED)
    finally:
        if _QUIET in filters:
            filters.remove(_QUIET)


@lru_cache(maxsize=64)
def _arms(file: str) -> list[_Arm]:
    try:
        tree = _parse("".join(source.lines(file)))
        blocks = (
            getattr(node, field, None)
            for node in ast.walk(tree)
            for field in ("body", "orelse", "finalbody")
        )
        return [arm for block in blocks if isinstance(block, list) for arm in _arms_in(block)]
    except (SyntaxError, ValueError, RecursionError) as error:
        swallow(f"parsing {file}", error)
        return []


def with_arms(site: Site) -> Site:
    def annotate(frame: Frame) -> Frame:
        around = [arm for arm in _arms(frame.file) if arm.first_line <= frame.line <= arm.last_line]
        test = next((arm.rank_test for arm in reversed(around) if arm.rank_test), "")
        return frame._replace(
            arms=tuple((arm.branch, arm.number) for arm in around), rank_test=test
        )

    return site._replace(frames=tuple(map(annotate, site.frames)))
