"""The watchdog takes this rank's heartbeat, exchanges it, and hands verdicts to the stopper."""

import queue
import threading
import time

from safe_dist import _log
from safe_dist._diagnose import Conditions, scope
from safe_dist._diagnose.inquiry import Inquiry
from safe_dist._faults import tolerate
from safe_dist._journal.layout import SLOT_SIZE
from safe_dist._journal.local_ranks import LocalRanks
from safe_dist._model import codec
from safe_dist._model.protocol import BEAT, SMALL_WORLD, block_of, verdict_within
from safe_dist._model.snapshot import RUNNING, TERMINATED, Snapshot
from safe_dist._model.verdict import Verdict
from safe_dist._rank.evidence.snapshots import Leaving, SnapshotBuilder
from safe_dist._rank.stop.backstop import Backstop
from safe_dist._rank.stop.callbacks import callbacks
from safe_dist._rank.stop.last_words import last_words
from safe_dist._rank.stop.stopper import Stopper
from safe_dist._rank.stop.termination import Termination
from safe_dist._rank.trace.recorder import Recorder
from safe_dist._rank.watch.answers import Answers
from safe_dist._rank.watch.bell import Bell
from safe_dist._rank.watch.comparison import Comparison
from safe_dist._rank.watch.exchange import STAND_DOWN, Exchange, history_for
from safe_dist._rank.watch.exit_handshake import LINGER, ExitHandshake
from safe_dist._rank.watch.leader import GOODBYE
from safe_dist._rank.watch.machine import FROZEN_AFTER, Machine
from safe_dist._rank.watch.notes import ALARMED, CALM, UNEASY, Note, long_wait
from safe_dist._rank.watch.openings import Openings
from safe_dist._rank.watch.slowness import Slowness
from safe_dist._rank.watch.speaker import LEAVING
from safe_dist._rank.watch.without_store import LocalInvestigation
from safe_dist._store.client import StoreClient
from safe_dist._store.thread import StoreThread

_LONGEST_STEP = 1.0
"""A longer time between beats is taken for a suspension."""
_STORE_SILENCE = 1.5
_SAMPLES_OF_A_LINE = 24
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
        self._comparison = Comparison(recorder)
        self._local_ranks = LocalRanks(me.run, me.rank)
        self._bell = Bell(me.run, me.rank)
        machine = Machine(self._local_ranks, recorder.journal, self._bell)
        self._exchange = Exchange(me, machine, _log.say)
        self._slowness = Slowness(self._exchange.beat)
        self._suspicions: set[str] = set()
        self._answers = Answers(self._exchange, snapshots, self._local_ranks)
        self._local = LocalInvestigation(snapshots, self._local_ranks)
        self._openings = Openings(self._exchange.beat, self._bell.ring)
        self._store = StoreThread(client)
        self._exit = ExitHandshake(self._exchange, self._store, client, stopper)
        self._termination = Termination(recorder, stopper)
        self._standing_down = False
        self._census = ""
        self._reports: queue.SimpleQueue[Verdict] = queue.SimpleQueue()
        self._unconfirmed: dict[Verdict, float] = {}
        self._thread = threading.Thread(target=self._run, name="safe_dist-watchdog", daemon=True)

    def start(self) -> None:
        self._recorder.journal.publish(codec.encode_snapshot(self._snapshots.heartbeat()))
        self._thread.start()

    def wake(self, report: Verdict | None = None) -> None:
        if report:
            self._reports.put(report)
        self._bell.ring()

    def insist(self) -> None:
        self._comparison.insist()
        self.wake()

    def tell_of_a_section(self) -> None:
        if self._thread.is_alive():
            self._openings.tell()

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
                self._exit.send(BEAT)
        self._stopper.peers_spared = False
        self._termination.close()
        self._store.close()
        self._local_ranks.close()
        self._bell.close()

    def _watch(self) -> None:
        while not self._standing_down:
            with self._openings.held() as section_opens:
                heartbeat, done = self._beat()
                if section_opens:
                    self._exchange.post_heartbeats()
                    self._talk(self._snapshots.now)
            if done:
                return
            self._sleep(min(self._pause(heartbeat), self._exchange.pause(self._snapshots.now)))

    def _pause(self, heartbeat: Snapshot) -> float:
        if self._is_about_to_go(heartbeat):
            return BEAT * LEAVING
        if self._store.busy and self._exchange.unanswered(self._snapshots.now) < _STORE_SILENCE:
            return BEAT * LEAVING
        if any(0 < wait.age < 1 for wait in heartbeat.waits):
            return BEAT / 2
        afoot = heartbeat.waits or heartbeat.disagrees or heartbeat.gone or self._stopper.errors
        # Each beat samples the main thread's line, and a straggler's report needs enough samples.
        warn_after = self._recorder.settings.warn_after.total_seconds()
        return BEAT if afoot or warn_after < _SAMPLES_OF_A_LINE * 2 * BEAT else 2 * BEAT

    def _is_about_to_go(self, heartbeat: Snapshot) -> bool:
        return heartbeat.gone and not self._stopper.peers_spared

    def _sleep(self, seconds: float) -> None:
        terminated = self._termination.sleep(seconds, self._bell.socket)
        self._bell.silence()
        if terminated and self._snapshots.leaving.state == RUNNING:
            self._snapshots.leaving = Leaving(TERMINATED, when=self._termination.came_at)

    def _beat(self) -> tuple[Snapshot, bool]:
        exchange = self._exchange
        stopper = self._stopper
        self._snapshots.tick(_LONGEST_STEP)
        self._backstop.push()
        now = self._snapshots.now
        self._listen(now)
        published = self._snapshots.heartbeat()
        published = published._replace(disagrees=self._comparison.disagrees)
        heartbeat = scope.still_open(published, [error.verdict for error in stopper.errors])
        note = self._note(heartbeat)
        # A leader's open question keeps the others from leaving.
        asking = exchange.busy and not exchange.lost and exchange.unanswered(now) < _STORE_SILENCE
        exchange.publish(published._replace(disagrees=True) if asking else published, note, now)
        if self._recorder.journal.out_of_date:
            # The machine's other ranks would take this one for frozen.
            size = f"{len(published.groups)} groups, is over {SLOT_SIZE >> 10} KiB"
            self._recorder.hooks.stand_down(f"its heartbeat, with {size}")
        self._talk(now)
        peers = exchange.peers()
        cut_off = self._store.lost or exchange.unanswered(now) > _STORE_SILENCE + exchange.beat
        if cut_off:
            peers = self._work_without_store(published, suspicious=note.concern != CALM)
        inquiry = self._inquiry(cut_off=cut_off)
        self._suspicions = inquiry.suspicions(heartbeat, list(filter(None, peers.values())))
        if "straggler" in self._suspicions:
            self._slowness.suspect(inquiry.warn_after, now)
        if not stopper.fatal and (stopper.stops or "collective-mismatch" not in stopper.reported):
            self._comparison.compare(peers.values(), self._suspicions, now)
        self._act(cut_off)
        for code in stopper.reported:
            self._recorder.checks.stop(code)
        self._follow_up(heartbeat)
        if self._comparison.disagrees and not heartbeat.disagrees:
            self._bell.ring()
        heartbeat = heartbeat._replace(disagrees=self._comparison.disagrees)
        if self._termination.since is not None and not stopper.errors:
            return heartbeat, False  # SIGTERM ends the process, once there is nothing to explain.
        busy = bool(exchange.busy or self._unconfirmed or not self._reports.empty())
        busy |= self._has_news_of_a_nan(heartbeat)
        everyone = heartbeat.gone and exchange.world <= SMALL_WORLD and not cut_off
        return heartbeat, self._exit.is_over(heartbeat, peers, everyone=everyone, busy=busy)

    def _listen(self, now: float) -> None:
        """This takes in what has come since the last beat, and answers the leader."""
        exchange = self._exchange
        exchange.listen(now)
        self._mind_the_alarm(now)
        if exchange.census not in ("", self._census):
            self._census = exchange.census
            self._comparison.counted(now)
        if (speaker := exchange.speaker) and (exchange.census or not speaker.lease.vacant):
            self._answers.relay_dead_ranks()
        if speaker and speaker.interrupted:
            speaker.interrupted = False
            self._comparison.insist()
        if exchange.ask and self._answers.answer(exchange.ask, may_signal=self._stopper.stops):
            self._comparison.answered(now)
        while not self._reports.empty():
            exchange.announce(report := self._reports.get())
            self._unconfirmed[report] = now

    def _mind_the_alarm(self, now: float) -> None:
        exchange = self._exchange
        store = self._store
        if (speaker := exchange.speaker) is None or store.lost:
            store.stop_listening()
            return
        # A rank that speaks only until a lower one has found it needs no second connection.
        if exchange.is_first or now - speaker.since > FROZEN_AFTER:
            store.listen(exchange.outbox.alarm(block_of(exchange.rank)), self._bell.ring)
        if alarm := store.alarm:
            if alarm.has_rung():
                speaker.read_by(now)
            speaker.hears_the_alarm = alarm.parked

    def _has_news_of_a_nan(self, heartbeat: Snapshot) -> bool:
        return heartbeat.non_finite is not None and "non-finite" not in self._stopper.reported

    def _note(self, heartbeat: Snapshot) -> Note:
        slow = self._slowness.lags(self._snapshots.now) and "straggler" in self._suspicions
        alarmed = (
            heartbeat.disagrees
            or (heartbeat.gone and not self._stopper.fatal)
            or any(wait.failed for wait in heartbeat.waits)
            or self._has_news_of_a_nan(heartbeat)
            or slow
        )
        waited = max((wait.age for wait in heartbeat.waits if not wait.excused), default=0.0)
        uneasy = waited >= long_wait(heartbeat.world) or "job-stalled" in self._suspicions
        concern = ALARMED if alarmed else UNEASY if uneasy else CALM
        return Note(concern, waited, slow, leaving=self._is_about_to_go(heartbeat))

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

    def _talk(self, now: float) -> None:
        exchange = self._exchange
        store = self._store
        answer = None
        if not (store.lost or store.busy or exchange.lost) and (batch := exchange.plan(now)):
            store.send(batch)
        if store.busy and (answer := store.receive(0.8 * BEAT)) is None:
            exchange.await_the_store(now)
        elif answer is not None:
            began = time.thread_time()
            exchange.absorb(answer, self._inquiry(cut_off=False), now)
            exchange.spent(time.thread_time() - began, now)
            exchange.pass_on(now)
        if exchange.goodbye and not store.lost:
            exchange.outbox.add("gone", ".")
            self._exit.send(BEAT)
        store.lost = exchange.lost = store.lost or exchange.lost or bool(exchange.goodbye)

    def _work_without_store(self, own: Snapshot, *, suspicious: bool) -> dict[int, Snapshot | None]:
        now = self._snapshots.now
        cut_off_for = self._exchange.unanswered(now)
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
        patience = verdict_within(self._exchange.world)
        due = [one for one, since in self._unconfirmed.items() if cut_off or now - since > patience]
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
            self._exchange.tell_spared(spared and (not waits or bool(callbacks.running())), now)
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
        self._snapshots.tick(BEAT)
        details = self._snapshots.details(history_for(exchange.world), {})
        details = details._replace(answered=GOODBYE)
        heartbeat = codec.encode_snapshot(details._replace(history=details.history[-1:]))
        self._recorder.journal.publish(heartbeat)
        exchange.hand_over(heartbeat, self._snapshots.now)
        self._store.stop_listening()
        hosts = self._store_host == details.rank
        self._exit.say_goodbye(details, hosts_store=hosts, local_ranks=self._local_ranks)
