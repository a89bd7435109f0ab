"""Find calls that match in every argument, yet come from different lines."""

import math
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from safe_dist._diagnose.causes import paths
from safe_dist._diagnose.job import Group, Job
from safe_dist._diagnose.wording import fixes
from safe_dist._diagnose.wording.phrases import call_entries, lines_of
from safe_dist._model.calls import CHECKPOINT, JUMPS, METRIC, Record
from safe_dist._model.codes import WARNING
from safe_dist._model.conditions import singles_out_a_rank
from safe_dist._model.finding import Diagnosis
from safe_dist._model.places import at
from safe_dist._model.ranks import name_ranks
from safe_dist._model.serves import aliases_of, kind_of
from safe_dist._model.vote import first, minority, sides


class Parting(NamedTuple):
    """The position in a group at which two ranks' calls began to differ."""

    group: Group
    position: int
    extra: tuple[int, ...]
    """The rank, if known, that made a call there which the other one skipped."""


def _conditions(one: Record, other: Record) -> set[tuple[str, int]]:
    """Return the places of the statements that decide about one call and not the other."""
    deciding = paths.deciding(one.site.frames, other.site.frames)
    return {(frame.function, branch.line) for frame, branch in deciding}


def _comparable(record: Record) -> bool:
    """Return whether a call has lines of the user's, and is not a filler from DDP's `join()`."""
    return bool(record.site.frames) and record.site.via != "ddp-join"


def _from_different_lines(one: Record, other: Record) -> bool:
    """Return whether two calls come from different lines that are not arms of one branch."""
    return (
        _comparable(one)
        and _comparable(other)
        and lines_of(one.site) != lines_of(other.site)
        # Calls in different arms of one branch are one collective, written twice.
        and _conditions(one, other).isdisjoint(_conditions(other, one))
    )


def _may_substitute(one: Record, other: Record) -> bool:
    """Return whether one call may be made in place of the other, as by a rank with no batch.

    Either one line chose between two functions, or each call has a condition of its own.
    """
    conditional = _conditions(one, other) and _conditions(other, one)
    return bool(conditional) or paths.fork(one.site.frames, other.site.frames).mine is None


def _displaced(mine: dict[int, Record], theirs: dict[int, Record]) -> list[tuple[int, int]]:
    """Return pairs of positions, in `mine` and in `theirs`, at which one site's call was made."""
    both = sorted(mine.keys() & theirs.keys())
    apart = [
        p
        for p in both
        if _from_different_lines(mine[p], theirs[p]) and not _may_substitute(mine[p], theirs[p])
    ]
    elsewhere = {lines_of(theirs[p].site): p for p in reversed(apart)}
    return [(p, q) for p in apart if (q := elsewhere.get(lines_of(mine[p].site))) is not None]


def identity(record: Record) -> Hashable:
    """Return a key that is equal for calls from the same lines, for the same object."""
    return lines_of(record.site), record.serves, bool(record.site.thread)


def _serve_different_objects(one: Record, other: Record) -> bool:
    """Return whether two calls were made for different modules, metrics or checkpoints."""
    disjoint = aliases_of(one.serves).isdisjoint(aliases_of(other.serves))
    return bool(one.serves and other.serves) and disjoint


def _is_under_rank_test(record: Record, other: Record) -> bool:
    """Return whether a call, and not `other`, lies under a test of the rank."""
    own = paths.deciding(record.site.frames, other.site.frames)
    return any(branch.kind not in JUMPS and singles_out_a_rank(branch.text) for _, branch in own)


def _delay(mine: list[Hashable], theirs: list[Hashable]) -> float:
    """Return how many positions later `mine` makes the first call of `theirs`, or infinity."""
    delays = (d for d in range(1, len(mine)) if mine[d] == theirs[0])
    return next((d for d in delays if len({*mine[d + 1 : d + 2], *theirs[1:2]}) <= 1), math.inf)


def _stay_out_of_step(mine: list[Hashable], theirs: list[Hashable]) -> bool:
    """Return whether two sequences of calls stay out of step after their first difference.

    Two calls from different lines can also be meant for each other, or be swapped and no more.
    """
    if mine[:3] == theirs[1::-1] + theirs[2:3] and len(mine) > 2:
        return False
    if mine[0] in theirs or theirs[0] in mine:
        return True
    later = list(zip(mine[1:], theirs[1:], strict=False))
    return (mine[0], theirs[0]) not in later and all(one != other for one, other in later)


def parting(job: Job, group: Group, one: int, other: int, end: int) -> Parting | None:
    """Find where two ranks' calls on a group began to differ, if that was before `end`."""
    calls = job.collectives(group, one), job.collectives(group, other)
    both = sorted(p for p in calls[0].keys() & calls[1].keys() if p < end)
    swapped = 0
    for position in both:
        pair = calls[0][position], calls[1][position]
        # As in `if rank != 0: barrier()`, and later `if rank == 0: barrier()`.
        meant = _is_under_rank_test(*pair) and _is_under_rank_test(*pair[::-1])
        by_lines = _from_different_lines(*pair) and not meant and position > swapped
        if not (by_lines or _serve_different_objects(*pair)):
            continue
        mine, theirs = ([identity(c[p]) for p in sorted(c) if p >= position] for c in calls)
        if _serve_different_objects(*pair) or _stay_out_of_step(mine, theirs):
            delays = {one: _delay(mine, theirs), other: _delay(theirs, mine)}
            sure = len(set(delays.values())) > 1
            return Parting(group, position, (min(delays, key=delays.__getitem__),) if sure else ())
        swapped = position + 1 if mine[:2] == theirs[1::-1] else position
    return None


def _carries_user_data(record: Record) -> bool:
    """Return whether the script itself made a call that has data and no root."""
    # The root of a call naturally has a line of its own, and roots take turns.
    return not record.site.via and record.operation.dtype != "" and record.operation.root < 0


def call_site_mismatch(job: Job) -> Iterator[Diagnosis]:
    """Yield warnings for calls that matched but came from other lines, or served other objects."""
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
            both = sorted(mine.keys() & theirs.keys())
            by_name = {
                kind_of(mine[p].serves): p
                for p in both[::-1]
                if _serve_different_objects(mine[p], theirs[p])
            }
            for position in by_name.values():
                yield _report_different_objects(job, group, _calls_at(calls, position))
            for here, there in () if by_name else _displaced(mine, theirs):
                if all(_carries_user_data(c[p]) for c in (mine, theirs) for p in (here, there)):
                    yield _report(job, group, _calls_at(calls, min(here, there)), shared=mine[here])
                    break


def _calls_at(calls: dict[int, dict[int, Record]], position: int) -> dict[int, Record]:
    """Return each rank's call at a position."""
    return {rank: found[position] for rank, found in calls.items() if position in found}


def _context(group: Group, records: dict[int, Record]) -> str:
    """Return the context line of a report on calls whose arguments match."""
    position = first(records).position
    return f"collective #{position} of {group}; the arguments match, so the job goes on"


def _report_different_objects(job: Job, group: Group, records: dict[int, Record]) -> Diagnosis:
    """Report matching calls that served different modules, metrics or checkpoint folders."""
    parties = sides(records.items(), lambda record: record.serves)
    one = first(parties[0])
    other = first(parties[-1])
    odd = name_ranks(parties[0])
    usual = name_ranks(parties[-1])
    diagnosis = Diagnosis(
        "call-site-mismatch",
        culprits=minority(parties),
        summary=f"the {one.operation.name}{at(one.site)} was for {one.serves} on {odd} and for "
        f"{other.serves} on {usual}",
        context=_context(group, records),
        entries=call_entries(job, records),
    )
    if kind_of(one.serves) == CHECKPOINT:
        return diagnosis._replace(
            code="value-mismatch",
            level=WARNING,
            summary=f"one save{at(one.site)} wrote {one.serves} on {odd} and {other.serves} on "
            f"{usual}",
            why="each rank writes only its own shards, and rank 0 the index, so unless these are "
            "one folder none of them holds a checkpoint that loads",
            fix="choose the folder on rank 0 and send it with dist.broadcast_object_list(); to "
            "rescue this checkpoint, move all its .distcp files beside its .metadata",
        )
    if kind_of(one.serves) == METRIC:
        why = "the backend pairs calls by their order, so the two were mixed and both are wrong"
        return diagnosis._replace(why=why, fix=fixes.fix(fixes.METRICS, job, records))
    why = "each rank holds a shard of every module, so the ranks have mixed shards of two modules"
    return diagnosis._replace(why=why, fix=fixes.fix(fixes.LAYERS, job, records))


def _report(job: Job, group: Group, records: dict[int, Record], shared: Record) -> Diagnosis:
    """Report that the call `shared` was made at different positions on different ranks."""
    parties = sides(records.items(), lambda record: lines_of(record.site))
    odd = parties[0]
    usual = parties[-1]
    # Frames that both share are a helper's, and say nothing about what was mixed.
    pairs = zip(first(odd).site.frames, first(usual).site.frames, strict=False)
    depth = next(
        (i for i, (a, b) in enumerate(pairs) if (a.line, a.function) != (b.line, b.function)), 0
    )

    def origin(record: Record) -> str:
        """Return the place of a call's first frame that the two sides do not share."""
        return at(record.site._replace(frames=record.site.frames[depth:]))

    return Diagnosis(
        "call-site-mismatch",
        culprits=minority(parties),
        summary=f"{name_ranks(odd)}'s {shared.operation.name}{origin(first(odd))} was combined "
        f"with {name_ranks(usual)}'s{origin(first(usual))}",
        context=_context(group, records),
        entries=call_entries(job, records),
        why=f"the call{origin(shared)} comes at different positions on different ranks, so likely "
        "unrelated values were mixed and the results are wrong",
        fix="make every rank issue these calls in the same order; look for a condition or a loop "
        "over keys that differs between ranks",
    )
