"""Diagnose disagreements between ranks that torch or gloo noticed themselves."""

from safe_dist._model.ranks import name_ranks
from safe_dist._model.vote import minority

from ..evidence import Event
from ..phrases import first_few, operation
from ..reading import Reading
from .case import RERUN, Case, name_processes, where

DIVERGED = (
    "the ranks took different paths: a call under `if rank == 0`, a skipped batch, or unequal "
    "numbers of batches"
)
UNEQUAL_SIZES = (
    "a tensor's size depends on each rank's data, or one rank skipped a call and is paired with "
    "the others' next"
)
SHOW_BOTH_SIDES = f"{RERUN}: it stops at the first unequal call and shows each rank's line"
# No model has this many parameter tensors, so such a count is another collective's data.
_IMPLAUSIBLE_PARAMETER_COUNT = 1_000_000


def _call(event: Event) -> str:
    """Return a phrase for the call in a fingerprint message."""
    tensor = f"{event['dtype'].lower()}{event['shape']}"
    number = f" #{event['seq']}" if event["seq"] else ""
    return operation(event["op"]) + number + (f" on {tensor}" if tensor else "")


def fingerprints(case: Case) -> Reading | None:
    """Diagnose the unequal calls that `TORCH_DISTRIBUTED_DEBUG=DETAIL` reported."""
    events = case.causes("fingerprint")
    own = {event["member"]: event for event in events if not event["peer"]}
    if not own:
        return None
    # A peer's fingerprint is garbage, numbered 0, when the peer was in no checked call.
    heard = [event for event in events if event["peer"] and event["member"] not in own]
    numbers = {event["seq"] for event in own.values()}
    trusted = [event for event in heard if event["seq"] != "0" or "0" in numbers]
    sides: dict[str, set[int]] = {}
    for event in sorted([*own.values(), *trusted], key=lambda event: int(event["member"])):
        sides.setdefault(_call(event), set()).add(int(event["member"]))
    in_subgroup = any(e.rank not in (None, e.number("member")) for e in own.values())
    scope = "group " if in_subgroup else ""
    calls = [f"{scope}{name_ranks(ranks)} called {call}" for call, ranks in sides.items()]
    reading = Reading(
        "collective-mismatch",
        f"{calls[0]}, which did not match the call of a peer",
        proven=["torch compared the ranks' calls and found them unequal", *first_few(calls)],
        next_steps=[SHOW_BOTH_SIDES],
    )
    reading.proven += [
        f"{name_processes([event])} was{where([event])}" for event in own.values() if where([event])
    ][:2]
    if len(calls) > 1:
        reading.summary = f"{calls[0]} where {calls[1]}"
        # Each rank names only one peer, so a vote needs everybody's own word.
        if not in_subgroup and not trusted:
            reading.culprits = set(minority(sides.values()))
    else:
        reading.unknown.append("what the peers called, and which side is wrong")
    if len(trusted) < len(heard):
        reading.misleading.append("the peer's fingerprint, numbered 0, is likely garbage")
    same_operation = len(calls) > 1 and len({e["op"] for e in [*own.values(), *trusted]}) == 1
    reading.likely.append(UNEQUAL_SIZES if same_operation else DIVERGED)
    return reading


def gloo_sizes(case: Case) -> Reading | None:
    """Diagnose a gloo call that received more data than it had room for."""
    events = case.causes("gloo-size")
    if not events:
        return None
    got = events[0].number("got")
    room = events[0].number("room")
    sizes = f": {got:,} bytes arrived where {room:,} were expected" if got and room else ""
    reading = Reading(
        "collective-mismatch",
        "ranks passed different sizes to one gloo collective",
        proven=[f"gloo received more data than the call had room for{sizes}"],
        likely=[f"{UNEQUAL_SIZES}; unequal dtypes do the same"],
        misleading=["the numbers are the bytes of one message, which may be a part of the tensor"],
        unknown=["which call it was, and which rank is wrong: the one that aborts has less room"],
        next_steps=[SHOW_BOTH_SIDES],
    )
    if case.losses:
        reading.misleading.append("the connection errors follow from that abort")
    return reading


def ddp_models(case: Case) -> Reading | None:
    """Diagnose a failure of DDP's check of parameter counts or shapes."""
    events = case.causes("ddp-count", "ddp-shape")
    if not events:
        return None
    first = events[0]
    confirmed = any(e["member"] == first["other"] and e["own"] == first["theirs"] for e in events)
    confirmed = confirmed and first.kind == "ddp-count"
    # Whatever the order of the lines, an aborted check compares garbage.
    if case.waits and not confirmed:
        return None
    reading = Reading("model-mismatch", "")
    if first.kind == "ddp-shape":
        who = name_processes([event for event in events if event.kind == "ddp-shape"])
        claim = f"parameter {first['index']} has other {first['aspect']} on {who} than on rank 0"
        reading.summary = f"DDP found that {claim}"
        reading.proven.append(f"DDP's check failed{where(events)}: {claim}")
        reading.likely.append("a layer's size comes from each rank's data, such as a vocabulary")
        reading.next_steps.append("print that parameter's name and shape on every rank")
        return reading
    own = int(first["own"])
    theirs = int(first["theirs"])
    rank = f"rank {first['member']}"
    other = f"rank {first['other']}"
    reading.proven.append(f"{rank} has {own} parameters, and received {theirs} as {other}'s count")
    if place := where(events):
        reading.proven.append(f"that was{place}")
    if confirmed:
        reading.summary = f"the models differ: {own} parameters on {rank}, {theirs} on {other}"
        reading.proven.append(f"{other} reports the same count for itself")
    elif not 0 < theirs < _IMPLAUSIBLE_PARAMETER_COUNT:
        reading.code = "collective-mismatch"
        reading.summary = f"{rank} was building DDP, likely while {other} was not"
        reading.likely.append(f"{other} was in another call or had failed, or the transfer broke")
        reading.misleading.append(f'"{theirs} params" is likely no real count, but an unset buffer')
        reading.next_steps += ["make sure that every rank wraps the model", SHOW_BOTH_SIDES]
        return reading
    else:
        reading.summary = f"DDP counted {own} parameters on {rank} and {theirs} on {other}"
        reading.unknown.append(
            f"whether {other} was building DDP at all; if it was in another collective, "
            f"{theirs} is that call's data"
        )
    reading.likely.append("the ranks built different models, or froze different parameters")
    reading.next_steps.append("call safe_dist.check_model(model) before the wrap: it names them")
    return reading
