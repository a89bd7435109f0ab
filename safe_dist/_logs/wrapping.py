"""This module rejoins lines that were copied from a terminal, which broke them at its edge."""

import itertools
import re
from collections import Counter

_WIDTHS = range(60, 401)
_SAMPLED = 64
# Lines that were typed or pasted beside the copy may be longer.
_MAX_LONGER = 3
_SAME_DIGITS = str.maketrans("123456789", "0" * 9)
_MESSAGE = re.compile(r"NCCL|Error|memory|torch")
_NEW_LINE = re.compile(
    r"\[rank\d+\]:|\[?[IWEF]\d{3,4} \d\d:|\[[IWEF] |Traceback \(|terminate called|Last error:"
    r"|Exception raised from|frame #|#\d+ \S+ from|  File \"|    \S|\S{1,80}:\d+:\d+ \[\d"
)


def rejoined(block: str) -> str:
    lines = block.splitlines()
    width = _terminal_width(lines)
    if width is None:
        return block
    pieces = []
    for line, following in itertools.pairwise([*lines, ""]):
        # A copy loses a space that falls in the last column.
        goes_on = len(line) in (width - 1, width) and not _starts_a_line(following, line)
        pieces.append(line.ljust(width) if goes_on else line + "\n")
    return "".join(pieces)


def _starts_a_line(text: str, previous: str) -> bool:
    """Lines that begin alike have a launcher's prefix, which a wrapped remainder lacks."""
    is_prefixed = text[:4].translate(_SAME_DIGITS) == previous[:4].translate(_SAME_DIGITS)
    return not text or is_prefixed or bool(_NEW_LINE.match(text))


def _terminal_width(lines: list[str]) -> int | None:
    """Ranks repeat a message with other numbers, but different texts seldom tie for the longest."""
    counts = Counter(map(len, lines))
    longer = 0
    for width in sorted(counts, reverse=True):
        if width in _WIDTHS and counts[width] > longer:
            full = list(itertools.islice((line for line in lines if len(line) == width), _SAMPLED))
            texts = {line.translate(_SAME_DIGITS) for line in full}
            if len(texts) > 1 and any(map(_MESSAGE.search, full)):
                return width
        longer += counts[width]
        if longer > _MAX_LONGER:
            break
    return None
