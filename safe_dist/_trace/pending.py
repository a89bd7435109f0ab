"""Calls that were issued and are not known to have finished."""

import re
import threading
import traceback
import weakref
from types import FrameType
from typing import Any

from safe_dist._model.calls import Operation, Record, Site
from safe_dist._model.digest import balance, fingerprint
from safe_dist._trace import frames
from safe_dist._trace.groups import GroupTrace, Head

_BROKEN_LINK = re.compile(
    r"connection|socket|timed out|wait timeout|gloo.transport|broken pipe|nccl error|ncclUniqueId"
    r"|communicator was aborted|duplicate gpu|pair closure",
    re.IGNORECASE,
)


def is_link_failure(error: BaseException) -> bool:
    """Other errors, such as an unsupported dtype, are the caller's business."""
    return isinstance(error, RuntimeError | ConnectionError) and bool(
        _BROKEN_LINK.search(str(error))
    )


def is_interruption(error: BaseException) -> bool:
    """Whether a signal handler raised it, as one can between any two lines of safe_dist's."""
    stack = (frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__))
    own = (frames.OURS, frames.TORCH, frames.PYTHON)
    return not isinstance(error, Exception) or any(
        frames.origin(code.co_filename) not in own or code.co_name.endswith("handler")
        for code in stack
    )


class Description:
    """What repeated calls have in common, worked out once."""

    __slots__ = (
        "balance",
        "functional",
        "hash",
        "is_message",
        "needs_all",
        "offset",
        "opaque",
        "operation",
        "posted",
        "site",
        "site_hash",
        "trace",
        "volume",
    )

    def __init__(self, trace: GroupTrace, operation: Operation, site: Site, offset: int) -> None:
        self.trace, self.operation, self.site, self.offset = trace, operation, site, offset
        self.is_message = operation.is_message
        self.needs_all = not self.is_message and operation.root < 0
        self.functional = False
        # gloo finishes a reduce-scatter inside its `wait`, and says "not completed" even then.
        self.opaque = not (trace.on_device or self.is_message) and (
            trace.backend_name != "gloo" or operation.name.startswith("reduce_scatter")
        )
        self.posted: bytes | None = None
        self.hash = fingerprint(operation.terms())
        self.balance = balance(trace.index, operation.sends, operation.receives)
        self.volume = max(operation.numel, sum(operation.parts), sum(operation.sends))
        mixes_values = operation.dtype and operation.root < 0 and not site.via
        lines = [(frame.function, frame.line) for frame in site.frames]
        self.site_hash = fingerprint(lines) if mixes_values else 0


class Call:
    work: Any = None
    """Held only until the call is seen to finish, since it keeps the tensors alive."""
    weak_work: weakref.ref[Any] | None = None
    work_id = output_id = 0
    future: Any = None
    entering = True
    """Still inside the backend's function, which may yet refuse the call."""
    waiter = 0
    """The thread that is waiting for it in Python."""
    failed = False
    excused = False
    optional = False
    """Its caller has given up waiting for it."""
    limit = 0.0
    sequence: int | None = None
    """For a call that is queued on a device: the backend's own number for it."""
    since: float | None = None
    """On the watchdog's clock, like `failed_since`."""
    failed_since: float | None = None
    cpu_time: float | None = None

    def __init__(
        self, description: Description, before: Head, started: float, frame: FrameType | None
    ) -> None:
        self.description, self.before, self.started = description, before, started
        self.serial = self.position = self.steps = self.forwards = 0
        self.thread = threading.get_ident()
        # Not the frame itself, whose variables hold tensors.
        self.frame = (id(frame), frame.f_lasti) if frame else (0, 0)

    def record(self) -> Record:
        what = self.description
        return Record(
            what.trace.name,
            self.position,
            what.operation,
            what.site,
            self.started,
            0.0,
            self.before[1],
            self.steps,
            self.forwards,
        )
