"""When the store is gone or frozen, a rank diagnoses from this machine's journals and its clock."""

from safe_dist import _log
from safe_dist._diagnose.inquiry import Inquiry
from safe_dist._journal.local_ranks import LocalRanks
from safe_dist._model.protocol import BEAT, beat_for
from safe_dist._model.snapshot import Snapshot
from safe_dist._model.verdict import Verdict
from safe_dist._rank.evidence.snapshots import SnapshotBuilder
from safe_dist._rank.stop.other_processes import with_stacks
from safe_dist._rank.watch.investigator import Investigator

_HISTORY = 128
_ONE_MORE_BEAT = 0.3


class LocalInvestigation:
    """Only the watchdog's thread uses this."""

    def __init__(self, snapshots: SnapshotBuilder, local_ranks: LocalRanks) -> None:
        self._snapshots = snapshots
        self._local_ranks = local_ranks
        self._investigator = Investigator("local", self._notify)
        self._speaks = False
        self.looked = False
        self._next_review = 0.0
        self._calls_when_lost: int | None = None
        self._mentioned = False

    def mention_lost_store(self, calls: int) -> None:
        """Every job loses its store as it ends, so only one that makes further calls is told."""
        if self._calls_when_lost is None:
            self._calls_when_lost = calls
        if calls > self._calls_when_lost + 1 and not self._mentioned:
            self._mentioned = True
            rank = self._snapshots.identity.rank
            local = self._local_ranks.heartbeats(self._snapshots.now)
            if not any(other < rank and not seen.gone for other, seen in local.items()):
                _log.say(
                    f"rank {rank} has lost the job's store: calls are still timed, but compared "
                    "only among the ranks on one machine"
                )

    def _notify(self, text: str) -> None:
        if self._speaks:
            _log.say(text)

    def step(
        self, own: Snapshot, departed: list[Snapshot], cut_off_for: float, inquiry: Inquiry
    ) -> Verdict | None:
        investigator = self._investigator
        now = self._snapshots.now
        ask = investigator.ask
        self.looked = ask is not None and now - investigator.asked_at >= _ONE_MORE_BEAT
        if not (self.looked if ask else now >= self._next_review):
            return None
        local = self._local_ranks.heartbeats(now)
        known = {snapshot.rank: snapshot for snapshot in departed} | local
        self._speaks = not any(r < own.rank and s.waits and not s.gone for r, s in local.items())
        # Remote ranks were last known to be working when the store fell silent.
        others = [
            known.get(rank) or Snapshot(rank, own.world, silent=max(cut_off_for, 1.5))
            for rank in range(own.world)
            if rank != own.rank
        ]
        if ask is None:
            # A review keeps the GIL for a time that grows with the job.
            self._next_review = now + beat_for(own.world) - BEAT
            investigator.review([own, *others], inquiry, now)
            return None
        focus = dict(ask.focus)

        def in_detail(other: Snapshot) -> Snapshot:
            details = self._local_ranks.details(other, _HISTORY, focus)
            stuck = inquiry.stops and other.rank in ask.stuck
            return with_stacks(self._local_ranks, details) if stuck else details

        details = [in_detail(other) if other.rank in local else other for other in others]
        details.append(self._snapshots.details(_HISTORY, focus))
        return investigator.conclude(details, inquiry, now)
