"""This rule finds calls that match in every argument, yet come from different lines."""

from safe_dist._diagnose.job import Group, Job
from safe_dist._diagnose.phrases import call_entries, frames_of, lines_of
from safe_dist._model.calls import Record, Site
from safe_dist._model.finding import Diagnosis, Entry
from safe_dist._model.places import at
from safe_dist._model.ranks import name_ranks
from safe_dist._model.vote import first, minority, sides


def _alternatives(one: Site, other: Site) -> bool:
    """Sites in different arms of one branch are one collective, written twice."""
    return any(
        dict(theirs.arms).get(line, arm) != arm
        for mine in one.frames
        for theirs in other.frames
        if mine.function == theirs.function
        for line, arm in mine.arms
    )


def _comparable(record: Record) -> bool:
    return bool(record.site.frames) and record.site.via != "ddp-join"


def _apart(one: Record, other: Record) -> bool:
    return (
        _comparable(one)
        and _comparable(other)
        and lines_of(one.site) != lines_of(other.site)
        and not _alternatives(one.site, other.site)
    )


def _displaced(mine: dict[int, Record], theirs: dict[int, Record]) -> list[tuple[int, int]]:
    """Each pair holds one site's position on my rank and its other position on theirs."""
    apart = [p for p in sorted(mine.keys() & theirs.keys()) if _apart(mine[p], theirs[p])]
    elsewhere = {lines_of(theirs[p].site): p for p in reversed(apart)}
    return [(p, q) for p in apart if (q := elsewhere.get(lines_of(mine[p].site))) is not None]


def first_difference(job: Job, group: Group, one: int, other: int, end: int) -> tuple[Entry, ...]:
    """The entries show where two ranks' lines began to differ, if that was before `end`."""
    mine = job.collectives(group, one)
    theirs = job.collectives(group, other)
    start = min((min(pair) for pair in _displaced(mine, theirs)), default=end)
    if start >= end:
        return ()
    heading = f"first difference: collective #{start} matched only by chance; rank"
    return (
        Entry(f"{heading} {one} made it here", frames_of(mine[start].site)[:2]),
        Entry(f"and rank {other} here", frames_of(theirs[start].site)[:2]),
    )


def _carries_user_data(record: Record) -> bool:
    # The root of a call naturally has a line of its own, and roots take turns.
    return not record.site.via and record.operation.dtype != "" and record.operation.root < 0


def call_site_mismatch(job: Job) -> Diagnosis | None:
    for group in job.groups.values():
        if group.broken or len({(s.calls, s.site_sum) for s in group.states.values()}) == 1:
            continue
        calls = {rank: job.collectives(group, rank) for rank in group.states}
        # Ranks with the same sum made the same calls, so one of each kind is enough.
        kinds = {(s.calls, s.site_sum): rank for rank, s in group.states.items()}
        reference, *others = kinds.values()
        for other in others[:16]:
            mine = calls[reference]
            theirs = calls[other]
            for here, there in _displaced(mine, theirs):
                if all(_carries_user_data(c[p]) for c in (mine, theirs) for p in (here, there)):
                    return _report(job, group, calls, shared=mine[here], position=min(here, there))
    return None


def _report(
    job: Job, group: Group, calls: dict[int, dict[int, Record]], shared: Record, position: int
) -> Diagnosis:
    records = {rank: found[position] for rank, found in calls.items() if position in found}
    parties = sides(records.items(), lambda record: lines_of(record.site))
    odd = parties[0]
    usual = parties[-1]
    # Frames that both share are a helper's, and say nothing about what was mixed.
    pairs = zip(first(odd).site.frames, first(usual).site.frames, strict=False)
    depth = next(
        (i for i, (a, b) in enumerate(pairs) if (a.line, a.function) != (b.line, b.function)), 0
    )

    def origin(record: Record) -> str:
        return at(record.site._replace(frames=record.site.frames[depth:]))

    return Diagnosis(
        "call-site-mismatch",
        culprits=minority(parties),
        summary=f"{name_ranks(odd)}'s {shared.operation.name}{origin(first(odd))} was combined "
        f"with {name_ranks(usual)}'s{origin(first(usual))}",
        context=f"collective #{position} of {group}; the arguments match, so the job goes on",
        entries=call_entries(job, records),
        why=f"the call{origin(shared)} comes at different positions on different ranks, so likely "
        "unrelated values were mixed and the results are wrong",
        fix="make every rank issue these calls in the same order; look for a condition or a loop "
        "over keys that differs between ranks",
    )
