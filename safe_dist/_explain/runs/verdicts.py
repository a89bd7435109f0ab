"""Build the diagnoses that only a saved run can get."""

from collections.abc import Mapping

from safe_dist._diagnose.job import Job, Waiter
from safe_dist._diagnose.rules.stalls import doing
from safe_dist._diagnose.wording.phrases import (
    call_name,
    describe,
    entries,
    frames_of,
    last_seen,
    lines_of,
    position_in,
    waiter_entries,
    whereabouts,
    who,
)
from safe_dist._explain.runs.saved_run import SavedRun
from safe_dist._model.codes import NO_FAULT, UNKNOWN
from safe_dist._model.durations import spell
from safe_dist._model.finding import Diagnosis, Entry
from safe_dist._model.places import at
from safe_dist._model.ranks import name_ranks
from safe_dist._model.snapshot import RUNNING, TERMINATED, Snapshot
from safe_dist._model.vote import sides


def _waited(waiter: Waiter) -> str:
    """Return a phrase such as `rank 0 waited 5s in all_reduce at train.py:10`."""
    record = waiter.wait.record
    return (
        f"{name_ranks(waiter.need.waiters)} waited {spell(waiter.wait.age)} in "
        f"{call_name(record)}{at(record.site)}"
    )


def _position(waiter: Waiter) -> str:
    """Return a phrase for the position of the waiter's call in its group."""
    return position_in(waiter.need.group, waiter.wait.record)


def went_quiet(
    saved: SavedRun, job: Job, lost: list[int], waiter: Waiter, chain: list[Waiter]
) -> Diagnosis:
    """Report that the records of the `lost` ranks end early, while others waited for them."""
    signalled = all(saved.snapshots[rank].state == TERMINATED for rank in lost)
    what = "got SIGTERM" if signalled else "went quiet"

    def entry(ranks: list[int], snapshot: Snapshot) -> Entry:
        """Return the report entry for lost ranks that had the same last call."""
        heading = f"{who(job, ranks)}: {what}"
        if snapshot.stacks or not snapshot.history:
            return Entry(heading, snapshot.stacks[0].frames if snapshot.stacks else ())
        last = snapshot.history[-1]
        return Entry(f"{heading}; its last call was {describe(last)}", frames_of(last.site))

    parties = sides(
        ((rank, job.ranks[rank]) for rank in lost),
        lambda snapshot: tuple(lines_of(call.site) for call in snapshot.history[-1:]),
    )
    record = waiter.wait.record
    left = set(waiter.need.waiters).difference(lost) or {waiter.rank}
    return Diagnosis(
        "rank-lost",
        culprits=tuple(lost),
        summary=f"{name_ranks(lost)} {what} {spell(min(saved.lead[rank] for rank in lost))} before "
        f"the rest, leaving {name_ranks(left)} in {call_name(record)}{at(record.site)}",
        context=_position(waiter),
        entries=entries(parties, entry)
        + waiter_entries(job, (w for w in chain if w.rank not in lost)),
        why="likely a scheduler or a user sent the signal there first"
        if signalled
        else "its journal stops there: likely the process was killed (out of memory, a crash in "
        "native code), was frozen or kept the GIL, or its machine went down",
        fix="read that rank's own log, the launcher's, and `dmesg` on its machine",
    )


def no_evidence(job: Job, waiter: Waiter, chain: list[Waiter], unseen: list[int]) -> Diagnosis:
    """Report a wait for `unseen` ranks, of which no current file is at hand."""
    return Diagnosis(
        UNKNOWN,
        culprits=(),
        summary=f"{_waited(waiter)}; the evidence from {name_ranks(unseen)} is missing",
        context=_position(waiter),
        entries=waiter_entries(job, chain),
        why="the ranks at hand were only waiting; the others may have been slow, stuck or gone, or "
        "in this same call",
        fix="gather the journals and reports of the other machines, and explain them together",
    )


def undecided(
    job: Job, waiter: Waiter, chain: list[Waiter], ranks: list[int], why: str
) -> Diagnosis:
    """Report a wait for `ranks` whose cause the evidence does not show."""
    return Diagnosis(
        UNKNOWN,
        culprits=(),
        summary=f"{_waited(waiter)} for {name_ranks(ranks)}, and the evidence does not show why",
        context=_position(waiter),
        entries=waiter_entries(job, chain),
        why=why,
        fix="see in the awaited ranks' own logs when and how they ended",
    )


def slow(job: Job, waiter: Waiter, chain: list[Waiter], ranks: list[int], why: str) -> Diagnosis:
    """Report a wait that is no fault, for the reason `why`."""
    summary = f"no sign of a fault: {_waited(waiter)}"
    if ranks:
        example = min(ranks, key=lambda rank: job.ranks[rank].idle)
        summary += f" for {name_ranks(ranks)} ({doing(job, example)})"
    return Diagnosis(
        NO_FAULT,
        culprits=(),
        summary=summary,
        context=_position(waiter),
        entries=whereabouts(job, ranks, lambda rank: doing(job, rank)) + waiter_entries(job, chain),
        why=why,
    )


def unexplained_failure(saved: SavedRun) -> Diagnosis | None:
    """Report a failed call of unknown cause, if any.

    Killing a whole job fails calls too, so one counts only if the ranks did not end alike.
    """
    snapshots = saved.snapshots.values()
    failed = {s.rank: wait.record for s in snapshots for wait in s.waits if wait.failed}
    if not failed or not (saved.unknown or len({s.state for s in snapshots}) > 1):
        return None
    record = failed[min(failed)]
    unsignalled = [s.rank for s in snapshots if s.state == RUNNING and s.rank not in failed]
    why = "a call fails when a peer or a link goes, which is also how a killed job ends"
    if unsignalled and not saved.live:
        why += f"; {name_ranks(unsignalled)} left no word of a signal or an exit"
    return Diagnosis(
        UNKNOWN,
        culprits=(),
        summary=f"{call_name(record)}{at(record.site)} failed on {name_ranks(failed)}, and the "
        "evidence does not show what came first",
        why=why,
        fix="see in the launcher's log which rank ended first",
    )


def differed_earlier(job: Job, focus: Mapping[str, int]) -> Diagnosis | None:
    """Report that the ranks' digests differ from before the recorded calls, if they do.

    Digests also differ where one rank could not read an argument, so the code is `UNKNOWN`.
    """
    for group in job.groups.values():
        if group.name in focus and len({state.digest for state in group.states.values()}) > 1:
            return Diagnosis(
                UNKNOWN,
                culprits=(),
                summary=f"the ranks' calls on {group} likely differed at or before "
                f"#{focus[group.name]}, further back than the records go",
                fix="rerun the job: safe_dist reports a mismatch when it happens",
            )
    return None


def partly_read(no_fault: Diagnosis) -> Diagnosis:
    """Turn a `NO_FAULT` diagnosis into `UNKNOWN`, since an unreadable file may hold the fault."""
    return no_fault._replace(
        code=UNKNOWN,
        summary="some of this run's files cannot be read whole, so a fault cannot be ruled out",
        context=f"the rest show this: {no_fault.summary}",
        fix="copy the files that the notes name again, or read them as the user who ran the job",
    )


def nothing_amiss(saved: SavedRun, job: Job, noticeable: float) -> Diagnosis:
    """Describe a run with no fault and no long wait: finished, progressing, idle or silent."""
    known = [rank for rank in job.ranks if rank not in saved.unknown]
    running = [rank for rank in known if not job.ranks[rank].gone]
    summary = "no sign of a fault" + (f" on {name_ranks(known)}" if saved.unknown else "")
    if not running:
        return Diagnosis(
            NO_FAULT,
            culprits=(),
            summary=f"{summary}: the calls match, and the ranks ran to an end",
        )
    if not any(map(job.heard, running)):
        return Diagnosis(
            UNKNOWN,
            culprits=(),
            summary=f"nothing is heard from {name_ranks(running)}",
            entries=whereabouts(job, running, lambda rank: doing(job, rank)),
            why="the job is suspended, or every rank is in a native call that keeps the GIL",
        )
    idle = min(job.ranks[rank].idle + job.ranks[rank].silent for rank in running)
    if idle < noticeable:
        return Diagnosis(
            NO_FAULT,
            culprits=(),
            summary=f"{summary}: the calls match, and the job was progressing",
        )
    return Diagnosis(
        NO_FAULT,
        culprits=(),
        summary=f"no call was kept waiting, but {name_ranks(running)} showed no progress for "
        f"{spell(idle)}{last_seen(job.ranks[running[0]])}",
        entries=whereabouts(job, running, lambda rank: doing(job, rank)),
        why="the ranks were in step; their own code was slow, or stuck on every one of them",
    )
