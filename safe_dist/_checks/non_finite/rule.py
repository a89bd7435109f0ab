"""Find where a NaN or Inf first entered a reduction."""

from safe_dist._diagnose.job import Job
from safe_dist._diagnose.rule import Evidence, Rule
from safe_dist._diagnose.wording.phrases import call_entries, position_in
from safe_dist._model.finding import Diagnosis
from safe_dist._model.places import at
from safe_dist._model.ranks import name_ranks


def non_finite(job: Job) -> Diagnosis | None:
    """Report the earliest call that got a NaN or Inf, and the ranks that put it in."""
    seen = {rank: s.non_finite for rank, s in job.ranks.items() if s.non_finite}
    if not seen:
        return None
    # Positions order the calls of one group exactly; clocks are needed only between groups.
    name = min(seen.values(), key=lambda record: record.started).group
    position = min(record.position for record in seen.values() if record.group == name)
    calls = {r: c for r, c in seen.items() if (c.group, c.position) == (name, position)}
    rank, call = min(calls.items())
    if (group := job.group_of(rank, name)) is None:
        return None
    everyone = len(calls) == len(group.members)
    return Diagnosis(
        "non-finite",
        culprits=() if everyone else tuple(sorted(calls)),
        summary=f"{name_ranks(calls)} put a NaN or Inf into {call.operation.name}{at(call.site)}",
        context=f"{position_in(group, call)}, after {call.steps} optimizer steps; the job goes on",
        entries=call_entries(job, calls),
        why="it arose on every rank at once: likely the model diverged"
        if everyone
        else "it arose there, likely from that rank's batch, and the reduction spreads it to all",
        fix="inspect that batch and the loss; to skip such a step on every rank, use "
        "`if safe_dist.any_rank(not loss.isfinite()): continue`",
        undecided=any(state.calls < position for state in group.states.values()),
    )


RULE = Rule(
    Evidence.JOURNAL,
    lambda assessment: non_finite(assessment.job),
    suspicious=lambda own, peers, inquiry: own.non_finite is not None,
    delays_exit=lambda snapshots: any(snapshot.non_finite for snapshot in snapshots),
)
