"""Notices how this process leaves: by an exception, `sys.exit`, or the end of the script."""

import atexit
import multiprocessing
import multiprocessing.util
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

from safe_dist._model.snapshot import CRASHED, EXITED
from safe_dist._runtime.session import Session
from safe_dist._stop.process_exit import process_exit
from safe_dist._trace import frames
from safe_dist._trace.activity import activity
from safe_dist._trace.patching import Function
from safe_dist._trace.recorder import Current
from safe_dist._trace.snapshots import Leaving


def _crash(error: BaseException) -> Leaving:
    text, site = frames.describe_exception(error)
    return Leaving(CRASHED, site, text, time.time())


def _failed(status: object) -> bool:
    return status not in (None, 0)


def leaving_here(state: str) -> Leaving:
    """From inside a `finally` or `except` block, the exception in flight is the cause."""
    error = sys.exc_info()[1]
    if isinstance(error, SystemExit):
        if _failed(error.code) and error.__context__:
            return _crash(error.__context__)
        site = frames.describe_site(frames.walk_traceback(error.__traceback__))
        return Leaving(EXITED, site, f"status {error.code or 0}", time.time())
    if error is not None and not isinstance(error, GeneratorExit):
        return _crash(error)
    return Leaving(state, frames.describe_site(frames.walk(sys._getframe())), "", time.time())


class _AfterExitHandlers:
    """A handler that the script registered before `init` runs after ours, and may make calls.

    Python frees the handlers once all have run, which is the only way to come last.
    """

    def __init__(self, prepare: Callable[[], Callable[[], None]]) -> None:
        self._prepare = prepare
        self._finish: Callable[[], None] = lambda: None

    def __call__(self) -> None:
        self._finish = self._prepare()

    def __del__(self) -> None:
        self._finish()


class _Exits:
    def __init__(self) -> None:
        self._pid = 0
        self._requested: tuple[Leaving, int, bool] | None = None
        self._inherited: Session | None = None
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._in_child)

    def listen(self) -> None:
        self._requested = None
        if self._pid == os.getpid():
            return
        self._pid = os.getpid()
        atexit.register(_AfterExitHandlers(self._at_exit))
        # Before Python waits for other threads, one of which may never end.
        getattr(threading, "_register_atexit", atexit.register)(self._main_thread_ended)
        if multiprocessing.parent_process():
            multiprocessing.util.Finalize(None, self._process_target_ended, exitpriority=100)

    def wrap_exit(self, original: Function) -> Function:
        def exit(status: Any = None, /) -> NoReturn:
            if threading.current_thread() is threading.main_thread():
                handled = sys.exc_info()[1]
                if _failed(status) and handled and not isinstance(handled, SystemExit):
                    how = _crash(handled)
                else:
                    site = frames.describe_site(frames.walk(sys._getframe()))
                    note = f"status {status or 0}" + (
                        f", after {handled!r:.200}" if handled else ""
                    )
                    how = Leaving(EXITED, site, note, time.time())
                self._requested = how, activity.ticks, _failed(status)
            original(status)
            raise SystemExit(status)

        return exit

    def _how(self) -> tuple[Leaving, bool]:
        """And whether the status will be non-zero."""
        if (error := getattr(sys, "last_value", None)) is not None:
            return _crash(error), not (sys.flags.inspect or "pytest" in sys.modules)
        # Any progress since means that the SystemExit was caught.
        if self._requested and self._requested[1] == activity.ticks:
            return self._requested[0], self._requested[2]
        return Leaving(EXITED, when=time.time()), False

    def _leave(self, how: Leaving) -> None:
        if (session := Session.current) and os.getpid() == self._pid:
            session.leave(how)

    def _main_thread_ended(self) -> None:
        if (how := self._how()[0]).state == CRASHED:
            self._leave(how)

    def _process_target_ended(self) -> None:
        """A forked child of multiprocessing runs no `atexit` function."""
        how, fails = self._how()
        if (error := sys.exc_info()[1]) is not None and how.site is None:
            how = leaving_here(EXITED)
            fails = not isinstance(error, SystemExit) or _failed(error.code)
        spawned = any(name == "spawn_main" for *_, name in frames.walk(sys._getframe()))
        if spawned and how.state != CRASHED:
            self._requested = how, activity.ticks, fails  # It does run them.
            return
        others = (t for t in threading.enumerate() if t is not threading.current_thread())
        if how.state == CRASHED or all(thread.daemon for thread in others):
            self._leave(how)
        if process_exit.begun and not fails and os.getpid() == self._pid:
            process_exit.fail_the_exit(after_python=False)

    def _at_exit(self) -> Callable[[], None]:
        how, fails = self._how()

        def finish() -> None:
            self._leave(how._replace(when=time.time()))
            if process_exit.begun and not fails and os.getpid() == self._pid:
                process_exit.fail_the_exit(after_python=True)

        return finish

    def _in_child(self) -> None:
        # Kept, and never used: freeing it would close what the parent still needs.
        self._inherited = Session.current or self._inherited
        Session.current = Current.recorder = None
        process_exit.forget()


exits = _Exits()
