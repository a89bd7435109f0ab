"""This module decides whether calls on a device may be aborted.

An abort lets the device run on, with garbage where the calls' results should be. Stock torch ends
the process instead, so an abort must not let a script save what it could not have saved there.
"""

import re
import threading
import time
from collections.abc import Hashable

from safe_dist._rank.evidence.interpreter import current_frames
from safe_dist._rank.evidence.threads import Threads
from safe_dist._rank.stop.spared import CALLBACK, SAVE, Work
from safe_dist._rank.trace.pending import Call
from safe_dist._rank.trace.recorder import Recorder
from safe_dist._stacks import frames

_READS_A_TENSOR = re.compile(r"\.(item|cpu|tolist|numpy|synchronize)\(|\bfloat\(")


def _holds_something_up(call: Call) -> bool:
    """torch's own code, such as DDP's reducer, waits for its calls unseen."""
    return bool(call.join or call.entering or call.waiter or call.description.site.via)


def _may_wait_for_the_device(work: Work) -> bool:
    """A callback that stands still may as well be waiting for a server, so its line decides."""
    if work.name != CALLBACK:
        return work.name == SAVE
    top = next(frames.walk(current_frames().get(work.thread)), None)
    return top is not None and bool(
        "/torch/" in top.file or _READS_A_TENSOR.search(frames.text(top))
    )


def _places(threads: list[int]) -> Hashable:
    tops = current_frames()
    return tuple((id(top), top.f_lasti) for thread in threads if (top := tops.get(thread)))


class DeviceAbort:
    """The stopper asks under its lock, at each beat, until it has aborted or been refused."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.refusal = ""
        """This says why the process has to end with its calls left as they are."""
        self.blocked = False
        """The spared work is likely waiting for the doomed calls, so it gets no extra time."""
        self.put_off = False
        """A callback or a save is running, and would wait for the doomed calls to read a tensor."""
        self._places: Hashable = ()
        self._moved = 0.0

    def _calls(self) -> list[Call]:
        return [call for call in self._recorder.unfinished() if call.description.trace.on_device]

    def allowed(self, work: list[Work]) -> bool:
        holding = [call for call in self._calls() if _holds_something_up(call)]
        self.put_off = bool(holding) and any(one.name in (CALLBACK, SAVE) for one in work)
        if self.refusal or (work and not holding):
            return False
        settings = self._recorder.settings
        if savers := [one.thread for one in work if _may_wait_for_the_device(one)]:
            places = _places(savers)
            self.blocked = places == self._places
            self._places = places
            self._moved = self._moved if self.blocked else time.monotonic()
            # Under `raise`, only an exception can end a save that waits for the device.
            stuck = time.monotonic() - self._moved > max(settings.grace.total_seconds(), 1)
            return stuck and settings.on_error == "raise"
        self.blocked = False
        if self.put_off:
            return False
        if settings.on_error == "stop":
            self.refusal = self._danger(holding)
        return not self.refusal

    def _danger(self, holding: list[Call]) -> str:
        main = threading.main_thread().ident or 0
        if any(call.connects and not call.description.trace.connected for call in holding):
            return "a call that is still connecting its group cannot be aborted"
        if any(call.connects and not call.description.trace.backend.handle for call in holding):
            return "the creation of a group cannot be aborted"
        stack = frames.walk(current_frames().get(main))
        stepping = any("/torch/optim/" in raw.file for raw in stack)
        if any(stepping or call.steps < self._recorder.training.steps for call in holding):
            return "an abort would let an optimizer step write garbage into the weights"
        if holding and (others := Threads().free({main})):
            return f"an abort could hand garbage to thread {others[0]!r}"
        return ""

    def threads(self, work: list[Work]) -> set[int]:
        """These threads may be about to use a result, so the error has to be waiting for them."""
        involved = {call.thread for call in self._calls()} | {one.thread for one in work}
        # autograd's threads pass their results on to the thread that called `backward`.
        pythons = (t for t in threading.enumerate() if not isinstance(t, threading._DummyThread))
        return {
            t.ident or 0 for t in pythons if t.ident in involved or t is threading.main_thread()
        }
