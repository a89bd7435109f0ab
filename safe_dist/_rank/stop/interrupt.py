"""Get a rank's threads out of their doomed calls."""

import functools
import threading
import time
from collections.abc import Collection

from safe_dist import _log, _process, _threads
from safe_dist._errors import DistributedError
from safe_dist._faults import tolerate
from safe_dist._rank.backends.generic import Backend
from safe_dist._rank.evidence.interpreter import raise_in
from safe_dist._rank.trace.groups import GroupTrace

_RELEASE_TIME_S = 0.2
"""A thread that was waiting for the device has woken this long after the abort."""


def unblock(backend: Backend) -> None:
    with tolerate(f"unblocking {backend.name}", Exception):
        backend.unblock()


class StoreConnections:
    """The connections to the store's port that torch opens from now on."""

    def __init__(self, port: int) -> None:
        self._port = port
        self._earlier = _process.connections_to(port) if port else set()

    def cut(self) -> None:
        if self._port:
            _process.cut_connections(self._port, self._earlier)


class Interrupter:
    """The stopper calls `cut` under its lock. Any thread may say that it raises the error."""

    def __init__(self) -> None:
        self.delivered = False
        """The main thread has had the error, or has it coming. A second would break its cleanup."""
        self.raised_at: float | None = None
        """When any of the script's threads was first given the error."""
        self._cut: dict[GroupTrace, threading.Event | None] = {}
        self._cut_at = 0.0

    def raising_here(self) -> None:
        self.delivered |= threading.get_ident() == threading.main_thread().ident
        self.raised_at = self.raised_at or time.monotonic()
        raise_in(threading.get_ident(), None)

    def has_cut(self, trace: GroupTrace) -> bool:
        return trace in self._cut

    @property
    def has_aborted(self) -> bool:
        return any(trace.on_device for trace in self._cut.copy())

    def aborting_for(self) -> float:
        """Return for how long the abort of a device's calls has been running, or 0."""
        aborts = (done for trace, done in self._cut.copy().items() if trace.on_device and done)
        return 0.0 if all(done.is_set() for done in aborts) else time.monotonic() - self._cut_at

    def cut(self, traces: Collection[GroupTrace]) -> None:
        for trace in [t for t in traces if t not in self._cut and t.backend.handle is not None]:
            _log.debug(f"cutting the calls of group {trace.name} short")
            self._cut_at = time.monotonic()
            # Each has a thread: an abort can wait for a kernel that another communicator holds up.
            self._cut[trace] = _threads.start(functools.partial(unblock, trace.backend))
            if self._cut[trace] is None and not trace.on_device:
                unblock(trace.backend)

    def inject(self, threads: Collection[int]) -> None:
        """Have each thread meet the error as soon as the native call that it is in returns."""
        main = threading.main_thread().ident
        for thread in threads:
            # The thread that has brought the verdict raises by itself.
            if thread != threading.get_ident() and not (thread == main and self.delivered):
                self.delivered |= thread == main
                self.raised_at = self.raised_at or time.monotonic()
                raise_in(thread, DistributedError)

    def withdraw_after_the_abort(self, threads: Collection[int]) -> None:
        """Take the error back from those of the threads that the abort does not wake."""

        def withdraw() -> None:
            for done in filter(None, list(self._cut.values())):
                done.wait()
            time.sleep(_RELEASE_TIME_S)
            for thread in threads:
                raise_in(thread, None)

        if threads:
            _threads.start(withdraw)

    def finish(self) -> None:
        """Wait for the cuts. A thread that returns from torch while Python exits aborts it."""
        for done in filter(None, list(self._cut.values())):
            done.wait(1)
