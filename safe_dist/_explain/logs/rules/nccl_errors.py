"""Diagnose NCCL's errors, and its warnings, which often come with no error from torch."""

import re

from safe_dist._model.ranks import name_ranks

from ..evidence import Event
from ..phrases import shorten
from ..reading import Reading
from .case import ALL_LOGS, PEER_GONE, Case, hosts_of, name_processes, on_hosts, where
from .nccl_faults import OUT_OF_GPU_MEMORY, PEER_CLOSED, Fault, named_fault

_NCCL_DEBUG = "rerun with NCCL_DEBUG=INFO and read the first NCCL WARN line"
_PEER_CLOSED_MESSAGE = re.compile(PEER_CLOSED.pattern + "|Socket recv failed")


def own_fault(case: Case) -> Reading | None:
    """Diagnose a fault that NCCL reports on the very machine that warns of it."""
    named = named_fault(case.causes("nccl-detail"))
    if named is None or not named[0].is_local:
        return None
    # An exception from CUDA has the traceback that NCCL's notice of it lacks.
    if any("CUDA error" in event["text"] for event in case.causes("crash")):
        return None
    return _fault_reading(case, *named)


def nccl_error_first(case: Case) -> Reading | None:
    """Diagnose an NCCL error that preceded the timeouts, and so explains them."""
    errors = case.causes("nccl-error")
    if errors and case.timeouts and errors[0].precedes(case.timeouts[0]):
        return nccl_error(case)
    return None


def nccl_error(case: Case) -> Reading | None:
    """Diagnose any NCCL error or warning of a known fault."""
    details = case.evidence.of("nccl-detail")
    if named := named_fault(details):
        return _fault_reading(case, *named)
    errors = case.evidence.of("nccl-error")
    if not errors:
        return None
    reading = Reading("nccl-error", f"{_error_phrase(errors)}; the log does not name the cause")
    reading.proven.append(_error_phrase(errors) + where(errors))
    reading.proven += [f'NCCL said "{shorten(event["text"], 160)}"' for event in details[:1]]
    if errors[0]["what"] == "remote process exited" or errors[0]["code"] == "RemoteError":
        reading.likely.append(PEER_GONE)
        reading.next_steps.append(ALL_LOGS)
        reading.retry = True
    reading.unknown.append("the cause: NCCL uses this error for many things")
    reading.next_steps.append(_NCCL_DEBUG)
    return _add_timeouts(case, reading)


def _error_phrase(errors: list[Event]) -> str:
    """Return a phrase such as `rank 0 got "internal error" from NCCL`."""
    what = errors[0]["what"] or f"nccl{errors[0]['code']}"
    return f'{name_processes(errors)} got "{what}" from NCCL'


def _fault_reading(case: Case, fault: Fault, lines: list[Event]) -> Reading:
    """Build the reading for a known NCCL fault, which `lines` show."""
    errors = case.evidence.of("nccl-error")
    subject = _error_phrase(errors) if errors else f"NCCL failed{on_hosts(lines)}"
    reading = Reading(
        "nccl-error",
        f"{subject}: {'' if fault.is_stated else 'likely '}{fault.cause}",
        proven=[f'NCCL said{on_hosts(lines[:1])} "{shorten(lines[0]["text"], 200)}"'],
        next_steps=[fault.cure],
        hosts=hosts_of(lines) if fault.is_local else set(),
        retry=fault.retry,
    )
    if errors:
        reading.proven.insert(0, _error_phrase(errors) + where(errors))
    if not fault.is_stated:
        reading.likely.append(PEER_GONE if fault is PEER_CLOSED else fault.cause)
    if not fault.is_local:
        reading.unknown.append("whether the peer had failed first, and why")
    if fault is OUT_OF_GPU_MEMORY:
        first = next((line for line in lines if line["gpu"]), None)
        gpu = f"GPU {first['gpu']}{on_hosts([first])}" if first else "a GPU"
        is_stated = any("out of memory" in line["text"] for line in lines)
        ran_out = "ran out" if is_stated else "likely ran out"
        reading.code = "gpu-out-of-memory"
        reading.summary = f"{gpu} {ran_out} of memory when NCCL allocated its buffers"
    if fault.is_local and any(
        _PEER_CLOSED_MESSAGE.search(e["text"]) for e in case.evidence.of("nccl-detail")
    ):
        reading.misleading.append("the closed connections are likely echoes, not a network fault")
    return _add_timeouts(case, reading)


def _add_timeouts(case: Case, reading: Reading) -> Reading:
    """Add the ranks that timed out afterwards to a reading, and return it."""
    if case.waiters:
        reading.proven.append(f"{name_ranks(case.waiters)} timed out afterwards")
    return reading


def add_network_warning(case: Case, reading: Reading) -> None:
    """Add NCCL's warning of a failed transfer, if any, to the reading of a timeout.

    NCCL may only warn, and then hang until torch's timeout.
    """
    details = case.causes("nccl-detail")
    named = named_fault(details)
    lines = named[1] if named else [e for e in details if re.search("async event", e["text"])]
    if lines:
        reading.proven.append(f'before that, NCCL warned "{shorten(lines[0]["text"], 120)}"')
        reading.likely.insert(0, "given that warning, a link failed or the peer in it had died")
        reading.next_steps[:0] = [named[0].cure] if named else []
        reading.retry = named[0].retry if named else None
