"""A whole check in one file: it warns when the ranks' optimizers have different momentum."""

from typing import NamedTuple

from safe_dist._checks.probe import Probe
from safe_dist._diagnose.rule import Evidence, Rule, reading
from safe_dist._model.finding import Diagnosis
from safe_dist._report.manual.page import Page

CODE = "momentum-differs"


class Sample(NamedTuple):
    momentum: float


class MomentumProbe(Probe):
    needs = ("optimizer steps",)
    latest = None

    def subscribe(self, events, code):
        events.step.subscribe(code, self.stepped)

    def stepped(self, optimizer):
        self.latest = Sample(optimizer.param_groups[0]["momentum"])

    def sample(self, request):
        return self.latest


def differ(snapshots):
    return len({reading(snapshot, CODE, Sample) for snapshot in snapshots} - {None}) > 1


def diagnose(assessment):
    if differ(assessment.job.ranks.values()):
        return Diagnosis(CODE, culprits=(), summary="the ranks' momentum differs")
    return None


PROBE = MomentumProbe
RULE = Rule(Evidence.JOURNAL, diagnose, suspicious=lambda own, peers, _: differ([own, *peers]))
PAGE = Page(CODE, "momentum differs", "The optimizers disagree.", ("A typo.",), "Use one value.")
