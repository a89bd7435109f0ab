"""One rank speaks for each machine. It reads no clock, and does I/O only through the machine.

It posts the machine's heartbeats, reads those of the ring peers on other machines, reports to a
census, and claims the lead when a local rank has a suspicion.
"""

import math
from collections.abc import Mapping

from safe_dist._diagnose.inquiry import Inquiry
from safe_dist._model.protocol import (
    BEAT,
    CONTROL,
    SMALL_WORLD,
    beat_after_an_error,
    beat_for,
    block_of,
    verdict_within,
)
from safe_dist._model.snapshot import Snapshot
from safe_dist._model.verdict import Verdict
from safe_dist._rank.watch.census import report
from safe_dist._rank.watch.investigator import Investigator
from safe_dist._rank.watch.leader import Leader
from safe_dist._rank.watch.lease import Lease
from safe_dist._rank.watch.machine import Machine
from safe_dist._rank.watch.notes import ALARMED, Note
from safe_dist._rank.watch.outbox import Outbox

QUICK = 0.02
LEAVING = 0.1
"""While a rank is waiting to go, it looks again after this share of a beat."""
_FOR_FRESH_HEARTBEATS = 0.15
_EARLY = 0.05
"""A talk may come so much before its time, to go with a beat that is taking place anyway."""
_WITH_NOBODY_ELSEWHERE = 4.0
"""In a job on one machine, the journals and the alarm bring all that is urgent."""
_GOLDEN = (math.sqrt(5) - 1) / 2


class Speaker:
    """One of these lasts for a rank's turn as speaker. Only the watchdog's thread uses it."""

    def __init__(
        self, me: Snapshot, machine: Machine, outbox: Outbox, investigator: Investigator, now: float
    ) -> None:
        self._me = me
        self._machine = machine
        self._outbox = outbox
        self._investigator = investigator
        self._beat = beat_for(me.world)
        self._spread = (verdict_within(me.world) - 1) / 4
        """Machines that all see the same thing spread their talks over this time."""
        self._phase = me.rank * _GOLDEN % 1
        self.since = now
        self.lease = Lease(me.rank, 3 * BEAT + 4 * self._spread)
        self.leader: Leader | None = None
        self.notes: dict[int, Note] = {}
        """These are from the ranks that are at work on this machine, this one included."""
        self.covers: tuple[int, ...] = ()
        """It speaks for these others. One that came too late for a census reports by itself."""
        self.hears_the_alarm = False
        self.after_an_error = False
        self.interrupted = False
        """It gave up the lead with a question open."""
        self._read_at = now
        self._last_read = now
        self._exchanged = now - self._phase * 2 * (self._beat - BEAT) - 2 * BEAT
        self._posted: dict[int, bytes] = {}
        self._reasons: set[int] = set()
        self._news_at = math.inf
        self._census = ""
        self._report_by = math.inf

    def read_by(self, when: float) -> None:
        self._read_at = min(self._read_at, when)

    def gather(self, own: Note, now: float) -> None:
        machine = self._machine
        notes = ((rank, machine.note(rank, now)) for rank in machine.ranks)
        self.notes = {self._me.rank: own} | {rank: note for rank, note in notes if note}
        if not self._census or self._report_by < math.inf:
            self.covers = tuple(rank for rank in machine.ranks if machine.has_begun(rank))
        reasons = {rank for rank, note in self.notes.items() if note.concern == ALARMED}
        if self._concerned:
            reasons.update(rank for rank in machine.ranks if rank not in self.notes)
        if reasons - self._reasons:
            self._news_at = min(self._news_at, now + self._phase * self._spread)
        self._reasons = reasons

    @property
    def _concerned(self) -> bool:
        return any(note.concern for note in self.notes.values())

    @property
    def _waited(self) -> float:
        return max(note.waited for note in self.notes.values())

    @property
    def watched(self) -> set[int]:
        watched = {rank for note in self.notes.values() for rank in note.watches}
        return watched.difference(self._machine.ranks, self.notes)

    def _next_exchange(self) -> float:
        """A wait brings no talk on: in a hang some machine's turn is always about to come."""
        period = self._beat * (2 if self.hears_the_alarm else 1)
        if self.hears_the_alarm and len(self.notes) == self._me.world and not self._concerned:
            period = _WITH_NOBODY_ELSEWHERE
        if any(note.leaving for note in self.notes.values()):
            period = self._beat * LEAVING
        # The first machines stand by, in case the leader dies.
        if self._concerned and self._me.rank < SMALL_WORLD:
            period = min(period, BEAT)
        return self._exchanged + period

    def _next_read(self) -> float:
        period = math.inf
        if self.after_an_error:
            period = beat_after_an_error(self._me.world)
        if self.leader:
            period = QUICK if self.leader.busy else BEAT
        if any(note.unconfirmed for note in self.notes.values()):
            period = min(period, QUICK + self._spread)
        return min(self._read_at, self._last_read + period, self._news_at)

    def pause(self, now: float) -> float:
        times = [self._next_exchange(), self._next_read()]
        if self._report_by < math.inf:
            times.append(now + QUICK / 2)
        if self.leader and (look := self.leader.next_look(self._waited)) > now:
            times.append(look)
        return max(min(times) - now, 0)

    def plan(self, heartbeat: Snapshot, text: str, now: float) -> list[str]:
        """This posts what is due, and returns the names to read."""
        if self._report_by < math.inf:
            self._report(heartbeat, now)
        if self.leader and not (self._concerned or self.leader.stays(now)):
            self.resign()
        names = []
        if now >= self._next_exchange() - min(_EARLY, self._beat * LEAVING / 2):
            self._exchanged = now
            self.post_heartbeats(text)
            # These come first, so that no verdict from before them is missed.
            names = [f"heartbeat/{rank}" for rank in sorted(self.watched)]
            self.read_by(now)
        if self.leader:
            self.leader.hears_the_alarm = self.hears_the_alarm
            names += self.leader.plan(now, self._waited, wanted=self._concerned)
            self._outbox.post("lead", self.lease.renewal())
            # Its open question, which this shows, keeps the other ranks from leaving.
            self._outbox.post(f"heartbeat/{self._me.rank}", text)
        elif now < self._next_read():
            return []
        if now >= self._news_at:
            self._news_at = math.inf
            self._outbox.post("news", self.lease.renewal())
        self._last_read = now
        self._read_at = math.inf
        return [*names, *CONTROL]

    def post_heartbeats(self, own: str) -> None:
        self._outbox.post(f"heartbeat/{self._me.rank}", own)
        for rank in self._machine.ranks:
            text = self._machine.text(rank)
            if text and text != self._posted.get(rank) and self._machine.lives(rank):
                self._outbox.post(f"heartbeat/{rank}", text)
                self._posted[rank] = text

    def _report(self, own: Snapshot, now: float) -> None:
        if now < self._report_by and any(n.census != self._census for n in self.notes.values()):
            return
        heartbeats = [own, *self._machine.heartbeats(now).values()]
        slow = (rank for rank, note in self.notes.items() if note.slow)
        self._outbox.add(f"reports/{block_of(own.rank)}", report(self._census, heartbeats, slow))
        self._report_by = self._news_at = math.inf

    def absorb(self, values: Mapping[str, bytes], inquiry: Inquiry, now: float) -> Verdict | None:
        if (census := values["census"].decode("latin-1")) != self._census:
            self._census = census
            self._report_by = now + _FOR_FRESH_HEARTBEATS if census else math.inf
        lease = self.lease
        lease.follow(values["lead"], self._concerned, now)
        if lease.claimed:
            self._outbox.post("lead", lease.renewal())
            # A rival that also found the key vacant has written by then.
            self.read_by(now + QUICK / 2 + self._spread / 16)
        if self.leader and not lease.held:
            self.resign()
        if self.leader:
            return self.leader.absorb(values, inquiry, now)
        if lease.held:
            self.leader = Leader(self._me, self._investigator, self._outbox)
            self.read_by(now)
        elif self._concerned and lease.vacant:
            self.read_by(now + QUICK + self._spread)
        return None

    def resign(self) -> None:
        if self.lease.given_up():
            self._outbox.post("lead", "")
        if self.leader:
            self.interrupted |= bool(self._investigator.ask)
            self.leader.end()
        self.leader = None
