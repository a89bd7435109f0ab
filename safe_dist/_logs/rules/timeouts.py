"""These rules read timeouts that have no earlier cause in the log."""

from safe_dist._model.durations import spell
from safe_dist._model.ranks import name_ranks

from ..evidence import Event
from ..frames import DDP_CONSTRUCTOR
from ..phrases import first_few, shorten
from ..reading import Reading
from ..waits import describe
from .absent_ranks import absent_ranks
from .case import RERUN, Case, name_processes, ranks_of, where
from .comparison import compare_calls
from .transport import add_network_warning

_GARBAGE = "follows the timeout: an aborted call returns garbage"


def nccl_timeout(case: Case) -> Reading | None:
    waits = case.waits
    if not waits:
        return None
    reading = compare_calls(waits) or absent_ranks(case)
    reading.proven[:0] = first_few(describe(waits))
    if any(wait.size == 1 and wait.event["op"] == "ALLREDUCE" for wait in waits):
        if not all(wait.place and wait.place.activity for wait in waits):
            reading.misleading.append("a barrier is logged as an ALLREDUCE of 1 element")
    elif any(wait.size is None and wait.event["op"] == "ALLREDUCE" for wait in waits):
        reading.misleading.append("the call may be a barrier, which is also logged as ALLREDUCE")
    case.explain_group_ranks(reading)
    if reading.code != "collective-mismatch":
        add_network_warning(case, reading)
    _add_echoes(case, reading)
    return reading


def gloo_timeout(case: Case) -> Reading | None:
    events = case.evidence.of("gloo-timeout")
    if not events:
        return None
    who = name_processes(events)
    limit = events[0].number("ms")
    waited = f"waited {spell(limit / 1000)}" if limit else "timed out"
    places: dict[str, list[Event]] = {}
    for event in events:
        places.setdefault(where([event]), []).append(event)
    activity = events[0].place.activity if events[0].place and len(places) == 1 else ""
    reading = Reading(
        "timeout",
        f"{who} {waited} {activity or 'in gloo'} for a peer; the log does not name the cause",
        proven=[f"{who} {waited} for a peer over gloo{where(events)}"],
        likely=[
            (
                "a peer was alive but stuck (say in data loading), slow, or in another call: "
                "one that dies closes its connections at once, unless its whole machine goes"
            )
        ],
        bystanders=[f"{who} only waited"],
        unknown=["which rank was awaited, and what it was doing"],
        next_steps=[f"{RERUN}: it names the awaited rank and its line"],
        victims=ranks_of(events),
    )
    if len(places) > 1 and all(places) and reading.victims:
        reading.summary = f"{who} {waited} in gloo at different places, likely for each other"
        reading.proven = first_few([f"{name_processes(e)} {waited}{p}" for p, e in places.items()])
        reading.likely = ["the ranks took different paths, and their calls do not match"]
        reading.bystanders = []
        reading.victims = set()
    elif len(reading.victims) > 1 and reading.victims == set(range(len(reading.victims))):
        reading.likely.append("or, if these are all the ranks, unequal calls or the network")
        reading.bystanders = []
        reading.victims = set()
    elif alive := case.stopped_by_launcher() - ranks_of(case.symptoms):
        reading.proven.append(f"torchrun found {name_ranks(alive)} alive, with no error")
        reading.unknown = [f"whether {name_ranks(alive)} held the job up, or waited as well"]
    if case.losses:
        reading.misleading.append("the connection errors follow from the timeout")
    _add_echoes(case, reading)
    return reading


def bare_timeout(case: Case) -> Reading | None:
    """The message of this timeout names no rank or call."""
    events = case.evidence.of("bare-timeout")
    if not events:
        return None
    who = name_processes(events)
    return Reading(
        "timeout",
        f"{who} timed out in a collective; the log does not name the cause",
        proven=[f"{who} timed out{where(events)}"],
        likely=["a peer was slow, stuck, or in another call"],
        unknown=["which rank was awaited, and what it was doing"],
        next_steps=[f"{RERUN}: it names the awaited rank and its line"],
        victims=ranks_of(events),
    )


def monitored_barrier(case: Case) -> Reading | None:
    event = case.evidence.first("barrier-absent")
    if event is None:
        return None
    absent = {int(rank) for rank in event["absent"].split(",")}
    limit = spell(int(event["ms"]) / 1000)
    # Rank 0 of the group does the counting, so any other writer reveals a subgroup.
    in_subgroup = event.rank not in (None, 0)
    who = ("group " if in_subgroup else "") + name_ranks(absent)
    reading = Reading(
        "rank-stalled",
        f"{who} did not reach a monitored barrier within {limit}",
        proven=[f"the barrier{where([event]).replace(' in monitored_barrier', '')} missed {who}"],
        likely=[f"{who} was slow, stuck, dead or in another call"],
        unknown=[
            "which of these; and later ranks may be missing too, unless wait_all_ranks is set"
        ],
        next_steps=[f"read the last lines of {who}, or {RERUN}"],
        culprits=set() if in_subgroup else absent,
        bystanders=[f"rank {event.rank or 0} only reported it"],
        victims={event.rank or 0},
    )
    case.doubt_root_cause(reading)
    return reading


def _add_echoes(case: Case, reading: Reading) -> None:
    evidence = case.evidence
    if count := evidence.first("ddp-count"):
        reading.misleading.append(
            f'"inconsistent {count["theirs"]} params" {_GARBAGE}, so it is no evidence that the '
            "models differ"
        )
    elif evidence.first("ddp-shape"):
        reading.misleading.append(f"DDP's complaint about a parameter's shape {_GARBAGE}")
    crashes = evidence.of("crash", "cuda-error")
    if later := [crash for crash in crashes if case.after_timeout(crash)]:
        reading.misleading.append(f'"{shorten(later[0]["text"], 70)}" {_GARBAGE}')
    if earlier := [crash for crash in crashes if not case.after_timeout(crash)]:
        reading.unknown.append(
            f'whether "{shorten(earlier[-1]["text"], 90)}"{where(earlier[-1:])}, logged earlier, '
            "ended a rank or made it skip a call; if so, that is the cause"
        )
    if evidence.first("oom-kill"):
        reading.unknown.append("when the OOM kill in this log happened; if first, it is the cause")
    if killed := [exit for exit in case.exits if exit.signal in ("SIGKILL", "SIGSEGV")]:
        reading.unknown.append(f"{killed[0]}, logged after the timeout, so likely in the clean-up")
    if any(wait.place and wait.place.activity == DDP_CONSTRUCTOR for wait in case.waits):
        reading.next_steps.insert(0, "make sure that every rank wraps the model, at the same point")
    case.doubt_root_cause(reading)
