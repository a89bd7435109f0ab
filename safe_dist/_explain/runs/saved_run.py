"""Turn a run's files into snapshots of one moment, which the rules expect.

Each file ends at a time of its own, on its own machine's clock. A kill also rewrites the last
moments: ranks note the signal, and calls fail because a peer died a millisecond sooner.
"""

from collections.abc import Iterable
from typing import NamedTuple

from safe_dist._diagnose import clock_skew
from safe_dist._model.snapshot import DEAD, RUNNING, TERMINATED, Snapshot, Wait

_JOB_KILL_WINDOW_S = 3.0
"""Ranks whose records end within this time of each other were ended as a job."""
_EXTRA_WINDOW_PER_RANK_S = 1 / 1024


class RankFile(NamedTuple):
    """The content of one rank's trace or journal."""

    snapshot: Snapshot
    is_journal: bool = False
    """A journal goes on to the rank's last moment. A trace may be from long before."""
    lives: bool = False
    """Whether the rank's process is still alive."""
    cut_short: bool = False


def last_call_time(snapshot: Snapshot) -> float:
    """Return the latest start or end of a recorded call, or 0."""
    return max((max(call.started, call.ended) for call in snapshot.history), default=0.0)


def last_seen_at(snapshot: Snapshot) -> float:
    """Return the last time at which the rank recorded anything or was seen to be silent."""
    return max(snapshot.taken, last_call_time(snapshot)) + snapshot.silent


def _best_file_per_rank(rank_files: Iterable[RankFile]) -> dict[int, RankFile]:
    """Choose one file for each rank: the latest, then a complete one, then a trace.

    A trace has more stacks than a journal.
    """
    ranked = sorted(
        rank_files, key=lambda w: (last_seen_at(w.snapshot), not w.cut_short, not w.is_journal)
    )
    return dict(sorted({rank_file.snapshot.rank: rank_file for rank_file in ranked}.items()))


def _up_to_date(snapshot: Snapshot) -> Snapshot:
    """Advance a snapshot's time and ages from its last heartbeat to its last call."""
    now = max(snapshot.taken, latest_call := last_call_time(snapshot))
    since = now - snapshot.taken

    def age(wait: Wait) -> float:
        """Return a wait's age at `now`."""
        # Under SIGTERM `taken` stops at the signal while the ages run on.
        return max(0.0, min(wait.age + since, now - wait.record.started))

    return snapshot._replace(
        taken=now,
        idle=min(snapshot.idle + since, now - latest_call),
        waits=tuple(wait._replace(age=age(wait)) for wait in snapshot.waits),
        stacks=() if since else snapshot.stacks,
    )


def _before_the_kill(snapshot: Snapshot, rewind: float = 0.0) -> Snapshot:
    """Return the snapshot as running, with no failed call, `rewind` seconds before its end."""
    waits = (
        wait._replace(age=wait.age - rewind, failed=False, blocked=wait.blocked or wait.failed)
        for wait in snapshot.waits
        if wait.age >= rewind
    )
    return snapshot._replace(
        state=RUNNING, waits=tuple(waits), idle=max(0.0, snapshot.idle - rewind)
    )


class SavedRun:
    """The ranks' last snapshots, with what is known about their clocks and their gaps."""

    def __init__(self, rank_files: Iterable[RankFile]) -> None:
        self.rank_files = _best_file_per_rank(rank_files)
        self.live = any(rank_file.lives for rank_file in self.rank_files.values())
        self.snapshots = {rank: _up_to_date(w.snapshot) for rank, w in self.rank_files.items()}
        self.world = max((snapshot.world for snapshot in self.snapshots.values()), default=0)
        self.clocks = clock_skew.clocks(self.snapshots.values())
        self.lead = self._leads()
        """Seconds from each rank's last record to the run's last record."""
        margin = _JOB_KILL_WINDOW_S + self.world * _EXTRA_WINDOW_PER_RANK_S
        early = {rank for rank, lead in self.lead.items() if lead > margin}
        self.outdated = self._outdated(early)
        """The ranks that may have gone on after their files end."""
        self.quiet = {
            rank
            for rank in early - self.outdated
            if self.snapshots[rank].state in (RUNNING, TERMINATED) and not self.live
        }
        """The ranks that fell silent well before the rest."""
        self.absent = set(range(self.world)) - self.snapshots.keys()
        self.unknown = self.absent | self.outdated

    def same_clock(self, one: int, other: int) -> bool:
        """Return whether two ranks' times can be compared."""
        hosts = self.snapshots[one].host, self.snapshots[other].host
        return len({self.clocks[host].reference for host in hosts}) == 1

    def _leads(self) -> dict[int, float]:
        """Return the seconds from each rank's last record to the last on any comparable clock."""
        seen = {}
        ends = dict[str, float]()
        for rank, snapshot in self.snapshots.items():
            reference, ahead = self.clocks[snapshot.host]
            seen[rank] = reference, (when := snapshot.taken + snapshot.silent - ahead)
            ends[reference] = max(when, ends.get(reference, when))
        return {rank: ends[reference] - when for rank, (reference, when) in seen.items()}

    def _overtaken(self) -> set[int]:
        """Return the ranks whose files lack a collective that finished, and so had their part."""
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
        """Return the ranks that may have gone on after their files end."""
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
        """Return a rank's snapshot: without waits if outdated, and dead if its process is."""
        snapshot = self.snapshots[rank]
        rank_file = self.rank_files[rank]
        if rank in self.outdated:
            return snapshot._replace(
                waits=(), stacks=(), silent=max(self.lead[rank], _JOB_KILL_WINDOW_S)
            )
        if self.live and rank_file.is_journal and not (rank_file.lives or snapshot.gone):
            return snapshot._replace(state=DEAD)
        return snapshot

    def at_the_end(self) -> list[Snapshot]:
        """Return every rank's snapshot at the run's end, without the effects of a job-wide kill."""
        snapshots = [self._moment(rank) for rank in self.snapshots]
        if self.live:
            return snapshots
        # Where a rank left first, a failed call is evidence; otherwise it is the kill's doing.
        departed = self.quiet or any(s.state not in (RUNNING, TERMINATED) for s in snapshots)

        def settled(snapshot: Snapshot) -> Snapshot:
            """Return one rank's snapshot as it was before the job-wide kill."""
            if snapshot.rank in self.quiet:
                return snapshot._replace(state=RUNNING, silent=self.lead[snapshot.rank])
            if snapshot.state not in (RUNNING, TERMINATED):
                return snapshot
            return snapshot._replace(state=RUNNING) if departed else _before_the_kill(snapshot)

        return [settled(snapshot) for snapshot in snapshots]

    def before_losing(self, ranks: Iterable[int]) -> list[Snapshot]:
        """Return every rank's snapshot, rewound to when the first of `ranks` ended.

        A kill can take a while to reach every machine, and the fault may be older.
        """
        gap = max(self.lead[rank] for rank in ranks)
        return [
            _before_the_kill(self._moment(rank), gap - lead) if lead <= gap else self._moment(rank)
            for rank, lead in self.lead.items()
        ]
