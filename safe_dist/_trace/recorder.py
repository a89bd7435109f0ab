"""Gives each call its position, writes it to the journal and follows it until it finishes."""

import contextlib
import threading
import time
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator
from types import FrameType
from typing import Any, NoReturn, Protocol

from safe_dist._compat import dispatcher
from safe_dist._journal.layout import RECORD, RECORDS, RECORDS_AT
from safe_dist._journal.writer import Journal
from safe_dist._model.calls import NONE, Operation, Record, channel
from safe_dist._model.digest import MARK_EVERY, MODULUS, roll
from safe_dist._model.finding import Diagnosis, Finding
from safe_dist._settings import Settings
from safe_dist._trace.activity import activity, this_thread
from safe_dist._trace.finite import FiniteCheck
from safe_dist._trace.groups import CHANNELS, RECENT, GroupTrace, GroupTraces
from safe_dist._trace.pending import Call, Description, is_interruption, is_link_failure
from safe_dist._trace.sites import KnownSite, Sites
from safe_dist._trace.training import TrainingLog

_REMEMBERED = 2048


class Supervisor(Protocol):
    """What the trace needs from the parts that watch it."""

    settings: Settings
    error: Finding | None
    """Set once the job is being stopped."""

    def raise_error(self) -> NoReturn: ...
    def explain(self, failure: BaseException) -> None: ...
    def report(self, diagnosis: Diagnosis) -> None: ...
    def refuse_in_guard(self, record: Record) -> None: ...
    def compare_first(self, call: Call, synchronous: bool) -> None: ...
    def retract(self, call: Call) -> None: ...
    def check_before_wrap(self, wrapper: Any, buffers: bool) -> None: ...
    def arm_backstop(self, trace: GroupTrace) -> None: ...
    def disarm_backstop(self) -> None: ...
    def give_up_tracing(self, error: Exception) -> None: ...


class Recorder:
    def __init__(self, rank: int, supervisor: Supervisor) -> None:
        self.rank, self.supervisor = rank, supervisor
        self.journal = Journal()
        self.traces = GroupTraces(rank, lambda: supervisor.settings)
        self.sites = Sites()
        self.training = TrainingLog(rank, self.sites, supervisor.report)
        self.finite = FiniteCheck()
        self.descriptions: dict[Hashable, Description] = {}
        self.pending: OrderedDict[int, Call] = OrderedDict()
        self.by_work: dict[int, Call] = {}
        self.by_output: dict[int, Call] = {}
        self.main_thread_calls = False
        self.voided: deque[int] = deque(maxlen=64)
        self.armed = False
        self.store_prefix = ""
        """For the default group's keys, and so for every other group's."""
        self._epoch = 0
        # Only threads that issue calls take it. Reentrant, since a signal handler may issue one.
        self._lock = threading.RLock()

    def describe(
        self, key: Hashable, trace: GroupTrace, operation: Operation, site: KnownSite
    ) -> Description:
        with self._lock:
            self.main_thread_calls |= threading.get_ident() == threading.main_thread().ident
            if self._epoch != self.journal.epoch or len(self.descriptions) >= _REMEMBERED:
                self._epoch = self.journal.epoch
                self.descriptions.clear()
            if site.epoch != self._epoch:
                site.epoch, site.offset = self._epoch, self.journal.describe(site.site)
            offset = self.journal.describe((trace.name, trace.packed, operation, site.offset))
            description = self.descriptions[key] = Description(trace, operation, site.site, offset)
        return description

    def begin(self, what: Description, frame: FrameType | None, *, counted: bool = True) -> Call:
        """Before the backend sees the call, which may abort the process."""
        trace, training, log = what.trace, self.training, self.journal
        with self._lock:
            if training.unusual or training.in_forward:
                log.note_training(training.note())
            calls, digest, site_sum, balance = head = trace.head
            call = Call(what, head, time.time(), frame)
            call.serial = log.serial = serial = log.serial + 1
            call.steps, call.forwards = training.steps, training.forwards
            # Listed first, so that a reader who sees the new head also sees that it is tentative.
            self.pending[serial] = call
            after = digest
            if what.is_message:
                call.position = self._count(trace, what.operation, 1)
            elif counted:
                call.position = calls = calls + 1
                after = roll(digest, what.hash)
                site_sum = (site_sum + calls * what.site_hash) % MODULUS
                head = calls, after, site_sum, balance + what.balance
                trace.head = trace.recent[calls % RECENT] = head
                if not calls % MARK_EVERY:
                    trace.marks.append((calls, after))
            RECORD.pack_into(
                log.memory,
                RECORDS_AT + serial % RECORDS * RECORD.size,
                serial,
                call.position,
                digest,
                after,
                call.started,
                0.0,
                what.offset,
                trace.number,
                call.steps,
                call.forwards,
            )
        training.volume += what.volume
        activity.ticks += 1
        return call

    @staticmethod
    def _count(trace: GroupTrace, operation: Operation, change: int) -> int:
        key = channel(operation.name, operation.peer, operation.tag)
        if key not in trace.messages and len(trace.messages) >= CHANNELS:
            trace.uncounted = True
            return 0
        trace.messages[key] = count = trace.messages.get(key, 0) + change
        return count

    def withdraw(self, call: Call) -> None:
        """A call that the backend refused takes no position."""
        what, trace = call.description, call.description.trace
        with self._lock:
            self.voided.append(call.serial)
            self.journal.void(call.serial)
            if what.is_message:
                self._count(trace, what.operation, -1)
            elif trace.head[0] == call.position:
                trace.head = call.before
                if trace.marks and trace.marks[-1][0] == call.position:
                    trace.marks.pop()
            else:
                trace.broken = True  # Another thread has taken the next position meanwhile.
        self._drop(call)

    def abandon(self, trace: GroupTrace) -> None:
        """After an interruption, nobody knows whether this thread's call reached the backend."""
        trace.broken = True
        for call in self.unfinished():
            if call.entering and call.thread == threading.get_ident():
                self._drop(call)

    def follow(self, call: Call, work: Any, output: Any) -> None:
        """For a call whose `Work` can be asked without touching a device."""
        call.work, call.work_id = work, id(work)
        self.by_work[call.work_id] = call
        if call.description.functional and (output_id := dispatcher.storage_id(output)):
            call.output_id, self.by_output[output_id] = output_id, call
        call.entering = False
        # Nobody waits in Python for DDP's calls, so later calls let go of the finished ones.
        if len(self.pending) > 1:
            with contextlib.suppress(StopIteration, RuntimeError):
                while (oldest := next(iter(self.pending.values()))) is not call:
                    if not self.poll(oldest):
                        break

    def poll(self, call: Call) -> bool:
        """Whether the call has succeeded."""
        work = call.work
        if work is None or call.description.is_message or not work.is_completed():
            return False
        try:
            work.get_future().value()
        except Exception as error:
            self.fail(call, error)
            return not call.failed
        self.finish(call)
        return True

    def poll_all(self) -> None:
        for call in self.unfinished():
            self.poll(call)

    def unfinished(self) -> list[Call]:
        while True:
            with contextlib.suppress(RuntimeError):  # Another thread changed it meanwhile.
                return list(self.pending.values())

    def loosen(self, call: Call) -> None:
        """For a call that only a wait shows to be over: it is followed while the caller cares."""
        what = call.description
        if (work := call.work) is not None:
            forget = self._drop if what.is_message else self._forget_work
            call.weak_work = weakref.ref(work, lambda _: forget(call))
            call.work = None
        elif not (what.is_message or call.weak_work or call.waiter or call.failed) and (
            call.position < what.trace.all_reached
        ):
            self.finish(call)

    def finish(self, call: Call) -> None:
        self.journal.end(call.serial, time.time())
        activity.ticks += 1
        if (what := call.description).needs_all and call.position > what.trace.all_reached:
            what.trace.all_reached = call.position
        self._drop(call)

    def received_from(self, call: Call, work: Any) -> None:
        """Counts a finished `recv` from any rank as one from the rank that it heard."""
        trace, operation = call.description.trace, call.description.operation
        if operation.peer == NONE and call.serial in self.pending:
            with self._lock:
                source = trace.members[dispatcher.source_of(work)]
                self._count(trace, operation._replace(peer=source), 1)
                self._count(trace, operation, -1)

    def fail(self, call: Call, error: BaseException) -> None:
        if not is_link_failure(error):
            self.finish(call)
        elif call.excused:
            call.description.trace.broken = True
            self.finish(call)
        else:
            call.failed, call.entering = True, False
            self._let_go(call)

    def _forget_work(self, call: Call) -> None:
        if self.by_work.get(call.work_id) is call:
            self.by_work.pop(call.work_id, None)
        call.work = call.weak_work = call.future = None

    def _let_go(self, call: Call) -> None:
        self._forget_work(call)
        if call.output_id and self.by_output.get(call.output_id) is call:
            self.by_output.pop(call.output_id, None)

    def _drop(self, call: Call) -> None:
        self.pending.pop(call.serial, None)
        self._let_go(call)
        if self.armed and not self.pending:
            self.supervisor.disarm_backstop()

    def admit(self, what: Description) -> None:
        """Raises where a call must not go ahead."""
        if self.supervisor.error:
            self.supervisor.raise_error()
        if this_thread.guard and len(what.trace.members) > 1:
            self.supervisor.refuse_in_guard(Record(what.trace.name, 0, what.operation, what.site))

    @contextlib.contextmanager
    def blocking(
        self, trace: GroupTrace, name: str, frame: FrameType, *, counted: bool = True
    ) -> Iterator[Call]:
        """Traces a meeting of a group that does not pass through the dispatcher."""
        site = self.sites.find(frame)
        key = trace, name, site
        what = self.descriptions.get(key) or self.describe(key, trace, Operation(name), site)
        self.admit(what)
        call = self.begin(what, None, counted=counted)
        call.entering, call.waiter = False, call.thread
        try:
            yield call
        except BaseException as error:
            call.waiter = 0
            self.fail(call, error)
            if call.failed:
                self.supervisor.explain(error)
            raise
        self.finish(call)

    def explain(self, error: BaseException) -> None:
        """For an error from torch code that waits in C++: raises the diagnosis, if there is one."""
        if is_link_failure(error):
            self.poll_all()
            if self.supervisor.error or any(call.failed for call in self.unfinished()):
                self.supervisor.explain(error)

    def release(self) -> None:
        for call in self.unfinished():
            self._drop(call)
        self.descriptions.clear()
        self.traces.release()


class Current:
    """The recorder in use, for the tap and the patches, which outlive it."""

    recorder: Recorder | None = None


def guarded(recorder: Recorder, action: Callable[[], object]) -> None:
    """A fault in safe_dist's bookkeeping must not reach the user's code."""
    try:
        action()
    except Exception as error:
        if recorder.supervisor.error or is_interruption(error):
            raise
        recorder.supervisor.give_up_tracing(error)
