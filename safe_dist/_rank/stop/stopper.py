"""The stopper decides what a verdict does to this rank. docs/settings.md has its policy as a table.

Every error cuts the calls that it dooms short, and they raise. If stock torch would have raised
there too, the error is recoverable and that is all. Any other is fatal: it also dooms every call
outside spared work and, under `on_error="stop"`, the process.
"""

import threading
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from safe_dist import _log
from safe_dist._diagnose.scope import STALLS
from safe_dist._errors import DistributedError
from safe_dist._journal.local_ranks import LocalRanks
from safe_dist._model.durations import spell
from safe_dist._model.finding import Diagnosis, Finding
from safe_dist._model.protocol import beat_after_an_error
from safe_dist._model.ranks import unpack
from safe_dist._model.snapshot import CRASHED, RUNNING, TERMINATED, Snapshot
from safe_dist._model.verdict import Verdict
from safe_dist._rank.evidence.snapshots import SnapshotBuilder
from safe_dist._rank.stop import spared
from safe_dist._rank.stop.callbacks import callbacks
from safe_dist._rank.stop.device_abort import DeviceAbort
from safe_dist._rank.stop.findings import Findings
from safe_dist._rank.stop.interrupt import Interrupter
from safe_dist._rank.stop.process_exit import process_exit
from safe_dist._rank.trace.groups import GroupTrace
from safe_dist._rank.trace.pending import Call
from safe_dist._rank.trace.recorder import Recorder
from safe_dist._report.publisher import tell_loggers

_TO_FAIL_BY_ITSELF = 4.0
"""A message to a rank that is exiting soon fails, and cutting it would close the other links."""

_BEATS_TO_HEAR_OF_A_SAVE = 6
"""The verdict passes through a speaker to the rank that saves, and its word through another."""


class Error(NamedTuple):
    verdict: Verdict
    finding: Finding
    time: float
    progressed: float
    """This is when the rank had last made progress, on the watchdog's clock."""


class Stopper:
    """The watchdog, the init handshake and the script's threads all bring verdicts here.

    One lock covers claiming a verdict and cutting calls. Readers take none, since what they
    read is replaced whole.
    """

    def __init__(self, recorder: Recorder, snapshots: SnapshotBuilder) -> None:
        self._recorder = recorder
        self._snapshots = snapshots
        self.world = snapshots.identity.world
        self.findings = Findings(recorder, snapshots)
        self.verdicts: tuple[Verdict, ...] = ()
        self.errors: tuple[Error, ...] = ()
        self.reported: frozenset[str] = frozenset()
        self.fatal: Finding | None = None
        self.to_watchdog: Callable[[Verdict | None], None] | None = None
        """This wakes the watchdog, if there is one, which tells all ranks of the verdict."""
        self.explain_unwatched: Callable[[], Diagnosis | None] = lambda: None
        self.peers_spared = False
        self.left_by_destroy = False
        self.interrupter = Interrupter()
        self._device_abort = DeviceAbort(recorder)
        self._abandoned_since: float | None = None
        self._doomed_since: dict[Call, float] = {}
        self._lock = threading.RLock()

    @property
    def stops(self) -> bool:
        return self._recorder.settings.on_error != "warn"

    def warned_of_an_error(self) -> bool:
        return not self.stops and any(v.diagnosis.severity == "error" for v in self.verdicts)

    @property
    def unsettled(self) -> bool:
        """A rank has recovered from an error once its calls work again, well after it."""
        if not self.errors:
            return False
        error_time = time.time() - (time.monotonic() - self.errors[-1].time)
        settled_at = error_time + self._recorder.settings.grace.total_seconds()
        return bool(self.fatal) or self._recorder.latest_success < settled_at

    def spared_work(self) -> list[spared.Work]:
        if not self.unsettled:
            return []
        idle = self._snapshots.now - self._snapshots.progressed
        limit = self._recorder.settings.section_timeout.total_seconds()
        work = spared.work(self.errors[-1].time, idle, limit)
        # Whatever else waits for a call that is neither finished nor aborted would wait for good.
        refused = self._device_abort.refusal
        return [one for one in work if not refused or one.name == spared.SAVE]

    def report(self, diagnosis: Diagnosis) -> None:
        (self.to_watchdog or self.act_on)(Verdict(diagnosis))

    def act_on(self, verdict: Verdict, local_ranks: LocalRanks | None = None) -> None:
        """The traces of those `local_ranks` that cannot save their own are saved too."""
        diagnosis = verdict.diagnosis
        stops = self.stops and diagnosis.severity == "error"
        # A callback that keeps the GIL must find the timers set.
        with self._lock, callbacks.lock:
            kinds = {(known.diagnosis.code, known.diagnosis.severity) for known in self.verdicts}
            repeats = (diagnosis.code, diagnosis.severity) in kinds
            if verdict in self.verdicts or (repeats and not stops):
                return
            self.verdicts += (verdict,)
            if diagnosis.severity != "error" and diagnosis.code in self._recorder.settings.ignore:
                self.reported |= {diagnosis.code}  # So nobody goes on looking into it.
                return
            is_news = not (self.fatal or (stops and self._is_echo(verdict)))
            _log.debug(
                f"verdict {diagnosis.code}: recoverable {verdict.recoverable}, new {is_news}"
            )
            if is_news:
                finding = self.findings.publish(verdict, local_ranks, stops=stops)
            else:
                finding = self.fatal or self.errors[-1].finding
            if stops:
                self._stop(verdict, finding)
            self.reported |= {diagnosis.code}
        if is_news:
            tell_loggers(finding)

    def _is_echo(self, verdict: Verdict) -> bool:
        """Two ranks can reach one verdict, in different words, when the store is slow."""
        known = {group for error in self.errors for group in error.verdict.groups}
        return bool(self.errors) and (verdict.echo or set() < set(verdict.groups) <= known)

    def _stop(self, verdict: Verdict, finding: Finding) -> None:
        recorder = self._recorder
        affected = [t for t in recorder.traces.all if verdict.affected(recorder.rank, t.name)]
        for trace in affected:
            trace.stop_comparing("")
        DistributedError._latest = finding
        catchable = verdict.recoverable and all(t.backend.fails_catchably for t in affected)
        # The script's threads may raise as soon as they see the error, so this comes first.
        error = Error(verdict, finding, time.monotonic(), self._snapshots.progressed)
        if not catchable:
            self._become_fatal(error)
        self._abandoned_since = None
        self.errors += (error,)
        recorder.stopping = True
        # An abort would mark the unfinished calls as completed.
        self.findings.save_flight_record(trace.backend for trace in recorder.traces.all)
        # As on stock torch, a call that finishes just after its time is up saves nobody.
        self._cut(t for t in affected if catchable and self.timed_out(t))
        self.cut_doomed_calls()
        if not catchable and recorder.settings.on_error == "stop":
            self.findings.give_up_on(finding, on_device=self._uses_a_device())

    def _become_fatal(self, error: Error) -> None:
        recorder = self._recorder
        finding = self.fatal = self.fatal or error.finding
        if self.findings.trace_saved:
            recorder.journal.unlink()
        # A rank that left the group, and is blamed only for leaving, is no longer in the job.
        left = finding.code in ("rank-exited", "rank-crashed") and recorder.rank in finding.culprits
        if left and self.left_by_destroy:
            self.interrupter.delivered = True
        elif recorder.settings.on_error == "stop":
            process_exit.begin(recorder.rank, finding.code, recorder.settings, self._spared_for)

    def may_yet_hear_of_a_save(self) -> bool:
        """Word that another rank is saving takes some beats to come, however short the grace."""
        patience = _BEATS_TO_HEAR_OF_A_SAVE * beat_after_an_error(self.world)
        return bool(self.errors) and time.monotonic() - self.errors[0].time < patience

    def _spared_for(self) -> float:
        # A rank that ended now would have its launcher end the one that is saving.
        own = [] if self._device_abort.blocked else self.spared_work()
        limit = self._recorder.settings.section_timeout.total_seconds()
        in_time = bool(self.errors) and time.monotonic() - self.errors[-1].time < limit
        held_up = self._device_abort.blocked or self._device_abort.refusal
        writing = in_time and not held_up and spared.WRITE in spared.doing().values()
        others = self.peers_spared or writing or (self.may_yet_hear_of_a_save() and not held_up)
        return max((work.seconds_left for work in own), default=float(others))

    def _uses_a_device(self) -> bool:
        return any(trace.on_device for trace in self._recorder.traces.all)

    def timed_out(self, trace: GroupTrace) -> bool:
        rank = self._recorder.rank
        groups = (error.verdict.affected(rank, trace.name) for error in self.errors)
        return any(group and rank in unpack(group.closed) for group in groups)

    def finding_for(self, call: Call, spared_threads: set[int]) -> Finding | None:
        record = call.record()
        for error in reversed(self.errors):
            if error.verdict.dooms(self._recorder.rank, record, failed=call.failed):
                return error.finding
        return None if call.thread in spared_threads else self.fatal

    def spared_threads(self) -> set[int]:
        return {work.thread for work in self.spared_work()} if self.fatal else set()

    def _cut(self, traces: Iterable[GroupTrace]) -> None:
        chosen = set(traces)
        self.interrupter.cut([trace for trace in chosen if not trace.on_device])
        if any(trace.on_device and not self.interrupter.has_cut(trace) for trace in chosen):
            self._abort_devices()

    def _abort_devices(self) -> None:
        recorder = self._recorder
        work = self.spared_work()
        allowed = self._device_abort.allowed(work)
        process_exit.spare_if_frozen(not self._device_abort.put_off)
        if allowed:
            # A main thread that is leaving meets the error at the end of its destroy, if at all.
            if self._snapshots.leaving.state in (RUNNING, TERMINATED):
                self.interrupter.inject(self._device_abort.threads(work))
            # A device's queues hold each other up, so all are aborted.
            self.interrupter.cut([trace for trace in recorder.traces.all if trace.on_device])
        elif self._device_abort.refusal and self.fatal:
            process_exit.hurry(self._device_abort.refusal, self.world)

    def cut_doomed_calls(self) -> None:
        """The watchdog calls this at each beat, since a doomed call can be made at any time."""
        if not self.errors:
            return
        with self._lock:
            now = time.monotonic()
            threads = self.spared_threads()
            # A call whose link failed with no error raised is still on its device.
            calls = (c for c in self._recorder.unfinished() if c.error or not (c.failed or c.idle))
            self._doomed_since = {
                call: self._doomed_since.get(call, now)
                for call in calls
                if self.finding_for(call, threads)
            }
            self._cut(
                what.trace
                for call, since in self._doomed_since.items()
                if not ((what := call.description).is_message and len(what.trace.members) > 2)
                or self.fatal
                or now - since > _TO_FAIL_BY_ITSELF
            )

    def end_if_abandoned(self, others: Iterable[Snapshot]) -> None:
        """A stuck rank would hold its machine for good, once the error has killed the others."""
        with self._lock:
            # The other ranks' exits bring further verdicts, which only follow from the first.
            error = next(e for e in self.errors if e.finding is self.errors[-1].finding)
            diagnosis = error.verdict.diagnosis
            blamed = diagnosis.code in STALLS and self._recorder.rank in diagnosis.culprits
            cut_in_vain = any(
                time.monotonic() - since > _TO_FAIL_BY_ITSELF + 1
                for call, since in self._doomed_since.items()
                if call.waiter or not call.description.opaque
            )
            # A wait-limit is there for the rank that makes progress and still never comes.
            idle = error.progressed == self._snapshots.progressed or diagnosis.code == "wait-limit"
            stuck = (blamed or cut_in_vain) and idle
            crashed = any(other.state == CRASHED for other in others)
            abandoned = stuck and not self.fatal and (crashed or self.findings.given_up())
            settings = self._recorder.settings
            if not abandoned or settings.on_error != "stop" or self._spared_for():
                self._abandoned_since = None
            elif self._abandoned_since is None:
                # Its spared work may have gone on until just now, so the grace counts from here.
                self._abandoned_since = self._snapshots.now
            elif self._snapshots.now - self._abandoned_since > settings.grace.total_seconds():
                self._become_fatal(error)
                grace = spell(settings.grace.total_seconds())
                why = f"it is still stuck grace={grace} after another rank died of the error"
                process_exit.hurry(why, self.world)

    def crashed(self) -> None:
        """The process is exiting with an exception that nobody caught."""
        if self.errors and self._recorder.settings.on_error == "stop":
            self.findings.give_up_on(self.errors[-1].finding)
        self.findings.let_culprits_exit_first()

    def finish_cutting(self) -> None:
        self.interrupter.finish()

    def before_raising(self) -> None:
        """The script gets its error after its callbacks, and on a device only after the abort."""
        on_device = self._uses_a_device()
        callbacks.wait(briefly=not on_device)
        if on_device:
            # The abort was put off for the callbacks, or the verdict's thread is still deciding.
            with self._lock:
                self.cut_doomed_calls()
                refused = self._device_abort.refusal
            # The script's handlers would wait for the device, perhaps with a checkpoint open.
            while refused and process_exit.begun:
                time.sleep(0.05)
        self.interrupter.raising_here()
