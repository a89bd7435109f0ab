"""This module times how long each call has waited without progress by the ranks that it needs."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from safe_dist._diagnose.job import Job, Need, Waiter


class Timing(NamedTuple):
    waiter: Waiter
    quiet: float
    """No rank that the call needs, directly or through other calls, has progressed for so long."""
    limit: float

    def left(self, max_wait: float) -> float:
        wait = self.waiter.wait
        if wait.limit:
            return wait.limit - wait.age
        return min(self.limit - self.quiet, max(max_wait, self.limit) - wait.age)

    def expired(self, max_wait: float) -> bool:
        return self.left(max_wait) <= 0


def _inherit(job: Job, ranked: Iterable[tuple[float, int]]) -> dict[Need, float]:
    """Each need gets the first of these values among the ranks that it leads to."""
    needed_by: dict[int, list[Need]] = defaultdict(list)
    waiting: dict[Need, list[int]] = defaultdict(list)
    for waiter in job.active:
        waiting[waiter.need].append(waiter.rank)
    for need in waiting:
        for rank in need.ranks:
            needed_by[rank].append(need)
    values: dict[Need, float] = {}
    for value, origin in ranked:
        frontier = [origin]
        while frontier:
            for need in needed_by.pop(frontier.pop(), ()):
                if need not in values:
                    values[need] = value
                    frontier.extend(waiting[need])
    return values


def timings(job: Job) -> list[Timing]:
    if not job.active:
        return []
    snapshots = job.ranks.values()
    idle = _inherit(job, sorted((0 if s.paused else s.idle + s.silent, s.rank) for s in snapshots))
    # A rank that left without making its side shows no more progress, though its snapshot stays.
    gone = {snapshot.rank for snapshot in snapshots if snapshot.gone}
    idle = {need: t for need, t in idle.items() if not (need.missing and gone >= {*need.missing})}
    allowed = _inherit(job, sorted(((s.allowance, s.rank) for s in snapshots), reverse=True))
    return [
        Timing(
            waiter,
            min(waiter.wait.age, idle.get(waiter.need, waiter.wait.age)),
            max(
                waiter.need.group.states[waiter.rank].timeout,
                allowed.get(waiter.need, 0),
                job.ranks[waiter.rank].allowance,
                0 if waiter.wait.timed_for in waiter.need.missing else waiter.wait.set_up_limit,
            ),
        )
        for waiter in job.active
    ]


def follow(job: Job, start: Waiter) -> tuple[list[Waiter], list[int]]:
    """This returns the waits that `start` leads to, and the awaited ranks that wait for nobody."""
    roots = set()
    frontier = [start.need]
    seen = {start.need}
    visited = set()
    while frontier:
        need = frontier.pop()
        for rank in need.ranks:
            own = job.active_by_rank.get(rank, [])
            if not own and (need.missing or not job.heard(rank)):
                roots.add(rank)
            if rank in visited:
                continue
            visited.add(rank)
            for waiter in own:
                if waiter.need not in seen:
                    seen.add(waiter.need)
                    frontier.append(waiter.need)
    chain = [waiter for waiter in job.active if waiter.need in seen]
    return chain, sorted(roots)
