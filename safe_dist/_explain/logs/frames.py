"""Summarize a traceback's frames as a `Place`."""

import re

from .evidence import Place
from .phrases import printable

DDP_CONSTRUCTOR = "in DDP's constructor"
INIT = "in init_process_group"
MONITORED_BARRIER = "in monitored_barrier"

_LIBRARY = re.compile(r"(?:site|dist)-packages/|/lib/python\d|/Lib/|/torch/|^<")
_BUFFER_SYNCS = ("_sync_buffers", "_sync_module_buffers", "_sync_params")


def add_frame(place: Place, path: str, line: str, function: str) -> None:
    """Update `place` with the next frame of a stack. Frames must come outermost first."""
    path = path.replace("\\", "/")
    if not _LIBRARY.search(path):
        place.frame = printable(f"{path.rpartition('/')[2][-60:]}:{line} in {function}")
        place.activity = ""
    # The outermost of torch's frames is the call that the user knows.
    elif not place.activity:
        place.activity = _activity(path, function)


def _activity(path: str, function: str) -> str:
    """Return a phrase such as `in backward` for one of torch's frames, or ""."""
    if path.endswith("nn/parallel/distributed.py"):
        if function == "__init__":
            return DDP_CONSTRUCTOR
        if function in _BUFFER_SYNCS:
            return "in DDP's buffer sync"
    if function == "_verify_param_shape_across_processes":
        return DDP_CONSTRUCTOR
    if function == "backward" and "/torch/" in path:
        return "in backward"
    if path.endswith("distributed_c10d.py") and not function.startswith(("_", "<")):
        return f"in {function}"
    if path.endswith("utils/data/dataloader.py"):
        return "in the DataLoader"
    return ""
