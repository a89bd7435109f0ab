"""Stopping spares the work that saves a run: a signal handler, a section, a save, a callback.

The backstop process uses this module too, so it must not import torch.
"""

import re
import threading
import time
from collections.abc import Collection
from types import FrameType
from typing import NamedTuple

from safe_dist._faults import note_handlers
from safe_dist._model.origins import USER, origin
from safe_dist._model.sites import Raw
from safe_dist._rank.evidence.interpreter import current_frames
from safe_dist._rank.stop.callbacks import callbacks, is_in_a_callback
from safe_dist._rank.trace.activity import activity
from safe_dist._stacks import frames

SAVE = "a checkpoint save"
HANDLER = "a signal handler"
CALLBACK = "an on_finding callback"
WRITE = "a line that writes a file"
"""A line such as `pickle.dump(...)` is enough to put off a kill, though not a peer's exit."""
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


def kind_of(stack: list[Raw], handlers: Collection[str] = ()) -> str:
    """Of a process that cannot be asked, only its stack and its handlers' names are known."""
    own = [raw for raw in stack if origin(raw.file) == USER]
    if frames.is_saving(stack):
        return SAVE
    if is_in_a_callback(stack):
        return CALLBACK
    if any(raw.function in handlers for raw in own):
        return HANDLER
    return WRITE if any(_WRITES.search(frames.text(raw)) for raw in own) else ""


def doing() -> dict[int, str]:
    """This says what kind of spared work each thread of this process is in, if any."""
    # A variable for the frames would form a cycle with this one, and keep the script's tensors.
    kinds = {thread: kind_of(list(frames.walk(top))) for thread, top in current_frames().items()}
    main = threading.main_thread().ident or 0
    if kinds.get(main) != SAVE and _in_a_handler(current_frames().get(main)):
        kinds[main] = HANDLER
    return kinds


def is_working() -> bool:
    """Return whether any thread is saving, or running a signal handler or a callback."""
    return any(doing().values())


def work(error_time: float, idle: float, section_timeout: float) -> list[Work]:
    """This lists the spared work that still has time, counted from the error and from progress."""
    now = time.monotonic()
    left = section_timeout - max(now - error_time, idle)
    found = [
        Work(thread, kind, left) for thread, kind in doing().items() if kind in (SAVE, HANDLER)
    ]
    found += [Work(thread, CALLBACK, seconds) for thread, seconds in callbacks.running().items()]
    for section in activity.open_sections(section_timeout):
        used = max(now - max(section.began, error_time), idle)
        # A script that opens one section after another does not put off its end for ever.
        in_all = max(section.limit, section_timeout) - (now - error_time)
        name = f"section {section.name!r}"
        found.append(Work(section.thread, name, min(section.limit - used, in_all)))
    return [one for one in found if one.seconds_left > 0]
