"""The interrupter gets a rank's threads out of their doomed calls."""

import threading
from collections.abc import Collection

from safe_dist import _log, _process
from safe_dist._errors import DistributedError
from safe_dist._faults import tolerate
from safe_dist._rank.backends.generic import Backend
from safe_dist._rank.evidence.interpreter import raise_in
from safe_dist._rank.trace.groups import GroupTrace


def unblock(backend: Backend) -> None:
    with tolerate(f"unblocking {backend.name}", Exception):
        backend.unblock()


class StoreConnections:
    """These are the connections to the store's port that torch opens from now on."""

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
        self._cut: dict[GroupTrace, threading.Thread] = {}

    def raising_here(self) -> None:
        self.delivered |= threading.current_thread() is threading.main_thread()
        raise_in(threading.get_ident(), None)

    def has_cut(self, trace: GroupTrace) -> bool:
        return trace in self._cut

    def cut(self, traces: Collection[GroupTrace]) -> None:
        fresh = [t for t in traces if t not in self._cut and t.backend.handle is not None]
        for trace in fresh:
            _log.debug(f"cutting the calls of group {trace.name} short")
            # Each has a thread: an abort can wait for a kernel that another communicator holds up.
            thread = self._cut[trace] = threading.Thread(
                target=unblock, args=(trace.backend,), name="safe_dist-cut", daemon=True
            )
            with tolerate("starting a thread", RuntimeError):  # The interpreter is exiting.
                thread.start()
            if thread.ident is None and not trace.on_device:
                unblock(trace.backend)

    def inject(self, threads: Collection[int]) -> None:
        """Each thread meets the error as soon as the native call that it is in returns."""
        main = threading.main_thread().ident
        for thread in threads:
            # The thread that has brought the verdict raises by itself.
            if thread != threading.get_ident() and not (thread == main and self.delivered):
                self.delivered |= thread == main
                raise_in(thread, DistributedError)

    def finish(self) -> None:
        """A thread that returns from torch while the interpreter exits aborts the process."""
        for thread in list(self._cut.values()):
            if thread.is_alive():
                thread.join(1)
