"""This rule finds unfinished calls that need a rank that has left."""

from collections.abc import Iterator

from safe_dist._diagnose.causes import Cause, Conflict, likely_cause
from safe_dist._diagnose.job import SILENT_AFTER, Job, Need, Waiter
from safe_dist._diagnose.phrases import (
    call_name,
    describe,
    entries,
    frames_of,
    lines_of,
    position_in,
    waiter_entries,
    who,
)
from safe_dist._model.calls import Site
from safe_dist._model.finding import Diagnosis, Entry
from safe_dist._model.places import at
from safe_dist._model.ranks import name_ranks
from safe_dist._model.snapshot import CRASHED, DEAD, DESTROYED, EXITED, TERMINATED, Snapshot
from safe_dist._model.vote import sides

TOGETHER = 0.25
"""Ranks that got SIGTERM within this many seconds were ended as a job, by nobody's fault."""
_SETTLED = 0.4
_BY_PRECEDENCE = (DEAD, CRASHED, TERMINATED, DESTROYED, EXITED)


def _state(job: Job, need: Need, rank: int) -> str | None:
    """This says how the rank left, as far as this call is concerned."""
    if (snapshot := job.ranks.get(rank)) is None:
        return None
    if snapshot.gone:
        return snapshot.state
    state = need.group.states.get(rank)
    return DESTROYED if state and state.destroyed is not None else None


def _departed(job: Job, need: Need, waiters: list[Waiter]) -> Iterator[tuple[int, str]]:
    states = {rank: state for rank in need.involved if (state := _state(job, need, rank))}
    failed = any(waiter.wait.failed for waiter in waiters)
    if need.any_one and len(states) < len(need.involved) and not failed:
        return
    missing = set(need.missing if need.certain else ())
    settled = any(waiter.wait.age >= _SETTLED for waiter in waiters)
    for rank, state in states.items():
        died_inside = state in (DEAD, TERMINATED) and any(
            wait.record.group == need.group.name for wait in job.ranks[rank].waits
        )
        if rank in missing or failed or (died_inside and settled):
            yield rank, state


def _ended_as_a_job(job: Job, rank: int) -> bool:
    when = job.ranks[rank].taken
    return any(
        other.state == TERMINATED and other.rank != rank and other.taken < when + TOGETHER
        for other in job.ranks.values()
    )


def departure(job: Job, store_host_lost: int | None) -> Diagnosis | None:
    by_need: dict[Need, list[Waiter]] = {}
    for waiter in job.waiters:
        wait = waiter.wait
        may_yet_finish = wait.lenient and not wait.failed
        expected = wait.excused or wait.optional or (wait.failed and waiter.need.group.broken)
        expected = expected or may_yet_finish
        if not expected and job.ranks[waiter.rank].state != DEAD:
            by_need.setdefault(waiter.need, []).append(waiter)
    # A rank whose own call failed left because of somebody else.
    victims = {w.rank for waiters in by_need.values() for w in waiters if w.wait.failed}
    left: dict[str, dict[int, list[Need]]] = {}
    echoes: dict[int, list[Need]] = {}
    for need, waiters in by_need.items():
        for rank, state in _departed(job, need, waiters):
            if rank in victims and state != DEAD:
                if any(w.wait.age > 2 * SILENT_AFTER and not w.wait.failed for w in waiters):
                    echoes.setdefault(rank, []).append(need)
            elif state != TERMINATED or not _ended_as_a_job(job, rank):
                left.setdefault(state, {}).setdefault(rank, []).append(need)

    def affected(culprits: dict[int, list[Need]]) -> list[Waiter]:
        needs = dict.fromkeys(need for found in culprits.values() for need in found)
        return [w for need in needs for w in by_need[need] if w.rank not in culprits]

    for state in _BY_PRECEDENCE:
        if state in left and (waiters := affected(left[state])):
            return _report(job, state, sorted(left[state]), waiters)
    failed = [w for waiters in by_need.values() for w in waiters if w.wait.failed]
    if lost := _lost(job, failed, store_host_lost):
        return lost
    if waiters := affected(echoes):
        return _report(job, CRASHED, sorted(echoes), waiters)
    return None


def _lost(job: Job, failed: list[Waiter], store_host_lost: int | None) -> Diagnosis | None:
    """The job is failing anyway, so silence, which proves nothing, may explain why."""
    needs = dict.fromkeys(waiter.need for waiter in failed)
    silent = sorted({rank for need in needs for rank in need.involved if not job.heard(rank)})
    if not silent:
        return None
    if store_host_lost is not None:
        # With the store gone every remote rank is silent, so only its host is singled out.
        silent = [rank for rank in silent if rank == store_host_lost] or silent
    call = failed[0].wait.record
    return Diagnosis(
        "rank-lost",
        culprits=tuple(silent) if store_host_lost is None or len(silent) == 1 else (),
        summary=f"{name_ranks(silent)} stopped answering, and {call_name(call)} failed on "
        f"{name_ranks(waiter.rank for waiter in failed)}",
        context=position_in(failed[0].need.group, call),
        entries=(Entry(f"{who(job, silent)}: silent"), *waiter_entries(job, failed)),
        why="likely the process was killed or aborted (out of memory, a crash in native code, "
        "unequal tensor sizes on gloo), or its machine or link went down",
        fix="read that rank's own log and its machine's kernel log; `safe-dist explain` on that "
        "machine shows its last calls",
    )


_CODES = {DEAD: "rank-lost", TERMINATED: "rank-lost", CRASHED: "rank-crashed"}
_VERBS = {
    DEAD: "died",
    CRASHED: "crashed",
    TERMINATED: "got SIGTERM",
    DESTROYED: "destroyed the process group",
    EXITED: "exited",
}
_LEFT_EARLY = Cause(
    "likely an early stop, a return or a swallowed error that happened on some ranks only",
    "leave together, for example `if safe_dist.any_rank(stop): break`, and let errors propagate",
)
_INTERRUPTED = Cause(
    "that rank got Ctrl-C (SIGINT); a rank that is inside a call cannot act on its own",
    "nothing, if you meant to stop the job; if it had hung, the lines above show where",
)
_CAUSES = {
    DEAD: Cause(
        "the process ended without running Python's exit code: likely the out-of-memory killer, "
        "a crash in native code, a kill signal or os._exit()",
        "see the launcher's summary for the signal, and `dmesg` on that machine for a memory kill",
    ),
    CRASHED: Cause(
        "the exception above is the first cause; the other ranks' errors only follow from it",
        "fix that exception; if it is expected, catch it and act together with "
        "safe_dist.any_rank(failed)",
    ),
    TERMINATED: Cause(
        "something outside the job sent the signal to that rank: likely a scheduler or a user",
        "see the launcher's and the scheduler's logs on that machine",
    ),
    DESTROYED: _LEFT_EARLY,
    EXITED: _LEFT_EARLY,
}


def _report(job: Job, state: str, culprits: list[int], waiters: list[Waiter]) -> Diagnosis:
    call = waiters[0].wait.record
    group = waiters[0].need.group

    def left_at(snapshot: Snapshot) -> Site | None:
        own = group.states.get(snapshot.rank)
        return snapshot.left_at if snapshot.gone or own is None else own.destroyed

    def entry(ranks: list[int], snapshot: Snapshot) -> Entry:
        heading = f"{who(job, ranks)}: {snapshot.error if state == CRASHED else _VERBS[state]}"
        if snapshot.error and state != CRASHED:
            heading += f" ({snapshot.error})"
        frames = frames_of(left_at(snapshot))
        if not frames and snapshot.history:
            last = snapshot.history[-1]
            return Entry(f"{heading}; its last call was {describe(last)}", frames_of(last.site))
        return Entry(heading, frames)

    example = job.ranks[culprits[0]]
    cause = likely_cause(Conflict(job, {w.rank: w.wait.record for w in waiters}, culprits))
    unused_parameter = state == CRASHED and example.training.without_gradient
    if example.error == "KeyboardInterrupt":
        cause = _INTERRUPTED
    elif cause is None or not (state in (DESTROYED, EXITED) or unused_parameter):
        cause = _CAUSES[state]
    elif state != CRASHED:
        cause = cause._replace(
            why=f"{cause.why}; or else {_LEFT_EARLY.why.removeprefix('likely ')}"
        )
    what = f"{name_ranks(culprits)} {_VERBS[state]}{at(left_at(example))}"
    if state == CRASHED:
        what += f" with {example.error.partition(chr(10))[0][:120]}"
    waiting = {waiter.rank for waiter in waiters}
    parties = sides(
        ((rank, job.ranks[rank]) for rank in culprits),
        lambda snapshot: (snapshot.error, lines_of(left_at(snapshot) or Site())),
    )
    return Diagnosis(
        _CODES.get(state, "rank-exited"),
        culprits=tuple(culprits),
        summary=f"{what}, leaving {name_ranks(waiting)} in {call_name(call)}{at(call.site)}",
        context=position_in(group, call),
        entries=entries(parties, entry) + waiter_entries(job, waiters) + cause.entries,
        why=cause.why,
        fix=cause.fix,
    )
