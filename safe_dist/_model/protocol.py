"""Ranks must agree on these in order to talk through the store."""

import math

PROTOCOL = 4
CONTROL = ("lead", "ask", "verdicts", "bye", "noticed", "spared", "census")
"""A speaker reads these keys for its machine."""
BEAT = 0.25
"""A watchdog looks at its rank so often while anything is afoot, and else half as often."""
SMALL_WORLD = 64
"""Up to this size no ranks are merged, and one that leaves compares itself with all."""
_RANKS_IN_A_BLOCK = 128


def beat_for(world: int) -> float:
    """A speaker talks at this interval, or at twice that while it can hear the alarm."""
    return max(BEAT, world / 2048)


def beat_after_an_error(world: int) -> float:
    """Word of a save must spread before ranks end, so a speaker then reads at this interval."""
    return max(BEAT, beat_for(world) / 16)


def verdict_within(world: int) -> float:
    """A proven fault is reported within about this many seconds. Patience for that adds to it."""
    return 1 + math.sqrt(max(world - 16, 0)) / 64


def block_of(rank: int) -> int:
    """A block has an alarm of its own, so that a question for a few does not wake the whole job."""
    return rank // _RANKS_IN_A_BLOCK


def blocks(world: int) -> range:
    return range(block_of(world - 1) + 1)


def ranks_in(block: int, world: int) -> range:
    return range(world)[block * _RANKS_IN_A_BLOCK : (block + 1) * _RANKS_IN_A_BLOCK]


def initial_keys(run: str, world: int) -> list[str]:
    """These keys exist from the start, because a store waits for one that does not."""
    own = (f"{kind}/{rank}" for kind in ("heartbeat", "detail") for rank in range(world))
    reports = (f"reports/{block}" for block in blocks(world))
    return [f"{run}/{name}" for name in (*CONTROL, "gone", "news", *reports, *own)]
