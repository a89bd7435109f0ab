"""Rejoin lines that a terminal broke at its edge, or a viewer between words."""

import itertools
import re
from collections import Counter
from typing import NamedTuple

_WIDTHS = range(60, 401)
# Lines that were typed or pasted beside the copy may be longer.
_MAX_LONGER_LINES = 3
_SAME_DIGITS = str.maketrans("123456789", "0" * 9)
_MESSAGE_WORDS = ("NCCL", "Error", "memory", "torch", "gloo")
_NEW_LINE = re.compile(
    r"\[rank\d+\]:|\[?[IWEF]\d{3,4} \d\d:|\[[IWEF] |Traceback \(|terminate called|Last error:"
    r"|Exception raised from|frame #|#\d+ \S+ from|  File \"|    \S|\S{1,80}:\d+:\d+ \[\d"
    r"|(?:INFO|WARNING|ERROR):|-{20}|={20}|srun: |slurmstepd: "
)
# A long word would not fit behind any line, and a capital may begin a new message.
_MID_SENTENCE = re.compile(r"[^\sA-Z]\S{0,24}(?: |$)|[A-Z]\w{0,24}[=(]|[A-Z]+ ")


class _Wrapping(NamedTuple):
    """A way in which long lines were broken."""

    width: int
    between_words: bool

    def broke(self, line: str, following: str) -> bool:
        """Return whether this wrapping could have broken `line` before `following`."""
        if self.between_words:
            return len(line) <= self.width <= len(line) + 1 + len(following.partition(" ")[0])
        # A copy loses a space that falls in the last column.
        return len(line) in (self.width - 1, self.width)

    def mended(self, line: str, following: str) -> str:
        """Return `line` with the spacing that it needs for `following` to be appended."""
        if not self.between_words:
            return line.ljust(self.width)
        word = line.rpartition(" ")[2] + following.partition(" ")[0]
        is_cut = len(line) == self.width < len(word)
        is_spaced = line.endswith(" ") or following.startswith(" ")
        return line if is_cut or is_spaced else line + " "


def rejoined(block: str) -> str:
    """Return a block of text with its wrapped lines joined, if it shows a wrapping."""
    if not _has_a_message(block):
        return block
    # Some terminals fill each line of a copy up to their edge.
    lines = [line.rstrip() if line.endswith("   ") else line for line in block.splitlines()]
    pairs = list(itertools.pairwise([*lines, ""]))
    open_ended = {pair for pair in pairs if not _starts_a_line(*pair)}
    wrapping = _detect_wrapping(lines, open_ended)
    if wrapping is None:
        return block
    return "".join(
        wrapping.mended(*pair) if pair in open_ended and wrapping.broke(*pair) else pair[0] + "\n"
        for pair in pairs
    )


def _has_a_message(text: str) -> bool:
    """Return whether text may hold a message of torch's or NCCL's."""
    return any(word in text for word in _MESSAGE_WORDS)


def _starts_a_line(previous: str, text: str) -> bool:
    """Return whether `text` is a line of its own, and not the wrapped end of `previous`.

    Lines that begin alike have a launcher's prefix, which a wrapped remainder lacks.
    """
    return (
        not text
        or text[:4] == previous[:4]
        or text[:4].translate(_SAME_DIGITS) == previous[:4].translate(_SAME_DIGITS)
        or bool(_NEW_LINE.match(text))
    )


def _broken(wrapping: _Wrapping, pairs: set[tuple[str, str]]) -> set[str]:
    """Return the distinct lines, digits aside, that a wrapping could have broken."""
    return {pair[0].translate(_SAME_DIGITS) for pair in pairs if wrapping.broke(*pair)}


def _detect_wrapping(lines: list[str], open_ended: set[tuple[str, str]]) -> _Wrapping | None:
    """Infer how the lines were wrapped, or return None if they were not.

    Ranks repeat a message with other numbers, but different texts seldom end at one edge.
    """
    in_a_sentence = {pair for pair in open_ended if _MID_SENTENCE.match(pair[1])}
    counts = Counter(map(len, lines))
    longer = 0
    for width in sorted(counts, reverse=True):
        if width in _WIDTHS:
            full = _broken(_Wrapping(width, between_words=False), open_ended)
            ragged = _broken(_Wrapping(width, between_words=True), in_a_sentence) - full
            between_words = 2 * len(ragged) > len(full)
            broken = full | ragged if between_words else full
            outweighs = len(broken) > 2 * longer if between_words else counts[width] > longer
            if outweighs and len(broken) > 1 and any(map(_has_a_message, broken)):
                return _Wrapping(width, between_words)
        longer += counts[width]
        if longer > _MAX_LONGER_LINES:
            break
    return None
