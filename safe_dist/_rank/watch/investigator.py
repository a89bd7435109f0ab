"""The investigator decides, from everyone's snapshots, when to ask and when to give a verdict.

A heartbeat can only raise a suspicion. Every verdict rests on details that the ranks wrote after
they were asked, which makes it a second, later look.
"""

import math
import secrets
from collections.abc import Callable, Hashable
from typing import NamedTuple

from safe_dist._diagnose import Assessment, scope
from safe_dist._diagnose.inquiry import Inquiry
from safe_dist._diagnose.rules import deadlock
from safe_dist._model.digest import fingerprint
from safe_dist._model.snapshot import Snapshot
from safe_dist._model.verdict import Verdict

_VOTE = 0.9
"""Latecomers get this long to show who the odd one is."""
_NOTICES_KEPT = 32
_PROVEN_BY_HEARTBEATS = ("collective-mismatch", "rank-exited")
_USING_VALUES = (*_PROVEN_BY_HEARTBEATS, "deadlock")


class Ask(NamedTuple):
    id: str
    focus: tuple[tuple[str, int], ...] = ()
    stuck: tuple[int, ...] = ()
    """The stacks of these ranks' loader workers are wanted, or their own if they cannot answer."""
    ranks: str = ""
    """These packed ranks are asked."""
    values_key: str = ""
    """Asks for the script's values, and keys the digests of its text. No file holds the key."""


def _cycle(assessment: Assessment) -> Hashable:
    waiters = deadlock.cycle(assessment.job)
    return frozenset((w.rank, w.wait.record.group, w.wait.record.started) for w in waiters)


class Investigator:
    """Only the watchdog's thread uses this. It does no I/O and reads no clock."""

    def __init__(self, name: str, notify: Callable[[str], None]) -> None:
        self._name = name
        self._notify = notify
        self.ask: Ask | None = None
        self.asked_at = 0.0
        self.concerned = False
        """Something in the last heartbeats is worth keeping an eye on."""
        self.noticed: dict[str, float] = {}
        """Each wait that some leader gave notice of has here the age at which the next is due."""
        self.due = math.inf
        """By the last heartbeats, a wait can reach its limit in so many seconds."""
        self._names = 0
        self._next_ask = 0.0
        self._pause = 0.0
        self._cycle: Hashable = frozenset()
        self._focus: dict[str, int] = {}
        self._undecided_since: float | None = None
        self._left_at: dict[int, float] = {}
        self._failed = False
        """The ranks' variables may be read, which in a healthy job could keep tensors alive."""

    @property
    def voting(self) -> bool:
        return self._undecided_since is not None

    def next_name(self) -> str:
        self._names += 1
        return f"{self._name}.{self._names}"

    def _request(self, now: float, stuck: tuple[int, ...] = ()) -> None:
        key = secrets.token_hex(8) if self._failed else ""
        self.ask = Ask(self.next_name(), tuple(self._focus.items()), stuck, values_key=key)
        self.asked_at = now

    def _aged(self, snapshots: list[Snapshot], now: float) -> list[Snapshot]:
        """A rank that has left publishes no more, so its last progress would stay recent."""
        return [
            s._replace(idle=max(s.idle, now - self._left_at.setdefault(s.rank, now)))
            if s.gone
            else s
            for s in snapshots
        ]

    def review(self, heartbeats: list[Snapshot], inquiry: Inquiry, now: float) -> None:
        assessment = inquiry.assess(self._aged(heartbeats, now))
        suspicion = inquiry.diagnose(assessment)
        flagged = any(heartbeat.disagrees and not heartbeat.silent for heartbeat in heartbeats)
        differs = "collective-mismatch" not in inquiry.reported and bool(assessment.look_back())
        # A rank that lags asks again by itself, less and less often.
        urgent = suspicion is not None and suspicion.code != "straggler"
        self.concerned = (urgent or flagged) or any(
            timing.waiter.wait.age > 0.3 for timing in assessment.timings
        )
        left = (timing.left(inquiry.conditions.max_wait) for timing in assessment.timings)
        self.due = min((seconds for seconds in left if seconds > 0), default=math.inf)
        if not (suspicion or differs):
            self._next_ask = self._pause = 0.0
            self._undecided_since = None
        if self.ask is None and (flagged or ((suspicion or differs) and now >= self._next_ask)):
            self._cycle = _cycle(assessment)
            self._failed = differs or bool(suspicion and suspicion.code in _PROVEN_BY_HEARTBEATS)
            stalled = suspicion.culprits if suspicion and suspicion.code in scope.STALLS else ()
            self._request(now, stalled)
        if not suspicion:
            self._give_notice(assessment, inquiry.warn_after)

    def conclude(self, details: list[Snapshot], inquiry: Inquiry, now: float) -> Verdict | None:
        assessment = inquiry.assess(self._aged(details, now))
        self.ask = None
        if not self._focus and (focus := assessment.look_back()):
            self._focus = focus
            self._request(now)
            return None
        diagnosis = inquiry.diagnose(assessment)
        lacks_values = bool(diagnosis and diagnosis.code in _USING_VALUES) and not self._failed
        self._failed |= lacks_values
        if diagnosis and not self._focus and (focus := assessment.second_look(diagnosis)):
            self._focus = focus
            self._request(now)
            return None
        if lacks_values:
            self._request(now)
            return None
        if diagnosis and diagnosis.undecided:
            self._undecided_since = self._undecided_since or now
            if now - self._undecided_since < _VOTE:
                self._request(now)
                return None
        self._focus = {}
        self._undecided_since = None
        # The same waits in both looks were all in place at one moment.
        cyclic = diagnosis and diagnosis.code in ("deadlock", "group-mismatch")
        if cyclic and _cycle(assessment) != self._cycle:
            return None
        verdict = diagnosis and scope.verdict_for(assessment, diagnosis, inquiry.errors)
        if verdict and (verdict.groups or not verdict.echo):
            return verdict
        self._pause = min(max(2 * self._pause, 0.125), 30)
        self._next_ask = now + self._pause
        return None

    def _remember(self, key: str, next_age: float) -> None:
        self.noticed = dict([*self.noticed.items(), (key, next_age)][-_NOTICES_KEPT:])

    def _give_notice(self, assessment: Assessment, warn_after: float) -> None:
        if (timing := assessment.longest_wait()) is None:
            return
        wait = timing.waiter.wait
        key = f"{wait.record.group}/{wait.record.position}/{wait.record.operation.is_message}"
        if wait.age >= self.noticed.get(key, warn_after):
            self._remember(key, wait.age * 2)
            self._notify(f"long wait: {assessment.long_wait_notice(timing)}")
        cycles = sum(key.startswith("cycle") for key in self.noticed)
        cycle = assessment.cycle_notice()
        if cycle and cycles < 8 and (key := f"cycle/{fingerprint(cycle):x}") not in self.noticed:
            self._remember(key, 0)
            self._notify(f"possible deadlock: {cycle}")
