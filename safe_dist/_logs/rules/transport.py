"""These rules read errors from NCCL and from closed connections that have no cause in sight."""

import re

from safe_dist._model.ranks import name_ranks

from ..phrases import shorten
from ..reading import Reading
from .case import ALL_LOGS, RERUN, Case, name_processes, ranks_of, where

_NCCL_DEBUG = "rerun with NCCL_DEBUG=INFO and read the first NCCL WARN line"
_PEER_GONE = "a peer ended first (crashed, was killed, or finished early); less often, the network"
# What NCCL's own detail points to, the most specific first: (pattern, likely cause, next step).
_DETAILS = (
    ("out of memory", "the GPU had no memory left for NCCL's buffers", "free some GPU memory"),
    (
        r"/dev/shm|shared memory|posix_fallocate",
        "shared memory is too small",
        "enlarge /dev/shm (docker --shm-size or --ipc=host)",
    ),
    (r"truncated|mismatch", "the ranks made unequal calls", RERUN),
    (r"driver version|driver is", "the driver is too old for this build", "update the driver"),
    (
        r"ibv_(?:reg_mr|create_)",
        "InfiniBand could not pin memory",
        "raise the limit on locked memory (ulimit -l unlimited)",
    ),
    (
        r"Got completion",
        "an InfiniBand or RoCE transfer failed: a bad link, or a peer that had died",
        f"{ALL_LOGS}; if no rank failed earlier, test the link with nccl-tests",
    ),
    (r"closed by remote|reset by peer|Broken pipe", _PEER_GONE, ALL_LOGS),
    (
        r"[Cc]onnect to|no socket interface|No route",
        "NCCL chose an interface that its peer cannot reach, or the peer had ended",
        "set NCCL_SOCKET_IFNAME to the interface that joins the machines",
    ),
)


def nccl_error_first(case: Case) -> Reading | None:
    """An error that NCCL raised before anybody timed out explains the timeouts."""
    errors = case.causes("nccl-error")
    if errors and case.timeouts and errors[0].precedes(case.timeouts[0]):
        return nccl_error(case)
    return None


def nccl_error(case: Case) -> Reading | None:
    errors = case.evidence.of("nccl-error")
    if not errors:
        return None
    who = name_processes(errors)
    what = errors[0]["what"] or f"nccl{errors[0]['code']}"
    reading = Reading("nccl-error", f'{who} got "{what}" from NCCL')
    reading.proven.append(f'{who} got "{what}" from NCCL{where(errors)}')
    details = [event["text"] for event in case.evidence.of("nccl-detail")]
    for pattern, cause, advice in _DETAILS:
        if detail := next((text for text in details if re.search(pattern, text)), None):
            reading.summary += f": likely {cause.split(' (')[0].split(':')[0]}"
            reading.proven.append(f'NCCL said "{shorten(detail, 160)}"')
            reading.likely.append(cause)
            reading.next_steps.append(advice)
            break
    else:
        reading.proven += [f'NCCL said "{shorten(text, 160)}"' for text in details[-1:]]
        if "remote" in what.lower():
            reading.likely.append(_PEER_GONE)
            reading.next_steps.append(ALL_LOGS)
        reading.summary += "; the log does not name the cause"
        reading.unknown.append("the cause: NCCL uses this error for many things")
        reading.next_steps.append(_NCCL_DEBUG)
    if case.waiters:
        reading.proven.append(f"{name_ranks(case.waiters)} timed out afterwards")
    return reading


def add_network_warning(case: Case, reading: Reading) -> None:
    """NCCL may only warn of a failed transfer, and then hang until torch's timeout."""
    for event in case.causes("nccl-detail"):
        if re.search(r"Got completion|closed by remote|Got async event", event["text"]):
            reading.proven.append(f'before that, NCCL warned "{shorten(event["text"], 120)}"')
            reading.likely.insert(0, "given that warning, a link failed or the peer in it had died")
            return


def stuck_watchdog(case: Case) -> Reading | None:
    events = case.evidence.of("watchdog-stuck")
    if not events:
        return None
    who = name_processes(events)
    return Reading(
        "timeout",
        f"torch's NCCL watchdog was itself stuck on {who}; the log does not name the cause",
        proven=[f"the watchdog thread of {who} stopped making progress"],
        likely=[
            "a CUDA or NCCL call blocked it, often behind a collective that a peer never joined"
        ],
        misleading=["raising TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC helps only if the wait would end"],
        unknown=["which call it was, and whether these ranks are the cause or victims"],
        next_steps=[f"{RERUN}; or run `py-spy dump` on every rank while the job hangs"],
    )


def lost_peer(case: Case) -> Reading | None:
    if not case.losses:
        return None
    kind = case.losses[0].kind
    events = [event for event in case.losses if event.kind == kind]
    who = name_processes(events)
    reading = Reading(
        "connection-lost",
        f"{who} lost the connection to a peer, which likely ended first",
        proven=[f'{who} got "{events[0].quote}"{where(events)}'],
        likely=[_PEER_GONE],
        bystanders=[f"{who} only noticed"],
        unknown=["which rank went first, and why"],
        next_steps=[f"{ALL_LOGS}, and look for an OOM kill in their dmesg", RERUN],
        victims=ranks_of(events),
    )
    if kind == "store-lost":
        reading.summary = f"{who} lost the job's store, whose host likely ended first"
        reading.likely = ["the store's host (rank 0, or its torchrun) failed or finished early"]
    elif kind == "nccl-aborted":
        reading.summary = f"{who} used a NCCL communicator that an earlier failure had aborted"
        reading.likely = ["a timeout or an error came first, and its line is not in this log"]
    elif case.exits and not case.evidence.first("terminated"):
        reading.likely.append(
            "if the peer ran on this machine, it finished normally, since the launcher lists no "
            "other failure: it had fewer batches, or skipped this call"
        )
    case.doubt_root_cause(reading)
    return reading
