"""This module notes the exceptions that the script catches, wherever they can be seen for free."""

import contextlib
import logging
import sys
import time
from collections.abc import Callable, Hashable
from types import CodeType
from typing import Any

from torch.compiler import is_compiling

from safe_dist._compat import targets
from safe_dist._compat.dynamo import transparent, uncompiled
from safe_dist._errors import DistributedError
from safe_dist._faults import tolerate
from safe_dist._model.origins import USER, origin
from safe_dist._model.sites import is_the_scripts
from safe_dist._model.snapshot import Caught
from safe_dist._trace import frames, plain
from safe_dist._trace.patching import Function, Undo, replace
from safe_dist._trace.pending import is_link_failure

_KEPT = 6
_PLACES = 256
_FRESH = 1.0
_TOOL = 4
"""`sys.monitoring` reserves this number for nobody."""

Note = Callable[[BaseException], None]


class CaughtLog:
    """The script's threads write this, and the watchdog reads a copy. No exception is kept."""

    def __init__(self) -> None:
        self._by_place: dict[Hashable, Caught] = {}
        self._described: dict[object, tuple[Hashable, float]] = {}

    def note(self, error: BaseException, forwards: int, batches: int) -> bool:
        """This returns whether there is news. A loop that catches thousands pays a lookup each."""
        where = error.__traceback__
        if where is None or not isinstance(error, Exception) or isinstance(error, StopIteration):
            return False
        now = time.time()
        sighting = type(error), where.tb_frame.f_code, where.tb_lasti
        place, described = self._described.get(sighting, (None, 0.0))
        found = None
        if now - described > _FRESH:
            if len(self._described) >= _PLACES:
                self._described.clear()
            self._described[sighting] = None, now
            if isinstance(error, DistributedError) or is_link_failure(error):
                return False
            found = frames.describe_exception(error, plain.message(error))
            place = type(error).__name__, tuple((f.function, f.line) for f in found.site.frames)
            self._described[sighting] = place, now
        earlier = self._by_place.pop(place, None)
        if (handled := found or (earlier and earlier.error)) is None:
            return False
        # One exception is seen as it passes, as it is caught and as it is printed.
        times = earlier.times if earlier else 0
        times += not earlier or (earlier.forwards, earlier.batches) != (forwards, batches)
        self._by_place[place] = Caught(handled, times, forwards, batches, now)
        for old in list(self._by_place)[:-_KEPT]:
            self._by_place.pop(old, None)
        return found is not None

    def state(self) -> tuple[Caught, ...]:
        return tuple(self._by_place.copy().values())


def _passing(note: Note, original: Function) -> Function:
    @transparent
    def run(*args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return original(*args, **kwargs)
        try:
            return original(*args, **kwargs)
        except Exception as error:
            note(error)
            raise

    return run


def _from_a_handler(note: Note, original: Function) -> Function:
    handled = sys.exc_info  # A stream is written to after Python has begun to clear the modules.

    @uncompiled
    def call(*args: Any, **kwargs: Any) -> Any:
        _, error, where = handled()
        if error is not None and where and origin(where.tb_frame.f_code.co_filename) == USER:
            note(error)
        return original(*args, **kwargs)

    return call


def _monitor(monitoring: Any, note: Note) -> Undo:
    def handled(code: CodeType, offset: int, error: BaseException) -> None:
        # Libraries handle exceptions of their own all the time.
        if is_the_scripts(code.co_filename):
            note(error)

    def undo() -> None:
        monitoring.set_events(_TOOL, 0)
        monitoring.register_callback(_TOOL, monitoring.events.EXCEPTION_HANDLED, None)
        monitoring.free_tool_id(_TOOL)

    monitoring.use_tool_id(_TOOL, "safe_dist")
    monitoring.register_callback(_TOOL, monitoring.events.EXCEPTION_HANDLED, uncompiled(handled))
    monitoring.set_events(_TOOL, monitoring.events.EXCEPTION_HANDLED)
    return undo


def install(note: Note) -> Undo:
    """The patches for a backward pass and a DataLoader call `note` too."""
    with contextlib.ExitStack() as undo:
        undo.callback(replace(targets.DDP_FORWARD, lambda original: _passing(note, original)))
        monitoring = getattr(sys, "monitoring", None)
        if monitoring and monitoring.get_tool(_TOOL) is None:
            undo.callback(_monitor(monitoring, note))
        # `print` itself is left alone, since compilers know it by its identity.
        streams = ((sys.stdout, "write"), (sys.stderr, "write"))
        for target in (*streams, (logging.Logger, "handle"), targets.EMPTY_CACHE):
            with tolerate(f"patching {target[1]}", AttributeError, TypeError):
                undo.callback(replace(target, lambda f: _from_a_handler(note, f)))
        return undo.pop_all().close
