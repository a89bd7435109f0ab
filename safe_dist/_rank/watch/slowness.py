"""The watchdog notices here that this rank is slow, or that the job has come to rest."""

from collections.abc import Collection

from safe_dist._checks.idleness import idleness
from safe_dist._checks.idleness.rest import RestClock
from safe_dist._checks.straggler.pace import PaceWatch
from safe_dist._model.snapshot import Snapshot
from safe_dist._rank.evidence import main_thread
from safe_dist._rank.evidence.snapshots import SnapshotBuilder
from safe_dist._rank.trace.recorder import Recorder
from safe_dist._rank.watch.investigator import Inquiry


class Slowness:
    """Only the watchdog's thread uses this."""

    def __init__(self, recorder: Recorder, snapshots: SnapshotBuilder, beat: float) -> None:
        self._recorder = recorder
        self._snapshots = snapshots
        self._pace = PaceWatch(recorder.stopwatch, beat)
        self._rest = RestClock(snapshots)
        self.all_at_rest = False

    def stamp(self, snapshot: Snapshot, *, in_detail: bool = False) -> Snapshot:
        at_rest = self._rest.read(self._recorder.settings.section_timeout.total_seconds())
        pace = self._pace.in_detail() if in_detail else self._pace.pace
        return snapshot._replace(at_rest=at_rest, pace=pace)

    def review(self, own: Snapshot, peers: Collection[Snapshot | None], inquiry: Inquiry) -> None:
        """`peers` are the ring peers' heartbeats, which are all that a healthy job reads."""
        if inquiry.wants("straggler"):
            self._pace.compare(own, peers, inquiry.warn_after, self._snapshots.now)
            self._pace.update(inquiry.warn_after, main_thread.line())
        else:
            self._pace.stop()
        self.all_at_rest = False
        if own.at_rest and not own.gone:
            known = [own, *filter(None, peers)]
            self.all_at_rest = bool(idleness.level(known, inquiry.idle_limits))

    @property
    def lags(self) -> bool:
        return self._pace.suspicious(self._snapshots.now)
