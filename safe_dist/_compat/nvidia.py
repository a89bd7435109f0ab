"""This module calls the CUDA driver and NCCL, where torch has loaded them. It loads neither."""

import contextlib
import ctypes
import os
from collections.abc import Iterator
from typing import Any

from safe_dist._faults import tolerate

_RELAXED = 2


def _function(library: str, name: str) -> Any:
    # The process's own symbols come first, as they do for torch: a library may be preloaded.
    for place in (None, library):
        with tolerate(f"finding {name}", AttributeError, OSError, TypeError):
            return getattr(ctypes.CDLL(place, os.RTLD_NOLOAD), name)
    return None


@contextlib.contextmanager
def apart_from_captures() -> Iterator[None]:
    """By default, one thread's query of an event spoils another thread's capture of a graph."""
    exchange = _function("libcuda.so.1", "cuThreadExchangeStreamCaptureMode")
    mode = ctypes.c_int(_RELAXED)
    exchanged = exchange is not None and exchange(ctypes.byref(mode)) == 0
    try:
        yield
    finally:
        if exchanged:
            exchange(ctypes.byref(mode))


def last_nccl_error() -> str:
    """This is the last warning that NCCL gave in this process, as torch's errors quote it."""
    if (last_error := _function("libnccl.so.2", "ncclGetLastError")) is None:
        return ""
    last_error.restype = ctypes.c_char_p
    return " ".join((last_error(None) or b"").decode(errors="replace").split())
