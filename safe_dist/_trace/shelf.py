"""The shelf keeps calls that are queued on a device as rows of bytes, with no object for each.

A script can run thousands of calls ahead of its device, and an object for each would keep the
garbage collector busy. A call is shelved once nothing but its backend's counter has more to say of
it. It becomes a `Call` again only if it is at the front of a queue when somebody looks.
"""

import math
import struct
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from safe_dist._backends.generic import Ticket
from safe_dist._trace.groups import GroupTrace, Head
from safe_dist._trace.pending import Call, Description, Join

_ROW = struct.Struct("<qqqQdqqQQQq")
_NO_JOIN = Join(0, 0)


class Row(NamedTuple):
    serial: int
    number: int
    position: int
    before: int
    started: float
    steps: int
    forwards: int
    thread: int
    stream: int
    join_stream: int
    join_serial: int

    def call(self, what: Description) -> Call:
        before = Head(self.position - 1, self.before)
        call = Call.of(what, before, self.started, self.thread)
        call.serial = self.serial
        call.position = self.position
        call.steps = self.steps
        call.forwards = self.forwards
        call.queued_with(Ticket(self.number, None, messages=False), self.stream)
        call.join = Join(self.join_stream, self.join_serial) if self.join_serial else None
        return call


class Shelf:
    """The script's threads put calls here without a lock. Those who take them hold one."""

    __slots__ = ("_lock", "_pending", "stocked")

    def __init__(self, pending: dict[int, Call]) -> None:
        self._pending = pending
        self.stocked: dict[Description, None] = {}
        """A description is listed after its rows are written, and unlisted before they are read."""
        self._lock = threading.RLock()

    def put(self, call: Call, number: int, stream: int, join: tuple[int, int] | None) -> None:
        """The caller then takes the call out of the pending ones."""
        what = call.description
        what.rows += _ROW.pack(
            call.serial,
            number,
            call.position,
            call.before.digest,
            call.started,
            call.steps,
            call.forwards,
            call.thread,
            stream,
            *join or _NO_JOIN,
        )
        self.stocked[what] = None

    def _take(self, wanted: Callable[[Description], bool]) -> Iterator[tuple[Row, Description]]:
        for what in filter(wanted, list(self.stocked)):
            del self.stocked[what]
            data = bytes(what.rows)
            del what.rows[: len(data)]
            for row in map(Row._make, _ROW.iter_unpack(data)):
                yield row, what

    def _put_back(self, row: Row, what: Description) -> None:
        what.rows += _ROW.pack(*row)
        self.stocked[what] = None

    def _revive(self, row: Row, what: Description) -> None:
        # The thread that has just shelved it is about to take it out of the pending ones.
        if row.serial in self._pending:
            self._put_back(row, what)
        else:
            self._pending[row.serial] = row.call(what)

    def finished(self) -> list[tuple[Row, Description]]:
        """This takes the calls that the backends' counters have passed."""
        reached: dict[GroupTrace, int | None] = {}
        for trace in {what.trace for what in list(self.stocked)}:
            number = trace.backend.reached()
            # These come last: a message disturbs the counter, and an error can end a call.
            reached[trace] = None if trace.messages or trace.backend.failure() else number
        done = []
        with self._lock:
            for row, what in self._take(lambda what: what.trace in reached):
                if (last := reached[what.trace]) is None:
                    self._revive(row, what)
                elif row.number <= last:
                    done.append((row, what))
                else:
                    self._put_back(row, what)
        return done

    def unfinished(self, *, everything: bool) -> dict[int, Call]:
        """The answer has the pending calls, and of each queue's shelved ones at least the first."""
        with self._lock:
            calls = self._pending.copy()
            first_joins: dict[Hashable, float] = {}
            for row, what in sorted(self._take(bool), key=lambda taken: taken[0].serial):
                queue = what.trace, what.site.via, row.thread, row.join_stream
                if everything or row.join_serial < first_joins.get(queue, math.inf):
                    first_joins[queue] = row.join_serial
                    self._revive(row, what)
                else:
                    self._put_back(row, what)
            return calls | self._pending
