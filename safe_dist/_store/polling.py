"""Ranks that wait for a key look for it less often, the more of them there are."""

_LOOKS_A_SECOND = 8192
_LINES_A_SECOND = 65536


def gap(ranks: int) -> float:
    """Return the polling interval at which so many ranks keep a store only partly busy."""
    return ranks / _LOOKS_A_SECOND


def gap_for_a_list(lines: int) -> float:
    """Return the polling interval for a list of so many lines, parsed with the GIL held."""
    return lines / _LINES_A_SECOND
