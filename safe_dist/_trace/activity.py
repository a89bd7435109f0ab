"""Signs of progress, and the sections that stand in for them."""

import threading
import weakref
from typing import Any


class ThreadState(threading.local):
    limit = 0.0
    """The per-call timeout of the wrapper that this thread is in."""
    guard = ""
    """The function that this thread is running on one rank alone."""
    simulating = False
    """NCCL is only estimating how long this thread's calls would take."""
    last_call: Any = None


class Activity:
    def __init__(self) -> None:
        self.ticks = 0
        """Only its changing matters, so a lost update does no harm."""
        self.batches = 0
        self.note = ""
        self.sections: dict[object, tuple[str, float | None]] = {}
        self.loading: weakref.ref[Any] | None = None
        """The DataLoader iterator that a thread is waiting for."""
        self.stack_file = -1

    def section(self, default: float) -> tuple[str, float]:
        """The open section with the longest allowance; the innermost among equals."""
        limits = [(name, limit or default) for name, limit in list(self.sections.values())]
        return max(reversed(limits), key=lambda section: section[1], default=("", 0.0))


# One for the process, since sections and progress can begin before `init`.
activity = Activity()
this_thread = ThreadState()
