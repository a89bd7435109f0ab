"""Which arms of which branching statements a line lies in, read from the source."""

import ast
import linecache
import os
import warnings
from collections.abc import Iterator
from functools import lru_cache

from safe_dist._model.calls import Frame, Site
from safe_dist._trace.frames import START

_Arm = tuple[int, int, int, int]
"""First line, last line, a number for the branch, and which arm of it this is."""
_LEAVING = (ast.Return, ast.Continue, ast.Break, ast.Raise)


def _alternatives(node: ast.stmt) -> list[list[ast.stmt]]:
    if isinstance(node, ast.If):
        return [node.body, node.orelse]
    if isinstance(node, ast.Try):
        return [node.body + node.orelse, *(handler.body for handler in node.handlers)]
    return [case.body for case in node.cases] if isinstance(node, ast.Match) else []


def _arms_in(block: list[ast.stmt]) -> Iterator[_Arm]:
    for index, node in enumerate(block):
        for number, arm in enumerate(_alternatives(node)):
            yield from ((s.lineno, s.end_lineno or 0, node.lineno, number) for s in arm)
            # What follows an arm that leaves is an alternative to it.
            if arm and isinstance(arm[-1], _LEAVING) and (rest := block[index + 1 :]):
                end = arm[-1].lineno
                yield arm[0].lineno, end, -end, 0
                yield rest[0].lineno, rest[-1].end_lineno or 0, -end, 1


@lru_cache(maxsize=64)
def _arms(file: str) -> list[_Arm]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python has already said what it thinks of the file.
            tree = ast.parse("".join(linecache.getlines(os.path.join(START, file))))
    except (SyntaxError, ValueError, RecursionError):
        return []
    blocks = (
        getattr(node, field, None)
        for node in ast.walk(tree)
        for field in ("body", "orelse", "finalbody")
    )
    return [arm for block in blocks if isinstance(block, list) for arm in _arms_in(block)]


def with_arms(site: Site) -> Site:
    def annotate(frame: Frame) -> Frame:
        around = (arm for arm in _arms(frame.file) if arm[0] <= frame.line <= arm[1])
        return frame._replace(arms=tuple(arm[2:] for arm in around))

    return site._replace(frames=tuple(map(annotate, site.frames)))
