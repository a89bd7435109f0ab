"""This module notes the exceptions that the script catches, wherever they can be seen for free."""

import atexit
import contextlib
import functools
import logging
import sys
import time
from collections.abc import Hashable
from types import CodeType
from typing import Any, ClassVar, Protocol

from torch.compiler import is_compiling

from safe_dist._errors import DistributedError
from safe_dist._model.origins import USER, origin
from safe_dist._model.sites import is_the_scripts
from safe_dist._model.snapshot import Caught
from safe_dist._rank.evidence import plain
from safe_dist._rank.patches.patching import Function, Undo, replace
from safe_dist._rank.torch_api import targets
from safe_dist._rank.torch_api.dynamo import transparent, uncompiled
from safe_dist._rank.trace.pending import is_link_failure
from safe_dist._stacks import frames

_KEPT = 6
_PLACES = 256
_FRESH = 1.0
_PLAIN_RECORD = logging.LogRecord
_TOOL = 4
"""`sys.monitoring` reserves this number for nobody."""


class Note(Protocol):
    def __call__(self, error: BaseException, *, logged: bool = False) -> None: ...


def _with_path(error: BaseException) -> str:
    """Return the type and path of a file error. The log's own filters may hide any other text."""
    path = plain.attribute(error, "filename") if isinstance(error, OSError) else None
    is_local = type(path) is str and "://" not in path
    return f"{type(error).__name__} for {path}" if is_local else ""


class CaughtLog:
    """The script's threads write this, and the watchdog reads a copy. No exception is kept."""

    def __init__(self) -> None:
        self._by_place: dict[Hashable, Caught] = {}
        self._described: dict[object, tuple[Hashable, float]] = {}

    def note(self, error: BaseException, forwards: int, batches: int, *, logged: bool) -> bool:
        """Note an exception, and return whether it is news.

        A loop that catches thousands pays a lookup for each.
        """
        where = error.__traceback__
        if where is None or not isinstance(error, Exception) or isinstance(error, StopIteration):
            return False
        now = time.time()
        sighting = id(type(error)), where.tb_frame.f_code, where.tb_lasti, logged
        place, described = self._described.get(sighting, (None, 0.0))
        found = None
        if now - described > _FRESH:
            if len(self._described) >= _PLACES:
                self._described.clear()
            self._described[sighting] = None, now
            if isinstance(error, DistributedError) or is_link_failure(error):
                return False
            found = frames.describe_exception(error, _with_path(error) if logged else "")
            place = type(error).__name__, tuple((f.function, f.line) for f in found.site.frames)
            self._described[sighting] = place, now
        earlier = self._by_place.pop(place, None)
        if (handled := found or (earlier and earlier.error)) is None:
            return False
        # One exception is seen as it passes, as it is caught and as it is logged.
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


class _RecordFactory(logging.LogRecord):
    """Make plain log records, and note the exception that is being handled.

    It is a class, as the factory that it replaces is, since scripts derive theirs from that.
    """

    note: ClassVar[Note]

    @uncompiled
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is not _RecordFactory:
            return super().__new__(cls)
        record = _PLAIN_RECORD(*args, **kwargs)
        _, error, where = sys.exc_info()
        if error is not None and where and origin(where.tb_frame.f_code.co_filename) == USER:
            attached = record.exc_info if type(record.exc_info) is tuple else ()
            logged = any(part is error for part in (record.msg, *attached))
            _RecordFactory.note(error, logged=logged)
        return record

    @classmethod
    def install(cls, note: Note) -> Undo:
        def undo() -> None:
            if logging.getLogRecordFactory() is cls:
                logging.setLogRecordFactory(_PLAIN_RECORD)

        cls.note = note
        logging.setLogRecordFactory(cls)
        return undo


def _monitor(monitoring: Any, note: Note) -> Undo:
    """Note each exception that reaches a frame of the script's.

    `EXCEPTION_HANDLED` would be more exact, but Python repeats it for ever if the callback fails,
    as it does at the recursion limit.
    """

    def raised(code: CodeType, offset: int, error: BaseException) -> None:
        # Libraries handle exceptions of their own all the time.
        if type(error) is not RecursionError and is_the_scripts(code.co_filename):
            note(error)

    def undo() -> None:
        monitoring.set_events(_TOOL, 0)
        monitoring.register_callback(_TOOL, monitoring.events.RAISE, None)
        monitoring.free_tool_id(_TOOL)

    monitoring.use_tool_id(_TOOL, "safe_dist")
    monitoring.register_callback(_TOOL, monitoring.events.RAISE, uncompiled(raised))
    monitoring.set_events(_TOOL, monitoring.events.RAISE)
    return undo


def install(note: Note) -> Undo:
    """The patches for a backward pass and a DataLoader call `note` too."""
    with contextlib.ExitStack() as undo:
        undo.callback(replace(targets.DDP_FORWARD, functools.partial(_passing, note)))
        monitoring = getattr(sys, "monitoring", None)
        if monitoring and monitoring.get_tool(_TOOL) is None:
            undo.callback(_monitor(monitoring, note))
        if logging.getLogRecordFactory() is _PLAIN_RECORD:
            undo.callback(_RecordFactory.install(note))
        # Finalizers still raise and log after Python has cleared this module.
        return atexit.register(undo.pop_all().close)
