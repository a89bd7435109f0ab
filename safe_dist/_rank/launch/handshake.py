"""The init handshake finds out who has come, and agrees on a name for the run. It blocks nobody.

A store can outlive a restart, so an old key proves nothing. Rank 0 posts a new name, the others
answer under it, and only answers under that name count.
"""

import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from safe_dist import _log
from safe_dist._faults import swallow, tolerate
from safe_dist._model import codec, launch_checks
from safe_dist._model.digest import fingerprint
from safe_dist._model.finding import Diagnosis
from safe_dist._model.protocol import initial_keys
from safe_dist._model.rank_info import Presence, RankInfo
from safe_dist._rank.launch import roster
from safe_dist._report.publisher import new_run_name
from safe_dist._store import polling
from safe_dist._store.client import StoreClient

WAITING = "waiting"
READY = "ready"
UNWATCHED = "unwatched"
FAILED = "failed"
_VOTE = 1.0
_STRAY_AFTER = 3.0
_HOSTS_TOLD = 512
"""Every rank reads the list of machines, so the store's load grows with the square of this."""
_HOSTS_TOLD_MEANWHILE = 64


class Outcome(NamedTuple):
    """The state of the handshake, as rank 0 posts it."""

    state: str = WAITING
    present: Presence = ()
    diagnosis: Diagnosis | None = None
    """This says why it failed or, when ready, what would explain a failure to connect."""
    store_host: int | None = None
    strict: bool = False
    again: bool = False
    """An earlier attempt used this store, with safe_dist on every rank."""
    usual_facts: int = 0
    """This is the fingerprint of rank 0's facts, which a rank that shares them need not send."""


def _outcome_key(run: str) -> str:
    return f"{run}/roll"


def _for_every_rank(outcome: Outcome) -> Outcome:
    """What every rank reads must not grow with the job."""
    present = outcome.present
    if outcome.state == READY and len(present) > _HOSTS_TOLD:
        present = ()
    elif outcome.state != READY and len(present) > _HOSTS_TOLD_MEANWHILE:
        present = launch_checks.abridged(present)
    diagnosis = outcome.diagnosis and outcome.diagnosis.abridged()
    return outcome._replace(present=present, diagnosis=diagnosis)


def _conflict(infos: list[RankInfo], complete: bool) -> Diagnosis | None:
    if not launch_checks.has_conflict(infos, complete):
        return None
    from safe_dist._diagnose.rules import launch

    return launch.conflict(infos, complete)


def _loopback_hint(infos: list[RankInfo]) -> Diagnosis | None:
    """Return what would explain a failure to connect, if a rank offers a loopback address."""
    if not launch_checks.on_loopback(infos, proven=False):
        return None
    from safe_dist._diagnose.rules import launch

    return launch.loopback(infos, proven=False)


class InitHandshake:
    """Its thread writes `run` and `outcome`, each replaced whole, and the caller reads them."""

    def __init__(
        self,
        client: StoreClient,
        info: RankInfo,
        *,
        fresh_store: bool,
        warn_after: float,
        waiting: Callable[[], None],
        settled: Callable[[], None],
    ) -> None:
        self._client = client
        self._info = info
        self._fresh_store = fresh_store
        self._waiting = waiting
        self._settled = settled
        self._next_notice = warn_after
        self.error = ""
        """The store failed in this way."""
        self.run = ""
        self.outcome = Outcome()
        self.again = False
        self.looked = threading.Event()
        """`again` is known."""
        self._calling = info.rank == 0
        self._started = time.monotonic()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="safe_dist-handshake", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def wait(self, seconds: float) -> bool:
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def close(self) -> None:
        self._closed.set()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self.wait(1)

    def give_up(self, diagnosis: Diagnosis) -> None:
        """Rank 0 tells the others before it goes, since it may take the store with it."""
        self.close()
        if self._calling and self.outcome.state == WAITING and self.run:
            with tolerate("telling the other ranks", OSError, RuntimeError):
                self._post(self.outcome._replace(state=FAILED, diagnosis=diagnosis))
                time.sleep(0.6 + polling.gap(self._info.world))

    def _post(self, outcome: Outcome) -> None:
        outcome = outcome._replace(again=self.again, usual_facts=fingerprint(self._info.facts))
        self._client.put({_outcome_key(self.run): codec.dumps(_for_every_rank(outcome))})
        self.outcome = outcome

    def _latest(self) -> tuple[str, Outcome | None]:
        if self.run:  # Both keys exist by now, so the usual look takes one request.
            call, text = self._client.read(["call", _outcome_key(self.run)])
        else:
            call, text = self._client.peek("call"), b""
        if (run := call.decode(errors="replace")) != self.run:
            text = self._client.peek(_outcome_key(run)) if run else b""
        outcome = codec.decode_or_none(Outcome, text) if run else None
        if outcome and run != self.run:
            self.again = outcome.again or (outcome.state == READY and not self._fresh_store)
        self.looked.set()
        return run, outcome

    def _run(self) -> None:
        try:
            for gap in self.looks():
                if not self._pause(gap):
                    break
        except (OSError, RuntimeError) as error:
            swallow("the init handshake", error)
            self.error = str(error).partition("\n")[0]
            self.looked.set()
        if not self._calling:
            _earlier_runs.add(self.run)
        _log.debug(f"the init handshake of run {self.run!r} is {self.outcome.state}")
        if not self._closed.is_set():
            self._settled()

    def looks(self) -> Iterator[float]:
        """This is the whole handshake. After each look it yields the least time until the next."""
        if self._calling:
            yield from self._call()
        if not self._calling:
            yield from self._answer()

    def _pause(self, gap: float) -> bool:
        self._waiting()
        waited = time.monotonic() - self._started
        if waited >= self._next_notice and (self._calling or not self.run):
            from safe_dist._diagnose.rules import launch

            self._next_notice = 2 * waited
            _log.say(launch.still_waiting(self._info, self.outcome.present, waited))
        return not self._closed.wait(min(max(waited / 10, 0.002), 0.2) + gap)

    def _call(self) -> Iterator[float]:
        world = self._info.world
        self._latest()
        self.run = new_run_name()
        self._post(self.outcome)
        self._client.put({roster.key(self.run): "", "call": self.run})
        came = roster.Roster(self._client, self.run, self._info)
        conflict = conflict_since = None
        while True:
            call, lines = self._client.read(["call", roster.key(self.run)])
            if call and call.decode(errors="replace") != self.run:
                self._calling = False  # Another process also has rank 0.
                self.run = ""
                return
            if came.update(lines) or not self.outcome.present:
                infos = came.infos
                complete = {info.rank for info in infos} >= set(range(world))
                outcome = Outcome(WAITING, launch_checks.presence(infos))
                conflict = _conflict(infos, complete)
                if complete and not conflict:
                    return self._complete(outcome, infos)
                self._post(outcome)
            if conflict:
                conflict_since = conflict_since or time.monotonic()
                voted = time.monotonic() - conflict_since > _VOTE + polling.gap(world)
                if len(infos) >= world or voted:
                    return self._post(outcome._replace(state=FAILED, diagnosis=conflict))
            yield polling.gap_for_a_list(world)

    def _complete(self, outcome: Outcome, infos: list[RankInfo]) -> None:
        if not launch_checks.set_up_alike(infos):
            from safe_dist._diagnose.rules import launch

            if reason := launch.cannot_watch(infos):
                _log.say(f"not watching this job: {reason}")
                return self._post(outcome._replace(state=UNWATCHED))
            for notice in launch.differences(infos):
                _log.say(notice)
        self._client.put(dict.fromkeys(initial_keys(self.run, self._info.world), ""))
        host = next((info.rank for info in infos if info.hosts_store), None)
        loopback = _loopback_hint(infos)
        strict = all(info.strict for info in infos)
        self._post(Outcome(READY, outcome.present, loopback, store_host=host, strict=strict))

    def _answer(self) -> Iterator[float]:
        old: dict[str, float] = {}
        while True:
            run, outcome = self._latest()
            if outcome and run == self.run:
                self.outcome = outcome
            elif outcome and outcome.state == WAITING:
                self.run = run
                self.outcome = outcome
                roster.join(self._client, run, self._info, outcome.usual_facts)
            elif outcome and self._fresh_store and run not in _earlier_runs:
                self._too_late(
                    run, outcome, time.monotonic() - old.setdefault(run, time.monotonic())
                )
            if self.outcome.state != WAITING:
                return
            yield polling.gap(self._info.world)

    def _too_late(self, run: str, outcome: Outcome, seen_for: float) -> None:
        """The store is this launch's own, so a handshake that ended early is no relic."""
        if outcome.state == FAILED:
            self.run = run
            self.outcome = outcome
        elif outcome.state == READY and seen_for > _STRAY_AFTER:
            from safe_dist._diagnose.rules import launch

            self.run = new_run_name()
            self.outcome = Outcome(FAILED, diagnosis=launch.stray(self._info))


_earlier_runs: set[str] = set()
