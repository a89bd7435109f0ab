"""Ranks that wait for a key look for it less often, the more of them there are."""

_LOOKS_A_SECOND = 8192
_LINES_A_SECOND = 65536


def gap(ranks: int) -> float:
    """So many ranks, which each look once in this time, keep a store only partly busy."""
    return ranks / _LOOKS_A_SECOND


def gap_for_a_list(lines: int) -> float:
    """One rank reads a line from each of the others, which keeps its GIL for a while."""
    return lines / _LINES_A_SECOND
