"""Call CUDA and NCCL through ctypes, if torch has loaded them. Neither is loaded here.

ctypes releases the GIL for each call, which torch's own bindings for events do not. A query of an
event can block for as long as another thread holds one of the driver's locks.
"""

import contextlib
import ctypes
import functools
import os
import uuid
from collections.abc import Iterator
from typing import Any

import torch

from safe_dist._faults import tolerate

_CAPTURE_MODE_RELAXED = 2
_EVENT_DISABLE_TIMING = 2
_ERROR_NOT_READY = 600
_DRIVER_LIBRARY = "libcuda.so.1"
_NCCL_LIBRARY = "libnccl.so.2"
_RUNTIME_LIBRARY = f"libcudart.so.{str(torch.version.cuda).partition('.')[0]}"


def _function(library: str, name: str) -> Any:
    """Return a function of a library that is already loaded, or None."""
    # The process's own symbols come first, as they do for torch: a library may be preloaded.
    for place in (None, library):
        with tolerate(f"finding {name}", AttributeError, OSError, TypeError):
            return getattr(ctypes.CDLL(place, os.RTLD_NOLOAD), name)
    return None


@contextlib.contextmanager
def relaxed_capture_mode() -> Iterator[None]:
    """Put this thread in CUDA's relaxed capture mode for the block.

    In the default mode, one thread's query of an event spoils another thread's graph capture.
    """
    exchange = _function(_DRIVER_LIBRARY, "cuThreadExchangeStreamCaptureMode")
    mode = ctypes.c_int(_CAPTURE_MODE_RELAXED)
    exchanged = exchange is not None and exchange(ctypes.byref(mode)) == 0
    try:
        yield
    finally:
        if exchanged:
            exchange(ctypes.byref(mode))


@functools.cache
def _runtime_function(name: str) -> Any:
    return _function(_RUNTIME_LIBRARY, name)


def has_runtime() -> bool:
    """Return whether torch uses CUDA's runtime as a shared library, as PyPI's builds do."""
    return bool(torch.version.cuda) and _runtime_function("cudaEventQuery") is not None


def _succeeds(name: str, *arguments: object) -> bool:
    """Call the runtime. The answer is False for "not ready", and any other error is raised."""
    status = _runtime_function(name)(*arguments)
    if status:
        _runtime_function("cudaGetLastError")()  # torch would take it for its next call's error.
    if status not in (0, _ERROR_NOT_READY):
        raise RuntimeError(f"{name} failed with CUDA error {status}")
    return not status


def is_reached(event: int) -> bool:
    return _succeeds("cudaEventQuery", ctypes.c_void_p(event))


def elapsed_ms(start: int, end: int) -> float:
    elapsed = ctypes.c_float()
    events = ctypes.c_void_p(start), ctypes.c_void_p(end)
    if not _succeeds("cudaEventElapsedTime", ctypes.byref(elapsed), *events):
        raise RuntimeError("the GPU has not reached an event")
    return elapsed.value


def query_new_event(device: int) -> None:
    """Query an event that waits for nothing. A negative device leaves the thread's own."""
    event = ctypes.c_void_p()
    if device >= 0:
        _succeeds("cudaSetDevice", device)
    _succeeds("cudaEventCreateWithFlags", ctypes.byref(event), _EVENT_DISABLE_TIMING)
    try:
        _succeeds("cudaEventQuery", event)
    finally:
        _succeeds("cudaEventDestroy", event)


def started_gpus() -> tuple[str, ...] | None:
    """Return the UUIDs of the GPUs that CUDA fixed when it started, or None if it has not.

    These calls fail before `cuInit`, and neither start CUDA nor create a context.
    """
    names = ("cuDeviceGetCount", "cuDeviceGet", "cuDeviceGetUuid_v2")
    get_count, get_device, get_uuid = functions = [
        _function(_DRIVER_LIBRARY, name) for name in names
    ]
    count = ctypes.c_int()
    if not all(functions) or get_count(ctypes.byref(count)):
        return None
    found = []
    for index in range(count.value):
        device, identity = ctypes.c_int(), ctypes.create_string_buffer(16)
        if get_device(ctypes.byref(device), index) or get_uuid(identity, device):
            return None
        found.append(f"GPU-{uuid.UUID(bytes=identity.raw)}")
    return tuple(found)


@contextlib.contextmanager
def nccl_group() -> Iterator[None]:
    """Run the block between `ncclGroupStart` and `ncclGroupEnd`, where its calls then block."""
    start, end = (_function(_NCCL_LIBRARY, f"ncclGroup{edge}") for edge in ("Start", "End"))
    started = start is not None and start() == 0
    try:
        yield
    finally:
        if started:
            end()


def last_nccl_error() -> str:
    """Return NCCL's last warning in this process, which torch's errors also quote."""
    if (last_error := _function(_NCCL_LIBRARY, "ncclGetLastError")) is None:
        return ""
    last_error.restype = ctypes.c_char_p
    return " ".join((last_error(None) or b"").decode(errors="replace").split())
