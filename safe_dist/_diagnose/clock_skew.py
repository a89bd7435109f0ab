"""What the times of finished collectives tell: how the clocks differ, and who comes last."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from statistics import median
from typing import NamedTuple

from safe_dist._diagnose.job import Job
from safe_dist._model.calls import Record
from safe_dist._model.snapshot import Snapshot

CallKey = tuple[str, str, int, str]
"""The same on every rank for one collective: group, members, position and family."""
_Spans = dict[CallKey, tuple[float, float]]

_NEEDS_EVERYONE = ("all_reduce", "all_gather", "reduce_scatter", "barrier")
_RECENT = 64
_SEEN_LATE = 1.0
"""An asynchronous call can be found finished this long after it was."""


class Clock(NamedTuple):
    reference: str
    """Times can be compared only between hosts that have the same one."""
    ahead: float = 0.0


class Lateness(NamedTuple):
    rank: int
    seconds: float
    """By which it trailed the last but one, summed over the calls."""
    calls: int
    out_of: int


def keyed_collectives(snapshot: Snapshot) -> Iterator[tuple[CallKey, Record]]:
    members = {state.name: state.members for state in snapshot.groups if not state.broken}
    for call in snapshot.history:
        if call.position and call.group in members and not call.operation.is_message:
            yield (call.group, members[call.group], call.position, call.operation.terms()[0]), call


def synchronizing_calls(snapshot: Snapshot) -> Iterator[tuple[CallKey, Record]]:
    """The finished calls that could not finish before every member had begun them."""
    for key, call in keyed_collectives(snapshot):
        if call.ended and key[3] in _NEEDS_EVERYONE and call.operation.numel != 0:
            yield key, call


def _ahead(own: _Spans, known: _Spans) -> float | None:
    shared = sorted(own.keys() & known.keys(), key=own.__getitem__)[-_RECENT:]
    if not shared:
        return None
    least = max(own[key][0] - known[key][1] for key in shared)
    most = min(own[key][1] - known[key][0] for key in shared)
    guess = median(own[key][1] - known[key][1] for key in shared)
    if least <= 0 <= most and abs(guess) < _SEEN_LATE:
        return 0.0
    return min(max(guess, least), most) if least <= most else guess


def clocks(snapshots: Iterable[Snapshot]) -> dict[str, Clock]:
    """By host. The ranks leave a collective together, whatever their clocks say."""
    spans: dict[str, _Spans] = {}
    for snapshot in sorted(snapshots, key=lambda snapshot: snapshot.rank):
        own = spans.setdefault(snapshot.host, {})
        for key, call in synchronizing_calls(snapshot):
            started, ended = own.get(key, (call.started, call.ended))
            own[key] = max(started, call.started), min(ended, call.ended)
    found = {}
    while spans:
        known = spans.pop(reference := next(iter(spans)))
        found[reference], placed = Clock(reference), 0
        while placed < len(found):
            placed = len(found)
            for host in list(spans):
                if (ahead := _ahead(spans[host], known)) is not None:
                    found[host] = Clock(reference, ahead)
                    for key, (started, ended) in spans.pop(host).items():
                        known.setdefault(key, (started - ahead, ended - ahead))
    return found


def latest_arriver(job: Job) -> Lateness | None:
    """For ranks that share a clock."""
    starts: dict[CallKey, list[tuple[float, int]]] = defaultdict(list)
    for rank, snapshot in job.ranks.items():
        for key, call in synchronizing_calls(snapshot):
            starts[key].append((call.started, rank))
    seconds: dict[int, float] = defaultdict(float)
    calls: Counter[int] = Counter()
    for (name, members, *_), found in starts.items():
        if len(found) == len(job.groups[name, members].states) > 1:
            (before, _), (last, rank) = sorted(found)[-2:]
            seconds[rank] += last - before
            calls[rank] += 1
    if not calls:
        return None
    rank = max(seconds, key=seconds.__getitem__)
    return Lateness(rank, seconds[rank], calls[rank], calls.total())
