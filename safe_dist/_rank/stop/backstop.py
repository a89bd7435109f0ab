"""Kernel timers keep the limits that must hold while no Python thread of this process can run.

A live thread keeps pushing such a timer back. If it stops, the timer starts the backstop process.
"""

import os
import shlex
import sys
import threading
from pathlib import Path

from safe_dist._rank.stop.libc import KernelTimer
from safe_dist._rank.trace.activity import activity, this_thread
from safe_dist._rank.trace.groups import GroupTrace
from safe_dist._rank.trace.recorder import Recorder

MARGIN = 3.0
_HOME = str(Path(__file__).resolve().parents[3])
_PROGRAM = (
    "import sys; sys.path.append(sys.argv[1]); from safe_dist._rank.stop import backstop_process; "
    "getattr(backstop_process, sys.argv[2])(*sys.argv[3:])"
)


def timer(function: str, *arguments: object) -> KernelTimer:
    """The timer calls that function of `backstop_process`, in a child of this process."""
    # -I keeps the working folder and PYTHONPATH, which strangers may write, off the path.
    words = [sys.executable, "-I", "-S", "-c", _PROGRAM, _HOME, function, *map(str, arguments)]
    return KernelTimer(os.fsencode(f"exec {shlex.join(words)}"))


class Backstop:
    """This timer limits unfinished calls. Their threads and the watchdog set it, under the lock."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._timer: KernelTimer | None = None
        self._lock = threading.RLock()

    def configure(self, report_dir: str) -> None:
        """There is a timer only while the watchdog keeps the backends' timeouts."""
        recorder = self._recorder
        with self._lock:
            if self._timer:
                self._timer.delete()
            self._timer = None
            recorder.armed = False
            if recorder.traces.extend and (journal := recorder.journal.path):
                self._timer = timer("diagnose", journal, report_dir, recorder.settings.on_error)

    def arm(self, trace: GroupTrace) -> None:
        recorder = self._recorder
        with self._lock:
            recorder.armed = True
            if self._timer:
                section = activity.section(recorder.settings.section_timeout.total_seconds())
                limit = max(recorder.traces.timeout(trace), section.limit, this_thread.limit)
                # A rank that keeps the GIL until a working peer comes is looked at again and again.
                self._timer.set(limit + MARGIN, then_every=int(limit + MARGIN) * trace.on_device)

    def push(self) -> None:
        recorder = self._recorder
        with self._lock:
            was_armed = recorder.armed
            recorder.armed = False  # A call that is not in the list below then sets the timer.
            if traces := {c.description.trace for c in recorder.unfinished() if not c.excused}:
                self.arm(max(traces, key=recorder.traces.timeout))
            elif was_armed and self._timer:
                self._timer.set(0)
