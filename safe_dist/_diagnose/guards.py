"""Reports for what a guard refuses."""

from safe_dist._diagnose.phrases import call_name, describe, frames_of
from safe_dist._model.calls import Record, Site
from safe_dist._model.finding import Diagnosis, Entry
from safe_dist._model.places import at
from safe_dist._model.ranks import name_ranks
from safe_dist._model.vote import first, minority, sides

_KEYS_SHOWN = 5


def violation(rank: int, guarded: str, record: Record) -> Diagnosis:
    return Diagnosis(
        "guard-violation",
        (rank,),
        f"rank {rank} called {call_name(record)}{at(record.site)} inside {guarded}(), which it "
        "runs alone",
        "the call was refused before anything was sent",
        (Entry(f"rank {rank}: {describe(record)}", frames_of(record.site)),),
        "the other ranks are waiting for the result of @safe_dist.on_rank_zero and will never "
        "make this call",
        "move the call out of the guarded function; inside it, compute from this rank's data alone",
    )


def refused_call(rank: int, record: Record) -> Diagnosis:
    """Under `strict`, when the full report did not come in time."""
    return Diagnosis(
        "collective-mismatch",
        (),
        f"rank {rank}'s {call_name(record)}{at(record.site)} differs from another rank's call",
        f"collective #{record.position} of group {record.group}",
        (Entry(f"rank {rank}: {describe(record)}", frames_of(record.site)),),
        "the ranks made different calls at this position",
        "compare their last calls with `safe-dist explain --calls`",
    )


def value_mismatch(values: dict[int, dict[str, tuple[int, str]]], site: Site) -> Diagnosis:
    """Each rank's values by name, each as a digest and as text."""
    names = dict.fromkeys(name for known in values.values() for name in known)
    differing = {}
    for name in names:
        found = ((rank, known.get(name, (0, "missing"))) for rank, known in values.items())
        if len(parties := sides(found, lambda value: value[0])) > 1:
            differing[name] = parties
    name, parties = next(iter(differing.items()))
    odd, usual = parties[0], parties[-1]
    shown = tuple(
        Entry(f"{name}:", lines=tuple(f"{name_ranks(s)}: {first(s)[1]}" for s in parties[-4:]))
        for name, parties in list(differing.items())[:_KEYS_SHOWN]
    )
    return Diagnosis(
        "value-mismatch",
        tuple(sorted({rank for parties in differing.values() for rank in minority(parties)})),
        f"{name} is {first(odd)[1][:60]} on {name_ranks(odd)} and {first(usual)[1][:60]} on "
        f"{name_ranks(usual)}",
        f"{len(differing)} of {len(names)} values differ",
        (*shown, Entry("checked at:", frames_of(site))),
        "likely each rank works the value out by itself, from its clock, its random state or its "
        "share of the data",
        "work it out once, in a function decorated with @safe_dist.on_rank_zero",
    )
