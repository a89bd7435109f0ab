"""Plays the real exchange for described ranks, one at a time, on a clock of the job's own.

Each rank has a processor to itself, and all queue for the one store.
"""

import heapq
import itertools
import random
import time
from collections import defaultdict

from safe_dist._diagnose.inquiry import Inquiry
from safe_dist._model import codec
from safe_dist._model.protocol import BEAT, block_of, initial_keys
from safe_dist._model.ranks import size
from safe_dist._model.snapshot import DEAD
from safe_dist._rank.watch.exchange import Exchange, Ring, history_for, is_asked
from safe_dist._rank.watch.machine import FROZEN_AFTER
from safe_dist._rank.watch.notes import ALARMED, CALM, UNEASY, Note, long_wait
from safe_dist._store.thread import Batch, deliver

TO_THE_STORE = 0.0002
TO_WAKE = 0.005
"""A rank whose bell rings needs the GIL, which Python hands over at this interval."""


class MemoryStore(dict):
    """Each method that serves a rank returns the seconds that this took the store."""

    def __init__(self, world):
        super().__init__(dict.fromkeys(initial_keys("run", world), b""))

    def read(self, keys):
        return [self[key] for key in keys]

    def put(self, values):
        for key, value in values.items():
            self[key] = b""
            self.append(key, value)

    def append(self, key, text):
        self[key] += text.encode() if isinstance(text, str) else text

    def serve(self, batch):
        return deliver(self, batch), 0.0

    def park(self, rank, key):
        return 0.0


def note_of(snapshot):
    """Nothing here compares ranks, so one that works for over 90% of a step is slow."""
    waited = max((wait.age for wait in snapshot.waits if not wait.excused), default=0.0)
    uneasy = waited >= long_wait(snapshot.world) or snapshot.at_rest
    slow = bool(snapshot.pace and snapshot.pace.work.median > 0.9 * snapshot.pace.step)
    alarmed = snapshot.gone or snapshot.disagrees or snapshot.non_finite or slow
    return Note(ALARMED if alarmed else UNEASY if uneasy else CALM, waited, slow)


class PlayedMachine:
    """This stands in for the journals and the bells.

    A rank that is not played is a puppet, which does at once what its speaker asks.
    """

    def __init__(self, job, rank, ranks):
        self.job, self.rank = job, rank
        self.ranks = [other for other in ranks if other != rank]
        self.published = None
        self._puppet_notes = {}

    def look_for_ranks(self, now):
        pass

    def _own(self, rank):
        return self.job.ranks[rank].machine.published

    def note(self, rank, now):
        if rank in self.job.ranks:
            return self._own(rank)[1] if self.trusted_for(rank) > 0 and self.lives(rank) else None
        if rank not in self._puppet_notes or now < self.job.settled:
            snapshot = self.job.describe(rank, now)
            known = self._puppet_notes.get(rank)
            away = (
                known.watches if known else self.job.peers_away(snapshot, [self.rank, *self.ranks])
            )
            self._puppet_notes[rank] = note_of(snapshot)._replace(watches=away)
        # It has seen a census by the speaker's next beat.
        census = self.published[1].census if self.published else ""
        return self._puppet_notes[rank]._replace(census=census)

    def trusted_for(self, rank):
        published = self._own(rank)
        return published[3] + FROZEN_AFTER - self.job.now if published else 0

    def bulletin(self, rank):
        return self._own(rank)[2]

    def text(self, rank):
        if rank in self.job.ranks:
            return self._own(rank)[0].encode() if self._own(rank) else b""
        return codec.encode_snapshot(self.job.describe(rank, self.job.now)).encode()

    def has_begun(self, rank):
        return rank not in self.job.ranks or bool(self._own(rank))

    def lives(self, rank):
        return rank not in self.job.dead

    def heartbeats(self, now, among=None):
        """The tests' ring peers are of no interest: nothing here compares with them."""
        ranks = self.ranks if among is None else ()
        return {rank: found for rank in ranks if (found := self._heartbeat(rank, now))}

    def _heartbeat(self, rank, now):
        if rank not in self.job.ranks:
            # A real speaker has to decode it, which only a timed job need imitate.
            timed = self.job.timed
            return codec.decode_snapshot(self.text(rank)) if timed else self.job.describe(rank, now)
        if self._own(rank) is None:
            return None
        text, _, _, when = self._own(rank)
        last = codec.decode_snapshot(text)
        if not self.lives(rank):
            return last._replace(state=DEAD)
        if now - when > FROZEN_AFTER:
            return last._replace(silent=max(now - when, 1.5), process="stopped")
        return last

    def publish(self, text, note, bulletin):
        self.published = text, note, bulletin, self.job.now

    def wake(self, ranks):
        for rank in self.job.ranks.keys() & ranks:
            self.job.ranks[rank].beat_by(self.job.now + TO_WAKE)


class PlayedRank:
    """This does what the watchdog does at each beat."""

    def __init__(self, job, rank, ranks):
        self.job, self.rank = job, rank
        self.machine = PlayedMachine(job, rank, ranks)
        self.exchange = Exchange(job.describe(rank, job.now), self.machine, job.notices.append)
        self.answers_from = self._next = self._free_at = -float("inf")
        self._answered = {}
        self._listens = self._rung = self._talking = False

    def beat_by(self, when):
        when = max(when, self._free_at)
        if self._next < self.job.now or when < self._next:
            self._next = when
            self.job.at(when, self._beat, when)

    @property
    def _halted(self):
        return self.rank in self.job.dead or self.rank in self.job.frozen

    def park(self):
        if not self._halted:
            key = self.exchange.outbox.alarm(block_of(self.rank))
            done = self.job.queue(self.job.store.park(self.rank, key))
            self.job.parked[key].append(self)
            self.job.at(done, self._hear)

    def _hear(self):
        self._rung = True
        self.beat_by(self.job.now + TO_WAKE)

    def _answer(self, ask, now):
        job, speaker = self.job, self.exchange.speaker
        local = [
            r for r in self.machine.ranks if speaker and r not in job.ranks.keys() & speaker.notes
        ]
        for rank in (self.rank, *local):
            if self._answered.get(rank) == ask.id or not is_asked(ask, rank):
                continue
            self._answered[rank] = ask.id
            began = time.thread_time()
            details = job.describe(rank, now, history_for(size(ask.ranks)))
            if rank in local and rank in job.ranks:
                details = self.machine.heartbeats(now)[rank]._replace(history=details.history)
            text = codec.encode_snapshot(details._replace(answered=ask.id))
            if rank in job.ranks:
                self.exchange.outbox.post(f"detail/{rank}", text)
            else:
                spent = job.cpu_since(began)
                self._puppets_time += spent
                job.at(now + TO_WAKE + spent, job.talk, Batch([], {f"run/detail/{rank}": text}, []))

    def _beat(self, when):
        job, exchange, now = self.job, self.exchange, self.job.now
        if when != self._next or self._halted:
            return
        self._next = -float("inf")
        self._puppets_time = 0.0
        began = time.thread_time()
        exchange.listen(now)
        if exchange.speaker and job.has_an_alarm and not self._listens:
            self._listens = True
            job.at(now, self.park)
        if exchange.speaker and self._rung:
            exchange.speaker.hears_the_alarm = True
            exchange.speaker.read_by(now)
        self._rung = False
        if exchange.ask and now >= self.answers_from:
            self._answer(exchange.ask, now)
        heartbeat = job.describe(self.rank, now)
        exchange.publish(heartbeat, note_of(heartbeat), now)
        batch = None if self._talking else exchange.plan(now)
        self._free_at = now + job.cpu_since(began) - self._puppets_time
        if batch:
            self._talking = True
            job.at(self._free_at, job.talk, batch, self._absorb)
        self._rest()

    def _absorb(self, values):
        job, now = self.job, self.job.now
        self._talking = False
        if not self._halted:
            began = time.thread_time()
            self.exchange.absorb(values, job.inquiry, now)
            self.exchange.spent(job.cpu_since(began), now)
            self.exchange.pass_on(now)
            self._free_at = now + job.cpu_since(began)
            self._rest()

    def _rest(self):
        job = self.job
        if self.exchange.verdicts:
            job.heard.setdefault(self.rank, self._free_at)
        pause = float("inf") if self._talking else self.exchange.pause(job.now)
        if self._rung:
            pause = 0
        elif not job.has_puppets:
            pause = min(pause, BEAT)
        if pause < float("inf"):
            self.beat_by(self._free_at + max(pause, 0.0005))


class PlayedJob:
    """`describe(rank, now, history=0)` gives a rank's snapshot. The job's clock begins at `now`."""

    def __init__(
        self,
        describe,
        world,
        *,
        per_machine=1,
        store=None,
        puppets=False,
        timed=False,
        now=0.0,
        seed=0,
    ):
        self.describe, self.now, self.timed, self.has_puppets = describe, now, timed, puppets
        self.store = store or MemoryStore(world)
        self.inquiry = Inquiry(warn_after=5)
        self.has_an_alarm = True
        self.settled = float("inf")
        """The puppets' notes stay as they are after this time, which saves playing them."""
        self.dead, self.frozen, self.notices, self.heard = set(), set(), [], {}
        self.parked = defaultdict(list)
        self.store_time = self.talks = 0
        self._store_free = now
        self._events, self._order = [], itertools.count()
        self.ranks = {}
        rng = random.Random(seed)
        for first in range(0, world, per_machine):
            machine = range(first, min(first + per_machine, world))
            for rank in machine[:1] if puppets else machine:
                self.ranks[rank] = PlayedRank(self, rank, machine)
                self.ranks[rank].beat_by(now + rng.random() * BEAT)

    def peers_away(self, snapshot, machine):
        return tuple(sorted(Ring(snapshot.rank).peers(snapshot).difference(machine)))

    def cpu_since(self, began):
        return time.thread_time() - began if self.timed else 0.0

    def at(self, when, action, *arguments):
        heapq.heappush(self._events, (when, next(self._order), action, arguments))

    def queue(self, seconds):
        """This returns when the answer to a request that is sent now is back."""
        self._store_free = max(self._store_free, self.now + TO_THE_STORE) + seconds
        self.store_time += seconds
        return self._store_free + TO_THE_STORE

    def talk(self, batch, then=None):
        began = time.thread_time()
        values, seconds = self.store.serve(batch)
        own = self.cpu_since(began)
        self.talks += 1
        done = self.queue(seconds)
        for key in batch.rings:
            for rank in self.parked.pop(key, ()):
                self.at(done, rank.park)
        if then:
            self.at(done + own, then, values)

    def run(self, seconds, until=lambda: False):
        end = self.now + seconds
        while self._events and self._events[0][0] <= end:
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
            if until():
                return
        self.now = end

    def working(self):
        return [one for rank, one in self.ranks.items() if rank not in self.dead | self.frozen]

    def speakers(self):
        return [one.rank for one in self.working() if one.exchange.speaker]

    def leaders(self):
        return [rank for rank in self.speakers() if self.ranks[rank].exchange.speaker.leader]

    def verdicts(self):
        """This returns each different list of verdicts that some rank holds."""
        lists = (one.exchange.verdicts for one in self.working())
        return {tuple((v.diagnosis.code, v.diagnosis.culprits) for v in found) for found in lists}
