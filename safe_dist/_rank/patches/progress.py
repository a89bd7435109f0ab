"""Patches on tqdm, whose bars show progress, and on the hook for a thread's crash."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

from torch.compiler import is_compiling

from safe_dist._model.places import at
from safe_dist._rank.patches.integration import Integration
from safe_dist._rank.patches.patching import Function
from safe_dist._rank.torch_api.dynamo import transparent
from safe_dist._rank.trace import pass_progress
from safe_dist._rank.trace.activity import activity
from safe_dist._stacks import frames


def _thread_crash(original: Function) -> Function:
    """Note a thread's crash for a later report, since the rank goes on without the thread."""

    def excepthook(crash: Any) -> Any:
        if crash.thread and crash.exc_type is not SystemExit:
            site = frames.describe_site(frames.walk_traceback(crash.exc_traceback))
            error = crash.exc_type.__name__
            activity.note = f"thread {crash.thread.name!r:.60} died of {error}{at(site)}"
        return original(crash)

    return excepthook


def _bar_update(original: Function) -> Function:
    """Count `tqdm.update` as progress."""

    @transparent
    def update(self: Any, n: Any = 1) -> Any:
        if n and not is_compiling():
            pass_progress.note_bar_update(self, n)
        return original(self, n)

    return update


def _bar_iterate(original: Function) -> Function:
    """Count a bar's items. A disabled bar, usual on all ranks but one, never calls `update`."""

    @transparent
    def __iter__(self: Any) -> Iterator[Any]:
        counted = None
        with contextlib.closing(original(self)) as items:
            for item in items:
                if not is_compiling():
                    counted = pass_progress.note_bar_item(self, counted)
                yield item

    return __iter__ if inspect.isgeneratorfunction(original) else original


TQDM = Integration(
    "tqdm",
    "tqdm.std",
    "Progress",
    {"tqdm.update": _bar_update, "tqdm.__iter__": _bar_iterate},
    optional=True,
)
THREAD_CRASH = Integration(
    "crashed threads", "threading", "The line where a thread died", {"excepthook": _thread_crash}
)
