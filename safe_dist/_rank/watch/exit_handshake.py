"""A rank that leaves has a last comparison, waits for any rank that is saving, and says goodbye."""

import time

from safe_dist._diagnose.inquiry import Inquiry
from safe_dist._journal.local_ranks import LocalRanks
from safe_dist._model import codec
from safe_dist._model.protocol import BEAT, blocks, verdict_within
from safe_dist._model.snapshot import CRASHED, DEAD, DESTROYED, TERMINATED, Snapshot
from safe_dist._rank.stop.callbacks import callbacks
from safe_dist._rank.stop.stopper import Stopper
from safe_dist._rank.watch.comparison import may_leave
from safe_dist._rank.watch.exchange import STAND_DOWN, Exchange
from safe_dist._rank.watch.speaker import LEAVING
from safe_dist._store.client import StoreClient
from safe_dist._store.folder import FolderClient
from safe_dist._store.thread import StoreThread

LINGER = 2.0
_FOR_AN_INVESTIGATION = 8.0


class ExitHandshake:
    """The leaving thread calls `begin` and reads `deadline`. The watchdog does the rest."""

    def __init__(
        self, exchange: Exchange, store: StoreThread, client: StoreClient, stopper: Stopper
    ) -> None:
        self._exchange = exchange
        self._store = store
        self._client = client
        self._stopper = stopper
        self._began = 0.0
        self._lingers = False
        self.deadline: float | None = None

    def begin(self, *, linger: bool) -> None:
        self._began = time.monotonic()
        self._lingers = linger
        self.deadline = self._began + LINGER * linger

    def is_over(
        self, own: Snapshot, peers: dict[int, Snapshot | None], *, everyone: bool, busy: bool
    ) -> bool:
        # The script may have begun to leave after this beat took its heartbeat.
        if self.deadline is None or (self._lingers and not own.gone):
            return False
        stopper = self._stopper
        # The watchdog is what keeps the launcher's SIGTERM from a callback.
        calling_back = stopper.errors and callbacks.running()
        if own.gone and (
            calling_back or self._a_peer_may_be_saving() or self._awaits_its_device(own)
        ):
            self.deadline = time.monotonic() + LINGER
            return False
        # On a busy machine, looking into a difference can take longer than the usual wait.
        now = time.monotonic()
        in_doubt = busy or any(one.disagrees for one in (own, *peers.values()) if one)
        if own.gone and in_doubt and now < self._began + _FOR_AN_INVESTIGATION:
            self.deadline = max(self.deadline, now + LINGER / 2)
        failed = stopper.fatal or (stopper.errors and own.state == CRASHED)
        if failed or now >= self.deadline:
            return True
        inquiry = Inquiry(verdicts=self._stopper.verdicts)
        return own.gone and not busy and may_leave(own, peers, everyone, inquiry)

    def _a_peer_may_be_saving(self) -> bool:
        """This rank's exit would make the launcher end that one."""
        stopper = self._stopper
        # A script that recovers destroys its group only to make the next.
        recovers = stopper.left_by_destroy and not stopper.fatal
        if not stopper.errors or recovers or self._store.lost:
            return False
        return stopper.peers_spared or stopper.may_yet_hear_of_a_save()

    def _awaits_its_device(self, own: Snapshot) -> bool:
        """torch would wait for these calls too, with nobody left to say why they never finish."""
        timed = own.state == DESTROYED and self._stopper.stops and not self._stopper.fatal
        return timed and any(wait.on_device and not wait.excused for wait in own.waits)

    def send(self, patience: float, reads: list[str] | None = None) -> dict[str, bytes] | None:
        """This sends whatever has been posted. The answer is None if the store gives none."""
        if self._store.lost or (self._store.busy and self._store.receive(patience) is None):
            return None
        self._store.send(self._exchange.outbox.flush(reads or []))
        return self._store.receive(patience)

    def say_goodbye(self, details: Snapshot, *, hosts_store: bool, local_ranks: LocalRanks) -> None:
        exchange = self._exchange
        outbox = exchange.outbox
        outbox.post(f"detail/{details.rank}", codec.encode_snapshot(details))
        if not details.gone:
            exchange.announce(STAND_DOWN)
        if hosts_store:
            outbox.post("bye", codec.encode_snapshot(details))
            outbox.ring(blocks(exchange.world))
        outbox.add("gone", ".")
        self.send(1)
        if hosts_store or isinstance(self._client, FolderClient):
            # The store goes with its host, so the others must first read why.
            patience = LINGER + verdict_within(exchange.world) - 1
            self._await_the_others(patience * hosts_store, local_ranks)

    def _await_the_others(self, patience: float, local_ranks: LocalRanks) -> None:
        exchange = self._exchange
        deadline = time.monotonic() + patience
        while answer := self.send(1, ["gone"]):
            gone = len(answer[f"{exchange.outbox.prefix}gone"])
            if isinstance(self._client, FolderClient) and gone >= exchange.world:
                self._client.remove(exchange.run)
            lost = sum(s.state in (DEAD, TERMINATED) for s in local_ranks.heartbeats(0).values())
            if gone + lost >= exchange.world or time.monotonic() >= deadline:
                break
            time.sleep(BEAT * LEAVING)
