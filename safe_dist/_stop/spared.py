"""Stopping spares the work that saves a run: a signal handler, a section, or a checkpoint save.

The backstop process uses this module too, so it must not import torch.
"""

import re
import threading
import time
from collections.abc import Collection, Iterable
from types import FrameType
from typing import NamedTuple

from safe_dist._faults import note_handlers
from safe_dist._native.interpreter import current_frames
from safe_dist._trace import frames
from safe_dist._trace.activity import activity
from safe_dist._trace.frames import Raw

SAVE = "a checkpoint save"
HANDLER = "a signal handler"
_WRITES = re.compile(r"\.(dump|save\w*)\(")


class Work(NamedTuple):
    thread: int
    name: str
    seconds_left: float


def _in_a_handler(frame: FrameType | None) -> bool:
    handlers = note_handlers()
    while frame is not None and frame.f_code not in handlers:
        frame = frame.f_back
    return frame is not None


def likely_saving() -> bool:
    """A line such as `pickle.dump(...)` is enough to put off a kill, though not a peer's exit."""
    stacks = (frames.walk(frame) for frame in current_frames().values())
    return any(_WRITES.search(frames.text(raw)) for stack in stacks for raw in _users(stack))


def _users(stack: Iterable[Raw]) -> Iterable[Raw]:
    return (raw for raw in stack if frames.origin(raw.file) == frames.USER)


def in_spared_code(stack: list[Raw], handlers: Collection[str]) -> bool:
    """Of a process that cannot be asked, only its stack and its handlers' names are known."""
    own = (raw.function in handlers or _WRITES.search(frames.text(raw)) for raw in _users(stack))
    return frames.is_saving(stack) or any(own)


def work(error_time: float, idle: float, section_timeout: float) -> list[Work]:
    """This lists the spared work that still has time, counted from the error and from progress."""
    now = time.monotonic()
    left = section_timeout - max(now - error_time, idle)
    found = []
    for thread, frame in current_frames().items():
        if frames.is_saving(frames.walk(frame)):
            found.append(Work(thread, SAVE, left))
        elif thread == threading.main_thread().ident and _in_a_handler(frame):
            found.append(Work(thread, HANDLER, left))
    for section in activity.open_sections(section_timeout):
        used = max(now - max(section.began, error_time), idle)
        # A script that opens one section after another does not put off its end for ever.
        in_all = max(section.limit, section_timeout) - (now - error_time)
        name = f"section {section.name!r}"
        found.append(Work(section.thread, name, min(section.limit - used, in_all)))
    return [one for one in found if one.seconds_left > 0]
