"""A saved run turns a run's files into snapshots of one moment, which the rules expect.

Each file ends at a time of its own, on its own machine's clock. A kill also rewrites the last
moments: ranks note the signal, and calls fail because a peer died a millisecond sooner.
"""

from collections.abc import Iterable
from typing import NamedTuple

from safe_dist._diagnose import clock_skew
from safe_dist._model.snapshot import DEAD, RUNNING, TERMINATED, Snapshot, Wait

_TOGETHER = 3.0
"""Ranks whose records end within this many seconds were ended as a job."""
_SLOWER_BEAT_PER_RANK = 1 / 1024


class RankFile(NamedTuple):
    """A rank file is one trace's or journal's account of one rank."""

    snapshot: Snapshot
    is_journal: bool = False
    """A journal goes on to the rank's last moment; a trace may be from long before."""
    lives: bool = False
    cut_short: bool = False


def last_call_time(snapshot: Snapshot) -> float:
    return max((max(call.started, call.ended) for call in snapshot.history), default=0.0)


def last_seen_at(snapshot: Snapshot) -> float:
    """A local rank that found the process silent saw it later than it saw itself."""
    return max(snapshot.taken, last_call_time(snapshot)) + snapshot.silent


def _best(rank_files: Iterable[RankFile]) -> dict[int, RankFile]:
    """A rank's latest file wins; among equals a whole one, then a trace, which has more stacks."""
    ranked = sorted(
        rank_files, key=lambda w: (last_seen_at(w.snapshot), not w.cut_short, not w.is_journal)
    )
    return dict(sorted({rank_file.snapshot.rank: rank_file for rank_file in ranked}.items()))


def _up_to_date(snapshot: Snapshot) -> Snapshot:
    """Ages are as old as the last heartbeat, and the calls made since then were progress."""
    now = max(snapshot.taken, latest_call := last_call_time(snapshot))
    since = now - snapshot.taken

    def age(wait: Wait) -> float:
        # Under SIGTERM `taken` stops at the signal while the ages run on.
        return max(0.0, min(wait.age + since, now - wait.record.started))

    return snapshot._replace(
        taken=now,
        idle=min(snapshot.idle + since, now - latest_call),
        waits=tuple(wait._replace(age=age(wait)) for wait in snapshot.waits),
        stacks=() if since else snapshot.stacks,
    )


def _before_the_kill(snapshot: Snapshot, rewind: float = 0.0) -> Snapshot:
    waits = (
        wait._replace(age=wait.age - rewind, failed=False, blocked=wait.blocked or wait.failed)
        for wait in snapshot.waits
        if wait.age >= rewind
    )
    return snapshot._replace(
        state=RUNNING, waits=tuple(waits), idle=max(0.0, snapshot.idle - rewind)
    )


class SavedRun:
    def __init__(self, rank_files: Iterable[RankFile]) -> None:
        self.rank_files = _best(rank_files)
        self.live = any(rank_file.lives for rank_file in self.rank_files.values())
        self.snapshots = {rank: _up_to_date(w.snapshot) for rank, w in self.rank_files.items()}
        self.world = max((snapshot.world for snapshot in self.snapshots.values()), default=0)
        self.clocks = clock_skew.clocks(self.snapshots.values())
        self.lead = self._leads()
        """Each rank's own records end this long before the run's last record."""
        margin = _TOGETHER + self.world * _SLOWER_BEAT_PER_RANK
        early = {rank for rank, lead in self.lead.items() if lead > margin}
        self.outdated = self._outdated(early)
        """These ranks may have gone on after their file ends."""
        self.quiet = {
            rank
            for rank in early - self.outdated
            if self.snapshots[rank].state in (RUNNING, TERMINATED) and not self.live
        }
        """These ranks fell silent well before the rest."""
        self.absent = set(range(self.world)) - self.snapshots.keys()
        self.unknown = self.absent | self.outdated

    def same_clock(self, one: int, other: int) -> bool:
        hosts = self.snapshots[one].host, self.snapshots[other].host
        return len({self.clocks[host].reference for host in hosts}) == 1

    def _leads(self) -> dict[int, float]:
        seen = {}
        ends = dict[str, float]()
        for rank, snapshot in self.snapshots.items():
            reference, ahead = self.clocks[snapshot.host]
            seen[rank] = reference, (when := snapshot.taken + snapshot.silent - ahead)
            ends[reference] = max(when, ends.get(reference, when))
        return {rank: ends[reference] - when for rank, (reference, when) in seen.items()}

    def _overtaken(self) -> set[int]:
        """These ranks' files lack a call that has finished, and so they must have made it."""
        finished: dict[tuple[str, str], int] = {}
        for snapshot in self.snapshots.values():
            for key, _ in clock_skew.synchronizing_calls(snapshot):
                group = key.group, key.members
                finished[group] = max(key.position, finished.get(group, 0))
        return {
            rank
            for rank, snapshot in self.snapshots.items()
            if any(s.calls < finished.get((s.name, s.members), 0) for s in snapshot.groups)
        }

    def _outdated(self, early: set[int]) -> set[int]:
        behind = self._overtaken()
        comparable = len({clock.reference for clock in self.clocks.values()}) == 1
        found = set()
        for rank, file in self.rank_files.items():
            snapshot = file.snapshot
            if file.lives or snapshot.gone:
                continue
            overtaken = rank in behind
            unsure = overtaken or file.cut_short or not file.is_journal
            if (rank in early and unsure) or (overtaken and not comparable):
                found.add(rank)
        return found

    def _moment(self, rank: int) -> Snapshot:
        snapshot = self.snapshots[rank]
        rank_file = self.rank_files[rank]
        if rank in self.outdated:
            return snapshot._replace(waits=(), stacks=(), silent=max(self.lead[rank], _TOGETHER))
        if self.live and rank_file.is_journal and not (rank_file.lives or snapshot.gone):
            return snapshot._replace(state=DEAD)
        return snapshot

    def at_the_end(self) -> list[Snapshot]:
        snapshots = [self._moment(rank) for rank in self.snapshots]
        if self.live:
            return snapshots
        # Where a rank left first, a failed call is evidence; otherwise it is the kill's doing.
        departed = self.quiet or any(s.state not in (RUNNING, TERMINATED) for s in snapshots)

        def settled(snapshot: Snapshot) -> Snapshot:
            if snapshot.rank in self.quiet:
                return snapshot._replace(state=RUNNING, silent=self.lead[snapshot.rank])
            if snapshot.state not in (RUNNING, TERMINATED):
                return snapshot
            return snapshot._replace(state=RUNNING) if departed else _before_the_kill(snapshot)

        return [settled(snapshot) for snapshot in snapshots]

    def before_losing(self, ranks: Iterable[int]) -> list[Snapshot]:
        """A kill can take a while to reach every machine, and the trouble may be older."""
        gap = max(self.lead[rank] for rank in ranks)
        return [
            _before_the_kill(self._moment(rank), gap - lead) if lead <= gap else self._moment(rank)
            for rank, lead in self.lead.items()
        ]
