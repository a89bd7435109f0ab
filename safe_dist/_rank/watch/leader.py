"""The leader gathers the evidence for its investigator. It does no I/O and reads no clock.

A look begins with a census, from which the leader chooses a panel. If the panel's heartbeats raise
a suspicion, it asks the panel's ranks for their details.
"""

from collections.abc import Mapping

from safe_dist._diagnose.inquiry import Inquiry
from safe_dist._diagnose.job import SILENT_AFTER
from safe_dist._model import codec
from safe_dist._model.protocol import BEAT, beat_for, block_of, blocks, ranks_in, verdict_within
from safe_dist._model.ranks import pack
from safe_dist._model.snapshot import DEAD, TERMINATED, Snapshot
from safe_dist._model.verdict import Verdict
from safe_dist._rank.watch.census import Census, report
from safe_dist._rank.watch.choice import choose
from safe_dist._rank.watch.heard import Heard
from safe_dist._rank.watch.investigator import Ask, Investigator
from safe_dist._rank.watch.looks import Looks
from safe_dist._rank.watch.outbox import Outbox
from safe_dist._rank.watch.panel import Panel

GOODBYE = "goodbye"
"""This stands in place of the last request answered, for details that are final."""
_FEW_ABSENT = 1024
_FOR_DETAILS = 0.4 + 2 * BEAT
_FOR_STACKS = 1.0

Values = Mapping[str, bytes]


class Leader:
    """One of these lasts for a rank's turn as leader. Only the watchdog's thread uses it."""

    def __init__(self, me: Snapshot, investigator: Investigator, outbox: Outbox) -> None:
        self._me = me
        self._investigator = investigator
        self._outbox = outbox
        self._heartbeats = Heard(me.run)
        self._details = Heard(me.run)
        self._looks = Looks()
        self._census: Census | None = None
        self._panel: Panel | None = None
        self._unreported: list[int] = []
        self._absent: dict[int, tuple[bytes, float]] = {}
        """Each rank that no speaker reports has its stored heartbeat here, and since when."""
        self._answers: dict[int, Snapshot] = {}
        self._opened = self._now = self._waited_for = self._cpu = 0.0
        self._in_the_store = False
        """The store has answered since the census was called, or the question was asked."""
        self._news: bytes | None = None
        self._has_news = False
        self._verdicts: bytes | None = None
        self._over: Census | None = None
        self.hears_the_alarm = True

    @property
    def busy(self) -> bool:
        return self._census is not None

    def stays(self, now: float) -> bool:
        concerned = self._investigator.concerned or self._has_news
        return self.busy or concerned or self._looks.in_debt(now)

    def next_look(self, waited: float) -> float:
        return self._looks.next(news=self._has_news, waited=waited)

    def end(self) -> None:
        self._investigator.ask = None

    def plan(self, now: float, waited: float, *, wanted: bool) -> list[str]:
        """This returns the names to read. A look is `wanted` if a local rank has a suspicion."""
        wanted = wanted or self._has_news or self._investigator.concerned or self._verdicts is None
        if self._census is None and wanted and now >= self.next_look(waited):
            self._open(now)
        if (census := self._census) is None or not self._in_the_store:
            return ["news"]
        if self._panel:
            return [f"detail/{r}" for r in self._panel.heartbeats if r not in self._answers]
        world = census.world
        names = [f"reports/{b}" for b in blocks(world) if census.lacks(ranks_in(b, world))]
        return [f"heartbeat/{rank}" for rank in self._unreported] + names

    def _open(self, now: float) -> None:
        self._census = Census(self._investigator.next_name(), self._me.world)
        self._panel = None
        self._unreported = []
        self._opened = now
        self._has_news = False
        self._news = None
        for block in blocks(self._me.world):
            self._outbox.post(f"reports/{block}", "")
        self._post("census", self._census.name)
        self._outbox.ring(blocks(self._me.world))

    def _post(self, name: str, text: str) -> None:
        self._outbox.post(name, text)
        self._in_the_store = False
        self._waited_for = 0.0

    def absorb(self, values: Values, inquiry: Inquiry, now: float) -> Verdict | None:
        # The others get no further while the store keeps the leader waiting.
        self._waited_for += min(now - self._now, 2 * BEAT) * self._in_the_store
        self._now = now
        if (news := values.get("news")) is not None:
            self._has_news |= self._news not in (None, news)
            self._news = news
        if self._verdicts not in (None, values["verdicts"]):
            self._outbox.ring(blocks(self._me.world))
            self._make_way_for_a_verdict(now)
        self._verdicts = values["verdicts"]
        if (census := self._census) is None or not self._in_the_store:
            self._in_the_store = True
            return None
        ask = self._investigator.ask
        if self._panel and ask:
            return self._collect(self._panel, ask, values, inquiry, now)
        if values["census"] != census.name.encode():
            self._open(now)  # A rival has written over it.
        elif self._count(census, values, now):
            self._review(census, inquiry, now)
        return None

    def _make_way_for_a_verdict(self, now: float) -> None:
        """A census would share the store with the machines that are fetching the verdict."""
        self._looks.not_before = now + (verdict_within(self._me.world) - 1) / 2

    def spent(self, cpu: float, now: float) -> None:
        """The caller has measured what the last `absorb` cost."""
        self._cpu += cpu
        if census := self._over:
            waited = max(census.column("waited"))
            due = self._investigator.due
            self._looks.taken(now, reports=census.reports, cpu=self._cpu, waited=waited, due=due)
            self._over = None
            self._cpu = 0.0

    def _patience(self, usual: float) -> float:
        world = self._me.world
        return (
            usual + (verdict_within(world) - 1) / 4 + beat_for(world) * (not self.hears_the_alarm)
        )

    def _count(self, census: Census, values: Values, now: float) -> bool:
        """This returns whether the census is complete, if need be with ranks that are absent."""
        before = census.counted
        for block in blocks(census.world):
            census.add(values.get(f"reports/{block}", b""))
        if census.counted > before:
            self._waited_for = 0.0
        unreported = census.unreported() if census.counted in (before, census.world) else None
        out_of_patience = self._waited_for > self._patience(SILENT_AFTER)
        if unreported is None or not (out_of_patience or len(unreported) <= _FEW_ABSENT):
            self._unreported = []
            return False
        texts = {rank: values.get(f"heartbeat/{rank}") for rank in unreported}
        self._unreported = unreported
        stored = {rank: text for rank, text in texts.items() if text is not None}
        if len(stored) < len(texts):
            return False
        if not out_of_patience and any(self._may_yet_report(*pair) for pair in stored.items()):
            return False
        self._absent = {rank: self._absence(rank, text) for rank, text in stored.items()}
        for rank, (text, since) in self._absent.items():
            last = self._heartbeats.snapshot(rank, text) or Snapshot(rank, census.world)
            silent = 0 if last.gone else max(now - since, SILENT_AFTER)
            census.fill_in(report(census.name, [last._replace(silent=silent)]))
        return True

    def _absence(self, rank: int, text: bytes) -> tuple[bytes, float]:
        known = self._absent.get(rank)
        return known if known and known[0] == text else (text, self._opened)

    def _may_yet_report(self, rank: int, text: bytes) -> bool:
        last = self._heartbeats.snapshot(rank, text)
        over = last and (last.answered == GOODBYE or last.state in (DEAD, TERMINATED))
        return not over and (rank not in self._absent or self._absent[rank][0] != text)

    def _review(self, census: Census, inquiry: Inquiry, now: float) -> None:
        investigator = self._investigator
        panel = self._panel = choose(census)
        if panel and not investigator.ask:
            noticed = investigator.noticed
            investigator.review(panel.view(panel.heartbeats.values()), _on(panel, inquiry), now)
            if investigator.noticed is not noticed:
                self._outbox.post("noticed", codec.dumps(list(investigator.noticed.items())))
        if panel and investigator.ask:
            self._ask(panel, investigator.ask)
        else:
            self._close()

    def _ask(self, panel: Panel, ask: Ask) -> None:
        self._answers = {}
        self._post("ask", codec.dumps(ask._replace(ranks=pack(list(panel.heartbeats)))))
        self._outbox.ring(block_of(panel.census.speaker(rank)) for rank in panel.heartbeats)

    def _close(self) -> None:
        self._over = self._census
        self._census = self._panel = self._investigator.ask = None
        # A rank that came later would answer these, to nobody.
        self._outbox.post("census", "")
        self._outbox.post("ask", "")

    def _collect(
        self, panel: Panel, ask: Ask, values: Values, inquiry: Inquiry, now: float
    ) -> Verdict | None:
        posted = codec.decode_or_none(Ask, values["ask"])
        if posted is None or posted.id != ask.id:
            self._ask(panel, ask)  # A rival has written over it.
            return None
        found = {}
        for rank, heartbeat in panel.heartbeats.items():
            if rank in self._answers:
                continue
            details = found[rank] = self._details.snapshot(rank, values[f"detail/{rank}"])
            # A rank's speaker can look further back in its journal than its goodbye does.
            final = GOODBYE if heartbeat.answered != GOODBYE or not ask.focus else None
            if details and details.answered in (ask.id, final):
                self._answers[rank] = details
        awaited = panel.heartbeats.keys() - self._answers.keys() - self._absent.keys()
        if awaited and self._waited_for <= self._patience(
            _FOR_DETAILS + _FOR_STACKS * bool(ask.stuck)
        ):
            return None
        gathered = [
            self._best(heartbeat, found.get(rank)) for rank, heartbeat in panel.heartbeats.items()
        ]
        investigator = self._investigator
        verdict = investigator.conclude(panel.view(gathered), _on(panel, inquiry), now)
        if verdict:
            self._make_way_for_a_verdict(now)
        if investigator.ask is None:
            self._close()
        elif investigator.voting and panel.merges:
            self._open(now)  # Only a census shows whether the merged latecomers have come.
        else:
            self._ask(panel, investigator.ask)
        return verdict and panel.for_the_job(verdict, gathered)

    def _best(self, heartbeat: Snapshot, stored: Snapshot | None) -> Snapshot:
        answer = self._answers.get(heartbeat.rank)
        if answer and (answer.gone or not heartbeat.gone):
            return answer
        if stored and stored.gone:
            return stored
        # Without a fresh answer, the rank may have moved on.
        return heartbeat._replace(
            waits=tuple(wait._replace(blocked=False) for wait in heartbeat.waits),
            silent=0 if heartbeat.gone else heartbeat.silent + self._waited_for,
        )


def _on(panel: Panel, inquiry: Inquiry) -> Inquiry:
    """A job with any wait is not at rest, though the panel may not show that wait."""
    if not panel.hides_waits:
        return inquiry
    return inquiry._replace(max_idle=0, ignore=inquiry.ignore | {"job-stalled"})
