"""Diagnose a run after its end, when files may be missing and no timeout has expired."""

import math
from collections.abc import Collection

from safe_dist._diagnose import Assessment, Conditions
from safe_dist._diagnose.clock import Timing, follow
from safe_dist._diagnose.job import Job
from safe_dist._diagnose.rules import departures, stalls
from safe_dist._diagnose.wording.phrases import lines_of
from safe_dist._explain.runs import verdicts
from safe_dist._explain.runs.saved_run import SavedRun
from safe_dist._model.codes import NO_FAULT, UNKNOWN
from safe_dist._model.finding import Diagnosis
from safe_dist._model.ranks import name_ranks
from safe_dist._model.snapshot import Snapshot

_MIN_NOTABLE_WAIT_S = 2.0
"""A shorter wait, or time without progress, is what any healthy job shows when it is killed."""
_MIN_TRANSPORT_STALL_S = 10.0
_MAX_STEP_S = 120.0
"""A rank that worked during the wait is taken to be between two steps for up to this long."""
_TIMING_BASED_CODES = ("rank-stalled", "transport-stalled", UNKNOWN)


def diagnose(saved: SavedRun) -> Diagnosis:
    """Return a saved run's diagnosis, whose code may be `NO_FAULT` or `UNKNOWN`."""
    late, _ = _diagnose_moment(saved, saved.at_the_end())
    if not saved.quiet:
        return late
    early, waited = _diagnose_moment(saved, saved.before_losing(saved.quiet))
    silence = max(saved.lead[rank] for rank in saved.quiet)
    outweighed = early.code in _TIMING_BASED_CODES and waited < silence and late.code != NO_FAULT
    return late if early.code == NO_FAULT or outweighed else early


def earlier_fault(saved: SavedRun, lost: Collection[int]) -> Diagnosis | None:
    """Return a fault that the job had before the `lost` ranks ended, if any.

    A rank that is killed just before the rest is reported lost, even in a job that hung.
    """
    if not lost or not saved.snapshots.keys() >= set(lost):
        return None
    found, _ = _diagnose_moment(saved, saved.before_losing(lost))
    is_news = found.code not in (NO_FAULT, UNKNOWN, "rank-lost") and {*found.culprits} != {*lost}
    context = f"this was so before {name_ranks(lost)} ended; {found.context}"
    return found._replace(context=context) if is_news else None


def warnings(saved: SavedRun) -> list[Diagnosis]:
    """Return the warnings that the saved files show. None blames a rank if files are missing."""
    found = Assessment(saved.snapshots.values()).warnings()
    return [d._replace(culprits=()) if saved.unknown else d for d in found]


def _diagnose_moment(saved: SavedRun, snapshots: list[Snapshot]) -> tuple[Diagnosis, float]:
    """Diagnose one moment of a run. Also return its longest wait without progress, in seconds."""
    # Cut off, the rules put a rank that is seen to be stuck before one that is not seen at all.
    assessment = Assessment(snapshots, Conditions(max_wait=math.inf, cut_off=True))
    job = assessment.job
    timings = assessment.timings
    waited = max((timing.quiet for timing in timings), default=0.0)
    error = assessment.error()
    if error and not _rests_on_silence(job, error):
        return _without_guesses(saved, error), waited
    verdict = _diagnose_without_proof(saved, job, timings)
    if verdict.code == NO_FAULT:
        verdict = verdicts.differed_earlier(job, assessment.look_back()) or verdict
    return verdict, waited


def _rests_on_silence(job: Job, error: Diagnosis) -> bool:
    """Return whether an error calls a rank lost that was never seen to end."""
    seen_to_go = error.culprits and all(
        r in job.ranks and job.ranks[r].gone for r in error.culprits
    )
    return error.code == "rank-lost" and not seen_to_go


def _without_guesses(saved: SavedRun, error: Diagnosis) -> Diagnosis:
    """Remove the culprits that a rank without a current file could change."""
    voted = error.undecided or error.code in ("deadlock", "group-mismatch")
    if voted and saved.unknown:
        return error._replace(culprits=())
    return error._replace(culprits=tuple(r for r in error.culprits if r not in saved.unknown))


def _diagnose_without_proof(saved: SavedRun, job: Job, timings: list[Timing]) -> Diagnosis:
    """Diagnose a run in which no rule proves an error, from its waits and crashes."""
    by_need = {t.waiter.need: t for t in sorted(timings, key=lambda t: t.waiter.wait.age)}
    long = sorted(
        (timing for timing in by_need.values() if timing.waiter.wait.age >= _MIN_NOTABLE_WAIT_S),
        key=lambda t: (bool(t.waiter.need.missing), t.waiter.wait.blocked, t.quiet),
        reverse=True,
    )
    silent = {rank for rank in saved.quiet if not job.heard(rank)}
    for waiter in job.waiters:
        if waiter.wait.failed and (lost := silent.intersection(waiter.need.involved)):
            same_call = [other for other in job.waiters if other.need is waiter.need]
            return verdicts.went_quiet(saved, job, sorted(lost), waiter, same_call)
    waits = [_diagnose_long_wait(saved, job, timing, silent) for timing in long[:64]]
    waits.sort(key=lambda verdict: (verdict.code == NO_FAULT, verdict.code == UNKNOWN))
    if waits and waits[0].code != NO_FAULT:
        return waits[0]
    return (
        departures.crashed(job)
        or verdicts.unexplained_failure(saved)
        or (waits[0] if waits else verdicts.nothing_amiss(saved, job, _MIN_NOTABLE_WAIT_S))
    )


def _diagnose_long_wait(saved: SavedRun, job: Job, timing: Timing, silent: set[int]) -> Diagnosis:
    """Diagnose one long wait as a lost rank, a stall, a slow step or unknown."""
    waiter = timing.waiter
    chain, roots = follow(job, waiter)
    if lost := sorted(silent.intersection(roots)):
        return verdicts.went_quiet(saved, job, lost, waiter, chain)
    seen = [rank for rank in roots if rank not in saved.unknown]
    if roots and not seen:
        return verdicts.no_evidence(job, waiter, chain, roots)
    if gone := [rank for rank in seen if job.ranks[rank].gone]:
        why = f"{name_ranks(gone)} had ended, but likely not as the first cause"
        return verdicts.undecided(job, waiter, chain, gone, why)
    if excuse := _why_not_a_stall(job, timing, seen):
        if not all(saved.same_clock(waiter.rank, rank) for rank in seen):
            why = "the machines' clocks cannot be compared, so it may have been working or gone"
            return verdicts.undecided(job, waiter, chain, seen, why)
        return verdicts.slow(job, waiter, chain, seen, excuse)
    stall = _without_guesses(saved, stalls.stall(job, timing, cut_off=True))
    if stall.code == "deadlock":
        return stall
    hedge = "; it had not run out, so this may be only a slow step"
    return stall._replace(context=stall.context + hedge)


def _why_not_a_stall(job: Job, timing: Timing, awaited: list[int]) -> str:
    """Return why a wait that is within its limit is no stall, or "" if it may be one."""
    wait = timing.waiter.wait
    snapshots = [job.ranks[rank] for rank in awaited]
    if any(snapshot.paused for snapshot in snapshots):
        return "a debugger held the awaited rank"
    if any(snapshot.section for snapshot in snapshots):
        return "the awaited rank was in a section, and within its allowance"
    if snapshots and timing.quiet < max(_MIN_NOTABLE_WAIT_S, min(wait.age / 2, _MAX_STEP_S)):
        return "there was progress during the wait, so the job was slow but working"
    lines = lines_of(wait.record.site)
    earlier = (
        call.ended - call.started
        for call in job.ranks[timing.waiter.rank].history
        if call.ended and lines_of(call.site) == lines
    )
    if 1.5 * max(earlier, default=0.0) >= timing.quiet:
        return "this call had taken about as long before, and finished"
    if not snapshots and timing.quiet < _MIN_TRANSPORT_STALL_S:
        return "the wait was too short to tell a slow call from a stuck one"
    return ""
