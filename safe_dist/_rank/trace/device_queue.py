"""Follow the calls that returned once they were queued, until their device finishes them.

A stream runs its work in order. A synchronous call is work of the caller's stream. An asynchronous
one runs aside, after what that stream held, and joins a stream when the script waits for it.
"""

import threading
import weakref
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from safe_dist._rank.torch_api import tensors
from safe_dist._rank.trace.groups import GroupTrace
from safe_dist._rank.trace.pending import Call, Join


class _Batches(threading.local):
    def __init__(self) -> None:
        self.open: dict[GroupTrace, list[Call]] = {}


class DeviceQueue:
    """Device calls in flight. The script's threads submit and join them, and one thread polls."""

    __slots__ = ("_newest_work", "_unjoined", "batches")

    def __init__(self) -> None:
        self.batches = _Batches()
        """This thread's calls that a backend holds back until coalescing ends, by group."""
        self._unjoined: weakref.WeakKeyDictionary[Any, list[Call]] = weakref.WeakKeyDictionary()
        """By the calls' `Work`, which is held weakly so that its tensors can be freed."""
        self._newest_work: Any = None
        """The caller gets this very object only if it is still alive when the operator returns."""

    def submit(self, calls: list[Call], work: Any, *, synchronous: bool) -> bool:
        """Take a ticket for calls that were queued as one. Return whether their end will show."""
        last = calls[-1]
        trace = last.description.trace
        if (trace.left_to_torch and not trace.completion_known) or tensors.is_capturing():
            return False
        messages = last.description.is_message and all(c.description.is_message for c in calls)
        if (ticket := trace.backend.ticket(work, messages=messages)) is None:
            return False
        stream = trace.backend.stream()
        for call in calls:
            call.queued_with(ticket, stream)
        if synchronous or work is None:
            self.join(calls, last.serial)
        elif not (last.description.by_reducer or last.description.functional):
            self._unjoined[work] = calls
            self._newest_work = work
        return True

    @staticmethod
    def join(calls: list[Call], serial: int) -> None:
        """Note that what follows the call `serial` on this thread's stream waits for `calls`."""
        join = Join(calls[0].description.trace.backend.stream(), serial)
        for call in calls:
            call.join = call.join or join

    def join_work(self, work: Any, serial: int) -> list[Call]:
        """Join the calls of a `Work` that the script waits for, and return them."""
        if work is self._newest_work:
            self._newest_work = None
        if calls := self._unjoined.pop(work, []):
            self.join(calls, serial)
        return calls

    def drop_work_ref(self) -> None:
        """Let go of the newest `Work`. A join that is missed for it only delays a finding."""
        self._newest_work = None

    def poll(self, calls: list[Call]) -> list[Call]:
        """Return the calls that have finished, and mark those whose link has failed."""
        self.drop_work_ref()
        queued = [call for call in calls if call.ticket and not call.failed]
        by_trace: dict[GroupTrace, list[Call]] = defaultdict(list)
        done = []
        # A call that has finished shows that all before it on its stream have.
        latest: dict[int, int] = {}
        for call in filter(_is_over, queued):
            latest[call.stream] = max(latest.get(call.stream, 0), call.serial)
        for call in queued:
            by_trace[call.description.trace].append(call)
        for trace, own in by_trace.items():
            passed = {c for c in own if c.join and c.join.serial < latest.get(c.join.stream, 0)}
            tickets = {c.ticket for c in own if c.ticket and (c not in passed or c.ticket.outcome)}
            finished = trace.backend.finished(tickets)
            # This is read last, since a call that an error ends can look finished.
            if error := trace.backend.failure():
                for call in own:
                    call.link_failed(error)
            else:
                done += [call for call in own if call in passed or call.ticket in finished]
        return done


def _is_over(call: Call) -> bool:
    return bool(call.ticket and call.ticket.outcome and call.ticket.outcome.done())


def first_joins(calls: Iterable[Call]) -> dict[int, int]:
    """Return for each stream the serial after which it waits for one of the calls."""
    joins: dict[int, int] = {}
    for stream, serial in filter(None, (call.join for call in calls)):
        joins[stream] = min(joins.get(stream, serial), serial)
    return joins
