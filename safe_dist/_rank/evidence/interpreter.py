"""Read the frames and exceptions of other threads, and raise an exception in one."""

import ctypes
import gc
import itertools
import operator
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, cast


def _without_collector(look: Callable[[], dict[int, Any]]) -> dict[int, Any]:
    """Call `look` with the garbage collector off.

    Before 3.12, a collection inside `sys._current_frames` can freeze the process (CPython
    gh-106883). The steps run with no Python code between them, so no other thread can see the
    collector off, or turn it off and have it turned on again.
    """
    results: list[Any] = []
    if_it_was_on = itertools.compress([gc.enable], results)
    steps = itertools.chain([gc.isenabled, gc.disable, look], if_it_was_on)
    results.extend(map(operator.methodcaller("__call__"), steps))
    # The answer holds this frame, so a variable for it would keep every frame until a collection.
    return cast(dict[int, Any], results.pop(2))


def current_frames() -> dict[int, FrameType]:
    return _without_collector(sys._current_frames)


def handled_by(thread: int) -> BaseException | None:
    """Return the exception whose `except` or `finally` block the thread is in."""
    handled = _without_collector(sys._current_exceptions).get(thread)
    error = handled[1] if isinstance(handled, tuple) else handled
    return error if isinstance(error, BaseException) else None


def raise_in(thread: int, kind: type[BaseException] | None) -> None:
    """Raise `kind` in a thread at its next bytecode. None cancels an exception not yet raised."""
    exception = kind and ctypes.py_object(kind)
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), exception)
