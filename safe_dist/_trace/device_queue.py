"""A backend's counters show which of the calls that it queued on a device have finished."""

from collections import defaultdict

from safe_dist._compat.nccl import Counters
from safe_dist._trace.groups import GroupTrace
from safe_dist._trace.pending import Call


class DeviceQueue:
    """Only the thread that times the calls uses this."""

    def __init__(self) -> None:
        self._completed: dict[int, int] = {}

    def finished(self, calls: list[Call]) -> list[Call]:
        """`calls` must be listed before this reads the counters."""
        by_trace: dict[GroupTrace, list[Call]] = defaultdict(list)
        for call in calls:
            if call.sequence is not None and not call.failed:
                by_trace[call.description.trace].append(call)
        done = []
        for trace, queued in by_trace.items():
            current = trace.backend.counters()
            # Where a stuck call could be missed, torch's own timeout stays in charge of the group.
            trace.completion_known = current is not None and not trace.messages
            done += queued if current is None else self._done(trace, queued, current)
        return done

    def _done(self, trace: GroupTrace, queued: list[Call], current: Counters) -> list[Call]:
        if not trace.messages:
            return [call for call in queued if (call.sequence or 0) <= current.completed]
        # Messages are numbered apart from collectives, yet share the counters, which then show
        # only whether the queue is empty and whether it moves.
        previous = self._completed.get(trace.number)
        self._completed[trace.number] = current.completed
        if current.enqueued == current.completed:
            return queued
        return queued[:-1] if previous not in (None, current.completed) else []
