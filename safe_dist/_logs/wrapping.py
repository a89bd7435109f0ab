"""This module rejoins lines that were copied from a terminal, which broke them at its edge."""

import itertools
import re

_WIDTHS = range(60, 401)
_SAMPLED_LINES = 64
_WITHOUT_DIGITS = str.maketrans("", "", "0123456789")
_MESSAGE = re.compile(r"NCCL|Error|memory|torch")
_NEW_LINE = re.compile(
    r"\[rank\d+\]:|\[?[IWEF]\d{3,4} \d\d:|\[[IWEF] |Traceback \(|terminate called|Last error:"
    r"|Exception raised from|frame #|#\d+ \S+ from|  File \"|    \S|\S{1,80}:\d+:\d+ \[\d"
)


def rejoined(block: str) -> str:
    lines = block.splitlines()
    width = max(map(len, lines), default=0)
    if width not in _WIDTHS or not _is_wrapped(lines, width):
        return block
    pieces = []
    for line, following in itertools.pairwise([*lines, ""]):
        # A copy loses a space that falls in the last column.
        goes_on = len(line) >= width - 1 and following and not _NEW_LINE.match(following)
        pieces.append(line.ljust(width) if goes_on else line + "\n")
    return "".join(pieces)


def _is_wrapped(lines: list[str], width: int) -> bool:
    """Ranks repeat a message with other numbers, but different texts seldom tie for the longest."""
    full = list(itertools.islice((line for line in lines if len(line) == width), _SAMPLED_LINES))
    texts = {line.translate(_WITHOUT_DIGITS) for line in full}
    return len(texts) > 1 and any(map(_MESSAGE.search, full))
