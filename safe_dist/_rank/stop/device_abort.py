"""Judge whether the calls on a device may be aborted, and which threads must get the error first.

An abort lets the device run on, with garbage where the calls' results should be. Stock torch ends
the process instead, so an abort must not let a script save what it could not have saved there.
"""

import threading
import time
from collections.abc import Collection

from safe_dist import _threads
from safe_dist._rank.evidence.interpreter import current_frames
from safe_dist._rank.trace.pending import Call
from safe_dist._rank.trace.recorder import Recorder
from safe_dist._stacks import frames

_STILL_FOR_S = 0.02


def positions(threads: Collection[int] | None = None) -> dict[int, tuple[int, int]]:
    """Return the frame and the instruction at which each of these threads stands."""
    return {
        ident: (id(top), top.f_lasti)
        for ident, top in current_frames().items()
        if threads is None or ident in threads
    }


def _holds_something_up(call: Call) -> bool:
    """Return whether anything waits for the call. torch's own code, as in DDP, does so unseen."""
    return bool(call.join or call.entering or call.waiter or call.description.site.via)


def danger(recorder: Recorder, calls: list[Call]) -> str:
    """Return why these calls cannot be aborted safely, or nothing if they can."""
    holding = [call for call in calls if _holds_something_up(call)]
    if any(call.connects and not call.description.trace.connected for call in holding):
        return "a call that is still connecting its group cannot be aborted"
    if any(call.connects and not call.description.trace.backend.handle for call in holding):
        return "the creation of a group cannot be aborted"
    if recorder.weights_held:
        return ""
    if all(call.description.trace.backend.raises_on_failure() for call in holding):
        return ""
    stack = frames.walk(current_frames().get(threading.main_thread().ident or 0))
    stepping = any("/torch/optim/" in raw.file for raw in stack)
    if any(stepping or call.steps < recorder.training.steps for call in holding):
        return "an abort would let an optimizer step write garbage into the weights"
    return ""


def scripts_threads() -> set[int]:
    """Return Python's own threads. autograd's pass their results on to the caller of `backward`."""
    started = (t for t in threading.enumerate() if not isinstance(t, threading._DummyThread))
    return {thread.ident or 0 for thread in started} - _threads.idents


def still_threads() -> set[int]:
    """Return the script's threads that stand still, as one that waits for the device does."""
    tops = {ident: top.f_code.co_filename for ident, top in current_frames().items()}
    # One that waits for a lock or an event, as tqdm's does, is not waiting for the device.
    before = positions({t for t in scripts_threads() if tops.get(t) != threading.__file__})
    time.sleep(_STILL_FOR_S)
    return {ident for ident, place in positions(before).items() if place == before[ident]}
