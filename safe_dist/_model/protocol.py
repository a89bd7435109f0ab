"""All ranks of a job must agree on this to talk over its store."""

import math

PROTOCOL = 2
CONTROL = ("lead", "ask", "verdicts", "bye", "noticed", "spared")
"""Every rank reads these keys at each beat."""


def beat_for(world: int) -> float:
    """A large job beats more slowly, so that the store sees about 2,000 heartbeats a second."""
    return max(0.25, world / 2048)


def verdict_within(world: int) -> float:
    """A fault that is proven has its verdict within so many seconds: 1 at 16 ranks, 3 at 16,384."""
    return 1 + math.sqrt(max(world - 16, 0)) / 64


def initial_keys(run: str, world: int) -> list[str]:
    """These keys exist from the start, because a store waits for one that does not."""
    own = (f"{kind}/{rank}" for kind in ("heartbeat", "detail") for rank in range(world))
    return [f"{run}/{name}" for name in (*CONTROL, "gone", *own)]
