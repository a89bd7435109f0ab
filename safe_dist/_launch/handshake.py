"""The init handshake finds out who has come, and agrees on a name for the run. It blocks nobody.

A store can outlive a restart, so an old key proves nothing. Rank 0 posts a new name, the others
answer under it, and only answers under that name count.
"""

import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from safe_dist import _log
from safe_dist._diagnose import launch
from safe_dist._faults import swallow, tolerate
from safe_dist._model import codec
from safe_dist._model.finding import Diagnosis
from safe_dist._model.protocol import initial_keys
from safe_dist._model.rank_info import Presence, RankInfo
from safe_dist._report.publisher import new_run_name
from safe_dist._store.client import StoreClient

WAITING = "waiting"
READY = "ready"
UNWATCHED = "unwatched"
FAILED = "failed"
_VOTE = 1.0
_STRAY_AFTER = 3.0
_HOSTS_TOLD = 512
"""Every rank reads the list of machines, so the store's load grows with the square of this."""


class Outcome(NamedTuple):
    state: str = WAITING
    present: Presence = ()
    diagnosis: Diagnosis | None = None
    """This says why it failed or, when ready, what would explain a failure to connect."""
    store_host: int | None = None
    strict: bool = False
    again: bool = False
    """An earlier attempt used this store, with safe_dist on every rank."""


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
                time.sleep(0.6)

    def _post(self, outcome: Outcome) -> None:
        outcome = outcome._replace(again=self.again)
        self._client.put({f"{self.run}/outcome": codec.dumps(outcome)})
        self.outcome = outcome

    def _latest(self) -> tuple[str, Outcome | None]:
        run = self._client.peek("call").decode(errors="replace")
        outcome = (
            codec.decode_or_none(Outcome, self._client.peek(f"{run}/outcome")) if run else None
        )
        if outcome and run != self.run:
            self.again = outcome.again or (outcome.state == READY and not self._fresh_store)
        self.looked.set()
        return run, outcome

    def _run(self) -> None:
        try:
            if self._calling:
                self._call()
            if not self._calling:
                self._answer()
        except (OSError, RuntimeError) as error:
            swallow("the init handshake", error)
            self.error = str(error).partition("\n")[0]
            self.looked.set()
        _log.debug(f"the init handshake of run {self.run!r} is {self.outcome.state}")
        if not self._closed.is_set():
            self._settled()

    def _pause(self) -> bool:
        self._waiting()
        waited = time.monotonic() - self._started
        if waited >= self._next_notice and (self._calling or not self.run):
            self._next_notice = 2 * waited
            _log.say(launch.still_waiting(self._info, self.outcome.present, waited))
        longest = max(0.2, self._info.world / 2048)
        return not self._closed.wait(min(max(waited / 10, self._info.world / 4096, 0.002), longest))

    def _call(self) -> None:
        self._latest()
        self.run = new_run_name()
        self._post(self.outcome)
        self._client.put({f"{self.run}/roster": "", "call": self.run})
        infos = [self._info]
        read = 0
        conflict_since = None
        while True:
            call, roster = self._client.read(["call", f"{self.run}/roster"])
            if call and call.decode(errors="replace") != self.run:
                self._calling = False  # Another process also has rank 0.
                self.run = ""
                return
            whole = roster.rfind(b"\n") + 1
            answers = (
                codec.decode_or_none(RankInfo, line) for line in roster[read:whole].splitlines()
            )
            infos = list(dict.fromkeys([*infos, *filter(None, answers)]))
            changed = whole > read or not self.outcome.present
            read = whole
            complete = {info.rank for info in infos} >= set(range(self._info.world))
            outcome = Outcome(WAITING, launch.presence(infos)) if changed else self.outcome
            if conflict := launch.conflict(infos, complete):
                conflict_since = conflict_since or time.monotonic()
                if len(infos) >= self._info.world or time.monotonic() - conflict_since > _VOTE:
                    return self._post(outcome._replace(state=FAILED, diagnosis=conflict))
            elif complete:
                return self._complete(outcome, infos)
            if changed:
                self._post(outcome)
            if not self._pause():
                return

    def _complete(self, outcome: Outcome, infos: list[RankInfo]) -> None:
        for notice in launch.differences(infos):
            _log.say(notice)
        if reason := launch.cannot_watch(infos):
            _log.say(f"not watching this job: {reason}")
            return self._post(outcome._replace(state=UNWATCHED))
        self._client.put(dict.fromkeys(initial_keys(self.run, self._info.world), ""))
        host = next((info.rank for info in infos if info.hosts_store), None)
        loopback = launch.loopback(infos, proven=False)
        strict = all(info.strict for info in infos)
        present = outcome.present if len(outcome.present) <= _HOSTS_TOLD else ()
        self._post(Outcome(READY, present, loopback, store_host=host, strict=strict))

    def _answer(self) -> None:
        old: dict[str, float] = {}
        while True:
            run, outcome = self._latest()
            if outcome and run == self.run:
                self.outcome = outcome
            elif outcome and outcome.state == WAITING:
                self.run = run
                self.outcome = outcome
                self._client.append(f"{run}/roster", codec.dumps(self._info) + "\n")
            elif outcome and self._fresh_store and run not in _earlier_runs:
                self._too_late(
                    run, outcome, time.monotonic() - old.setdefault(run, time.monotonic())
                )
            if self.outcome.state != WAITING or not self._pause():
                _earlier_runs.add(self.run)
                return

    def _too_late(self, run: str, outcome: Outcome, seen_for: float) -> None:
        """The store is this launch's own, so a handshake that ended early is no relic."""
        if outcome.state == FAILED:
            self.run = run
            self.outcome = outcome
        elif outcome.state == READY and seen_for > _STRAY_AFTER:
            self.run = new_run_name()
            self.outcome = Outcome(FAILED, diagnosis=launch.stray(self._info))


_earlier_runs: set[str] = set()
