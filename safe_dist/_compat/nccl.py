"""These functions read what torch's NCCL watchdog has seen, and wait for no GPU.

Nothing here keeps a `Work`, which would keep its tensors, or polls one, which is illegal while
another thread captures a CUDA graph.
"""

import functools
import os
import pickle
import socket
from pathlib import Path
from typing import Any

import torch

from safe_dist._compat import cuda, nvidia
from safe_dist._faults import swallow, tolerate

_c10d: Any = torch._C._distributed_c10d
HAS_OUTCOMES = hasattr(torch.distributed.Work, "get_future_result")


def is_set(variable: str) -> bool:
    """torch reads its own switches in this way."""
    return os.environ.get(variable, "").lower() in ("1", "y", "yes", "t", "true")


def waits_block() -> bool:
    """torch then starts no watchdog."""
    return is_set("TORCH_NCCL_BLOCKING_WAIT") or is_set("NCCL_BLOCKING_WAIT")


def recorder_is_off() -> bool:
    names = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
    return next((os.environ[name] for name in names if name in os.environ), "").strip() == "0"


def recorder_id(backend: Any) -> int | None:
    """This is the backend's key in the flight recorder. ProcessGroupNCCL2 has none."""
    uid = getattr(backend, "uid", None)
    return None if uid is None or not hasattr(_c10d, "_dump_nccl_trace") else int(uid)


def outcome_of(work: Any) -> Any:
    """torch's watchdog completes this future, which refers to no tensor. A stand-in has none."""
    try:
        return work.get_future_result()
    except RuntimeError as error:
        swallow("asking for a call's outcome", error)
        return None


def number_of(work: Any) -> int | None:
    try:
        return int(work._get_sequence_number())
    except (AttributeError, RuntimeError) as error:
        swallow("asking for a call's number", error)
        return None


def last_completed(uid: int) -> int:
    """The call with this number was the last to finish. Messages have numbers of their own."""
    # These are the recorder's own bytes. Asking for its entries too would query CUDA events.
    statuses = pickle.loads(_c10d._dump_nccl_trace(False, False, False)).get("pg_status", {})
    return int(statuses.get(str(uid), {}).get("last_completed_collective", -1))


def dump(device: int) -> bytes:
    """This is the file that torch would write. It queries events, and keeps the GIL meanwhile.

    Stacks are left out, since naming their frames takes over a second.
    """
    with nvidia.apart_from_captures(), cuda.device(device):
        return bytes(_c10d._dump_nccl_trace(True, False, False))


def collectives(uid: int, device: int) -> dict[int, bool]:
    """This says by number whether each of the recorded collectives has finished."""
    # Of a coalesced call's entries, only the last is ever marked.
    return {
        entry["collective_seq_id"]: entry["retired"] or entry["state"] == "completed"
        for entry in pickle.loads(dump(device)).get("entries", ())
        if entry["pg_id"] == uid and not entry["is_p2p"]
    }


def has_failed(backend: Any) -> bool:
    """The flag is one that torch's watchdog sets, so asking makes no CUDA call."""
    return hasattr(backend, "get_error") and backend.get_error() == _c10d.ErrorType.COMM_ERROR


@functools.cache
def _machine() -> str:
    with tolerate("reading the boot id", OSError):
        return socket.gethostname() + Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return socket.gethostname()


def host_id() -> str:
    """NCCL tells machines apart by this, so containers with names of their own may share a GPU."""
    return os.environ.get("NCCL_HOSTID") or _machine()


def version() -> str:
    if not torch.distributed.is_nccl_available():
        return ""
    return ".".join(map(str, torch.cuda.nccl.version()))
