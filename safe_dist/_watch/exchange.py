"""One rank's side of the exchange over the store. It does no I/O and reads no clock.

Each beat a rank publishes its heartbeat and reads those of its ring peers. A rank with a suspicion
claims the lead, and only the leader reads everyone.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from safe_dist._diagnose import Conditions
from safe_dist._model import codec
from safe_dist._model.finding import Diagnosis
from safe_dist._model.protocol import beat_for
from safe_dist._model.ranks import unpack
from safe_dist._model.snapshot import DEAD, TERMINATED, Snapshot
from safe_dist._store.thread import Batch
from safe_dist._watch.investigator import Ask, Investigator

STAND_DOWN = "stand-down"
"""Not a finding: a rank has stopped tracing, so nobody's counts can be compared any more."""
GOODBYE = "goodbye"
"""In place of the last request answered: these details are final."""
SMALL_WORLD = 64
_QUICK = 0.02
_CONTROL = ("lead", "ask", "verdicts", "bye")


def history_for(world: int) -> int:
    return 256 if world <= 16 else max(8, 4096 // world)


class _Heard(NamedTuple):
    text: bytes
    snapshot: Snapshot | None
    changed: float


class Exchange:
    def __init__(self, run: str, rank: int, world: int, notify: Callable[[str], None]) -> None:
        self.run, self.rank, self.world = run, rank, world
        self.beat = beat_for(world)
        self.investigator = Investigator(f"{run}:{rank}", notify)
        self.verdicts: list[Diagnosis] = []
        self.request: Ask | None = None
        """Details that this rank owes."""
        self.answered = self._answered_in = ""
        self.goodbye: Snapshot | None = None
        self.leading = False
        self.led = False
        """Somebody is investigating."""
        self.interrupted = False
        """It gave way to a rival, which has to be told to ask again."""
        self.hurry = False
        self._rest_until = self._alert_until = 0.0
        self._looks = 0
        self._heard: dict[int, _Heard] = {}
        self._own: Snapshot | None = None
        self._puts: dict[str, str] = {}
        self._appends: list[tuple[str, str]] = []
        self._verdict_text = self._lease = b""
        self._lease_changed = 0.0
        self._renewals = 0
        self._claimed = self._collecting = self._wants_lead = False
        self._announced: set[str] = set()
        self._pairs: dict[str, set[int]] = {}

    def key(self, name: str) -> str:
        return f"{self.run}/{name}"

    def post(self, name: str, text: str) -> None:
        self._puts[self.key(name)] = text

    def add(self, name: str, text: str) -> None:
        self._appends.append((self.key(name), text))

    def announce(self, diagnosis: Diagnosis) -> None:
        # A line break on both sides keeps it apart from any junk in the same value.
        self.add("verdicts", f"\n{codec.dumps(diagnosis)}\n")
        self._announced.add(diagnosis.code)
        self.hurry = True

    @property
    def busy(self) -> bool:
        """With an investigation, or with a verdict that has not come back from the store yet."""
        return bool(self.investigator.ask or self._announced - {v.code for v in self.verdicts})

    def answer(self, details: Snapshot, now: float) -> None:
        self._alert_until = now + 0.5
        assert self.request
        self.answered, self.request = self.request.id, None
        self._answered_in = details.state
        details = details._replace(answered=self.answered)
        self.post(f"detail/{self.rank}", codec.encode_snapshot(details))

    def stamp(self, heartbeat: Snapshot) -> Snapshot:
        """An answer given before this rank began to leave has to be given again."""
        if heartbeat.state != self._answered_in:
            self.answered = ""
        return heartbeat._replace(answered=self.answered)

    def ring_peers(self, heartbeat: Snapshot) -> set[int]:
        """The ranks on either side in each group. Whichever of a pair is ahead can compare."""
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
        self._own, self._wants_lead, self.hurry = heartbeat, suspicious, False
        self.post(f"heartbeat/{self.rank}", text)
        if self.leading and not (
            suspicious or self.investigator.concerned or self.investigator.ask
        ):
            self.resign()
        reads = [self.key(name) for name in _CONTROL]
        if self.leading or self._claimed:
            self._renewals += 1
        if self.leading:
            self.post("lead", f"{self.rank}:{self._renewals}")
            if now >= self._rest_until or self.investigator.ask:
                watched = set(range(self.world)) - {self.rank}
            if self._collecting:
                reads += [self.key(f"detail/{rank}") for rank in range(self.world)]
        reads += [self.key(f"heartbeat/{rank}") for rank in watched]
        return self.flush(reads)

    def pause(self, now: float, *, waiting: bool) -> float:
        """Until the next beat. Thousands of ranks in a hurry would swamp the store; one cannot."""
        if self.hurry and (self.leading or self._claimed or self.request or self._appends):
            return _QUICK * (4 * self.beat if self.leading and not self._appends else 1)
        if self.hurry or (self.world <= SMALL_WORLD and now < self._alert_until):
            return 2 * _QUICK
        return self.beat / 2 if waiting else self.beat

    def rest(self, now: float, cost: float) -> None:
        """Reading everyone holds this rank's GIL: after the first looks it gets 5% of the time."""
        self._looks += 1
        self._rest_until = now + (min(20 * cost, 8 * self.beat) if self._looks > 8 else 0)

    def flush(self, reads: list[str]) -> Batch:
        batch, self._puts, self._appends = Batch(reads, self._puts, self._appends), {}, []
        return batch

    def resign(self) -> None:
        if self.leading:
            self.post("lead", "")
        self.leading = self._collecting = False
        self.investigator.ask = None

    def absorb(
        self, values: dict[str, bytes], conditions: Conditions, warn_after: float, now: float
    ) -> bool:
        """Returns whether this was a look at everyone."""
        prefix, heartbeats = self.key("heartbeat/"), 0
        for key, text in values.items():
            if key.startswith(prefix):
                heartbeats += 1
                rank = int(key[len(prefix) :])
                if rank not in self._heard or self._heard[rank].text != text:
                    self._heard[rank] = _Heard(text, self._decode(text, rank), now)
        self._read_control([values[self.key(name)] for name in _CONTROL], now)
        if self.leading and heartbeats == self.world - 1:
            self._investigate(values, conditions, warn_after, now)
            return True
        return False

    def _decode(self, text: bytes, rank: int | None) -> Snapshot | None:
        try:
            snapshot = codec.decode_snapshot(text)
        except codec.UnreadableError:
            return None
        return snapshot if snapshot.run == self.run and rank in (None, snapshot.rank) else None

    def _read_control(self, control: list[bytes], now: float) -> None:
        lease, ask, log, bye = control
        if log != self._verdict_text:
            self._verdict_text = log
            found = (codec.decode_or_none(Diagnosis, line) for line in log.splitlines())
            self.verdicts = [verdict for verdict in found if verdict]
        if bye:
            self.goodbye = self._decode(bye, None)
        request = codec.decode_or_none(Ask, ask)
        if request and request.id != self.answered:
            self.request, self.hurry = request, True
        self._follow_lease(lease, now)

    def _follow_lease(self, lease: bytes, now: float) -> None:
        if lease != self._lease:
            self._lease, self._lease_changed = lease, now
        name = lease.partition(b":")[0]
        holder = int(name) if name.isdigit() and len(name) < 9 else None
        vacant = holder is None or now - self._lease_changed > 3 * self.beat
        self.led = not vacant
        claimed, self._claimed = self._claimed, False
        if self.leading:
            if holder is not None and holder < self.rank and not vacant:
                self.leading, self.interrupted = False, bool(self.investigator.ask)
                self.resign()
        elif holder == self.rank and not vacant:
            self.leading = self.hurry = True
            self._looks, self._rest_until = 0, 0.0
            # What was heard in an earlier turn as leader says nothing about silence now.
            self._heard = {rank: heard._replace(changed=now) for rank, heard in self._heard.items()}
        elif self._wants_lead and vacant:
            # The claim goes out with the next batch, and the one after that shows who won.
            if not claimed:
                self._renewals += 1
                self.post("lead", f"{self.rank}:{self._renewals}")
            self._claimed, self.hurry = not claimed, True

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

    def _investigate(
        self, values: dict[str, bytes], conditions: Conditions, warn_after: float, now: float
    ) -> None:
        investigator, heartbeats = self.investigator, self._heartbeats(now)
        reported, ask = {verdict.code for verdict in self.verdicts}, investigator.ask
        if ask is None:
            investigator.review(heartbeats, conditions, reported, warn_after, now)
        elif not self._has_answers(heartbeats, ask, now):
            self._collecting = False
        elif not self._collecting:
            self._collecting = True
        else:
            self._collecting = False
            details = [self._details(heartbeat, values, ask) for heartbeat in heartbeats]
            if verdict := investigator.conclude(details, conditions, reported, now):
                self.announce(verdict)
        if investigator.ask:
            # Again each time, in case a rival leader has written over it.
            self.hurry = True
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
            # A neighbour's account of a silent rank knows the silence from its beginning.
            return details._replace(
                silent=max(details.silent, heartbeat.silent if details.process else 0)
            )
        # Without a fresh answer, the rank may have moved on.
        return heartbeat._replace(
            waits=tuple(wait._replace(blocked=False) for wait in heartbeat.waits)
        )
