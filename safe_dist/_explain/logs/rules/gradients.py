"""Diagnose the errors of DDP's reducer."""

from safe_dist._model.ranks import name_ranks

from ..evidence import Event
from ..phrases import shorten
from ..reading import Reading
from .case import Case, name_processes, ranks_of, where

_DEBUG_ADVICE = "TORCH_DISTRIBUTED_DEBUG=INFO makes torch print the parameters' names"


def ddp_gradients(case: Case) -> Reading | None:
    """Diagnose parameters that got no gradient, or got one twice, under DDP."""
    events = case.causes("ddp-unused", "ddp-twice")
    if not events:
        return None
    events = [event for event in events if event.kind == events[0].kind]
    reading = (
        _unused_reading(case, events)
        if events[0].kind == "ddp-unused"
        else _ready_twice_reading(case, events)
    )
    reading.culprits = ranks_of(events)
    return case.add_victims(reading) if reading.culprits else reading


def _unused_reading(case: Case, events: list[Event]) -> Reading:
    """Build the reading for parameters that got no gradient."""
    lists = sorted(case.evidence.of("ddp-unused-list"), key=lambda event: bool(event["indices"]))
    who = name_processes(events)
    if lists and not ranks_of(events):
        who = name_ranks(int(event["member"]) for event in lists)
    reading = Reading(
        "ddp-gradients",
        f"parameters got no gradient on {who}, so DDP could not finish the step",
        proven=[f"{who} failed{where(events)}: the last step's reduction was unfinished"],
        likely=["those parameters played no part in the loss, or a backward() was skipped"],
    )
    if events[0]["static"]:
        reading.summary = f"the parameters in use changed on {who}, which static_graph forbids"
        reading.proven = [f"{who} failed{where(events)}: the graph is not the first step's"]
        reading.likely = ["a branch, or a layer that is dropped at random, differs between steps"]
        cure = "replace static_graph=True with find_unused_parameters=True"
    elif events[0]["searched"]:
        reading.misleading.append("find_unused_parameters is on already, and does not cover this")
        reading.likely = ["an output of forward() played no part in the loss, or had no backward()"]
        cure = "use every output of forward() in the loss, or detach those that are only logged"
    elif events[0]["lightning"]:
        cure = 'turn on find_unused_parameters: Trainer(strategy="ddp_find_unused_parameters_true")'
    else:
        cure = "freeze those parameters before the wrap, or pass find_unused_parameters=True"
    reading.next_steps.append(cure)
    if lists:
        which = ("indices " if lists[0]["indices"] else "") + shorten(lists[0]["which"], 160)
        reading.proven.append(f"without a gradient on rank {lists[0]['member']}: {which}")
    if not lists or lists[0]["indices"]:
        reading.next_steps.append(_DEBUG_ADVICE)
    return reading


def _ready_twice_reading(case: Case, events: list[Event]) -> Reading:
    """Build the reading for a parameter that was marked ready twice."""
    who = name_processes(events)
    marked = case.evidence.first("ddp-twice-which")
    which = (marked["name"] or f"parameter {marked['index']}") if marked else "one parameter"
    return Reading(
        "ddp-gradients",
        f"DDP on {who} received the gradient of {which} twice in a step",
        proven=[f"{who} failed{where(events)}: {which} was marked ready twice"],
        likely=["reentrant checkpointing, a parameter used outside forward(), or two backward()s"],
        next_steps=["checkpoint with use_reentrant=False, or set static_graph=True"]
        + ([] if marked and marked["name"] else [_DEBUG_ADVICE]),
    )
