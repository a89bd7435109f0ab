"""Tells the other ranks that this one is working."""

import contextlib
from collections.abc import Iterator
from datetime import timedelta

from safe_dist._model.durations import parse_duration
from safe_dist._trace.activity import activity

Duration = timedelta | float | str


def seconds(timeout: Duration | None) -> float | None:
    return None if timeout is None else parse_duration("timeout", timeout).total_seconds()


def progress(note: str | None = None) -> None:
    """Says "still working", for a loop that shows no other sign of it.

    A `note`, such as "val, epoch 3", is shown beside this rank in reports until the next one.
    """
    activity.ticks += 1
    if note is not None:
        activity.note = str(note)[:120]


@contextlib.contextmanager
def section(name: str, timeout: Duration | None = None) -> Iterator[None]:
    """Lets this rank go without progress for `timeout`, by default `section_timeout`.

    It is local, waits for nobody, and only ever lengthens a limit.
    """
    token = object()
    activity.sections[token] = str(name)[:120], seconds(timeout)
    activity.ticks += 1
    try:
        yield
    finally:
        activity.ticks += 1
        del activity.sections[token]
