"""A rank shows signs of progress, or opens a section that stands in for them."""

import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple


class ThreadState(threading.local):
    """While any but the last two of these is set, the compiled tap leaves the calls to Python."""

    limit = 0.0
    """This is the per-call timeout of the wrapper that the thread is in."""
    guard = ""
    """This names the function that the thread is running on one rank alone."""
    simulating = False
    """NCCL is only estimating how long this thread's calls would take."""
    communicates = False
    last_call: Any = None


class Section(NamedTuple):
    name: str = ""
    limit: float = 0.0
    """Zero stands for `section_timeout`."""
    thread: int = 0
    began: float = 0.0


class Activity:
    """Every thread writes here without a lock: each change is one assignment."""

    # The compiled tap reads these in place.
    __slots__ = ("__dict__", "ticks")

    def __init__(self) -> None:
        self.ticks = 0
        """Only its changing matters, so a lost update does no harm."""
        self.batches = 0
        self.note = ""
        self.sections: dict[object, Section] = {}
        self.sections_opened = 0
        self.loading: weakref.ref[Any] | None = None
        """A thread is waiting for this DataLoader iterator."""
        self.stack_file = -1
        self.section_opened: Callable[[float], None] = lambda limit: None

    def note_work(self) -> None:
        """A background thread's progress bar or loader says nothing about a stuck rank."""
        if this_thread.communicates or threading.get_ident() == threading.main_thread().ident:
            self.ticks += 1

    def open_sections(self, default: float) -> list[Section]:
        return [s._replace(limit=s.limit or default) for s in self.sections.copy().values()]

    def section(self, default: float) -> Section:
        """This returns the open section with the longest limit, the innermost among equals."""
        return max(reversed(self.open_sections(default)), key=lambda s: s.limit, default=Section())


# The process has one, since sections and progress can begin before `init`.
activity = Activity()
this_thread = ThreadState()
