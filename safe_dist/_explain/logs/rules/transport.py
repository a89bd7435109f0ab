"""Diagnose closed connections that have no cause in the log."""

from ..reading import Reading
from ..waits import describe
from .case import ALL_LOGS, PEER_GONE, RERUN, Case, name_processes, ranks_of, where


def store_lost_first(case: Case) -> Reading | None:
    """Diagnose a store that was lost before anything else failed."""
    first = case.evidence.first("store-lost")
    others = [event for event in case.symptoms if event.kind != "store-lost"]
    if first is None or not all(first.precedes(event) for event in others):
        return None
    return _lost_store(case)


def _lost_store(case: Case) -> Reading:
    """Build the reading for a closed connection to the store."""
    sockets = case.evidence.of("store-socket")
    events = case.evidence.of("store-lost") or sockets
    who = name_processes(events)
    address = next((f" at {e['host']}:{e['port']}" for e in sockets if e["host"]), "")
    reading = Reading(
        "connection-lost",
        f"{who} lost the job's store{address}, whose host likely ended first",
        proven=[f"the connection of {who} to the store closed{where(events)}"],
        likely=["the store's host (rank 0, or its torchrun) failed, was killed or finished early"],
        bystanders=[f"{who} only noticed", *describe(case.waits)[:2]],
        unknown=["why the store's host ended"],
        next_steps=["read the end of the log of rank 0's machine, and its dmesg", RERUN],
        victims=ranks_of(events) | case.waiters,
    )
    if case.timeouts:
        reading.misleading.append("the timeout came later, and is likely an echo")
    elif all(event["warning"] for event in case.symptoms) and not case.exits:
        reading.unknown.append(
            "whether the job failed: a healthy one warns like this if rank 0 finishes first"
        )
        reading.next_steps[1] = "if so, end every rank with barrier() and destroy_process_group()"
        reading.retry = None
    case.doubt_root_cause(reading)
    return reading


def store_socket_closed(case: Case) -> Reading | None:
    """Diagnose a warning of a closed store socket.

    A client that is still connecting also warns like this and tries again, so this rule comes last.
    """
    return _lost_store(case) if case.evidence.first("store-socket") else None


def lost_peer(case: Case) -> Reading | None:
    """Diagnose a closed connection to a peer, or an aborted communicator."""
    if not case.losses:
        return None
    kind = case.losses[0].kind
    if kind == "store-lost":
        return _lost_store(case)
    events = [event for event in case.losses if event.kind == kind]
    who = name_processes(events)
    reading = Reading(
        "connection-lost",
        f"{who} lost the connection to a peer, which likely ended first",
        proven=[f'{who} got "{events[0].quote}"{where(events)}'],
        likely=[PEER_GONE],
        bystanders=[f"{who} only noticed"],
        unknown=["which rank went first, and why"],
        next_steps=[f"{ALL_LOGS}, and look for an OOM kill in their dmesg", RERUN],
        victims=ranks_of(events),
    )
    if kind == "nccl-aborted":
        reading.summary = f"{who} used a NCCL communicator that an earlier failure had aborted"
        reading.likely = ["a timeout or an error came first, and its line is not in this log"]
    elif case.exits and not case.evidence.first("terminated"):
        reading.likely.append(
            "if the peer ran on this machine, it finished normally, since the launcher lists no "
            "other failure: it had fewer batches, or skipped this call"
        )
    case.doubt_root_cause(reading)
    return reading
