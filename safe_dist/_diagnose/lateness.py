"""Find the rank whose late arrival at collectives costs the others most."""

from collections import Counter, defaultdict
from typing import NamedTuple

from safe_dist._diagnose.clock_skew import CallKey, synchronizing_calls
from safe_dist._diagnose.job import Job


class Lateness(NamedTuple):
    rank: int
    seconds: float
    """The rank trailed the last but one by this much, summed over the calls."""
    calls: int
    out_of: int


def latest_arriver(job: Job) -> Lateness | None:
    """Return the rank that kept the others waiting longest. The ranks must share a clock."""
    starts: dict[CallKey, list[tuple[float, int]]] = defaultdict(list)
    for rank, snapshot in job.ranks.items():
        for key, call in synchronizing_calls(snapshot):
            starts[key].append((call.started, rank))
    seconds: dict[int, float] = defaultdict(float)
    calls: Counter[int] = Counter()
    for key, found in starts.items():
        if len(found) == len(job.groups[key.group, key.members].states) > 1:
            (before, _), (last, rank) = sorted(found)[-2:]
            seconds[rank] += last - before
            calls[rank] += 1
    if not calls:
        return None
    rank = max(seconds, key=seconds.__getitem__)
    return Lateness(rank, seconds[rank], calls[rank], calls.total())
