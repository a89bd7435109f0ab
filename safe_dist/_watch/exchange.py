"""This is one rank's side of the exchange over the store. It does no I/O and reads no clock.

Each beat a rank publishes its heartbeat and reads those of its ring peers. A rank with a suspicion
claims the lead, and only the leader reads everyone.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from safe_dist._model import codec
from safe_dist._model.finding import Diagnosis
from safe_dist._model.protocol import CONTROL, beat_for
from safe_dist._model.ranks import unpack
from safe_dist._model.snapshot import DEAD, TERMINATED, Snapshot
from safe_dist._model.verdict import Verdict
from safe_dist._store.thread import Batch
from safe_dist._watch.investigator import Ask, Inquiry, Investigator
from safe_dist._watch.lease import Lease

STAND_DOWN = Verdict(Diagnosis("stand-down", (), ""))
"""This is no finding: a rank has stopped tracing, so nobody's counts can be compared any more."""
GOODBYE = "goodbye"
"""This stands in place of the last request answered, for details that are final."""
SMALL_WORLD = 64
_QUICK = 0.02
_SPARED_IN_SILENCE = 30.0
"""A save can keep the GIL, and so its rank from saying that it is still at work."""


def history_for(world: int) -> int:
    return 256 if world <= 16 else max(8, 4096 // world)


class _Heard(NamedTuple):
    text: bytes
    snapshot: Snapshot | None
    changed: float


class Exchange:
    """Only the watchdog's thread uses this."""

    def __init__(self, run: str, rank: int, world: int, notify: Callable[[str], None]) -> None:
        self.run = run
        self.rank = rank
        self.world = world
        self.beat = beat_for(world)
        self.investigator = Investigator(f"{run}:{rank}", notify)
        self.lease = Lease(rank, self.beat)
        self.verdicts: list[Verdict] = []
        self.request: Ask | None = None
        """This rank owes these details."""
        self.answered = ""
        self.goodbye: Snapshot | None = None
        self.interrupted = False
        """This rank gave way to a rival, which has to be told to ask again."""
        self._answered_in = ""
        self._hurry = False
        self._rest_until = 0.0
        self._alert_until = 0.0
        self._looks = 0
        self._heard: dict[int, _Heard] = {}
        self._own: Snapshot | None = None
        self._puts: dict[str, str] = {}
        self._appends: list[tuple[str, str]] = []
        self._control = dict.fromkeys(CONTROL, b"")
        self._collecting = False
        self._wants_lead = False
        self._announced: list[Verdict] = []
        self._pairs: dict[str, set[int]] = {}
        self._spared = False
        self._others_spared_until = 0.0

    def key(self, name: str) -> str:
        return f"{self.run}/{name}"

    def post(self, name: str, text: str) -> None:
        self._puts[self.key(name)] = text

    def add(self, name: str, text: str) -> None:
        self._appends.append((self.key(name), text))

    def announce(self, verdict: Verdict) -> None:
        # A line break on both sides keeps it apart from any junk in the same value.
        self.add("verdicts", f"\n{codec.dumps(verdict)}\n")
        self._announced.append(verdict)
        self._hurry = True

    @property
    def busy(self) -> bool:
        """An investigation is open, or a verdict has not come back from the store yet."""
        return bool(self.investigator.ask or self._announced)

    def tell_spared(self, spared: bool) -> None:
        """The other ranks stay while this one saves, so that their launcher does not end it."""
        if spared or self._spared:
            self.post("spared", self.lease.renewal() if spared else "")
        self._spared = spared

    def others_spared(self, now: float) -> bool:
        holder = self._control["spared"].partition(b":")[0]
        died = any(holder == b"%d" % gone.rank for gone in self.departed())
        return now < self._others_spared_until and not died

    def answer(self, details: Snapshot, now: float) -> None:
        self._alert_until = now + 0.5
        assert self.request
        self.answered = self.request.id
        self.request = None
        self._answered_in = details.state
        details = details._replace(answered=self.answered)
        self.post(f"detail/{self.rank}", codec.encode_snapshot(details))

    def stamp(self, heartbeat: Snapshot) -> Snapshot:
        """An answer given before this rank began to leave has to be given again."""
        if heartbeat.state != self._answered_in:
            self.answered = ""
        return heartbeat._replace(answered=self.answered)

    def ring_peers(self, heartbeat: Snapshot) -> set[int]:
        """These lie on either side in each group. Whichever of a pair is ahead can compare."""
        for group in heartbeat.groups:
            if group.members not in self._pairs:
                members = unpack(group.members)
                index = members.index(self.rank)
                self._pairs[group.members] = {
                    members[index - 1],
                    members[(index + 1) % len(members)],
                }
        return set().union(*(self._pairs[group.members] for group in heartbeat.groups)) - {
            self.rank
        }

    def peers(self, ranks: Iterable[int]) -> dict[int, Snapshot | None]:
        return {r: self._heard[r].snapshot if r in self._heard else None for r in ranks}

    def departed(self) -> list[Snapshot]:
        known = [heard.snapshot for heard in self._heard.values()] + [self.goodbye]
        return [snapshot for snapshot in known if snapshot and snapshot.gone]

    def plan(
        self, heartbeat: Snapshot, text: str, watched: set[int], suspicious: bool, now: float
    ) -> Batch:
        self._own = heartbeat
        self._wants_lead = suspicious
        self._hurry = False
        self.post(f"heartbeat/{self.rank}", text)
        if not (suspicious or self.investigator.concerned or self.investigator.ask):
            self.resign()
        reads = [self.key(name) for name in CONTROL]
        if self.lease.held:
            self.post("lead", self.lease.renewal())
            if now >= self._rest_until or self.investigator.ask:
                watched = set(range(self.world)) - {self.rank}
            if self._collecting:
                reads += [self.key(f"detail/{rank}") for rank in range(self.world)]
        reads += [self.key(f"heartbeat/{rank}") for rank in watched]
        return self.flush(reads)

    def pause(self, now: float, *, waiting: bool) -> float:
        """Thousands of ranks in a hurry would swamp the store, but one cannot."""
        lease = self.lease
        if self._hurry and (lease.held or lease.claimed or self.request or self._appends):
            return _QUICK * (4 * self.beat if lease.held and not self._appends else 1)
        if self._hurry or (self.world <= SMALL_WORLD and now < self._alert_until):
            return 2 * _QUICK
        return self.beat / 2 if waiting else self.beat

    def rest(self, now: float, cost: float) -> None:
        """Reading everyone holds this rank's GIL: after the first looks it gets 5% of the time."""
        self._looks += 1
        self._rest_until = now + (min(20 * cost, 8 * self.beat) if self._looks > 8 else 0)

    def flush(self, reads: list[str]) -> Batch:
        batch = Batch(reads, self._puts, self._appends)
        self._puts = {}
        self._appends = []
        return batch

    def resign(self) -> None:
        if self.lease.held:
            self.post("lead", "")
        self.lease.held = self._collecting = False
        self.investigator.ask = None

    def absorb(self, values: dict[str, bytes], inquiry: Inquiry, now: float) -> bool:
        """This returns whether the values were a look at everyone."""
        prefix = self.key("heartbeat/")
        heartbeats = {int(k[len(prefix) :]): v for k, v in values.items() if k.startswith(prefix)}
        for rank, text in heartbeats.items():
            if rank not in self._heard or self._heard[rank].text != text:
                self._heard[rank] = _Heard(text, self._decode(text, rank), now)
        self._read_control({name: values[self.key(name)] for name in CONTROL}, now)
        if looked := self.lease.held and len(heartbeats) == self.world - 1:
            verdicts = dict.fromkeys((*inquiry.verdicts, *self.verdicts, *self._announced))
            verdicts.pop(STAND_DOWN, None)
            self._investigate(values, inquiry._replace(verdicts=tuple(verdicts)), now)
        return looked

    def _decode(self, text: bytes, rank: int | None) -> Snapshot | None:
        try:
            snapshot = codec.decode_snapshot(text)
        except codec.UnreadableError:
            return None
        return snapshot if snapshot.run == self.run and rank in (None, snapshot.rank) else None

    def _read_control(self, control: dict[str, bytes], now: float) -> None:
        changed = {name: text for name, text in control.items() if text != self._control[name]}
        self._control = control
        if "verdicts" in changed:
            found = (
                codec.decode_or_none(Verdict, line) for line in control["verdicts"].splitlines()
            )
            self.verdicts = list(dict.fromkeys(filter(None, found)))
            known = {(verdict.diagnosis.summary, verdict.groups) for verdict in self.verdicts}
            self._announced = [
                v for v in self._announced if (v.diagnosis.summary, v.groups) not in known
            ]
        if changed.get("bye"):
            self.goodbye = self._decode(control["bye"], None)
        if noticed := codec.decode_or_none(tuple[tuple[str, float], ...], changed.get("noticed")):
            self.investigator.noticed = dict(noticed)
        if (spared := changed.get("spared")) and not spared.startswith(b"%d:" % self.rank):
            self._others_spared_until = now + _SPARED_IN_SILENCE
        elif spared == b"":
            # Another rank that is still saving says so again at its next beat.
            self._others_spared_until = min(self._others_spared_until, now + 2 * self.beat)
        request = codec.decode_or_none(Ask, control["ask"])
        if request and request.id != self.answered:
            self.request = request
            self._hurry = True
        self._follow_lease(control["lead"], now)

    def _follow_lease(self, text: bytes, now: float) -> None:
        lease = self.lease
        led = lease.held
        lease.follow(text, self._wants_lead, now)
        self._hurry |= self._wants_lead and lease.vacant and not led
        if lease.claimed:
            self.post("lead", lease.renewal())
        elif led and not lease.held:
            self.interrupted = bool(self.investigator.ask)
            self.resign()
        elif lease.held and not led:
            self._hurry = True
            self._looks = 0
            self._rest_until = 0.0
            # What was heard in an earlier turn as leader says nothing about silence now.
            self._heard = {rank: heard._replace(changed=now) for rank, heard in self._heard.items()}

    def _silence(self, rank: int, now: float) -> float:
        return max(0.0, now - self._heard[rank].changed - 2 * self.beat + 0.5)

    def _heartbeats(self, now: float) -> list[Snapshot]:
        heartbeats = [self._own] if self._own else []
        for rank, heard in self._heard.items():
            silent = self._silence(rank, now)
            if heard.snapshot is None:
                heartbeats.append(Snapshot(rank, self.world, silent=silent))
            else:
                fresh = silent <= 0.5 or heard.snapshot.gone
                heartbeats.append(
                    heard.snapshot if fresh else heard.snapshot._replace(silent=silent)
                )
        return heartbeats

    def _investigate(self, values: dict[str, bytes], inquiry: Inquiry, now: float) -> None:
        investigator = self.investigator
        heartbeats = self._heartbeats(now)
        noticed = investigator.noticed
        if (ask := investigator.ask) is None:
            investigator.review(heartbeats, inquiry, now)
        elif not self._has_answers(heartbeats, ask, now):
            self._collecting = False
        elif not self._collecting:
            self._collecting = True
        else:
            self._collecting = False
            details = [self._details(heartbeat, values, ask) for heartbeat in heartbeats]
            if verdict := investigator.conclude(details, inquiry, now):
                self.announce(verdict)
        if investigator.noticed is not noticed:
            self.post("noticed", codec.dumps(list(investigator.noticed.items())))
        if investigator.ask:
            # It is posted each time, in case a rival leader has written over it.
            self._hurry = True
            self.post("ask", codec.dumps(investigator.ask))
        elif ask:
            self.post("ask", "")  # A rank that left later would answer it, to nobody.

    def _has_answers(self, heartbeats: list[Snapshot], ask: Ask, now: float) -> bool:
        # A rank that is leaving still answers, until its goodbye.
        alive = (p for p in heartbeats if p.state not in (DEAD, TERMINATED) and p.silent < 1)
        patience = 0.4 + 2 * self.beat + (1 if ask.stuck else 0)
        return now - self.investigator.asked_at > patience or all(
            heartbeat.answered in (ask.id, GOODBYE) for heartbeat in alive
        )

    def _details(self, heartbeat: Snapshot, values: dict[str, bytes], ask: Ask) -> Snapshot:
        details = self._decode(
            values.get(self.key(f"detail/{heartbeat.rank}"), b""), heartbeat.rank
        )
        if details and details.gone:
            return details
        if details and details.answered == ask.id and not heartbeat.gone:
            # A local rank's account of a silent rank knows the silence from its beginning.
            return details._replace(
                silent=max(details.silent, heartbeat.silent if details.process else 0)
            )
        # Without a fresh answer, the rank may have moved on.
        return heartbeat._replace(
            waits=tuple(wait._replace(blocked=False) for wait in heartbeat.waits)
        )
