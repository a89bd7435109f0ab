"""Find a job in which no rank makes progress, and no call is there to time out."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from safe_dist._diagnose import Assessment
from safe_dist._diagnose.inquiry import Inquiry
from safe_dist._diagnose.job import Job
from safe_dist._diagnose.rule import Evidence, Rule
from safe_dist._diagnose.wording.phrases import last_seen, whereabouts
from safe_dist._model.codes import ERROR, WARNING
from safe_dist._model.durations import spell
from safe_dist._model.finding import Diagnosis, Entry
from safe_dist._model.ranks import name_ranks
from safe_dist._model.snapshot import RUNNING, Snapshot

_MIN_IDLE_S = 6.0
"""A pause of a few seconds is not worth a warning, however short the timeout."""


class Limits(NamedTuple):
    warns: bool = False
    max_idle: float = 0.0
    """The seconds after which idleness is an error. Zero means never."""


def _timeout(snapshot: Snapshot) -> float:
    """Return the idle time that earns a warning: the default group's timeout."""
    groups = sorted(snapshot.groups, key=lambda group: (group.label == "default", group.timeout))
    return max(groups[-1].timeout, _MIN_IDLE_S) if groups else float("inf")


def _severity(snapshots: Iterable[Snapshot], limits: Limits) -> str:
    """Return the severity if all the running ranks have been idle too long, or else ""."""
    running = [snapshot for snapshot in snapshots if not snapshot.gone]
    if not running or any(s.paused or s.at_rest <= s.allowance for s in running):
        return ""
    if limits.max_idle and all(s.at_rest >= limits.max_idle for s in running):
        return ERROR
    return WARNING if limits.warns and all(s.at_rest >= _timeout(s) for s in running) else ""


def _describe_idle(snapshot: Snapshot) -> str:
    """Describe an idle rank's state."""
    overrun = f", past the {spell(snapshot.allowance)} that section {snapshot.section!r} allows"
    return f"in no call{overrun}" if snapshot.section else "in no call"


def job_stalled(job: Job, limits: Limits) -> Diagnosis | None:
    """Report a job whose ranks have all been idle too long, with no call pending."""
    # A rank that has just left was at work until then.
    severity = _severity((s._replace(state=RUNNING) for s in job.ranks.values()), limits)
    if (
        not severity
        or not all(map(job.heard, job.ranks))
        or all(s.gone for s in job.ranks.values())
    ):
        return None
    if job.active or any(waiter.wait.blocked for waiter in job.waiters):
        return None
    running = sorted(rank for rank, snapshot in job.ranks.items() if not snapshot.gone)
    left = set(job.ranks).difference(running)
    latest = min((job.ranks[rank] for rank in running), key=lambda snapshot: snapshot.at_rest)
    places = {last_seen(job.ranks[rank]) for rank in running}
    where = places.pop() if len(places) == 1 else ""
    verb = "is" if len(running) == 1 else "are"
    limit = f"the limit is max_idle={spell(limits.max_idle)}"
    if severity == WARNING and limits.max_idle:
        limit = f"the job goes on until max_idle={spell(limits.max_idle)}"
    elif severity == WARNING:
        limit = "the job goes on; set max_idle to end such a job"
    return Diagnosis(
        "job-stalled",
        culprits=(),
        summary=f"no rank has made progress for {spell(latest.at_rest)}"
        + (where and f", and {name_ranks(running)} {verb}{where}"),
        context=f"no call is seen to be pending, so torch would never time out; {limit}",
        entries=whereabouts(job, running, lambda rank: _describe_idle(job.ranks[rank]))
        + ((Entry(f"{name_ranks(left)}: left the job"),) if left else ()),
        why="likely each rank is stuck at the line shown, or is in long work that shows no sign of "
        "progress",
        fix="fix what they are stuck on; if it is only slow, call safe_dist.progress() in its "
        "loop, or put the work in `with safe_dist.section(name, timeout=...)`",
        level=severity,
    )


def _limits(inquiry: Inquiry) -> Limits:
    """Return the limits in force. Idleness after an error is no news, but `max_idle` holds."""
    failed = any(verdict.diagnosis.severity == ERROR for verdict in inquiry.verdicts)
    ended = any(not error.recoverable for error in inquiry.errors)
    over = ended if inquiry.stops else "job-stalled" in inquiry.reported
    return Limits(inquiry.wants("job-stalled") and not failed, 0 if over else inquiry.max_idle)


def _diagnose(assessment: Assessment) -> Diagnosis | None:
    inquiry = assessment.inquiry
    return job_stalled(assessment.job, _limits(inquiry)) if inquiry else None


def _all_idle(own: Snapshot, peers: Sequence[Snapshot], inquiry: Inquiry) -> bool:
    return bool(own.at_rest and not own.gone and _severity([own, *peers], _limits(inquiry)))


RULE = Rule(Evidence.LIVE, _diagnose, suspicious=_all_idle)
