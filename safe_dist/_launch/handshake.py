"""Finds out who has come, and agrees on a fresh name for the run. It holds nobody up.

A store can outlive a restart, so an old key proves nothing. Rank 0 posts a new name, the others
answer under it, and only answers under that name count.
"""

import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from safe_dist import _log
from safe_dist._diagnose import launch
from safe_dist._model import codec
from safe_dist._model.finding import Diagnosis
from safe_dist._model.protocol import initial_keys
from safe_dist._model.rank_info import Presence, RankInfo
from safe_dist._report.publisher import new_run_name
from safe_dist._store.client import StoreClient

WAITING, READY, UNWATCHED, FAILED = "waiting", "ready", "unwatched", "failed"
_VOTE = 1.0
_STRAY_AFTER = 3.0


class Roll(NamedTuple):
    state: str = WAITING
    present: Presence = ()
    diagnosis: Diagnosis | None = None
    """Why it failed; or, when ready, what would explain a failure to connect."""
    store_host: int | None = None
    strict: bool = False
    again: bool = False
    """An earlier attempt used this store, with safe_dist on every rank."""


class InitHandshake:
    def __init__(
        self,
        client: StoreClient,
        info: RankInfo,
        *,
        fresh_store: bool,
        warn_after: float,
        settled: Callable[["InitHandshake"], None],
    ) -> None:
        self._client, self._info, self._fresh_store = client, info, fresh_store
        self._settled, self._next_notice = settled, warn_after
        self.run = ""
        self.roll = Roll()
        self.again = False
        self.looked = threading.Event()
        """`again` is known."""
        self._calling = info.rank == 0
        self._started = time.monotonic()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="safe_dist-roll", daemon=True)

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
        if self._calling and self.roll.state == WAITING and self.run:
            try:
                self._post(self.roll._replace(state=FAILED, diagnosis=diagnosis))
            except (OSError, RuntimeError):
                return
            time.sleep(0.6)

    def _post(self, roll: Roll) -> None:
        roll = roll._replace(again=self.again)
        self._client.put({f"{self.run}/roll": codec.dumps(roll)})
        self.roll = roll

    def _latest(self) -> tuple[str, Roll | None]:
        run = self._client.peek("call").decode(errors="replace")
        roll = codec.decode_or_none(Roll, self._client.peek(f"{run}/roll")) if run else None
        if roll and run != self.run:
            self.again = roll.again or (roll.state == READY and not self._fresh_store)
        self.looked.set()
        return run, roll

    def _run(self) -> None:
        try:
            if self._calling:
                self._call()
            if not self._calling:
                self._answer()
        except (OSError, RuntimeError):
            self.looked.set()
            return  # torch's own rendezvous meets the same fault, and reports it.
        if self.roll.state != WAITING and not self._closed.is_set():
            self._settled(self)

    def _pause(self) -> bool:
        waited = time.monotonic() - self._started
        if waited >= self._next_notice and (self._calling or not self.run):
            self._next_notice = 2 * waited
            _log.say(launch.still_waiting(self._info, self.roll.present, waited))
        longest = max(0.2, self._info.world / 2048)
        return not self._closed.wait(min(max(waited / 10, self._info.world / 4096, 0.002), longest))

    def _call(self) -> None:
        self._latest()
        self.run = new_run_name()
        self._post(self.roll)
        self._client.put({f"{self.run}/roster": "", "call": self.run})
        infos, read, conflict_since = [self._info], 0, None
        while True:
            call, roster = self._client.read(["call", f"{self.run}/roster"])
            if call and call.decode(errors="replace") != self.run:
                self._calling, self.run = False, ""  # Another process also has rank 0.
                return
            whole = roster.rfind(b"\n") + 1
            answers = (
                codec.decode_or_none(RankInfo, line) for line in roster[read:whole].splitlines()
            )
            infos += filter(None, answers)
            changed, read = whole > read or not self.roll.present, whole
            complete = {info.rank for info in infos} >= set(range(self._info.world))
            roll = Roll(WAITING, launch.presence(infos)) if changed else self.roll
            if conflict := launch.conflict(infos, complete):
                conflict_since = conflict_since or time.monotonic()
                if len(infos) >= self._info.world or time.monotonic() - conflict_since > _VOTE:
                    return self._post(roll._replace(state=FAILED, diagnosis=conflict))
            elif complete:
                return self._complete(roll, infos)
            if changed:
                self._post(roll)
            if not self._pause():
                return

    def _complete(self, roll: Roll, infos: list[RankInfo]) -> None:
        for notice in launch.differences(infos):
            _log.say(notice)
        if reason := launch.cannot_watch(infos):
            _log.say(f"not watching this job: {reason}")
            return self._post(roll._replace(state=UNWATCHED))
        self._client.put(dict.fromkeys(initial_keys(self.run, self._info.world), ""))
        host = next((info.rank for info in infos if info.hosts_store), None)
        strict = all(info.strict for info in infos)
        self._post(Roll(READY, (), launch.loopback(infos, proven=False), host, strict))

    def _answer(self) -> None:
        old: dict[str, float] = {}
        while True:
            run, roll = self._latest()
            if roll and run == self.run:
                self.roll = roll
            elif roll and roll.state == WAITING:
                self.run, self.roll = run, roll
                self._client.append(f"{run}/roster", codec.dumps(self._info) + "\n")
            elif roll and self._fresh_store and run not in _earlier_runs:
                self._too_late(run, roll, time.monotonic() - old.setdefault(run, time.monotonic()))
            if self.roll.state != WAITING or not self._pause():
                _earlier_runs.add(self.run)
                return

    def _too_late(self, run: str, roll: Roll, seen_for: float) -> None:
        """The store is this launch's own, so a roll closed without this process is no relic."""
        if roll.state == FAILED:
            self.run, self.roll = run, roll
        elif roll.state == READY and seen_for > _STRAY_AFTER:
            self.run, self.roll = new_run_name(), Roll(FAILED, (), launch.stray(self._info))


_earlier_runs: set[str] = set()
