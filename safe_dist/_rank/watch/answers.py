"""A rank gives the leader its details, and a speaker those of the local ranks that cannot."""

from safe_dist._journal.local_ranks import LocalRanks
from safe_dist._model import codec
from safe_dist._model.ranks import size
from safe_dist._model.snapshot import DEAD, Snapshot
from safe_dist._rank.evidence.snapshots import SnapshotBuilder
from safe_dist._rank.evidence.threads import awaited_workers
from safe_dist._rank.stop.other_processes import with_stacks, with_workers
from safe_dist._rank.watch.exchange import Exchange, history_for, is_asked
from safe_dist._rank.watch.investigator import Ask


class Answers:
    """Only the watchdog's thread uses this."""

    def __init__(self, exchange: Exchange, snapshots: SnapshotBuilder, local: LocalRanks) -> None:
        self._exchange = exchange
        self._snapshots = snapshots
        self._local_ranks = local
        self._answered: dict[int, str] = {}
        self._relayed: set[int] = set()

    def _owes(self, ask: Ask, rank: int) -> bool:
        return self._answered.get(rank) != ask.id and is_asked(ask, rank)

    def _post(self, ask: Ask, details: Snapshot) -> None:
        self._answered[details.rank] = ask.id
        text = codec.encode_snapshot(details._replace(answered=ask.id))
        self._exchange.outbox.post(f"detail/{details.rank}", text)

    def answer(self, ask: Ask, *, may_signal: bool) -> bool:
        """This returns whether it gave this rank's own details just now.

        Fetching a stack takes a signal, which can cut a sleep short.
        """
        focus = dict(ask.focus)
        stuck = ask.stuck if may_signal else ()
        history = history_for(size(ask.ranks))
        local = self._local_ranks
        if speaker := self._exchange.speaker:
            mute = (r for r in local.ranks() if r not in speaker.notes and self._owes(ask, r))
            for rank, other in local.heartbeats(self._snapshots.now, mute).items():
                if other.process or other.gone:
                    details = local.details(other, history, focus)
                    self._post(ask, with_stacks(local, details) if rank in stuck else details)
        if not self._owes(ask, self._exchange.rank):
            return False
        own = self._snapshots.details(history, focus, ask.values_key)
        self._post(ask, with_workers(own, awaited_workers()) if own.rank in stuck else own)
        return True

    def relay_dead_ranks(self) -> None:
        """The store keeps this for when no rank is left on the machine."""
        if not (dead := self._local_ranks.dead() - self._relayed):
            return
        self._relayed |= dead
        outbox = self._exchange.outbox
        for rank, heartbeat in self._local_ranks.heartbeats(self._snapshots.now, dead).items():
            if heartbeat.state == DEAD:
                details = self._local_ranks.details(heartbeat, history_for(heartbeat.world), {})
                outbox.post(f"detail/{rank}", codec.encode_snapshot(details))
                text = codec.encode_snapshot(details._replace(history=details.history[-4:]))
                outbox.post(f"heartbeat/{rank}", text)
                self._answered.pop(rank, None)
