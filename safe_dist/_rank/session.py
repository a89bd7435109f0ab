"""A session wires one rank's parts together, from `init` to `destroy_process_group`."""

import enum
import functools
import threading
from collections.abc import Callable
from typing import ClassVar

from safe_dist import _log
from safe_dist._journal import layout
from safe_dist._model.snapshot import RUNNING
from safe_dist._rank.evidence.snapshots import Leaving, SnapshotBuilder
from safe_dist._rank.guards import model_check
from safe_dist._rank.guards.context import GuardContext
from safe_dist._rank.launch.handshake import Outcome
from safe_dist._rank.stop.backstop import Backstop
from safe_dist._rank.stop.leftovers import Leftovers
from safe_dist._rank.stop.raiser import Raiser
from safe_dist._rank.stop.stopper import Stopper
from safe_dist._rank.torch_api.dynamo import uncompiled
from safe_dist._rank.trace.hooks import Hooks
from safe_dist._rank.trace.recorder import Current, Recorder
from safe_dist._rank.watch.watchdog import Watchdog
from safe_dist._report.publisher import absolute
from safe_dist._settings import Settings
from safe_dist._store.client import StoreClient

Phase = enum.Enum("Phase", ["STARTING", "WATCHING", "UNWATCHED", "CLOSED"])


class Session:
    """The script's threads, the handshake and the watchdog change its phase under the lock."""

    current: ClassVar["Session | None"] = None

    def __init__(self, settings: Settings, rank: int, world: int, client: StoreClient) -> None:
        self.phase = Phase.STARTING
        self.recorder = Recorder(rank, settings)
        self.snapshots = SnapshotBuilder(self.recorder, world)
        self.stopper = stopper = Stopper(self.recorder, self.snapshots)
        self.raiser = raiser = Raiser(self.recorder, stopper)
        self.guards = GuardContext(self.recorder, stopper, raiser, client)
        self.watchdog: Watchdog | None = None
        self.on_leaving: Callable[[], None] = lambda: None
        self._backstop = Backstop(self.recorder)
        self._strict = None
        if settings.strict:  # It takes effect only if every rank has it from the start.
            from safe_dist._rank.guards.strict import StrictCheck

            self._strict = StrictCheck(client, stopper, raiser)
        self._lock = threading.RLock()
        self.recorder.hooks = Hooks(
            admit=raiser.admit,
            raise_if_doomed=raiser.raise_if_doomed,
            explain=raiser.explain,
            compare_first=self._strict.compare_first if self._strict else lambda *_: None,
            retract=self._strict.retract if self._strict else lambda _: None,
            before_wrap=functools.partial(model_check.before_wrap, self.guards),
            report=stopper.report,
            arm_backstop=self._backstop.arm,
            stand_down=self.stand_down,
            tell_of_a_section=self._tell_of_a_section,
        )
        self.configure(settings)

    @staticmethod
    def make_current(session: "Session | None") -> None:
        Session.current = session
        Current.recorder = session.recorder if session else None
        GuardContext.current = session.guards if session else None

    def configure(self, settings: Settings) -> None:
        recorder = self.recorder
        publisher = self.stopper.findings.publisher
        with self._lock:
            if settings.report_dir != recorder.settings.report_dir:
                publisher.report_dir = absolute(settings.report_dir)
            recorder.settings = settings
            recorder.traces.chosen_timeout = settings.timeout
            recorder.traces.extend = self.phase is Phase.WATCHING and self.stopper.stops
            recorder.traces.awaits_handshake = self.phase is Phase.STARTING and self.stopper.stops
            recorder.traces.apply_timeouts()
            self._backstop.configure(publisher.report_dir)

    def _enter(self, phase: Phase) -> None:
        _log.debug(f"rank {self.recorder.rank} is now {phase.name.lower()}")
        self.phase = phase
        watchdog = self.watchdog if phase is Phase.WATCHING else None
        self.stopper.to_watchdog = watchdog.wake if watchdog else None
        self.configure(self.recorder.settings)

    def watch(self, run: str, outcome: Outcome) -> None:
        with self._lock:
            if self.phase is Phase.CLOSED:
                return
            self.guards.run = run
            self.stopper.findings.name_run(run)
            self.stopper.findings.present = outcome.present
            self.snapshots.identity = self.snapshots.identity._replace(run=run)
            self.recorder.journal.rename(run, self.recorder.rank)
            self.watchdog = Watchdog(
                self.recorder,
                self.snapshots,
                self.stopper,
                backstop=self._backstop,
                client=self.guards.client,
                store_host=outcome.store_host,
            )
            if outcome.strict and self._strict:
                self._strict.start(run, self.watchdog.insist)
            if self.phase is Phase.STARTING:
                self._enter(Phase.WATCHING)
            else:
                self.watchdog.stand_down()  # It still has to tell the other ranks.
            self.watchdog.start()

    @uncompiled
    def _tell_of_a_section(self) -> None:
        if self.watchdog:
            self.watchdog.tell_of_a_section()

    def stand_down(self, reason: str) -> None:
        """torch gets its timeouts back. The reason is empty where another rank gives it."""
        with self._lock:
            if self.phase in (Phase.UNWATCHED, Phase.CLOSED):
                return
            Current.recorder = None
            self._enter(Phase.UNWATCHED)
        if reason:
            rank = self.recorder.rank
            _log.say(f"rank {rank} has stopped watching: {reason}; torch's timeouts apply")
        if self.watchdog:
            self.watchdog.stand_down()
        Leftovers(self.recorder, self.stopper, leaving=False).start()

    def leave(self, how: Leaving) -> Leftovers:
        """There is a last comparison, unless `how` says that the rank is still running."""
        if self.snapshots.leaving.state == RUNNING:
            self.snapshots.leaving = how
        try:
            self.on_leaving()
            if self.watchdog:
                self.watchdog.leave(linger=how.state != RUNNING)
            if self.recorder.settings.keep_trace and not self.stopper.fatal:
                self.stopper.findings.save_trace()
        finally:
            with self._lock:
                self.make_current(None)
                self._enter(Phase.CLOSED)
            self.guards.settled.set()
            self.guards.client.close()
            self.stopper.finish_cutting()
            leftovers = Leftovers(self.recorder, self.stopper, leaving=how.state != RUNNING)
            leftovers.take_over()
            if self.recorder.rank == 0:
                layout.remove_old_files()
        return leftovers
