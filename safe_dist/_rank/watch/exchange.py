"""This is one rank's side of the exchange. It reads no clock, and leaves the store to its caller.

The lowest rank that is at work on a machine is its speaker, and only a speaker reads the store.
The others follow its bulletin, and write to the store only what they alone can say: their details,
a verdict of their own, word of a save, and their goodbye.
"""

import math
from collections.abc import Callable, Iterable, Mapping

from safe_dist._diagnose.inquiry import Inquiry
from safe_dist._model import codec
from safe_dist._model.finding import Diagnosis
from safe_dist._model.protocol import BEAT, CONTROL, SMALL_WORLD, beat_for
from safe_dist._model.ranks import ranges, size, unpack
from safe_dist._model.snapshot import Snapshot
from safe_dist._model.verdict import Verdict
from safe_dist._rank.watch.heard import Heard, decode
from safe_dist._rank.watch.investigator import Ask, Investigator
from safe_dist._rank.watch.machine import Machine
from safe_dist._rank.watch.notes import ALARMED, Bulletin, Note
from safe_dist._rank.watch.outbox import Outbox
from safe_dist._rank.watch.speaker import QUICK, Speaker
from safe_dist._store.thread import Batch

STAND_DOWN = Verdict(Diagnosis("stand-down", (), ""))
"""This is no finding: a rank has stopped tracing, so nobody's counts can be compared any more."""
_SPARED_IN_SILENCE = 30.0
"""A save can keep the GIL, and so its rank from saying that it is still at work."""
_WAKING = ("ask", "verdicts", "bye", "spared", "census")
"""A speaker wakes its machine's ranks for a new value of one of these."""
_TO_SPREAD_A_VERDICT = 1.0
_ALERT_FOR = 0.5


def history_for(ranks: int) -> int:
    return 256 if ranks <= 16 else max(8, 4096 // ranks)


def is_asked(ask: Ask, rank: int) -> bool:
    return any(rank in run for run in ranges(ask.ranks))


def _valid_ask(text: bytes) -> Ask | None:
    ask = codec.decode_or_none(Ask, text)
    try:
        return ask if ask and size(ask.ranks) else None
    except (ValueError, TypeError):
        return None


class Ring:
    """A rank's ring peers lie on either side of it in each group. Whichever is ahead compares."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._pairs: dict[str, set[int]] = {}

    def peers(self, heartbeat: Snapshot) -> set[int]:
        for group in heartbeat.groups:
            if group.members not in self._pairs:
                members = unpack(group.members)
                index = members.index(self._rank)
                pair = {members[index - 1], members[(index + 1) % len(members)]}
                self._pairs[group.members] = pair - {self._rank}
        return set().union(*(self._pairs[group.members] for group in heartbeat.groups))


class Exchange:
    """Only the watchdog's thread uses this. A beat is `listen`, `publish`, `plan` and `absorb`."""

    def __init__(self, me: Snapshot, machine: Machine, notify: Callable[[str], None]) -> None:
        self.run = me.run
        self.rank = me.rank
        self.world = me.world
        self.beat = beat_for(me.world)
        self.outbox = Outbox(me.run)
        self.investigator = Investigator(str(me.rank), notify)
        self.speaker: Speaker | None = None
        """This is None while another rank speaks for this one."""
        self.is_first = True
        """No lower rank is at work on this machine."""
        self.verdicts: list[Verdict] = []
        self.ask: Ask | None = None
        self.census = ""
        self.goodbye: Snapshot | None = None
        self.watched: set[int] = set()
        self.silent_since: float | None = None
        """The store has owed this machine an answer since then."""
        self.lost = False
        self._me = me
        self._machine = machine
        self._follows = 0
        self._ring = Ring(me.rank)
        self._heard = Heard(me.run)
        self._values = dict.fromkeys(CONTROL, b"")
        self._bulletin: Bulletin | None = None
        self._local_peers: dict[int, Snapshot] = {}
        self._published = me, "", Note()
        self._has_news = self._has_a_question = False
        self._announced: list[Verdict] = []
        self._spreading_until = self._alert_until = self._error_until = -math.inf
        self._spared_at: float | None = None
        self._others_spared_until = -math.inf

    def announce(self, verdict: Verdict) -> None:
        # A line break on both sides keeps it apart from any junk in the same value.
        self.outbox.add("verdicts", f"\n{codec.dumps(verdict)}\n")
        self._announced.append(verdict)

    @property
    def busy(self) -> bool:
        """An investigation is open, or a verdict has not come back from the store yet."""
        return bool(self.investigator.ask or self._announced)

    def unanswered(self, now: float) -> float:
        return 0.0 if self.silent_since is None else now - self.silent_since

    def tell_spared(self, spared: bool, now: float) -> None:
        """The other ranks stay while this one saves, so that their launcher does not end it."""
        if spared and (self._spared_at is None or now - self._spared_at >= self.beat / 2):
            self.outbox.post("spared", f"{self.rank}:{now}")
            self._spared_at = now
        elif not spared and self._spared_at is not None:
            self.outbox.post("spared", "")
            self._spared_at = None

    def others_spared(self, now: float) -> bool:
        holder = self._values["spared"].partition(b":")[0]
        gone = [*self.departed(), *(s for s in self._machine.heartbeats(now).values() if s.gone)]
        return now < self._others_spared_until and not any(holder == b"%d" % s.rank for s in gone)

    def peers(self) -> dict[int, Snapshot | None]:
        """These are the heartbeats of the watched ranks."""
        remote = self.watched.difference(self._local_peers)
        texts = ((rank, self._values.get(f"heartbeat/{rank}", b"")) for rank in remote)
        return {rank: self._heard.snapshot(rank, text) for rank, text in texts} | self._local_peers

    def departed(self) -> list[Snapshot]:
        known = [*self._heard.departed(), *self._local_peers.values(), self.goodbye]
        return [snapshot for snapshot in known if snapshot and snapshot.gone]

    def listen(self, now: float) -> None:
        """This finds out who speaks for the machine, and reads its bulletin."""
        machine = self._machine
        self._has_a_question = False
        machine.look_for_ranks(now)
        # These come first, so that no verdict from before them is missed.
        self._local_peers = machine.heartbeats(now, self.watched)
        lower = (rank for rank in machine.ranks if rank < self.rank and machine.note(rank, now))
        first = next(lower, None)
        self.is_first = first is None
        bulletin = None if first is None else machine.bulletin(first)
        if (
            first is None
            or not bulletin
            or self.rank not in bulletin.covers
            or self.investigator.ask
        ):
            if self.speaker is None:
                self.speaker = Speaker(self._me, machine, self.outbox, self.investigator, now)
                self._bulletin = None
            return
        self.resign()
        self.speaker = None
        self._follows = first
        self.silent_since = now - bulletin.unanswered if bulletin.unanswered else None
        self.lost |= bulletin.lost
        if bulletin is not self._bulletin:
            self._bulletin = bulletin
            self._read({name: text.encode("latin-1") for name, text in bulletin.values}, now)

    def publish(self, heartbeat: Snapshot, note: Note, now: float) -> None:
        """The note need say only what the rank itself has seen."""
        everyone = heartbeat.gone and self.world <= SMALL_WORLD
        watched = set(range(self.world)) - {self.rank} if everyone else self._ring.peers(heartbeat)
        if watched != self.watched:
            self.watched = watched
            self._local_peers = self._machine.heartbeats(now, watched)
        note = note._replace(
            # The leader rings for a verdict, since all ranks may be announcing the same.
            concern=ALARMED if self._announced or now < self._spreading_until else note.concern,
            unconfirmed=bool(self._announced),
            watches=tuple(sorted(watched.difference(self._machine.ranks))),
            census=self.census,
        )
        before = self._published[2]
        self._published = heartbeat, codec.encode_snapshot(heartbeat), note
        if self.speaker:
            self.speaker.after_an_error = now < max(self._error_until, self._others_spared_until)
            self.speaker.gather(note, now)
        self.pass_on(now)
        rises = (note.concern > before.concern, note.leaving > before.leaving)
        if not self.speaker and (any(rises) or note.unconfirmed > before.unconfirmed):
            self._machine.wake([self._follows])

    def pass_on(self, now: float) -> None:
        """A speaker's ranks get what it has read before it acts on that, which may end it."""
        _, text, note = self._published
        machine = self._machine
        bulletin = None
        if self.speaker and machine.ranks:
            values = tuple((name, value.decode("latin-1")) for name, value in self._values.items())
            bulletin = Bulletin(self.speaker.covers, values, self.unanswered(now), self.lost)
        machine.publish(text, note, bulletin)
        if self._has_news and self.speaker:
            machine.wake(self.speaker.notes.keys() - {self.rank})
        self._has_news = False

    def post_heartbeats(self) -> None:
        """A speaker may fall silent before its next talk. A follower has its journal read."""
        if self.speaker:
            self.speaker.post_heartbeats(self._published[1])

    def plan(self, now: float) -> Batch | None:
        heartbeat, text, _ = self._published
        names = self.speaker.plan(heartbeat, text, now) if self.speaker else []
        return self.outbox.flush(names) if names or self.outbox else None

    def await_the_store(self, now: float) -> None:
        if self.speaker and self.silent_since is None:
            self.silent_since = now

    def absorb(self, answer: Mapping[str, bytes], inquiry: Inquiry, now: float) -> None:
        values = {key.removeprefix(self.outbox.prefix): value for key, value in answer.items()}
        if self.speaker:
            self.silent_since = None
        if not (values and self.speaker):
            return
        names = (*CONTROL, *(f"heartbeat/{rank}" for rank in self.speaker.watched))
        known = self._values | values
        self._has_a_question = any(
            values[n] not in (b"", self._values[n]) for n in ("ask", "census")
        )
        self._read({name: known[name] for name in names if name in known}, now)
        verdicts = dict.fromkeys((*inquiry.verdicts, *self.verdicts, *self._announced))
        verdicts.pop(STAND_DOWN, None)
        if verdict := self.speaker.absorb(values, inquiry._replace(verdicts=tuple(verdicts)), now):
            self.announce(verdict)

    def spent(self, cpu: float, now: float) -> None:
        """The caller has measured what `absorb` cost."""
        if self.speaker and self.speaker.leader:
            self.speaker.leader.spent(cpu, now)

    def pause(self, now: float) -> float:
        """The exchange needs the next beat in so many seconds, unless a bell or the alarm rings."""
        if self.lost:
            return math.inf
        if self.outbox or self._has_a_question:
            return 0.0
        if self.speaker is None:
            # So it takes over from a frozen speaker before a census gives the machine up.
            return max(self._machine.trusted_for(self._follows), 0) + QUICK
        alert = now < self._alert_until and not self.speaker.hears_the_alarm
        if alert and self.world <= SMALL_WORLD:
            self.speaker.read_by(now + 2 * QUICK)
        return min(self.speaker.pause(now), BEAT if self.ask else math.inf)

    def resign(self) -> None:
        if self.speaker:
            self.speaker.resign()

    def hand_over(self, heartbeat: str, now: float) -> None:
        """This rank has published its last heartbeat, and another may have to speak from now on."""
        self.resign()
        self.tell_spared(False, now)
        if self.speaker:
            self.speaker.gather(Note(), now)
            self.speaker.post_heartbeats(heartbeat)
        self.outbox.post(f"heartbeat/{self.rank}", heartbeat)
        self._machine.wake(self._machine.ranks if self.speaker else ())

    def _read(self, values: dict[str, bytes], now: float) -> None:
        values = dict.fromkeys(CONTROL, b"") | values
        changed = {name: values[name] for name in CONTROL if values[name] != self._values[name]}
        self._values = values
        self._has_news |= any(map(changed.get, _WAKING))
        if "verdicts" in changed:
            self._read_verdicts(values["verdicts"].splitlines(), now)
        if changed.get("bye"):
            self.goodbye = decode(values["bye"], self.run, None)
        if noticed := codec.decode_or_none(tuple[tuple[str, float], ...], changed.get("noticed")):
            self.investigator.noticed = dict(noticed)
        if (spared := changed.get("spared")) and not spared.startswith(b"%d:" % self.rank):
            self._others_spared_until = now + _SPARED_IN_SILENCE + self.beat
        elif spared == b"":
            # Another rank that is still saving says so again at its next beat.
            self._others_spared_until = min(self._others_spared_until, now + 2 * self.beat)
        if "ask" in changed:
            self.ask = _valid_ask(values["ask"])
        self.census = values["census"].decode("latin-1")
        if changed.get("ask") or changed.get("census"):
            self._alert_until = now + _ALERT_FOR

    def _read_verdicts(self, lines: Iterable[bytes], now: float) -> None:
        found = (codec.decode_or_none(Verdict, line) for line in dict.fromkeys(lines))
        self.verdicts = list(dict.fromkeys(filter(None, found)))
        known = {(verdict.diagnosis.summary, verdict.groups) for verdict in self.verdicts}
        waiting = [v for v in self._announced if (v.diagnosis.summary, v.groups) not in known]
        if len(waiting) < len(self._announced) and not (self.speaker and self.speaker.leader):
            self._spreading_until = now + _TO_SPREAD_A_VERDICT
        self._announced = waiting
        if any(verdict.diagnosis.severity == "error" for verdict in self.verdicts):
            self._error_until = now + _SPARED_IN_SILENCE
