"""The thread that takes this rank's heartbeat, exchanges it, and acts on what comes back."""

import contextlib
import queue
import select
import socket
import threading
import time
from typing import Protocol

from safe_dist import _log
from safe_dist._diagnose import Conditions
from safe_dist._journal.local_ranks import LocalRanks
from safe_dist._model import codec
from safe_dist._model.finding import Diagnosis, Finding
from safe_dist._model.snapshot import DEAD, DESTROYED, RUNNING, TERMINATED, Snapshot
from safe_dist._native.sigterm import deferral
from safe_dist._settings import Settings
from safe_dist._stop.process_exit import process_exit
from safe_dist._store.client import StoreClient
from safe_dist._store.thread import StoreThread
from safe_dist._trace.recorder import Recorder
from safe_dist._trace.snapshots import Leaving, SnapshotBuilder
from safe_dist._trace.threads import main_exception
from safe_dist._watch.comparison import Comparison, may_leave
from safe_dist._watch.exchange import GOODBYE, SMALL_WORLD, STAND_DOWN, Exchange, history_for
from safe_dist._watch.exit_handshake import LEAVING, LINGER, ExitHandshake
from safe_dist._watch.without_store import LocalInvestigation

_STORE_SILENCE = 1.5
_AFTER_SIGTERM = (0.3, 2.5)
"""How long SIGTERM is put off: with nothing to explain, and with something."""


class Owner(Protocol):
    settings: Settings
    error: Finding | None
    reported: set[str]

    def act_on(self, diagnosis: Diagnosis) -> None: ...
    def printed_by_a_neighbour(self) -> Diagnosis | None: ...
    def push_backstop(self) -> None: ...
    def stand_down(self, reason: str) -> None: ...
    def time_locally(self, stop: threading.Event) -> None: ...


class Watchdog:
    def __init__(
        self,
        owner: Owner,
        recorder: Recorder,
        snapshots: SnapshotBuilder,
        client: StoreClient,
        host: int | None,
    ) -> None:
        self._owner, self._recorder, self._snapshots = owner, recorder, snapshots
        self._store_host = host
        me = snapshots.identity
        self._exchange = Exchange(me.run, me.rank, me.world, _log.say)
        self._history = history_for(me.world)
        self.comparison = Comparison(recorder.traces)
        self.local_ranks = LocalRanks(me.run, me.rank)
        self._local = LocalInvestigation(me, self.local_ranks)
        self._store = StoreThread(client)
        self._exit_handshake = ExitHandshake(self._exchange, self._store, client)
        self.store_lost = self._standing_down = False
        self._answered_at = 0.0
        self._reports: queue.SimpleQueue[Diagnosis] = queue.SimpleQueue()
        self._unconfirmed: list[tuple[float, Diagnosis]] = []
        self._relayed: set[int] = set()
        self._leave_by: float | None = None
        self._terminated_at: float | None = None
        self._stop = threading.Event()
        self._alarm, self._bell = socket.socketpair()
        self._bell.setblocking(False)
        self._sigterm = deferral.start()
        self._thread = threading.Thread(target=self._run, name="safe_dist-watchdog", daemon=True)

    def start(self) -> None:
        self._recorder.journal.publish(codec.encode_snapshot(self._snapshots.heartbeat()))
        self._thread.start()

    def is_this_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def wake(self) -> None:
        with contextlib.suppress(OSError):
            self._bell.send(b".")

    def report(self, diagnosis: Diagnosis) -> None:
        self._reports.put(diagnosis)
        self.wake()

    def stand_down(self) -> None:
        self._standing_down = True
        self.wake()

    def leave(self, *, linger: bool) -> None:
        self._leave_by = time.monotonic() + LINGER * linger
        self._stop.set()
        self.wake()
        patience = LINGER + 2 * self._exchange.beat + 2
        while self._thread.is_alive() and time.monotonic() < self._leave_by + patience:
            self._thread.join(0.5)
        if not self._thread.is_alive():
            self._alarm.close()
            self._bell.close()

    def _run(self) -> None:
        try:
            self._watch()
            self._say_goodbye()
        except BaseException as error:
            self._owner.stand_down(f"its watchdog failed ({type(error).__name__}: {error})")
            with contextlib.suppress(Exception):
                self._exchange.announce(Diagnosis(STAND_DOWN, (), ""))
                if not self.store_lost:
                    self._exit_handshake.send(self._exchange.beat)
        if process_exit.begun:
            # `finally` blocks keep their grace when a faster rank has exited.
            deferral.hold(signalled=self._signalled())
        else:
            deferral.stop()
            if self._signalled():
                deferral.die()
        self._store.close()
        self.local_ranks.close()
        self._owner.time_locally(self._stop)

    def _signalled(self) -> bool:
        return self._sigterm is not None and bool(_readable([self._sigterm], 0))

    def _watch(self) -> None:
        beats = 0
        while True:
            beats += 1
            if beats in (2, 8):
                self.local_ranks.discover()
            heartbeat, done = self._beat()
            if done:
                return
            waiting = any(0 < wait.age < 1 for wait in heartbeat.waits)
            pause = self._exchange.pause(self._snapshots.now, waiting=waiting)
            self._sleep(min(pause, self._exchange.beat * LEAVING) if heartbeat.gone else pause)

    def _sleep(self, seconds: float) -> None:
        waiting = [self._alarm.fileno()]
        if self._sigterm is not None and self._terminated_at is None:
            waiting.append(self._sigterm)
        ready = _readable(waiting, seconds)
        if self._alarm.fileno() in ready:
            self._alarm.recv(4096)
        if self._sigterm in ready:
            self._terminated_at = time.monotonic()
            if self._snapshots.leaving.state == RUNNING:
                self._snapshots.leaving = Leaving(TERMINATED, when=time.time())

    def _beat(self) -> tuple[Snapshot, bool]:
        owner, snapshots, exchange = self._owner, self._snapshots, self._exchange
        snapshots.tick(exchange.beat + 0.75)
        owner.push_backstop()
        now = snapshots.now
        if exchange.request:
            self._answer(now)
        if exchange.interrupted:
            exchange.interrupted = False
            self.comparison.insist()
        # A leader's open question keeps the others from leaving.
        asking = bool(exchange.investigator.ask) and now - self._answered_at < _STORE_SILENCE
        heartbeat = exchange.stamp(snapshots.heartbeat())._replace(
            disagrees=self.comparison.disagrees or asking
        )
        text = codec.encode_snapshot(heartbeat)
        self._recorder.journal.publish(text)
        while not self._reports.empty():
            self._unconfirmed.append((now, self._reports.get()))
            exchange.announce(self._unconfirmed[-1][1])

        everyone = heartbeat.gone and exchange.world <= SMALL_WORLD
        watched = (
            set(range(exchange.world)) - {heartbeat.rank}
            if everyone
            else exchange.ring_peers(heartbeat)
        )
        suspicious = not owner.error and self._suspicious(heartbeat)
        if suspicious or exchange.led:
            self._speak_for_the_dead()
        if not self.store_lost:
            self._talk(heartbeat, text, watched, suspicious, now)
        peers = exchange.peers(watched)
        cut_off = self.store_lost or now - self._answered_at > _STORE_SILENCE + exchange.beat
        if cut_off and not owner.error:
            peers = self._work_without_store(heartbeat, suspicious, now)
        if not owner.error and "collective-mismatch" not in owner.reported:
            self.comparison.compare(peers.values(), now)
        self._act(cut_off, now)
        heartbeat = heartbeat._replace(disagrees=self.comparison.disagrees)
        return heartbeat, self._finished(heartbeat, peers, everyone and not cut_off)

    def _suspicious(self, heartbeat: Snapshot) -> bool:
        for_long = 1.2 * self._exchange.beat
        return (
            heartbeat.disagrees
            or heartbeat.gone
            or any(w.failed or (w.age >= for_long and not w.excused) for w in heartbeat.waits)
            or (heartbeat.non_finite is not None and "non-finite" not in self._owner.reported)
        )

    def _conditions(self, *, cut_off: bool) -> Conditions:
        closed = self.store_lost and self._exchange.goodbye is None
        max_wait = self._owner.settings.max_wait.total_seconds()
        return Conditions(max_wait, cut_off, self._store_host if closed else None)

    def _talk(
        self, heartbeat: Snapshot, text: str, watched: set[int], suspicious: bool, now: float
    ) -> None:
        exchange = self._exchange
        if not self._store.busy:
            self._store.send(exchange.plan(heartbeat, text, watched, suspicious, now))
        answer = self._store.receive(0.8 * exchange.beat)
        if isinstance(answer, Exception):
            self.store_lost = True
        elif answer is not None:
            self._answered_at, began = now, time.thread_time()
            warn_after = self._owner.settings.warn_after.total_seconds()
            if exchange.absorb(answer, self._conditions(cut_off=False), warn_after, now):
                exchange.rest(now, time.thread_time() - began)
            if exchange.goodbye:
                exchange.add("gone", ".")
                self._exit_handshake.send(exchange.beat)
                self.store_lost = True

    def _answer(self, now: float) -> None:
        exchange, me = self._exchange, self._snapshots.identity.rank
        assert exchange.request
        ask = exchange.request
        focus, stopping = dict(ask.focus), self._owner.settings.on_error != "warn"
        local = self.local_ranks.heartbeats(now)
        if all(rank > me or other.gone or other.process for rank, other in local.items()):
            for rank, other in local.items():
                if other.process or (other.gone and focus):
                    stack = stopping and rank in ask.stuck
                    details = self.local_ranks.details(other, self._history, focus, stack=stack)
                    text = codec.encode_snapshot(details._replace(answered=ask.id))
                    exchange.post(f"detail/{rank}", text)
        own = self._snapshots.details(self._history, focus, workers=stopping and me in ask.stuck)
        exchange.answer(own, now)
        self.comparison.answered(now)

    def _speak_for_the_dead(self) -> None:
        if not (dead := self.local_ranks.dead() - self._relayed):
            return
        self._relayed |= dead
        for rank, heartbeat in self.local_ranks.heartbeats(self._snapshots.now).items():
            if rank in dead and heartbeat.state == DEAD:
                details = self.local_ranks.details(heartbeat, self._history, {})
                self._exchange.post(f"detail/{rank}", codec.encode_snapshot(details))
                text = codec.encode_snapshot(details._replace(history=details.history[-4:]))
                self._exchange.post(f"heartbeat/{rank}", text)

    def _work_without_store(
        self, heartbeat: Snapshot, suspicious: bool, now: float
    ) -> dict[int, Snapshot | None]:
        local = self.local_ranks.heartbeats(now)
        if printed := self._owner.printed_by_a_neighbour():
            self._owner.act_on(printed)
        elif suspicious:
            known = {**{s.rank: s for s in self._exchange.departed()}, **local}
            diagnosis = self._local.step(
                heartbeat,
                known,
                local,
                now - self._answered_at,
                self._conditions(cut_off=True),
                self._owner,
                self._snapshots,
            )
            if self._local.looked:
                self.comparison.answered(now)
            if diagnosis:
                self._exchange.announce(diagnosis)
                self._owner.act_on(diagnosis)
        return dict(local)

    def _act(self, cut_off: bool, now: float) -> None:
        # A rank's own report waits for its turn in the store's list, so all act on the same error.
        due = [d for since, d in self._unconfirmed if cut_off or now - since > 1]
        for diagnosis in self._exchange.verdicts + due:
            if diagnosis.code == STAND_DOWN:
                self._owner.stand_down("")
            else:
                self._owner.act_on(diagnosis)
        self._unconfirmed = [
            (since, d)
            for since, d in self._unconfirmed
            if not (d in due or d.code in self._owner.reported or self._owner.error)
        ]

    def _finished(
        self, heartbeat: Snapshot, peers: dict[int, Snapshot | None], everyone: bool
    ) -> bool:
        if self._terminated_at is not None:
            return self._may_die(heartbeat)
        if self._standing_down or self._leave_by is None:
            return self._standing_down
        # torch would wait for these too, and with nobody left to say why they never finish.
        queued = {
            wait.record.group: wait.record.position for wait in heartbeat.waits if wait.on_device
        }
        groups = (group for peer in peers.values() if peer for group in peer.groups)
        awaits_a_peer = heartbeat.state == DESTROYED and any(
            g.calls < queued.get(g.name, 0) for g in groups
        )
        if awaits_a_peer and self._owner.settings.on_error != "warn":
            self._leave_by = time.monotonic() + LINGER
        if self._owner.error or time.monotonic() >= self._leave_by:
            return True
        busy = self._exchange.busy or self._unconfirmed or not self._reports.empty()
        unreported = heartbeat.non_finite and "non-finite" not in self._owner.reported
        return heartbeat.gone and not (busy or unreported) and may_leave(heartbeat, peers, everyone)

    def _may_die(self, heartbeat: Snapshot) -> bool:
        assert self._terminated_at is not None
        if self._owner.error:
            if process_exit.begun and main_exception() is not None:
                return True
            deferral.die()
        local = self.local_ranks.heartbeats(self._snapshots.now).values()
        trouble = heartbeat.disagrees or any(
            other.gone and other.state != TERMINATED for other in local
        )
        trouble = trouble or any(wait.failed for wait in heartbeat.waits)
        if time.monotonic() - self._terminated_at >= _AFTER_SIGTERM[trouble]:
            # The journal stays: a job that is ended from outside may have been hanging.
            deferral.die()
        return False

    def _say_goodbye(self) -> None:
        self._snapshots.tick(self._exchange.beat)
        details = self._snapshots.details(self._history, {})._replace(answered=GOODBYE)
        heartbeat = codec.encode_snapshot(details._replace(history=details.history[-1:]))
        self._recorder.journal.publish(heartbeat)
        if not self.store_lost:
            self._exit_handshake.say(details, heartbeat, self._store_host, self._count_lost)

    def _count_lost(self) -> int:
        local = self.local_ranks.heartbeats(self._snapshots.now).values()
        return sum(other.state in (DEAD, TERMINATED) for other in local)


def _readable(descriptors: list[int], seconds: float) -> list[int]:
    if not hasattr(select, "poll"):
        return select.select(descriptors, [], [], seconds)[0]
    poll = select.poll()  # Unlike select, it takes descriptors over 1023.
    for descriptor in descriptors:
        poll.register(descriptor, select.POLLIN)
    return [descriptor for descriptor, _ in poll.poll(seconds * 1000)]
