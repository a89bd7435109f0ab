"""Apply the rules to a live job, given its settings and the verdicts so far."""

from collections.abc import Sequence
from typing import NamedTuple

from safe_dist._checks import CHECKS, Check
from safe_dist._diagnose import Assessment, Conditions, scope, table
from safe_dist._diagnose.rule import Evidence
from safe_dist._model.finding import Diagnosis
from safe_dist._model.snapshot import Snapshot
from safe_dist._model.verdict import Verdict


class Inquiry(NamedTuple):
    """What a live job's diagnosis depends on, besides the snapshots."""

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
        """The codes of findings that must not be given again."""
        return {v.diagnosis.code for v in self.verdicts} - {v.diagnosis.code for v in self.errors}

    def wants(self, warning: str) -> bool:
        return warning not in self.ignore and all(
            v.diagnosis.code != warning for v in self.verdicts
        )

    def follows(self, check: Check) -> bool:
        """Return whether a check may still give a warning, or an error."""
        return self.wants(check.code) or bool(
            check.error_after and getattr(self, check.error_after)
        )

    def assess(self, snapshots: list[Snapshot]) -> Assessment:
        errors = self.errors
        still_open = (scope.still_open(snapshot, errors) for snapshot in snapshots)
        return Assessment(still_open, self.conditions, Evidence.LIVE, self)

    def diagnose(self, assessment: Assessment) -> Diagnosis | None:
        """Return the most serious new finding of an assessment that `assess` has made."""
        return assessment.diagnosis(self.reported)

    def suspicions(self, own: Snapshot, peers: Sequence[Snapshot]) -> set[str]:
        """Return the codes of the wanted checks that these heartbeats give reason to look into."""
        return {
            check.code
            for check in filter(self.follows, CHECKS)
            if table.ask(check, lambda rule: rule.suspicious(own, peers, self))
        }

    def delays_exit(self, snapshots: Sequence[Snapshot]) -> bool:
        """Return whether a check may still have something to report about these ranks."""
        checks = filter(self.follows, CHECKS)
        return any(table.ask(check, lambda rule: rule.delays_exit(snapshots)) for check in checks)
