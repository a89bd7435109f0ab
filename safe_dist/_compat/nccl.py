"""These functions see what NCCL has finished, and which GPUs there are, and wait for no GPU.

Nothing here keeps a `Work`, which would keep its tensors, or polls one, which is illegal while
another thread captures a CUDA graph.
"""

import os
import pickle
from typing import Any, NamedTuple

import torch

from safe_dist._faults import swallow

_c10d: Any = torch._C._distributed_c10d


class Counters(NamedTuple):
    enqueued: int
    completed: int


def recorder_id(backend: Any) -> str | None:
    """This is the backend's key in the flight recorder."""
    uid = getattr(backend, "uid", None)
    return None if uid is None or not hasattr(_c10d, "_dump_nccl_trace") else str(uid)


def counters() -> dict[str, Counters]:
    """torch's watchdog keeps these, unless the flight recorder is off or waits are blocking."""
    try:
        # The recorder's own bytes. Asking for its entries too would query CUDA events.
        statuses = pickle.loads(_c10d._dump_nccl_trace(False, False, False)).get("pg_status", {})
        found = {
            str(uid): Counters(
                int(status["last_enqueued_collective"]), int(status["last_completed_collective"])
            )
            for uid, status in statuses.items()
        }
    except (AttributeError, KeyError, TypeError) as error:
        swallow("reading the flight recorder", error)
        return {}
    return {uid: counters for uid, counters in found.items() if counters.enqueued >= 0}


def sharing_allowed() -> bool:
    return os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE", "0") not in ("", "0") or (
        "NCCL_HOSTID" in os.environ
    )


def version() -> str:
    if not torch.distributed.is_nccl_available():
        return ""
    return ".".join(map(str, torch.cuda.nccl.version()))


def machine_gpus() -> list[str] | None:
    """NVML gives every GPU's UUID and creates no CUDA context. None means unknown."""
    if torch.version.hip:
        return None
    if not torch.version.cuda:
        return []
    if not os.path.exists("/dev/nvidiactl") and not os.path.exists("/dev/dxg"):
        return []
    try:
        return torch.cuda._raw_device_uuid_nvml()
    except (AttributeError, OSError) as error:
        swallow("asking NVML", error)
        return None


def gpu_in_use(index: int) -> str:
    """The device already holds the user's tensor. Its UUID is empty if sharing is no fault."""
    if sharing_allowed() or "MIG-" in os.environ.get("CUDA_VISIBLE_DEVICES", ""):
        return ""
    properties = torch.cuda.get_device_properties(index)
    uuid = getattr(properties, "uuid", None)
    return f"GPU-{uuid}" if uuid and "MIG" not in properties.name and not torch.version.hip else ""


def is_capturing() -> bool:
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
