"""Swallow safe_dist's own errors, but never an exception from the script's signal handler.

A handler runs between any two lines of the main thread, so its exception can surface inside any
`try` of safe_dist's.
"""

import _signal  # type: ignore[import-not-found]
import functools
import inspect
import itertools
import signal
import traceback
from types import CodeType, FrameType

from safe_dist import _log

_SIGNALS = tuple(map(int, signal.valid_signals()))
_handlers: set[CodeType] = set()


def note_handlers() -> set[CodeType]:
    """Return the code of every signal handler seen so far. A handler may uninstall itself."""
    # `signal.getsignal` makes an enum of each answer, which would be a tenth of the agent's work.
    for handler in filter(callable, map(_signal.getsignal, _SIGNALS)):
        while isinstance(handler, functools.partial):
            handler = handler.func
        for function in (handler, type(handler).__call__):
            # A decorator's own code is shared with functions that are no handlers.
            if isinstance(code := getattr(inspect.unwrap(function), "__code__", None), CodeType):
                _handlers.add(code)
    return _handlers


def handler_names() -> tuple[str, ...]:
    return tuple(sorted({code.co_name for code in note_handlers().copy()}))


def _has_handler_arguments(frame: FrameType) -> bool:
    """Return whether a frame has a signal handler's arguments: a number and the frame below."""
    code = frame.f_code
    count = code.co_argcount + code.co_kwonlyargcount + bool(code.co_flags & inspect.CO_VARARGS)
    values: list[object] = []
    for name in code.co_varnames[:count]:
        value = frame.f_locals.get(name)
        values += value[:4] if type(value) is tuple else [value]
    pairs = itertools.pairwise(values)
    return any(type(number) is int and below is frame.f_back is not None for number, below in pairs)


def is_interruption(error: BaseException) -> bool:
    """Return whether an exception is an exit, an interrupt or a signal handler's."""
    if not isinstance(error, Exception):
        return True
    # The first frame caught the exception. It may be a handler that called safe_dist.
    below = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][1:]
    handlers = note_handlers()
    return any(frame.f_code in handlers or _has_handler_arguments(frame) for frame in below)


def swallow(doing: str, error: BaseException) -> None:
    """Log an error that an `except` block drops, or raise it again if it is an interruption."""
    if is_interruption(error):
        raise error
    _log.debug(f"{doing} failed: {error!r:.300}")


class tolerate:
    """Like `contextlib.suppress`, but the error goes through `swallow`."""

    def __init__(self, doing: str, *kinds: type[Exception]) -> None:
        self._doing = doing
        self._kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, where: object) -> bool:
        if tolerated := isinstance(error, self._kinds):
            swallow(self._doing, error)
        return tolerated
