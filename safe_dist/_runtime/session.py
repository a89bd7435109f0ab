"""One rank's share of one job, from `init` to `destroy_process_group`: wires the parts together."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn

from safe_dist import _log
from safe_dist._diagnose import guards as guard_reports
from safe_dist._diagnose import stalls
from safe_dist._errors import DistributedError
from safe_dist._journal import layout
from safe_dist._launch.handshake import Roll
from safe_dist._model.calls import Record, Site
from safe_dist._model.finding import WARNINGS, Diagnosis, Finding
from safe_dist._model.snapshot import DEAD, RUNNING
from safe_dist._native.libc import KernelTimer
from safe_dist._report.publisher import Publisher, new_run_name, tell_loggers
from safe_dist._settings import Settings
from safe_dist._stop import backstop
from safe_dist._stop.interrupt import Interrupter
from safe_dist._stop.process_exit import process_exit
from safe_dist._store.client import StoreClient
from safe_dist._trace.activity import activity, this_thread
from safe_dist._trace.groups import GroupTrace
from safe_dist._trace.pending import Call
from safe_dist._trace.recorder import Current, Recorder
from safe_dist._trace.snapshots import Leaving, SnapshotBuilder
from safe_dist._trace.threads import scripts_own
from safe_dist._watch import strict
from safe_dist._watch.watchdog import Watchdog

_FOR_A_VERDICT = 3.0
_SAVED_CALLS = 2000


class Session:
    current: ClassVar["Session | None"] = None

    def __init__(
        self,
        settings: Settings,
        rank: int,
        world: int,
        client: StoreClient,
        check_model: Callable[["Session", Any, bool], None],
    ) -> None:
        self.settings, self.rank, self.world, self.client = settings, rank, world, client
        self._check_model = check_model
        self.error: Finding | None = None
        self.reported: set[str] = set()
        self.run = ""
        """Agreed by all ranks; empty until they have all announced themselves."""
        self.settled = threading.Event()
        """The roll call is over, one way or another."""
        self.recorder = Recorder(rank, self)
        self.snapshots = SnapshotBuilder(self.recorder, world)
        self.publisher = Publisher(new_run_name(), settings.report_dir)
        self.interrupter = Interrupter()
        self.watchdog: Watchdog | None = None
        self.watching = self.leaving = self.left_by_destroy = self.closed = False
        self.meetings: dict[tuple[str, str], int] = {}
        self.explain_unwatched: Callable[[], Diagnosis | None] = lambda: None
        self.on_leaving: Callable[[], None] = lambda: None
        self._strict_everywhere = False
        self._stopped = threading.Event()
        self._timer: KernelTimer | None = None
        self._trace_saved = False
        self.limit_for_queued_calls = 0.0
        """After `close`: torch waits for those still on a device, under the long backstop."""

    def watch(self, run: str, roll: Roll) -> None:
        self.run = run
        self.publisher = Publisher(run, self.publisher.report_dir)
        self._strict_everywhere = roll.strict
        self.snapshots.identity = self.snapshots.identity._replace(run=run)
        self.recorder.journal.rename(run, self.rank)
        self.watchdog = Watchdog(self, self.recorder, self.snapshots, self.client, roll.store_host)
        self.watchdog.start()
        self.watching = True
        self.reconfigure(self.settings)

    def reconfigure(self, settings: Settings) -> None:
        if settings.report_dir != self.settings.report_dir:
            self.publisher.report_dir = Publisher("", settings.report_dir).report_dir
        self.settings = settings
        self.recorder.traces.extend = self.watching and settings.on_error != "warn"
        self.recorder.traces.apply_timeouts()
        old, self._timer, self.recorder.armed = self._timer, None, False
        if old:
            old.delete()
        if self.recorder.traces.extend and (path := self.recorder.journal.path):
            self._timer = backstop.timer_for(path, self.publisher.report_dir, settings.on_error)

    # What the trace asks for.

    def raise_error(self) -> NoReturn:
        self.interrupter.raising_here()
        # torch's error is an echo, such as of the connections that safe_dist closed to free it.
        raise DistributedError(self.error) from scripts_own(sys.exc_info()[1])

    def explain(self, failure: BaseException) -> None:
        if isinstance(failure, DistributedError):
            return
        if not self.error and self.watching and self.watchdog:
            self.watchdog.wake()
            self._await(lambda: self.error or self.warned_of_an_error())
        elif not self.error and (diagnosis := self.explain_unwatched()):
            self.act_on(diagnosis)
        if self.error:
            self.raise_error()

    def warned_of_an_error(self) -> bool:
        return self.settings.on_error == "warn" and not self.reported.issubset(WARNINGS)

    def _await(self, done: Callable[[], object]) -> None:
        deadline = time.monotonic() + _FOR_A_VERDICT + self.world / 512
        while not done() and time.monotonic() < deadline:
            self._stopped.wait(0.02)

    def report(self, diagnosis: Diagnosis) -> None:
        if self.watching and self.watchdog:
            self.watchdog.report(diagnosis)
        else:
            self.act_on(diagnosis)

    def fail(self, diagnosis: Diagnosis) -> None:
        """Reports an error that this thread found, and raises it unless the job is to go on."""
        self.report(diagnosis)
        self._await(lambda: self.error or diagnosis.code in self.reported)
        self.act_on(diagnosis)
        if self.settings.on_error != "warn":
            self._stopped.wait(_FOR_A_VERDICT)
            self.raise_error()

    def refuse_in_guard(self, record: Record) -> None:
        self.fail(guard_reports.violation(self.rank, this_thread.guard, record))

    def compare_first(self, call: Call, synchronous: bool) -> None:
        if not (self.watching and self._strict_everywhere and self.watchdog):
            return
        if call.description.is_message or self.watchdog.store_lost or self.warned_of_an_error():
            return
        with contextlib.suppress(OSError, RuntimeError):  # Without the store the call goes ahead.
            if not strict.agrees(self.client, self.run, call, synchronous, lambda: self.error):
                call.entering, call.waiter = False, call.thread
                self.watchdog.comparison.insist()
                self.watchdog.wake()
                self._await(lambda: self.error or self.warned_of_an_error())
                self.act_on(guard_reports.refused_call(self.rank, call.record()))
                call.waiter = 0
        if self.error:
            self.raise_error()

    def retract(self, call: Call) -> None:
        if self.watching and self.watchdog and not (self.watchdog.store_lost or self.error):
            with contextlib.suppress(OSError, RuntimeError):
                strict.retract(self.client, self.run, call)

    def check_before_wrap(self, wrapper: Any, buffers: bool) -> None:
        self._check_model(self, wrapper, buffers)

    def arm_backstop(self, trace: GroupTrace) -> None:
        if self._timer:
            self.recorder.armed = True
            _, allowance = activity.section(self.settings.section_timeout.total_seconds())
            limit = max(self.recorder.traces.timeout(trace), allowance, this_thread.limit)
            self._timer.set(limit + backstop.MARGIN)

    def disarm_backstop(self) -> None:
        self.recorder.armed = False
        if self._timer:
            self._timer.set(0)

    def give_up_tracing(self, error: Exception) -> None:
        self.stand_down(f"tracing failed ({type(error).__name__}: {error})")

    # What the watchdog asks for.

    def push_backstop(self) -> None:
        traces = {c.description.trace for c in self.recorder.unfinished() if not c.excused}
        if traces and not self.error:
            self.arm_backstop(max(traces, key=self.recorder.traces.timeout))
        elif self.recorder.armed:
            self.disarm_backstop()

    def printed_by_a_neighbour(self) -> Diagnosis | None:
        return self.publisher.printed_here("error")

    def act_on(self, diagnosis: Diagnosis) -> None:
        if self.error or diagnosis.code in self.reported:
            return
        self.reported.add(diagnosis.code)
        stops = diagnosis.severity == "error" and self.settings.on_error != "warn"
        finding, printed = self.publisher.publish(diagnosis, "error" if stops else diagnosis.code)
        try:
            self._save_traces(printed, diagnosis.culprits if stops else ())
        finally:
            if stops:
                self._stop(finding)
        tell_loggers(finding)

    def _save_traces(self, printed: bool, culprits: tuple[int, ...]) -> None:
        self.save_trace()
        if not (self.watchdog and self.watchdog.is_this_thread()):
            return
        local_ranks = self.watchdog.local_ranks
        for rank, other in local_ranks.heartbeats(self.snapshots.now).items():
            if printed and (other.gone or other.process):
                saved = self.publisher.save_trace(local_ranks.details(other, _SAVED_CALLS, {}))
                if saved and other.state == DEAD:
                    local_ranks.remove_journal(rank)
            frozen = other.process or rank in local_ranks.frozen
            if frozen and rank in culprits and self.settings.on_error == "stop":
                local_ranks.kill(other)

    def save_trace(self) -> None:
        self._trace_saved = self.publisher.save_trace(self.snapshots.details(_SAVED_CALLS, {}))

    def _stop(self, finding: Finding) -> None:
        # A rank that left the group, and is blamed only for leaving, is no longer in the job.
        departed = finding.code in ("rank-exited", "rank-crashed") and self.rank in finding.culprits
        if self.settings.on_error == "stop" and not (departed and self.left_by_destroy):
            process_exit.begin(self.settings.grace.total_seconds())
        DistributedError._latest = self.error = finding
        self.interrupter.delivered |= departed and self.left_by_destroy
        self._stopped.set()
        if self._trace_saved:
            self.recorder.journal.remove()
        self.interrupter.begin(self.recorder.traces.all, lambda: self.leaving)

    def stand_down(self, reason: str) -> None:
        """Hands the timeouts back to torch; calls already issued are timed by the watchdog."""
        if not self.watching and Current.recorder is not self.recorder:
            return
        was_watching, self.watching, Current.recorder = self.watching, False, None
        self.reconfigure(self.settings)
        if reason:
            _log.say(f"rank {self.rank} has stopped watching: {reason}; torch's timeouts apply")
        if was_watching and self.watchdog:
            self.watchdog.stand_down()

    def time_locally(self, stop: threading.Event) -> None:
        """All that is left to do, for calls that were issued under the long backstop."""
        recorder, waited = self.recorder, 0.0
        while recorder.pending and not self.error and not stop.wait(0.25):
            waited += 0.25
            self.snapshots.finish_on_devices()
            recorder.poll_all()
            for call in recorder.unfinished():
                limit = call.limit or recorder.traces.timeout(call.description.trace)
                what = call.description
                unseen = (what.is_message or what.opaque) and not call.waiter
                if waited >= limit and not (call.excused or call.failed or unseen):
                    self.act_on(stalls.timed_locally(self.rank, call.record(), limit))

    def forget_group(self, group: Any, site: Site | None) -> None:
        self.recorder.traces.adopt(group)
        self.recorder.traces.close(group, site or Site())
        if self.watchdog:
            self.watchdog.wake()

    def leave(self, how: Leaving, *, by_destroy: bool = False) -> None:
        """Ends with a last comparison, unless `how` says that the rank is still running."""
        if self.leaving:
            return
        self.leaving, self.left_by_destroy = True, by_destroy
        if self.snapshots.leaving.state == RUNNING:
            self.snapshots.leaving = how
        try:
            self.on_leaving()
            if self.watchdog:
                self.watchdog.leave(linger=how.state != RUNNING)
            if self.settings.keep_trace and not self.error:
                self.save_trace()
        finally:
            self.close()

    def close(self) -> None:
        self.closed, self.watching, Current.recorder, Session.current = True, False, None, None
        self.settled.set()
        self.interrupter.finish()
        traces = {call.description.trace for call in self.recorder.unfinished()}
        queued = (self.recorder.traces.timeout(x) for x in traces if x.on_device and x.extended)
        self.limit_for_queued_calls = 0 if self.error else max(queued, default=0)
        self.reconfigure(self.settings)
        self.recorder.release()
        self.recorder.journal.remove()
        if self.rank == 0:
            layout.remove_old_files()
