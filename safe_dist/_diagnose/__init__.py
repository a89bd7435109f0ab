"""These rules turn snapshots into findings. They use no torch, clock, thread or file."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from safe_dist._checks.drift.rule import replica_drift, weights_wanted
from safe_dist._checks.non_finite.rule import non_finite
from safe_dist._checks.repeats.rule import same_samples
from safe_dist._diagnose import clock
from safe_dist._diagnose.circumstances import with_circumstances
from safe_dist._diagnose.job import Job
from safe_dist._diagnose.rules import call_sites, deadlock, departures, groups, mismatch, stalls
from safe_dist._model.finding import Diagnosis
from safe_dist._model.replicas import DRIFT
from safe_dist._model.snapshot import Snapshot


class Conditions(NamedTuple):
    max_wait: float = 86400.0
    cut_off: bool = False
    """The store is out of reach, so a remote rank's silence says nothing about that rank."""
    store_host: int | None = None
    """This rank hosts the store, whose connection was closed without a goodbye."""


class Assessment:
    def __init__(self, snapshots: Iterable[Snapshot], conditions: Conditions | None = None) -> None:
        self.job = Job(snapshots)
        self.conditions = conditions or Conditions()
        self.timings = clock.timings(self.job)

    def error(self) -> Diagnosis | None:
        """The rules go in order of cause: each one's fault would set off those after it."""
        job = self.job
        return (
            groups.group_mismatch(job)
            or groups.gpu_conflict(job)
            or mismatch.collective_mismatch(job)
            or departures.departure(job, self.conditions.store_host)
            or stalls.failed_link(job)
            or deadlock.deadlock(job)
            or stalls.overdue(job, self.timings, self.conditions.max_wait, self.conditions.cut_off)
            or departures.early_read(job)
        )

    def diagnosis(self, reported: Collection[str] = ()) -> Diagnosis | None:
        """This returns the most serious finding whose code has not been reported yet."""
        found = self.error() or self._warning(reported)
        if found is None or found.code in reported:
            return None
        return with_circumstances(found, self.job.ranks)

    def _warning(self, reported: Collection[str]) -> Diagnosis | None:
        warnings = (
            non_finite(self.job),
            *call_sites.call_site_mismatch(self.job),
            replica_drift(self.job),
            same_samples(self.job),
        )
        return next((found for found in warnings if found and found.code not in reported), None)

    def look_back(self) -> dict[str, int]:
        return mismatch.look_back(self.job)

    def second_look(self, diagnosis: Diagnosis) -> dict[str, int]:
        """Details with this focus would complete the diagnosis."""
        return weights_wanted(self.job) if diagnosis.code == DRIFT else {}

    def longest_wait(self) -> clock.Timing | None:
        return max(self.timings, key=lambda timing: timing.waiter.wait.age, default=None)

    def long_wait_notice(self, timing: clock.Timing) -> str:
        return stalls.long_wait(self.job, timing)

    def cycle_notice(self) -> str | None:
        """A cycle that another thread might yet break gets a notice instead of an error."""
        if not (waiters := deadlock.cycle(self.job, despite_threads=True)):
            return None
        threads = [(w.rank, name) for w in waiters for name in self.job.ranks[w.rank].threads]
        if not threads:
            return None
        summary = deadlock.report_cycle(self.job, waiters, "").summary
        rank, name = threads[0]
        return f"{summary}; thread {name!r} of rank {rank} might still end this, so the job goes on"
