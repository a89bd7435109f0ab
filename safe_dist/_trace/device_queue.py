"""Which calls a device backend has finished, from the counters that torch's watchdog keeps."""

from collections import defaultdict
from collections.abc import Callable

from safe_dist._compat import nccl
from safe_dist._compat.nccl import Counters
from safe_dist._trace.lanes import Lane
from safe_dist._trace.pending import Call

_DOUBT_AFTER = 2.0


class DeviceQueue:
    def __init__(
        self,
        counters: Callable[[], dict[str, Counters]] = nccl.counters,
        unfinished: Callable[[], set[str]] = nccl.with_unfinished_calls,
    ) -> None:
        self._counters, self._unfinished = counters, unfinished
        self._last: dict[str, tuple[Counters, float]] = {}

    def finished(self, calls: list[Call], now: float) -> list[Call]:
        """`calls` must be listed before this reads the counters."""
        by_lane: dict[Lane, list[Call]] = defaultdict(list)
        for call in calls:
            if call.sequence is not None and not call.failed:
                by_lane[call.description.lane].append(call)
        counters = self._counters() if by_lane else {}
        done = []
        for lane, queued in by_lane.items():
            current = counters.get(lane.recorder_id or "")
            # With no counters, torch's own timeout stays in charge of the group.
            lane.completion_known = current is not None
            done += queued if current is None else self._done(lane, queued, current, now)
        return done

    def _done(self, lane: Lane, queued: list[Call], current: Counters, now: float) -> list[Call]:
        key = lane.recorder_id or ""
        previous, since = self._last.get(key, (current, now))
        self._last[key] = current, since if current == previous else now
        if current.enqueued == current.completed:
            return queued
        if current == previous and now - since >= _DOUBT_AFTER:
            # The counter holds the last call to finish, which need not be the last one enqueued.
            self._last[key] = current, now
            if key not in self._unfinished():
                return queued
        if not lane.messages:
            return [call for call in queued if (call.sequence or 0) <= current.completed]
        # Messages are numbered apart from collectives, so only movement can be told.
        return queued[:-1] if current.completed != previous.completed else []
