"""Turn snapshots into findings. The rules use no torch, clock, thread or file."""

from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from safe_dist._checks import CHECKS
from safe_dist._diagnose import clock, table
from safe_dist._diagnose.circumstances import with_circumstances
from safe_dist._diagnose.job import Job
from safe_dist._diagnose.rule import Evidence, Rule
from safe_dist._diagnose.rules import deadlock, mismatch, stalls
from safe_dist._model.finding import Diagnosis
from safe_dist._model.snapshot import Snapshot

if TYPE_CHECKING:
    from safe_dist._diagnose.inquiry import Inquiry


class Conditions(NamedTuple):
    max_wait: float = 86400.0
    cut_off: bool = False
    """The store is out of reach, so a remote rank's silence says nothing about that rank."""
    store_host: int | None = None
    """This rank hosts the store, whose connection was closed without a goodbye."""
    section_timeout: float = 7200.0


class Assessment:
    """Applies to one set of snapshots those rules for which there is enough evidence."""

    def __init__(
        self,
        snapshots: Iterable[Snapshot],
        conditions: Conditions | None = None,
        evidence: Evidence = Evidence.JOURNAL,
        inquiry: "Inquiry | None" = None,
    ) -> None:
        self.job: Job = Job(snapshots)
        self.conditions: Conditions = conditions or Conditions()
        self.evidence = evidence
        self.inquiry = inquiry
        """The settings and earlier verdicts, which only a live job has."""

    @cached_property
    def timings(self) -> list[clock.Timing]:
        return clock.timings(self.job)

    def _apply(self, rule: Rule) -> list[Diagnosis]:
        found = rule.diagnose(self) if rule.needs <= self.evidence else None
        return [found] if isinstance(found, Diagnosis) else list(found or ())

    def error(self) -> Diagnosis | None:
        """Return the diagnosis of the first error rule that finds a fault."""
        return next((found for rule in table.ERRORS for found in self._apply(rule)), None)

    def warnings(self, reported: Collection[str] = ()) -> Iterator[Diagnosis]:
        """Yield the findings of the other rules and of the checks, except those `reported`."""
        for rule in table.WARNINGS:
            yield from (found for found in self._apply(rule) if found.code not in reported)
        yield from self._of_checks(reported, least=Evidence.DUMP)

    def _of_checks(self, reported: Collection[str], least: Evidence) -> Iterator[Diagnosis]:
        """Yield the findings of the checks whose rules need at least that much evidence."""
        for check in CHECKS:
            if self.inquiry.follows(check) if self.inquiry else check.code not in reported:
                found = table.ask(check, lambda r: self._apply(r) if r.needs >= least else [])
                yield from found or ()

    def diagnosis(self, reported: Collection[str] = ()) -> Diagnosis | None:
        """Return the most serious finding whose code has not been reported yet."""
        found = self.error()
        if found is None:
            found = next(self.warnings(reported), None)
        elif found.code in reported:
            # Under `on_error="warn"` the job goes on, and other warnings would echo the error.
            found = next(self._of_checks(reported, least=Evidence.LIVE), None)
        return found and with_circumstances(found, self.job.ranks)

    def look_back(self) -> dict[str, int]:
        """Return the focus of the details that would show where the ranks' calls first differed."""
        return mismatch.look_back(self.job)

    def second_look(self, diagnosis: Diagnosis) -> dict[str, int]:
        """Return the focus of the details that would complete `diagnosis`."""
        check = next((check for check in CHECKS if check.code == diagnosis.code), None)
        return (check and table.ask(check, lambda rule: rule.second_look(self.job))) or {}

    def longest_wait(self) -> clock.Timing | None:
        return max(self.timings, key=lambda timing: timing.waiter.wait.age, default=None)

    def long_wait_notice(self, timing: clock.Timing) -> str:
        return stalls.long_wait(self.job, timing)

    def cycle_notice(self) -> str | None:
        """Return the notice for a wait cycle that another thread might yet break, if any."""
        if not (waiters := deadlock.cycle(self.job, despite_threads=True)):
            return None
        threads = [(w.rank, name) for w in waiters for name in self.job.ranks[w.rank].threads]
        if not threads:
            return None
        summary = deadlock.report_cycle(self.job, waiters, "").summary
        rank, name = threads[0]
        return f"{summary}; thread {name!r} of rank {rank} might still end this, so the job goes on"
