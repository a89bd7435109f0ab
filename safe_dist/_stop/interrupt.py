"""Gets a rank's threads out of their calls, and a DistributedError into its main thread."""

import contextlib
import ctypes
import sys
import threading
import time
from collections.abc import Callable

from safe_dist._compat import c10d
from safe_dist._errors import DistributedError
from safe_dist._trace import frames
from safe_dist._trace.groups import GroupTrace
from safe_dist._trace.threads import main_exception

_TO_RAISE_BY_ITSELF = 0.2


def _send(exception: type[BaseException] | None) -> None:
    main = ctypes.c_ulong(threading.main_thread().ident or 0)
    ctypes.pythonapi.PyThreadState_SetAsyncExc(main, exception and ctypes.py_object(exception))


def _main_is_in_safe_dist() -> bool:
    top = sys._current_frames().get(threading.main_thread().ident or 0)
    return top is None or frames.origin(top.f_code.co_filename) == frames.OURS


class Interrupter:
    def __init__(self) -> None:
        self.delivered = False
        """The main thread has had the error, or has it coming. A second would break its cleanup."""
        self._thread: threading.Thread | None = None

    def raising_here(self) -> None:
        if threading.current_thread() is threading.main_thread():
            self.delivered = True
            _send(None)

    def begin(self, traces: tuple[GroupTrace, ...], leaving: Callable[[], bool]) -> None:
        self._thread = threading.Thread(
            target=self._run, args=(traces, leaving), name="safe_dist-stop", daemon=True
        )
        with contextlib.suppress(RuntimeError):  # The interpreter is exiting.
            self._thread.start()

    def _inject(self, leaving: Callable[[], bool]) -> None:
        if not (self.delivered or leaving() or _main_is_in_safe_dist()):
            self.delivered = True
            _send(DistributedError)

    def _run(self, traces: tuple[GroupTrace, ...], leaving: Callable[[], bool]) -> None:
        # An abort lets the script run on with garbage, so the exception has to be waiting for it.
        if any(trace.on_device for trace in traces):
            self._inject(leaving)
        for trace in sorted(traces, key=lambda trace: trace.on_device):
            backend = trace.backend
            if backend is not None and trace.backend_name == "gloo":
                with contextlib.suppress(Exception):
                    c10d.close_gloo_connections(backend)
            elif backend is not None:
                # One at a time, an abort can wait for a kernel that another communicator holds up.
                with contextlib.suppress(RuntimeError):
                    threading.Thread(target=_abort, args=(backend,), daemon=True).start()
            del backend
        deadline = time.monotonic() + _TO_RAISE_BY_ITSELF
        while time.monotonic() < deadline and not (self.delivered or leaving()):
            time.sleep(0.01)
        if main_exception() is None:
            self._inject(leaving)

    def finish(self) -> None:
        if self._thread and self._thread.is_alive():
            self._thread.join(1)


def _abort(backend: object) -> None:
    with contextlib.suppress(Exception):
        c10d.abort(backend)
