"""Decides, from everyone's snapshots, when to ask for details and when to give a verdict.

A heartbeat can only raise a suspicion. Every verdict rests on details that the ranks wrote after
they were asked, which makes it a second, later look.
"""

from collections.abc import Callable, Collection, Hashable
from typing import NamedTuple

from safe_dist._diagnose import Assessment, Conditions, deadlock
from safe_dist._model.finding import Diagnosis
from safe_dist._model.snapshot import Snapshot

_VOTE = 0.9
"""How long latecomers get to show who the odd one is."""
_STALLS = ("rank-stalled", "rank-lost", "wait-limit")


class Ask(NamedTuple):
    id: str
    focus: tuple[tuple[str, int], ...] = ()
    stuck: tuple[int, ...] = ()
    """Ranks whose loader workers, or whose own stack if they cannot answer, are wanted."""


def _cycle(assessment: Assessment) -> Hashable:
    waiters = deadlock.cycle(assessment.job)
    return frozenset((w.rank, w.wait.record.group, w.wait.record.started) for w in waiters)


class Investigator:
    def __init__(self, name: str, notify: Callable[[str], None]) -> None:
        self._name, self._notify = name, notify
        self.ask: Ask | None = None
        self.asked_at = 0.0
        self.concerned = False
        """Something in the last heartbeats is worth keeping an eye on."""
        self._asks = 0
        self._next_ask = self._pause = 0.0
        self._cycle: Hashable = frozenset()
        self._focus: dict[str, int] = {}
        self._undecided_since: float | None = None
        self._noticed: dict[Hashable, float] = {}
        self._cycle_noticed: set[str] = set()

    def _request(self, now: float, stuck: tuple[int, ...] = ()) -> None:
        self._asks += 1
        self.ask = Ask(f"{self._name}.{self._asks}", tuple(self._focus.items()), stuck)
        self.asked_at = now

    def review(
        self,
        heartbeats: list[Snapshot],
        conditions: Conditions,
        reported: Collection[str],
        warn_after: float,
        now: float,
    ) -> None:
        assessment = Assessment(heartbeats, conditions)
        suspicion = assessment.diagnosis(reported)
        flagged = any(heartbeat.disagrees and not heartbeat.silent for heartbeat in heartbeats)
        differs = "collective-mismatch" not in reported and bool(assessment.look_back())
        self.concerned = bool(suspicion or flagged) or any(
            timing.waiter.wait.age > 0.3 for timing in assessment.timings
        )
        if not (suspicion or differs):
            self._next_ask = self._pause = 0.0
            self._undecided_since = None
        if self.ask is None and (flagged or ((suspicion or differs) and now >= self._next_ask)):
            self._cycle = _cycle(assessment)
            self._request(
                now, suspicion.culprits if suspicion and suspicion.code in _STALLS else ()
            )
        if not suspicion:
            self._give_notice(assessment, warn_after)

    def conclude(
        self, details: list[Snapshot], conditions: Conditions, reported: Collection[str], now: float
    ) -> Diagnosis | None:
        assessment = Assessment(details, conditions)
        self.ask = None
        if not self._focus and (focus := assessment.look_back()):
            self._focus = focus
            self._request(now)
            return None
        diagnosis = assessment.diagnosis(reported)
        if diagnosis and diagnosis.undecided:
            self._undecided_since = self._undecided_since or now
            if now - self._undecided_since < _VOTE:
                self._request(now)
                return None
        self._focus, self._undecided_since = {}, None
        # The same waits in both looks were all in place at one moment.
        cycle, earlier = _cycle(assessment), self._cycle
        if diagnosis and diagnosis.code in ("deadlock", "group-mismatch") and cycle != earlier:
            return None
        if diagnosis is None:
            self._pause = min(max(2 * self._pause, 0.125), 30)
            self._next_ask = now + self._pause
        return diagnosis

    def _give_notice(self, assessment: Assessment, warn_after: float) -> None:
        if (timing := assessment.longest_wait()) is None:
            return
        wait = timing.waiter.wait
        key = wait.record.group, wait.record.position, wait.record.operation.name
        if key not in self._noticed:
            self._noticed = {key: warn_after}
        if wait.age >= self._noticed[key]:
            self._noticed[key] = wait.age * 2
            self._notify(f"long wait: {assessment.long_wait_notice(timing)}")
        cycle = assessment.cycle_notice()
        if cycle and cycle not in self._cycle_noticed and len(self._cycle_noticed) < 8:
            self._cycle_noticed.add(cycle)
            self._notify(f"possible deadlock: {cycle}")
