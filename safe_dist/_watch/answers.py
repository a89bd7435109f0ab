"""A rank gives the leader its details, and those of the local ranks that cannot."""

from safe_dist._journal.local_ranks import LocalRanks
from safe_dist._model import codec
from safe_dist._model.snapshot import DEAD
from safe_dist._stop.other_processes import with_stacks, with_workers
from safe_dist._trace.snapshots import SnapshotBuilder
from safe_dist._trace.threads import awaited_workers
from safe_dist._watch.exchange import Exchange, history_for
from safe_dist._watch.investigator import Ask
from safe_dist._watch.slowness import Slowness


class Answers:
    """Only the watchdog's thread uses this."""

    def __init__(
        self, exchange: Exchange, snapshots: SnapshotBuilder, local: LocalRanks, slowness: Slowness
    ) -> None:
        self._slowness = slowness
        self._exchange = exchange
        self._snapshots = snapshots
        self._local_ranks = local
        self._history = history_for(exchange.world)
        self._relayed: set[int] = set()

    def answer(self, ask: Ask, *, may_signal: bool) -> None:
        """Fetching a stack takes a signal, which can cut a sleep short."""
        exchange = self._exchange
        now = self._snapshots.now
        focus = dict(ask.focus)
        stuck = ask.stuck if may_signal else ()
        local = self._local_ranks.heartbeats(now)
        # The lowest rank that can speak does so for the machine.
        if all(
            rank > exchange.rank or other.gone or other.process for rank, other in local.items()
        ):
            for rank, other in local.items():
                looks_back = any(group.name in focus for group in other.groups)
                if other.process or (other.gone and looks_back):
                    details = self._local_ranks.details(other, self._history, focus)
                    details = with_stacks(self._local_ranks, details) if rank in stuck else details
                    text = codec.encode_snapshot(details._replace(answered=ask.id))
                    exchange.post(f"detail/{rank}", text)
        own = self._slowness.stamp(self._snapshots.details(self._history, focus), in_detail=True)
        exchange.answer(with_workers(own, awaited_workers()) if own.rank in stuck else own, now)

    def relay_dead_ranks(self) -> None:
        if not (dead := self._local_ranks.dead() - self._relayed):
            return
        self._relayed |= dead
        for rank, heartbeat in self._local_ranks.heartbeats(self._snapshots.now).items():
            if rank in dead and heartbeat.state == DEAD:
                details = self._local_ranks.details(heartbeat, self._history, {})
                self._exchange.post(f"detail/{rank}", codec.encode_snapshot(details))
                text = codec.encode_snapshot(details._replace(history=details.history[-4:]))
                self._exchange.post(f"heartbeat/{rank}", text)
