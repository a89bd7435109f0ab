"""Describe a live job for `safe-dist status`, from the ranks on one machine."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from safe_dist._diagnose.clock import follow
from safe_dist._diagnose.job import Job, Need, Waiter
from safe_dist._diagnose.lateness import latest_arriver
from safe_dist._diagnose.rules.deadlock import cycle
from safe_dist._diagnose.rules.stalls import doing
from safe_dist._diagnose.wording.phrases import call_name, last_seen, plural, position_in
from safe_dist._model.durations import spell
from safe_dist._model.finding import Diagnosis
from safe_dist._model.places import at
from safe_dist._model.ranks import list_ranks, name_ranks
from safe_dist._model.snapshot import CRASHED, DEAD, DESTROYED, EXITED, RUNNING, TERMINATED
from safe_dist._report.calls import one_line

STATES = (RUNNING, "waiting", "paused", "silent", EXITED, DESTROYED, CRASHED, TERMINATED, DEAD)
_MIN_NAMED_DELAY_S = 0.1
"""Some rank is always last, so a shorter total delay is not reported."""
_MIN_WAIT_S = 0.25
_REMOTE_PEERS_PHRASE = "its peers on other machines, or the link"


class RankStatus(NamedTuple):
    """One rank's row in the status. The field names are the JSON's keys."""

    rank: int
    pid: int
    state: str
    where: str
    waited: float
    waiting_for: list[int]
    idle: float
    steps: int
    batches: int
    calls: int
    note: str


class RunStatus(NamedTuple):
    """One job's status on this machine. The field names are the JSON's keys."""

    run: str
    host: str
    world: int
    most_awaited: int | None
    ranks: list[RankStatus]

    def as_json(self, findings: Sequence[Diagnosis]) -> dict[str, object]:
        return {
            **self._asdict(),
            "ranks": [status._asdict() for status in self.ranks],
            "findings": [
                {"code": found.code, "severity": found.severity, "summary": found.summary}
                for found in findings
            ],
        }


def _longest_wait(job: Job, rank: int) -> Waiter | None:
    """Return a rank's longest wait, preferring one that blocks a thread. Brief ones are ignored."""
    waiters = (w for w in job.active_by_rank.get(rank, ()) if w.wait.age >= _MIN_WAIT_S)
    return max(waiters, key=lambda waiter: (waiter.wait.blocked, waiter.wait.age), default=None)


def _rank_status(job: Job, rank: int) -> RankStatus:
    """Return a rank's state, place and counters."""
    snapshot = job.ranks[rank]
    waiter = _longest_wait(job, rank)
    state = snapshot.state
    where = last_seen(snapshot).strip()
    if snapshot.gone:
        where = at(snapshot.left_at).strip()
    elif snapshot.process or snapshot.paused:
        state = "paused" if snapshot.paused or snapshot.process == "stopped" else "silent"
    elif waiter:
        record = waiter.wait.record
        state = "waiting"
        where = f"in {call_name(record)}{at(record.site)}, {position_in(waiter.need.group, record)}"
    if not where and snapshot.history:
        where = f"last call: {call_name(snapshot.history[-1])}{at(snapshot.history[-1].site)}"
    waiter = waiter if state == "waiting" else None
    return RankStatus(
        rank=rank,
        pid=snapshot.pid,
        state=state,
        where=where,
        waited=round(waiter.wait.age, 3) if waiter else 0.0,
        waiting_for=[other for other in waiter.need.missing if other in job.ranks]
        if waiter
        else [],
        idle=round(snapshot.idle + snapshot.silent, 3),
        steps=max([snapshot.training.steps, *(call.steps for call in snapshot.history[-1:])]),
        batches=snapshot.training.batches,
        calls=sum(group.calls + sum(n for _, n in group.messages) for group in snapshot.groups),
        note=snapshot.note,
    )


def _most_awaited(job: Job) -> tuple[int | None, str]:
    """Return the rank that holds up the most others, if one does, and a phrase that says so.

    Current waits are followed through other ranks. With none, recent arrival times decide.
    """
    waiting: dict[int, set[int]] = defaultdict(set)
    longest: dict[int, float] = defaultdict(float)
    roots: dict[Need, list[int]] = {}
    for waiter in filter(None, (_longest_wait(job, rank) for rank in job.ranks)):
        if waiter.need not in roots:
            roots[waiter.need] = [r for r in follow(job, waiter)[1] if r in job.ranks]
        for root in roots[waiter.need]:
            waiting[root].add(waiter.rank)
            longest[root] = max(longest[root], waiter.wait.age)
    if waiting:
        weights = {rank: (len(waiting[rank]), longest[rank]) for rank in waiting}
        most = max(weights.values())
        ranks = [rank for rank in weights if weights[rank] == most]
        text = f"{name_ranks(ranks)}, now holding up {name_ranks(waiting[ranks[0]])}"
        return ranks[0] if len(ranks) == 1 else None, f"{text} for {spell(longest[ranks[0]])}"
    if ring := {waiter.rank for waiter in cycle(job, despite_threads=True)}:
        return None, f"none; {name_ranks(ring)} wait for each other"
    late = latest_arriver(job)
    if late is None or late.seconds < _MIN_NAMED_DELAY_S:
        return None, "no rank on this machine stands out"
    return late.rank, (
        f"rank {late.rank}, last to arrive at {late.calls} of "
        f"{plural(late.out_of, 'recent collective')}, by {spell(late.seconds)} in all"
    )


def _activity(job: Job, status: RankStatus) -> str:
    """Return the text of a rank's `state` column."""
    if status.state != "waiting":
        return status.state if job.ranks[status.rank].gone else doing(job, status.rank)
    waiter = _longest_wait(job, status.rank)
    if status.waiting_for:
        whom = name_ranks(status.waiting_for)
    else:
        whom = (
            _REMOTE_PEERS_PHRASE
            if waiter and waiter.need.missing
            else "the call, which every rank made"
        )
    return f"waiting {spell(status.waited)} for {whom}"


def describe_job(run: str, job: Job, findings: Sequence[Diagnosis]) -> tuple[str, RunStatus]:
    """Return a job's status as a text table and as data."""
    example = next(iter(job.ranks.values()))
    statuses = [_rank_status(job, rank) for rank in sorted(job.ranks)]
    rows: list[tuple[str, ...]] = [("rank", "pid", "steps", "batches", "calls", "state")]
    rows += [
        (*(str(n) for n in (s.rank, s.pid, s.steps, s.batches, s.calls)), _activity(job, s))
        for s in statuses
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)][:-1]
    table = ["  ".join([*map(str.rjust, row, widths), one_line(row[-1])]) for row in rows]
    lines = [
        one_line(
            f"run {run} on {example.host}: {len(statuses)} of "
            f"{plural(example.world, 'rank')} ({list_ranks(job.ranks)})"
        ),
        "",
        table[0],
    ]
    for line, status in zip(table[1:], statuses, strict=True):
        detail = one_line("; ".join(filter(None, (status.where, status.note))))
        lines.append(line)
        if detail:
            lines.append(" " * (sum(widths) + 2 * len(widths) + 2) + detail)
    rank, reason = _most_awaited(job)
    lines += ["", *(one_line(f"{d.severity}[{d.code}]: {d.summary}") for d in findings)]
    lines.append(f"most awaited: {reason}")
    return "\n".join(lines), RunStatus(run, example.host, example.world, rank, statuses)
