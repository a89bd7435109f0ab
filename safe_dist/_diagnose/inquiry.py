"""Apply the rules to a live job, given its settings and the verdicts so far."""

from collections.abc import Sequence
from typing import NamedTuple

from safe_dist._checks.drift.rule import digests_differ
from safe_dist._checks.idleness import idleness
from safe_dist._checks.straggler import stragglers
from safe_dist._diagnose import Assessment, Conditions, scope
from safe_dist._diagnose.circumstances import with_circumstances
from safe_dist._model.finding import Diagnosis
from safe_dist._model.replicas import DRIFT, REPEATS
from safe_dist._model.snapshot import Snapshot
from safe_dist._model.verdict import Verdict


class Inquiry(NamedTuple):
    """An investigation knows this besides the snapshots."""

    conditions: Conditions = Conditions()
    warn_after: float = 30.0
    stops: bool = True
    """An error cuts calls short, so the job that is left can have another."""
    verdicts: tuple[Verdict, ...] = ()
    ignore: frozenset[str] = frozenset()
    max_idle: float = 0.0

    @property
    def errors(self) -> list[Verdict]:
        return [v for v in self.verdicts if self.stops and v.diagnosis.severity == "error"]

    @property
    def reported(self) -> set[str]:
        """Findings with these codes are not given again."""
        return {v.diagnosis.code for v in self.verdicts} - {v.diagnosis.code for v in self.errors}

    def wants(self, warning: str) -> bool:
        return warning not in self.ignore and all(
            v.diagnosis.code != warning for v in self.verdicts
        )

    @property
    def idle_limits(self) -> idleness.Limits:
        """Ranks often come to rest after an error, which is no news. `max_idle` still holds."""
        failed = any(verdict.diagnosis.severity == "error" for verdict in self.verdicts)
        ended = any(not error.recoverable for error in self.errors)
        over = ended if self.stops else "job-stalled" in self.reported
        return idleness.Limits(
            self.wants("job-stalled") and not failed, 0 if over else self.max_idle
        )

    def diagnose(self, assessment: Assessment) -> Diagnosis | None:
        """The last two rules need the settings, so only a live job gets them."""
        if found := assessment.diagnosis(self.reported):
            return found
        job = assessment.job
        found = idleness.job_stalled(job, self.idle_limits)
        if found is None and self.wants("straggler"):
            found = stragglers.straggler(job, self.warn_after)
        return found and with_circumstances(found, job.ranks)

    def assess(self, snapshots: list[Snapshot]) -> Assessment:
        errors = self.errors
        return Assessment((scope.still_open(s, errors) for s in snapshots), self.conditions)

    def suspicions(self, own: Snapshot, peers: Sequence[Snapshot]) -> set[str]:
        """Return the codes of the wanted checks that these heartbeats give reason to look into."""
        known = [own, *peers]
        samples = own.samples and own.samples[:2]
        suspected = {
            DRIFT: digests_differ(known),
            REPEATS: any(peer.samples and peer.samples[:2] == samples for peer in peers),
            "straggler": stragglers.lags_a_peer(own, peers, self.warn_after),
            "non-finite": own.non_finite is not None,
        }
        codes = {code for code, reason in suspected.items() if reason and self.wants(code)}
        if own.at_rest and not own.gone and idleness.level(known, self.idle_limits):
            codes.add("job-stalled")
        return codes

    def delays_exit(self, snapshots: Sequence[Snapshot]) -> bool:
        """Return whether a check may still have something to report about these ranks."""
        running = not all(snapshot.gone for snapshot in snapshots)
        return (
            (running and any(s.replicas or s.samples for s in snapshots))
            or (self.wants(DRIFT) and digests_differ(snapshots))
            or (self.wants("non-finite") and any(s.non_finite for s in snapshots))
        )
