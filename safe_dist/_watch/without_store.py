"""Diagnosis when the store is gone or frozen: from this machine's journals, and the local clock."""

from collections.abc import Collection
from typing import Protocol

from safe_dist import _log
from safe_dist._diagnose import Conditions
from safe_dist._journal.local_ranks import LocalRanks
from safe_dist._model.finding import Diagnosis
from safe_dist._model.snapshot import Snapshot
from safe_dist._settings import Settings
from safe_dist._trace.snapshots import SnapshotBuilder
from safe_dist._watch.investigator import Investigator

_HISTORY = 128
_ONE_MORE_BEAT = 0.3


class _Owner(Protocol):
    settings: Settings

    @property
    def reported(self) -> Collection[str]: ...


class LocalInvestigation:
    def __init__(self, me: Snapshot, local_ranks: LocalRanks) -> None:
        self._me, self._local_ranks = me, local_ranks
        self._investigator = Investigator("local", self._notify)
        self._speaks = False
        self.looked = False

    def _notify(self, text: str) -> None:
        if self._speaks:
            _log.say(text)

    def step(
        self,
        own: Snapshot,
        known: dict[int, Snapshot],
        local: dict[int, Snapshot],
        cut_off_for: float,
        conditions: Conditions,
        owner: _Owner,
        snapshots: SnapshotBuilder,
    ) -> Diagnosis | None:
        investigator, now = self._investigator, snapshots.now
        self._speaks = not any(r < own.rank and s.waits and not s.gone for r, s in local.items())
        # Remote ranks were last known to be working when the store fell silent.
        others = [
            known.get(rank) or Snapshot(rank, own.world, silent=max(cut_off_for, 1.5))
            for rank in range(own.world)
            if rank != own.rank
        ]
        self.looked = False
        if (ask := investigator.ask) is None:
            warn_after = owner.settings.warn_after.total_seconds()
            investigator.review([own, *others], conditions, owner.reported, warn_after, now)
        elif now - investigator.asked_at >= _ONE_MORE_BEAT:
            self.looked, focus = True, dict(ask.focus)
            stuck = ask.stuck if owner.settings.on_error != "warn" else ()
            details = [
                self._local_ranks.details(other, _HISTORY, focus, stack=other.rank in stuck)
                if other.rank in local
                else other
                for other in others
            ]
            details.append(snapshots.details(_HISTORY, focus))
            return investigator.conclude(details, conditions, owner.reported, now)
        return None
