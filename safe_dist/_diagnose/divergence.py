"""Find where in each group the ranks first part, for the views that mark it."""

from typing import NamedTuple

from safe_dist._diagnose.job import Group, Job
from safe_dist._diagnose.rules.mismatch import compatible
from safe_dist._diagnose.wording.phrases import lines_of

DIFFERENT_CALLS = "the calls differ"
DIFFERENT_LINES = "the same call comes from different lines"
NOT_REACHED = "not every rank made this call"
UNFINISHED = "the call did not finish"
_BY_WEIGHT = (DIFFERENT_CALLS, DIFFERENT_LINES, NOT_REACHED, UNFINISHED)


class Divergence(NamedTuple):
    group: Group
    position: int
    kind: str


def _first_in(job: Job, group: Group, by_line: bool) -> Divergence | None:
    reached = min((s.calls for rank, s in group.states.items() if job.heard(rank)), default=0)
    waits = [w for w in job.waiters if w.need.group is group and w.wait.record.position]
    waited = {w.wait.record.position for w in waits if not w.wait.record.operation.is_message}
    for position, calls in sorted(job.by_position(group).items()):
        if not compatible(group.members, {rank: call.operation for rank, call in calls.items()}):
            return Divergence(group, position, DIFFERENT_CALLS)
        # The root of a call naturally has a line of its own.
        mixing = (c for c in calls.values() if c.operation.dtype and c.operation.root < 0)
        if by_line and len({lines_of(call.site) for call in mixing}) > 1:
            return Divergence(group, position, DIFFERENT_LINES)
        if position > reached:
            return Divergence(group, position, NOT_REACHED)
    if not waited:
        return None
    absent = any(state.calls < min(waited) for state in group.states.values())
    return Divergence(group, min(waited), NOT_REACHED if absent else UNFINISHED)


def divergences(job: Job, code: str) -> list[Divergence]:
    """Return each group's first difference, weightiest first. `code` says if lines count."""
    groups = (group for group in job.groups.values() if not group.broken)
    found = filter(None, (_first_in(job, group, code == "call-site-mismatch") for group in groups))
    return sorted(found, key=lambda divergence: _BY_WEIGHT.index(divergence.kind))
