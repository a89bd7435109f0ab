"""Query GPUs, streams and events, without waiting for a GPU."""

import functools
import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from safe_dist._faults import swallow, tolerate
from safe_dist._rank.torch_api import nvidia

CURRENT = -1
"""The device index that stands for the calling thread's current device."""
_C: Any = torch._C
_QUERY_TIMEOUT_S = 0.25
_probe: threading.Thread | None = None


def machine_gpus() -> list[str] | None:
    """Return the UUID of each GPU of this node, or None if unknown. NVML creates no context."""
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


def uuid_of(index: int) -> str:
    """Return a GPU's UUID, or "" where that may not be unique, as with MIG partitions."""
    if torch.version.hip or "MIG-" in os.environ.get("CUDA_VISIBLE_DEVICES", ""):
        return ""
    try:
        properties = torch.cuda.get_device_properties(index)
    except AssertionError as error:  # Older torch counts GPUs by a variable that may have changed.
        swallow("reading a GPU's properties", error)
        return ""
    uuid = getattr(properties, "uuid", None)
    return f"GPU-{uuid}" if uuid and "MIG" not in properties.name else ""


def device(index: int) -> AbstractContextManager[object]:
    """Select a device for the block, so that safe_dist's threads make no context on GPU 0."""
    return torch.cuda.device(index)


def current_stream(index: int) -> int:
    return int(_C._cuda_getCurrentRawStream(index))


def gauges(index: int) -> tuple[Callable[[], bool], Callable[[], int]]:
    """Return native versions of `is_capturing` and `current_stream`, for a device in use."""
    return _C._cuda_isCurrentStreamCapturing, functools.partial(_C._cuda_getCurrentRawStream, index)


def is_reached(event: Any) -> bool:
    """Return `event.query()`, with the GIL released."""
    return nvidia.is_reached(event.cuda_event) if nvidia.has_runtime() else bool(event.query())


def seconds_between(start: Any, end: Any) -> float:
    """Return the time between two events that were reached, with the GIL released."""
    if nvidia.has_runtime():
        return nvidia.elapsed_ms(start.cuda_event, end.cuda_event) / 1000
    return float(start.elapsed_time(end)) / 1000


def queries_are_unblocked(index: int) -> bool:
    """Return whether event queries are unblocked at present, by trying one on another thread."""
    global _probe

    def query() -> None:
        with tolerate("querying an event", RuntimeError), nvidia.relaxed_capture_mode():
            nvidia.query_new_event(index)

    if not nvidia.has_runtime():
        return True
    if _probe and _probe.is_alive():
        return False
    _probe = probe = threading.Thread(target=query, name="safe_dist-probe", daemon=True)
    with tolerate("starting a thread", RuntimeError):  # The interpreter is exiting.
        probe.start()
        probe.join(_QUERY_TIMEOUT_S)
    return not probe.is_alive()
