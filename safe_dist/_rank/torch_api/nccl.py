"""Read what torch's NCCL watchdog has seen, without waiting for a GPU.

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

from safe_dist._faults import swallow, tolerate
from safe_dist._rank.torch_api import c10d, cuda, dispatcher, nvidia

_c10d: Any = torch._C._distributed_c10d
HAS_OUTCOMES = hasattr(torch.distributed.Work, "get_future_result")
_CLASSES = ("ProcessGroupNCCL", "ProcessGroupNCCL2", "ProcessGroupNCCLLazy")
_RECORDER_SIZE_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
_RECORDER_ENTRIES = 2000
"""torch's own default from 2.11."""


def is_set(variable: str) -> bool:
    """Return whether an environment variable is on, as torch reads its switches."""
    return os.environ.get(variable, "").lower() in ("1", "y", "yes", "t", "true")


def uses_blocking_wait() -> bool:
    """Return whether blocking wait is on, under which torch starts no watchdog."""
    return is_set("TORCH_NCCL_BLOCKING_WAIT") or is_set("NCCL_BLOCKING_WAIT")


def is_builtin(backend: Any) -> bool:
    """Return whether this is one of torch's NCCL classes, and not a plugin under NCCL's name."""
    return type(backend).__name__ in _CLASSES


def is_legacy(name: str) -> bool:
    """Return whether torch builds the backend of this name from the legacy ProcessGroupNCCL."""
    if not hasattr(_c10d, "ProcessGroupNCCL2"):
        return True
    c10d.module.Backend._ensure_backend_registered(name)
    plugin = c10d.module.Backend._plugins.get(name.upper())
    return plugin is None or plugin.creator_fn is c10d.module._create_nccl_process_group


def connects_without_device_id(name: str) -> bool:
    """Return whether torch picks a GPU and connects at once when it is given no `device_id`."""
    return hasattr(c10d.module, "_nccl2_device") and not is_legacy(name)


def drops_synchronous_work() -> bool:
    """Return whether the legacy class returns no `Work` for a synchronous collective."""
    operator = dispatcher.find("allreduce_")
    return operator is not None and "async_op" in operator.arguments


@functools.cache
def turn_recorder_on() -> None:
    """Turn the Flight Recorder on where it is needed and off by default, unless the user chose.

    The recorder reads its size once, when first used, so the variable is set only for that moment.
    """
    chosen = any(name in os.environ for name in _RECORDER_SIZE_VARIABLES)
    if (2, 8) <= c10d.RELEASE < (2, 11) and not chosen and hasattr(_c10d, "_dump_nccl_trace"):
        os.environ[_RECORDER_SIZE_VARIABLES[0]] = str(_RECORDER_ENTRIES)
        try:
            _summary()
        finally:
            del os.environ[_RECORDER_SIZE_VARIABLES[0]]


def _summary() -> dict[str, Any]:
    """Return the legacy Flight Recorder's dump without its entries."""
    # These are the recorder's own bytes. Asking for its entries too would query CUDA events.
    summary: dict[str, Any] = pickle.loads(_c10d._dump_nccl_trace(False, False, False))
    return summary


def has_recorded() -> bool:
    """Return whether the legacy class's recorder is seen to be on.

    It notes a group once that has connected, or made a call. Before that, on and off look alike.
    """
    summary = _summary()
    return bool(summary.get("pg_config") or summary.get("pg_status"))


def recorder_id(backend: Any) -> int | None:
    """Return the backend's key in the Flight Recorder. ProcessGroupNCCL2 has none."""
    uid = getattr(backend, "uid", None)
    return None if uid is None or not hasattr(_c10d, "_dump_nccl_trace") else int(uid)


def outcome_of(work: Any) -> Any:
    """Return the future that torch's watchdog completes for a call. It holds no tensor.

    The result is None for the placeholder `Work` of a coalesced call.
    """
    try:
        return work.get_future_result()
    except RuntimeError as error:
        swallow("asking for a call's outcome", error)
        return None


def number_of(work: Any) -> int | None:
    """Return a call's number, which a `Work` shows from torch 2.14."""
    return int(work._get_sequence_number()) if hasattr(work, "_get_sequence_number") else None


def _status(uid: int, field: str) -> int:
    return int(_summary().get("pg_status", {}).get(str(uid), {}).get(field, -1))


def last_enqueued(uid: int) -> int:
    """Return the number of the call that was queued last. Messages have numbers of their own."""
    return _status(uid, "last_enqueued_collective")


def last_completed(uid: int) -> int:
    """Return the number of the call that finished last, be it a collective or a message."""
    return _status(uid, "last_completed_collective")


def dump(backend: Any) -> bytes | None:
    """Return the file that torch would write for ProcessGroupNCCL2, or None if it has no entries.

    Its recorder holds no CUDA events. Stacks are left out: naming their frames takes over a second.
    """
    if not hasattr(c10d.module, "_maybe_attach_flight_recorder"):
        return None
    recorded = bytes(_c10d._dump_fr_trace(True, False, False, backend.name()))
    return recorded if pickle.loads(recorded).get("entries") else None


def legacy_dump(device: int) -> bytes | None:
    """Return the legacy class's Flight Recorder dump, or None while event queries block.

    torch queries the events of unfinished calls with the GIL held, which would freeze the process.
    It has no binding that releases the GIL, so a block that begins after the trial query still
    does.
    """
    if not cuda.queries_are_unblocked(device):
        return None
    with nvidia.relaxed_capture_mode(), cuda.device(device):
        return bytes(_c10d._dump_nccl_trace(True, False, False))


def collectives(uid: int, device: int) -> dict[int, bool] | None:
    """Return, by number, whether each recorded collective has finished. None means not now."""
    if (recorded := legacy_dump(device)) is None:
        return None
    # Of a coalesced call's entries, only the last is ever marked.
    return {
        entry["collective_seq_id"]: entry["retired"] or entry["state"] == "completed"
        for entry in pickle.loads(recorded).get("entries", ())
        if entry["pg_id"] == uid and not entry["is_p2p"]
    }


def has_failed(backend: Any) -> bool:
    """Return whether torch's watchdog has flagged an error. This makes no CUDA call."""
    return hasattr(backend, "get_error") and backend.get_error() == _c10d.ErrorType.COMM_ERROR


@functools.cache
def _default_host_id() -> str:
    with tolerate("reading the boot id", OSError):
        return socket.gethostname() + Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return socket.gethostname()


def host_id() -> str:
    """Return NCCL's name for this node. Containers with different names may share a GPU."""
    return os.environ.get("NCCL_HOSTID") or _default_host_id()


def version() -> str:
    if not torch.distributed.is_nccl_available():
        return ""
    return ".".join(map(str, torch.cuda.nccl.version()))
