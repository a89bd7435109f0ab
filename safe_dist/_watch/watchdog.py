"""The watchdog takes this rank's heartbeat, exchanges it, and hands verdicts to the stopper."""

import queue
import socket
import threading
import time

from safe_dist import _log
from safe_dist._diagnose import Conditions, scope
from safe_dist._faults import tolerate
from safe_dist._journal.local_ranks import LocalRanks
from safe_dist._model import codec
from safe_dist._model.snapshot import RUNNING, TERMINATED, Snapshot
from safe_dist._model.verdict import Verdict
from safe_dist._stop.backstop import Backstop
from safe_dist._stop.callbacks import callbacks
from safe_dist._stop.last_words import last_words
from safe_dist._stop.stopper import Stopper
from safe_dist._stop.termination import Termination
from safe_dist._store.client import StoreClient
from safe_dist._store.thread import StoreThread
from safe_dist._trace.recorder import Recorder
from safe_dist._trace.snapshots import Leaving, SnapshotBuilder
from safe_dist._watch.answers import Answers
from safe_dist._watch.comparison import Comparison
from safe_dist._watch.exchange import GOODBYE, SMALL_WORLD, STAND_DOWN, Exchange, history_for
from safe_dist._watch.exit_handshake import LEAVING, LINGER, ExitHandshake
from safe_dist._watch.investigator import Inquiry
from safe_dist._watch.slowness import Slowness
from safe_dist._watch.without_store import LocalInvestigation

_STORE_SILENCE = 1.5
_SILENCE_WORTH_A_NOTICE = 10.0


class Watchdog:
    """Other threads call only the public methods, which set a flag or fill a queue, and ring."""

    def __init__(
        self,
        recorder: Recorder,
        snapshots: SnapshotBuilder,
        stopper: Stopper,
        *,
        backstop: Backstop,
        client: StoreClient,
        store_host: int | None,
    ) -> None:
        self._recorder = recorder
        self._snapshots = snapshots
        self._stopper = stopper
        self._backstop = backstop
        self._store_host = store_host
        me = snapshots.identity
        self._exchange = Exchange(me.run, me.rank, me.world, _log.say)
        self._comparison = Comparison(recorder)
        self._local_ranks = LocalRanks(me.run, me.rank)
        self._slowness = Slowness(recorder, snapshots, self._exchange.beat)
        self._answers = Answers(self._exchange, snapshots, self._local_ranks, self._slowness)
        self._local = LocalInvestigation(snapshots, self._local_ranks, self._slowness)
        self._store = StoreThread(client)
        self._exit = ExitHandshake(self._exchange, self._store, client, stopper)
        self._termination = Termination(recorder, stopper)
        self._standing_down = False
        self._answered_at = 0.0
        self._reports: queue.SimpleQueue[Verdict] = queue.SimpleQueue()
        self._unconfirmed: dict[Verdict, float] = {}
        self._alarm, self._bell = socket.socketpair()
        self._bell.setblocking(False)
        self._thread = threading.Thread(target=self._run, name="safe_dist-watchdog", daemon=True)

    def start(self) -> None:
        self._recorder.journal.publish(codec.encode_snapshot(self._snapshots.heartbeat()))
        self._thread.start()

    def wake(self, report: Verdict | None = None) -> None:
        if report:
            self._reports.put(report)
        with tolerate("waking the watchdog", OSError):
            self._bell.send(b".")

    def insist(self) -> None:
        self._comparison.insist()
        self.wake()

    def stand_down(self) -> None:
        self._standing_down = True
        self.wake()

    def leave(self, *, linger: bool) -> None:
        self._exit.begin(linger=linger)
        self.wake()
        patience = LINGER + 2 * self._exchange.beat + 2
        while self._thread.is_alive() and time.monotonic() < (self._exit.deadline or 0) + patience:
            self._thread.join(0.5)

    def _run(self) -> None:
        try:
            self._watch()
            self._say_goodbye()
        except BaseException as error:
            reason = f"its watchdog failed ({type(error).__name__}: {error})"
            self._recorder.hooks.stand_down(reason)
            with tolerate("telling the other ranks to stand down", Exception):
                self._exchange.announce(STAND_DOWN)
                self._exit.send(self._exchange.beat)
        self._stopper.peers_spared = False
        self._termination.close()
        self._store.close()
        self._local_ranks.close()
        self._alarm.close()
        self._bell.close()

    def _watch(self) -> None:
        exchange = self._exchange
        beats = 0
        while not self._standing_down:
            beats += 1
            if beats in (2, 8):
                self._local_ranks.discover()
            heartbeat, done = self._beat()
            if done:
                return
            waiting = any(0 < wait.age < 1 for wait in heartbeat.waits)
            pause = exchange.pause(self._snapshots.now, waiting=waiting)
            about_to_go = heartbeat.gone and not self._stopper.peers_spared
            self._sleep(min(pause, exchange.beat * LEAVING) if about_to_go else pause)

    def _sleep(self, seconds: float) -> None:
        terminated = self._termination.sleep(seconds, self._alarm)
        if terminated and self._snapshots.leaving.state == RUNNING:
            self._snapshots.leaving = Leaving(TERMINATED, when=self._termination.came_at)

    def _beat(self) -> tuple[Snapshot, bool]:
        exchange = self._exchange
        stopper = self._stopper
        published, text = self._publish()
        now = self._snapshots.now
        heartbeat = scope.still_open(published, [error.verdict for error in stopper.errors])
        everyone = heartbeat.gone and exchange.world <= SMALL_WORLD
        watched = set(range(exchange.world)) if everyone else exchange.ring_peers(heartbeat)
        watched.discard(heartbeat.rank)
        suspicious = self._suspicious(heartbeat)
        if suspicious or not exchange.lease.vacant:
            self._answers.relay_dead_ranks()
        if not self._store.lost:
            self._talk(published, text, watched, suspicious)
        peers = exchange.peers(watched)
        cut_off = self._store.lost or now - self._answered_at > _STORE_SILENCE + exchange.beat
        if cut_off:
            peers = self._work_without_store(published, suspicious)
        if not stopper.fatal and (stopper.stops or "collective-mismatch" not in stopper.reported):
            self._comparison.compare(peers.values(), stopper.reported, now)
        self._act(cut_off)
        self._slowness.review(heartbeat, peers.values(), self._inquiry(cut_off=cut_off))
        self._follow_up(heartbeat)
        heartbeat = heartbeat._replace(disagrees=self._comparison.disagrees)
        if self._termination.since is not None and not stopper.errors:
            return heartbeat, False  # SIGTERM ends the process, once there is nothing to explain.
        busy = bool(exchange.busy or self._unconfirmed or not self._reports.empty())
        busy |= self._has_news_of_a_nan(heartbeat)
        done = self._exit.is_over(heartbeat, peers, everyone=everyone and not cut_off, busy=busy)
        return heartbeat, done

    def _publish(self) -> tuple[Snapshot, str]:
        exchange = self._exchange
        self._snapshots.tick(exchange.beat + 0.75)
        self._backstop.push()
        now = self._snapshots.now
        if exchange.request:
            self._answers.answer(exchange.request, may_signal=self._stopper.stops)
            self._comparison.answered(now)
        if exchange.interrupted:
            exchange.interrupted = False
            self._comparison.insist()
        # A leader's open question keeps the others from leaving.
        asking = bool(exchange.investigator.ask) and now - self._answered_at < _STORE_SILENCE
        heartbeat = exchange.stamp(self._slowness.stamp(self._snapshots.heartbeat()))
        heartbeat = heartbeat._replace(disagrees=self._comparison.disagrees or asking)
        text = codec.encode_snapshot(heartbeat)
        self._recorder.journal.publish(text)
        while not self._reports.empty():
            exchange.announce(report := self._reports.get())
            self._unconfirmed[report] = now
        return heartbeat, text

    def _has_news_of_a_nan(self, heartbeat: Snapshot) -> bool:
        return heartbeat.non_finite is not None and "non-finite" not in self._stopper.reported

    def _suspicious(self, heartbeat: Snapshot) -> bool:
        for_long = 1.2 * self._exchange.beat
        return (
            heartbeat.disagrees
            or (heartbeat.gone and not self._stopper.fatal)
            or any(w.failed or (w.age >= for_long and not w.excused) for w in heartbeat.waits)
            or self._has_news_of_a_nan(heartbeat)
            or self._slowness.suspicious
        )

    def _inquiry(self, *, cut_off: bool) -> Inquiry:
        settings = self._recorder.settings
        closed = self._store.lost and self._exchange.goodbye is None
        host = self._store_host if closed else None
        return Inquiry(
            conditions=Conditions(settings.max_wait.total_seconds(), cut_off, host),
            warn_after=settings.warn_after.total_seconds(),
            stops=self._stopper.stops,
            verdicts=self._stopper.verdicts,
            ignore=settings.ignore,
            max_idle=settings.max_idle.total_seconds() if settings.max_idle else 0.0,
        )

    def _talk(self, heartbeat: Snapshot, text: str, watched: set[int], suspicious: bool) -> None:
        exchange = self._exchange
        now = self._snapshots.now
        if not self._store.busy:
            self._store.send(exchange.plan(heartbeat, text, watched, suspicious, now))
        if (answer := self._store.receive(0.8 * exchange.beat)) is None:
            return
        self._answered_at = now
        began = time.thread_time()
        if exchange.absorb(answer, self._inquiry(cut_off=False), now):
            exchange.rest(now, time.thread_time() - began)
        if exchange.goodbye:
            exchange.add("gone", ".")
            self._exit.send(exchange.beat)
            self._store.lost = True

    def _work_without_store(self, own: Snapshot, suspicious: bool) -> dict[int, Snapshot | None]:
        now = self._snapshots.now
        cut_off_for = now - self._answered_at
        if printed := self._stopper.findings.printed_by_a_local_rank():
            self._stopper.act_on(printed)
        elif suspicious:
            inquiry = self._inquiry(cut_off=True)
            verdict = self._local.step(own, self._exchange.departed(), cut_off_for, inquiry)
            if self._local.looked:
                self._comparison.answered(now)
            if verdict:
                self._exchange.announce(verdict)
                self._stopper.act_on(verdict, self._local_ranks)
        if self._store.lost or cut_off_for > _SILENCE_WORTH_A_NOTICE:
            self._local.mention_lost_store(self._recorder.journal.serial)
        return dict(self._local_ranks.heartbeats(now))

    def _act(self, cut_off: bool) -> None:
        # A rank's own report waits for its turn in the store's list, so all act on the same error.
        now = self._snapshots.now
        due = [report for report, since in self._unconfirmed.items() if cut_off or now - since > 1]
        for verdict in self._exchange.verdicts + due:
            self._unconfirmed.pop(verdict, None)
            if verdict == STAND_DOWN:
                self._recorder.hooks.stand_down("")
            else:
                self._stopper.act_on(verdict, self._local_ranks)

    def _follow_up(self, heartbeat: Snapshot) -> None:
        """An error and a SIGTERM each need looking after at every beat."""
        stopper = self._stopper
        now = self._snapshots.now
        callbacks.mention_slow_ones()
        if not stopper.errors and self._termination.since is None:
            return
        local = self._local_ranks.heartbeats(now).values()
        spared = bool(stopper.spared_work())
        if not stopper.unsettled:
            last_words.withdraw()
        if stopper.errors:
            stopper.cut_doomed_calls()
            stopper.end_if_abandoned([*self._exchange.departed(), *local])
            # Two ranks must not end up staying for each other.
            waits = self._exit.deadline is not None or any(w.blocked for w in heartbeat.waits)
            self._exchange.tell_spared(spared and (not waits or bool(callbacks.running())))
            stopper.peers_spared = not self._store.lost and self._exchange.others_spared(now)
        trouble = (
            heartbeat.disagrees
            or any(wait.failed for wait in heartbeat.waits)
            or any(other.gone and other.state != TERMINATED for other in local)
        )
        waiting = bool(self._recorder.pending)
        blocked = any(wait.blocked or wait.failed for wait in heartbeat.waits)
        self._termination.consider(spared=spared, trouble=trouble, waiting=waiting, blocked=blocked)

    def _say_goodbye(self) -> None:
        exchange = self._exchange
        self._snapshots.tick(exchange.beat)
        details = self._snapshots.details(history_for(exchange.world), {})
        details = details._replace(answered=GOODBYE)
        heartbeat = codec.encode_snapshot(details._replace(history=details.history[-1:]))
        self._recorder.journal.publish(heartbeat)
        hosts = self._store_host == details.rank
        self._exit.say_goodbye(details, heartbeat, hosts_store=hosts, local_ranks=self._local_ranks)
