"""Lay a run out as lanes of bars on one clock, for the HTML page and for Perfetto."""

import math
from collections.abc import Collection, Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from safe_dist._diagnose.clock_skew import CallKey, keyed_collectives
from safe_dist._diagnose.divergence import Divergence
from safe_dist._diagnose.wording.phrases import call_name, describe, frames_of, last_seen
from safe_dist._explain.runs.pipelines import MessageKey, keyed_messages, micro_batch, stages
from safe_dist._explain.runs.saved_run import SavedRun
from safe_dist._log import printable
from safe_dist._model.calls import Operation, Record, Site
from safe_dist._model.snapshot import RUNNING, Snapshot
from safe_dist._report.calls import one_line
from safe_dist._report.text import frame_lines

_MAX_BARS = 200_000
_MIN_BARS_PER_LANE = 32
_CALLS_AROUND_MARK = 16
_MAX_FRAMES_SHOWN = 6
UNFINISHED = 1
MARKED = 2


class Kind(NamedTuple):
    """What repeated calls have in common. Bars refer to a kind by its index."""

    name: str
    description: str
    group: str
    site: str
    direction: str
    """`send` or `recv` for a message, and otherwise empty."""
    micro_batch: str


class Bar(NamedTuple):
    """One call. Times are microseconds since the timeline's start."""

    start: int
    waiting: int
    """The time until the call's peer, or the last rank on record, had begun it."""
    length: int
    kind: int
    position: int
    flags: int


class Lane(NamedTuple):
    """One rank's row."""

    rank: int
    about: str
    blamed: bool
    end: int
    bars: list[Bar]
    stages: str
    steps: list[tuple[int, int]]
    """Pairs of a time and the count of optimizer steps that had just been reached."""


class Link(NamedTuple):
    """A send and its receive, each given as a rank and the index of its bar."""

    source: int
    send: int
    target: int
    receive: int


class Timeline(NamedTuple):
    kinds: list[Kind]
    lanes: list[Lane]
    links: list[Link]
    left_out: int
    """The number of older calls that are not drawn."""


def _caption(snapshot: Snapshot) -> str:
    """Return a lane's caption: the rank's host, pid and last state."""
    ending = "records end" if snapshot.state == RUNNING else snapshot.state
    parts = snapshot.host, f"pid {snapshot.pid}", ending + last_seen(snapshot), snapshot.note
    return one_line(", ".join(filter(None, parts)))


def _calls(snapshot: Snapshot) -> list[Record]:
    """Return a rank's calls by start time, with the waits that a truncated history lacks."""
    known = {(call.group, call.started) for call in snapshot.history}
    waits = (w.record for w in snapshot.waits if (w.record.group, w.record.started) not in known)
    return sorted([*snapshot.history, *waits], key=lambda call: call.started)


class _Builder:
    """Chooses the calls to draw, and turns them into lanes and links."""

    def __init__(self, saved: SavedRun, marks: Sequence[Divergence]) -> None:
        self.saved = saved
        self.marks = marks
        self.kinds: dict[tuple[str, Operation, Site, str], int] = {}
        self.arrived: dict[CallKey | MessageKey, float] = {}
        self.messages: dict[str, dict[MessageKey, tuple[int, int]]] = {"send": {}, "recv": {}}
        self.kept: dict[int, list[Record]] = {}
        self.left_out = 0
        share = max(_MIN_BARS_PER_LANE, _MAX_BARS // len(saved.snapshots))
        for rank, snapshot in saved.snapshots.items():
            calls = _calls(snapshot)
            marked = self._marked_positions(rank)
            near = [
                call
                for call in calls[:-share]
                if call.group in marked
                and abs(call.position - marked[call.group]) < _CALLS_AROUND_MARK
            ]
            self.kept[rank] = near + calls[-share:]
            self.left_out += len(calls) - len(self.kept[rank])
            self._note_arrivals(rank, keyed_collectives(snapshot))
            self._note_arrivals(rank, keyed_messages(snapshot, calls))
        self.origin = min(
            (calls[0].started if calls else saved.snapshots[rank].taken) - self._clock_offset(rank)
            for rank, calls in self.kept.items()
        )

    def _note_arrivals(
        self, rank: int, calls: Iterable[tuple[CallKey | MessageKey, Record]]
    ) -> None:
        """Record for each call the latest time at which any rank began it."""
        for key, call in calls:
            started = call.started - self._clock_offset(rank)
            self.arrived[key] = max(started, self.arrived.get(key, started))

    def _clock_offset(self, rank: int) -> float:
        """Return the seconds by which a rank's clock is ahead of the reference clock."""
        return self.saved.clocks[self.saved.snapshots[rank].host].ahead

    def _marked_positions(self, rank: int) -> dict[str, int]:
        """Return the position of the first difference in each of a rank's groups."""
        return {mark.group.name: mark.position for mark in self.marks if rank in mark.group.states}

    def lane(self, rank: int, blamed: bool) -> Lane:
        """Build one rank's lane."""
        snapshot = self.saved.snapshots[rank]
        marked = self._marked_positions(rank)
        ahead = self._clock_offset(rank)
        members = {state.name: state.members for state in snapshot.groups}
        labels = {state.name: state.label or state.name for state in snapshot.groups}
        waited = {(wait.record.group, wait.record.started) for wait in snapshot.waits}
        keys = {id(call): key for key, call in keyed_messages(snapshot, self.kept[rank])}
        bars: list[Bar] = []
        for call in self.kept[rank]:
            is_message = call.operation.is_message
            # gloo never says that a message has gone if nobody waits for it.
            pending = not call.ended and (not is_message or (call.group, call.started) in waited)
            length = max(0.0, (snapshot.taken if pending else call.ended) - call.started)
            if message := keys.get(id(call)):
                self.messages[call.operation.name][message] = rank, len(bars)
            key = message or CallKey.of(call, members.get(call.group, ""))
            started = call.started - ahead
            waiting = min(max(0.0, self.arrived.get(key, started) - started), length)
            kind = labels.get(call.group, call.group), call.operation, call.site, call.serves
            is_marked = not is_message and marked.get(call.group) == call.position
            bars.append(
                Bar(
                    start=_microseconds(started - self.origin),
                    waiting=_microseconds(waiting),
                    length=_microseconds(length),
                    kind=self.kinds.setdefault(kind, len(self.kinds)),
                    position=call.position,
                    flags=(UNFINISHED if pending else 0) | (MARKED if is_marked else 0),
                )
            )
        end = _microseconds(snapshot.taken - ahead - self.origin)
        return Lane(
            rank=rank,
            about=_caption(snapshot),
            blamed=blamed,
            end=end,
            bars=bars,
            stages=stages(self.kept[rank]),
            steps=_steps(snapshot, self.kept[rank], bars),
        )

    def links(self) -> list[Link]:
        """Return a link for each send whose receive is drawn. Call `lane` for every rank first."""
        receives = self.messages["recv"]
        sends = self.messages["send"].items()
        return [Link(*send, *receives[key]) for key, send in sends if key in receives]


def _steps(snapshot: Snapshot, calls: list[Record], bars: list[Bar]) -> list[tuple[int, int]]:
    """Return the times and counts of a rank's optimizer steps.

    A step's own time is not recorded, so it is marked at the end of the last call before it.
    """
    counts = [*(call.steps for call in calls), snapshot.training.steps]
    starts = [*(bar.start for bar in bars), math.inf]
    return [
        (int(min(bar.start + bar.length, following)), after)
        for bar, following, (before, after) in zip(bars, starts[1:], pairwise(counts), strict=True)
        if after > before
    ]


def _microseconds(seconds: float) -> int:
    return round(seconds * 1e6)


def _kind(group: str, operation: Operation, site: Site, serves: str) -> Kind:
    """Return the display texts for one kind of call."""
    call = Record(group, 0, operation, site, serves=serves)
    frames = (line.strip() for line in frame_lines(frames_of(site)[:_MAX_FRAMES_SHOWN]))
    return Kind(
        name=one_line(call_name(call)),
        description=one_line(describe(call)),
        group=one_line(group),
        site=printable("\n".join(frames)),
        direction=operation.name if operation.is_message else "",
        micro_batch=micro_batch(call),
    )


def lay_out(saved: SavedRun, marks: Sequence[Divergence], culprits: Collection[int]) -> Timeline:
    """Build a run's timeline, with the first differences and the culprits marked."""
    builder = _Builder(saved, marks)
    lanes = [builder.lane(rank, rank in culprits) for rank in saved.snapshots]
    kinds = [_kind(*kind) for kind in builder.kinds]
    return Timeline(kinds, lanes, builder.links(), builder.left_out)
