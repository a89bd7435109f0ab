"""Build the reports for what a guard refuses."""

from typing import NamedTuple

from safe_dist._diagnose.wording.phrases import call_name, describe, frames_of
from safe_dist._model.calls import Record, Site
from safe_dist._model.finding import Diagnosis, Entry
from safe_dist._model.places import at
from safe_dist._model.ranks import name_ranks
from safe_dist._model.vote import first, minority, sides

_MAX_KEYS_SHOWN = 5


class _Value(NamedTuple):
    digest: int
    text: str


def violation(rank: int, guarded: str, record: Record) -> Diagnosis:
    """Report a call made inside the function `guarded`, which one rank runs alone."""
    return Diagnosis(
        "guard-violation",
        culprits=(rank,),
        summary=f"rank {rank} called {call_name(record)}{at(record.site)} inside {guarded}(), "
        "which it runs alone",
        context="the call was refused before anything was sent",
        entries=(Entry(f"rank {rank}: {describe(record)}", frames_of(record.site)),),
        why="the other ranks are waiting for the result of @safe_dist.on_rank_zero and will never "
        "make this call",
        fix="move the call out of the guarded function; inside it, compute from this rank's data "
        "alone",
    )


def refused_call(rank: int, record: Record) -> Diagnosis:
    """Report a call that `strict` refused, for when the full report does not come in time."""
    return Diagnosis(
        "collective-mismatch",
        culprits=(),
        summary=f"rank {rank}'s {call_name(record)}{at(record.site)} differs from another rank's "
        "call",
        context=f"collective #{record.position} of group {record.group}",
        entries=(Entry(f"rank {rank}: {describe(record)}", frames_of(record.site)),),
        why="the ranks made different calls at this position",
        fix="compare their last calls with `safe-dist explain --calls`",
    )


def value_mismatch(values: dict[int, dict[str, tuple[int, str]]], site: Site) -> Diagnosis:
    """Report the values that differ between ranks.

    `values` holds each rank's values by name, each as a digest and as text.
    """
    names = dict.fromkeys(name for known in values.values() for name in known)
    differing = {}
    for name in names:
        found = ((rank, _Value(*known.get(name, (0, "missing")))) for rank, known in values.items())
        if len(parties := sides(found, lambda value: value.digest)) > 1:
            differing[name] = parties
    name, parties = next(iter(differing.items()))
    odd = parties[0]
    usual = parties[-1]
    mine = first(odd).text[:60]
    theirs = first(usual).text[:60]
    summary = f"{name} is {mine} on {name_ranks(odd)} and {theirs} on {name_ranks(usual)}"
    if mine == theirs:
        summary = f"{name} differs between {name_ranks(odd)} and {name_ranks(usual)}"
    shown = tuple(
        Entry(f"{name}:", lines=tuple(f"{name_ranks(s)}: {first(s).text}" for s in parties[-4:]))
        for name, parties in list(differing.items())[:_MAX_KEYS_SHOWN]
    )
    return Diagnosis(
        "value-mismatch",
        culprits=tuple(
            sorted({rank for parties in differing.values() for rank in minority(parties)})
        ),
        summary=summary,
        context=f"{len(differing)} of {len(names)} values differ",
        entries=(*shown, Entry("checked at:", frames_of(site))),
        why="likely each rank works the value out by itself, from its clock, its random state or "
        "its share of the data",
        fix="work it out once, in a function decorated with @safe_dist.on_rank_zero",
    )
