"""This module publishes a rank's findings, and saves the traces that go with them."""

import contextlib
import time
from collections.abc import Iterable

from safe_dist import _process
from safe_dist._faults import tolerate
from safe_dist._journal.local_ranks import LocalRanks
from safe_dist._model.finding import Diagnosis, Finding
from safe_dist._model.protocol import verdict_within
from safe_dist._model.rank_info import Presence, hosts_of
from safe_dist._model.snapshot import CRASHED, DEAD, RUNNING, Snapshot
from safe_dist._model.verdict import Verdict
from safe_dist._rank.backends.generic import Backend
from safe_dist._rank.evidence.snapshots import SnapshotBuilder
from safe_dist._rank.stop import other_processes
from safe_dist._rank.stop.callbacks import callbacks
from safe_dist._rank.stop.last_words import last_words
from safe_dist._rank.trace.recorder import Recorder
from safe_dist._report.publisher import Publisher, new_run_name

_SAVED_CALLS = 2000
_TO_EXIT = 2.0
"""A rank that crashed needs this long, once it has had its verdict."""
_ITS_OWN_END = ("rank-crashed", "rank-exited")


def _was_stopped(rank: Snapshot) -> bool:
    """Such a rank saved its own trace, before it gave up comparing its groups."""
    return rank.state == CRASHED and rank.error.startswith("safe_dist.DistributedError")


def _is_a_cause(rank: Snapshot) -> bool:
    return rank.state == CRASHED and not _was_stopped(rank)


class Findings:
    """The stopper publishes under its lock. The rest only touches files."""

    def __init__(self, recorder: Recorder, snapshots: SnapshotBuilder) -> None:
        self._recorder = recorder
        self._snapshots = snapshots
        self.publisher = Publisher(new_run_name(), recorder.settings.report_dir)
        self.present: Presence = ()
        """This names the machine of a rank that cannot be heard from, too."""
        self.trace_saved = False
        self._errors = 0
        self._crashing: list[int] = []
        self._for_a_culprits_exit = verdict_within(snapshots.identity.world) + _TO_EXIT

    def name_run(self, run: str) -> None:
        self.publisher = Publisher(run, self.publisher.report_dir)

    def publish(self, verdict: Verdict, local_ranks: LocalRanks | None, *, stops: bool) -> Finding:
        diagnosis = verdict.diagnosis
        topic = f"error-{self._errors}" if stops else f"{diagnosis.severity}-{diagnosis.code}"
        self._errors += stops
        finding, printed = self.publisher.publish(verdict, topic, self._completed(diagnosis))
        limit = self._recorder.settings.section_timeout.total_seconds()
        callbacks.tell(finding, limit, self.publisher.claim, stops=stops)
        self.save_trace()
        others = local_ranks.heartbeats(self._snapshots.now) if local_ranks else {}
        is_blamed = self._recorder.rank in finding.culprits
        blamed = [other for rank, other in others.items() if rank in finding.culprits]
        self._crashing = [other.pid for other in blamed if _is_a_cause(other) and not is_blamed]
        if stops:
            # The blame can also fall on a rank that stayed, for a call that only it made.
            has_left = is_blamed and self._snapshots.leaving.state != RUNNING
            binding = not verdict.recoverable or (has_left and finding.code in _ITS_OWN_END)
            dead = [other for other in others.values() if other.state == DEAD]
            last_words.note(finding, self._time_for_torchrun(blamed + dead), binding=binding)
        for rank, other in others.items():
            unsaved = (other.gone or other.process) and not _was_stopped(other)
            if local_ranks and printed and unsaved:
                saved = self.publisher.save_trace(local_ranks.details(other, _SAVED_CALLS, {}))
                if saved and other.state == DEAD:
                    local_ranks.remove_journal(rank)
        return finding

    def _time_for_torchrun(self, suspects: list[Snapshot]) -> float:
        """The finding goes before a killed rank's silence, and after a crashed one's traceback."""
        if any(map(_process.is_running, self._crashing)):
            return time.time() + self._for_a_culprits_exit
        ends = (one.taken + (1 if _is_a_cause(one) else -1) for one in suspects if one.gone)
        return min(ends, default=time.time() - 1)

    def _completed(self, diagnosis: Diagnosis) -> Diagnosis:
        """A rank that finds a fault by itself, as in a guard, has no snapshots of the others."""
        hosts = {*diagnosis.hosts, *hosts_of(diagnosis.culprits, self.present)}
        step = diagnosis.step or self._recorder.training.steps or None
        return diagnosis._replace(hosts=tuple(sorted(hosts)), step=step)

    def let_culprits_exit_first(self) -> None:
        """A launcher shows the exception of the first rank to exit, which must not be an echo."""
        deadline = time.monotonic() + self._for_a_culprits_exit
        while any(map(_process.is_running, self._crashing)) and time.monotonic() < deadline:
            time.sleep(0.02)
        self._crashing = []

    def printed_by_a_local_rank(self) -> Verdict | None:
        return self.publisher.printed_here(f"error-{self._errors}")

    def save_trace(self) -> None:
        self.trace_saved = self.publisher.save_trace(self._snapshots.details(_SAVED_CALLS, {}))

    def save_flight_record(self, backends: Iterable[Backend]) -> None:
        """torch saves it only after a timeout or an error of its own."""
        with tolerate("saving the flight recorder's dump", Exception):
            if dump := next(filter(None, (backend.flight_record() for backend in backends)), None):
                self.publisher.save_flight_record(self._snapshots.identity.rank, dump)

    def give_up_on(self, finding: Finding, *, on_device: bool = False) -> None:
        """The job has failed. Its stuck ranks on this machine are told, or else killed.

        On a device, any rank can be waiting for a doomed call with the GIL held.
        """
        if self.publisher.claim("failed"):
            me = self._snapshots.identity
            ranks = range(me.world) if on_device else finding.culprits
            with contextlib.closing(LocalRanks(me.run, me.rank)) as local_ranks:
                local_ranks.discover()
                other_processes.kill_frozen(local_ranks, ranks, finding.code)

    def given_up(self) -> bool:
        return self.publisher.is_claimed("failed")
