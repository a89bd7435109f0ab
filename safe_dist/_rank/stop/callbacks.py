"""Run the script's `on_finding` callbacks, each on a thread of its own."""

import collections
import inspect
import os
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue
from traceback import format_exception_only
from typing import NamedTuple, TypeVar

from safe_dist import _log, _threads
from safe_dist._model.digest import fingerprint
from safe_dist._model.durations import spell
from safe_dist._model.finding import Finding
from safe_dist._model.places import at
from safe_dist._rank.stop.termination import termination
from safe_dist._report.folders import claim
from safe_dist._stacks import frames

_PATIENCE_S = 10.0
"""The script's error is held back so long for a callback, and a job that goes on waits no more."""
_POLL_INTERVAL_S = 0.02

_Callback = TypeVar("_Callback", bound=Callable[[Finding], object])


class _Delivery(NamedTuple):
    finding: Finding
    time: float
    limit: float
    stops: bool
    run: str


class _Listener:
    """Any thread adds deliveries, and the listener's own takes each off once it is over."""

    def __init__(self, callback: Callable[[Finding], object]) -> None:
        self.callback = callback
        self.ident = 0
        self._started = False
        self._name = getattr(callback, "__qualname__", type(callback).__name__)
        self._pending: collections.deque[_Delivery] = collections.deque()
        self._wakeup: SimpleQueue[None] = SimpleQueue()
        self._mentioned: set[str] = set()

    def start(self) -> None:
        self._started = self._started or _threads.start(self._run) is not None

    def add(self, delivery: _Delivery) -> None:
        self.start()
        if not self._started:
            return self._mention(delivery, "was not called", ": no thread can be started for it")
        self._pending.append(delivery)
        self._wakeup.put(None)

    def _run(self) -> None:
        self.ident = threading.get_ident()
        while True:
            self._wakeup.get()
            with callbacks.lock:
                delivery = self._pending[0]
            self._call_back(delivery)
            _threads.unlist()
            self._pending.popleft()

    def _call_back(self, delivery: _Delivery) -> None:
        try:
            self.callback(delivery.finding)
        except BaseException as error:
            text, site = frames.describe_exception(error, "".join(format_exception_only(error)))
            self._mention(delivery, "raised", f" {' '.join(text.split())}{at(site)}")

    def _mention(self, delivery: _Delivery, what: str, details: str) -> None:
        if what not in self._mentioned:
            self._mentioned.add(what)
            if claim(delivery.run, f"callback-{fingerprint((self._name, what)):x}"):
                _log.say(f"the on_finding callback {self._name} {what}{details}")

    def seconds_left(self) -> float:
        """Return the time left. A callback stuck on an old finding gets little for a new one."""
        if not (pending := self._pending.copy()):
            return 0.0
        first = pending[0]
        last = pending[-1]
        end = max(first.time + first.limit, last.time + min(last.limit, _PATIENCE_S))
        return max(end - time.monotonic(), 0.0)

    def is_prompt(self) -> bool:
        return any(
            time.monotonic() - d.time < min(d.limit, _PATIENCE_S) for d in self._pending.copy()
        )

    def mention_if_slow(self) -> None:
        if (pending := self._pending.copy()) and not self.is_prompt():
            first = pending[0]
            limit = (
                f"for at most section_timeout={spell(first.limit)}" if first.stops else "no more"
            )
            waited = spell(min(first.limit, _PATIENCE_S))
            self._mention(first, "has not returned", f" in {waited}; the job waits for it {limit}")


class _Callbacks:
    """The process has one. Any thread may use it, and changes it under the lock."""

    def __init__(self) -> None:
        self._listeners: tuple[_Listener, ...] = ()
        self.lock = threading.RLock()
        """No callback begins while another thread holds this."""
        self._started = False
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._in_child)

    def _in_child(self) -> None:
        self._listeners = tuple(_Listener(listener.callback) for listener in self._listeners)
        self.lock = threading.RLock()
        self._started = False

    def add(self, callback: Callable[[Finding], object]) -> None:
        with self.lock:
            if all(listener.callback != callback for listener in self._listeners):
                self._listeners += (_Listener(callback),)
            if self._started:
                self.start()

    def start(self) -> None:
        """Start the threads now: a finding can come while Python exits, and can start none."""
        with self.lock:
            self._started = True
            for listener in self._listeners:
                listener.start()
            if self._listeners:
                termination.install()

    def __bool__(self) -> bool:
        return bool(self._listeners)

    def tell(self, finding: Finding, section_timeout: float, run: str, *, stops: bool) -> None:
        limit = section_timeout if stops else min(section_timeout, _PATIENCE_S)
        with self.lock:
            for listener in self._listeners:
                listener.add(_Delivery(finding, time.monotonic(), limit, stops, run))

    def running(self) -> dict[int, float]:
        """Return the seconds left to each running callback, by its thread."""
        return {
            listener.ident: left
            for listener in self._listeners
            if (left := listener.seconds_left())
        }

    def mention_slow_ones(self) -> None:
        for listener in self._listeners:
            listener.mention_if_slow()

    def wait(self, *, briefly: bool = False) -> None:
        """Wait for the running callbacks, unless the caller is one of them."""
        if any(listener.ident == threading.get_ident() for listener in self._listeners):
            return
        while any(one.is_prompt() if briefly else one.seconds_left() for one in self._listeners):
            time.sleep(_POLL_INTERVAL_S)
            self.mention_slow_ones()
        self.mention_slow_ones()


callbacks = _Callbacks()


def on_finding(callback: _Callback) -> _Callback:
    """Have `callback(finding)` called in this process, once for each error and warning.

    It can be used as a decorator, and before `init`. The callback runs on a thread of its own,
    before the script gets the error, and must not make collective calls.
    """
    if not callable(callback) or inspect.iscoroutinefunction(callback):
        raise TypeError(f"safe-dist: on_finding needs a plain function, not {callback!r:.80}")
    callbacks.add(callback)
    return callback
