"""Record the exceptions that the script has caught, as evidence for a report's reason."""

import time
from collections.abc import Hashable

from safe_dist._errors import DistributedError
from safe_dist._model.snapshot import Caught
from safe_dist._rank.evidence import plain
from safe_dist._rank.trace.pending import is_link_failure
from safe_dist._stacks import frames

_MAX_EXCEPTIONS = 6
_MAX_PLACES = 256
_DESCRIBE_INTERVAL_S = 1.0


def _with_path(error: BaseException) -> str:
    """Return the type and path of a file error. The log's own filters may hide any other text."""
    path = plain.attribute(error, "filename") if isinstance(error, OSError) else None
    is_local = type(path) is str and "://" not in path
    return f"{type(error).__name__} for {path}" if is_local else ""


class CaughtLog:
    """The latest exceptions, as text. The script's threads write, and the agent reads a copy."""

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
        if now - described > _DESCRIBE_INTERVAL_S:
            if len(self._described) >= _MAX_PLACES:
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
        for old in list(self._by_place)[:-_MAX_EXCEPTIONS]:
            self._by_place.pop(old, None)
        return found is not None

    def state(self) -> tuple[Caught, ...]:
        return tuple(self._by_place.copy().values())
