"""Which arms of which branching statements a line lies in, read from the source."""

import ast
import linecache
import os
import re
import warnings
from collections.abc import Iterator
from functools import lru_cache

from safe_dist._model.calls import Frame, Site
from safe_dist._trace.frames import START

_Arm = tuple[int, int, int, int, str]
"""First line, last line, a number for the branch, which arm of it this is, and its rank test."""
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
            yield from ((s.lineno, s.end_lineno or 0, node.lineno, number, test) for s in arm)
            # What follows an arm that leaves is an alternative to it.
            if arm and isinstance(arm[-1], _LEAVING) and (rest := block[index + 1 :]):
                end = arm[-1].lineno
                yield arm[0].lineno, end, -end, 0, test
                yield rest[0].lineno, rest[-1].end_lineno or 0, -end, 1, test


@lru_cache(maxsize=64)
def _arms(file: str) -> list[_Arm]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python has already said what it thinks of the file.
            tree = ast.parse("".join(linecache.getlines(os.path.join(START, file))))
        blocks = (
            getattr(node, field, None)
            for node in ast.walk(tree)
            for field in ("body", "orelse", "finalbody")
        )
        return [arm for block in blocks if isinstance(block, list) for arm in _arms_in(block)]
    except (SyntaxError, ValueError, RecursionError):
        return []


def with_arms(site: Site) -> Site:
    def annotate(frame: Frame) -> Frame:
        around = [arm for arm in _arms(frame.file) if arm[0] <= frame.line <= arm[1]]
        test = next((arm[4] for arm in reversed(around) if arm[4]), "")
        return frame._replace(arms=tuple(arm[2:4] for arm in around), rank_test=test)

    return site._replace(frames=tuple(map(annotate, site.frames)))
