"""Work out how the machines' clocks differ, from the collectives that they shared."""

from collections.abc import Iterable, Iterator
from statistics import median
from typing import NamedTuple

from safe_dist._model.calls import NEEDS_EVERYONE, Record
from safe_dist._model.snapshot import Snapshot

_RECENT = 64
_SEEN_LATE = 1.0
"""An asynchronous call can be found finished this long after it was."""


class CallKey(NamedTuple):
    """One collective has the same key on every rank."""

    group: str
    members: str
    position: int
    family: str

    @classmethod
    def of(cls, call: Record, members: str) -> "CallKey":
        return cls(call.group, members, call.position, call.operation.family)


class _Span(NamedTuple):
    started: float
    ended: float


class Clock(NamedTuple):
    reference: str
    """Times can be compared only between hosts that have the same one."""
    ahead: float = 0.0


def keyed_collectives(snapshot: Snapshot) -> Iterator[tuple[CallKey, Record]]:
    members = {state.name: state.members for state in snapshot.groups if not state.broken}
    for call in snapshot.history:
        if call.position and call.group in members and not call.operation.is_message:
            yield CallKey.of(call, members[call.group]), call


def synchronizing_calls(snapshot: Snapshot) -> Iterator[tuple[CallKey, Record]]:
    """Return the finished calls that could not finish before every member had begun them."""
    for key, call in keyed_collectives(snapshot):
        if call.ended and key.family in NEEDS_EVERYONE and call.operation.numel != 0:
            yield key, call


def _ahead(own: dict[CallKey, _Span], known: dict[CallKey, _Span]) -> float | None:
    shared = sorted(own.keys() & known.keys(), key=own.__getitem__)[-_RECENT:]
    if not shared:
        return None
    least = max(own[key].started - known[key].ended for key in shared)
    most = min(own[key].ended - known[key].started for key in shared)
    guess = median(own[key].ended - known[key].ended for key in shared)
    if least <= 0 <= most and abs(guess) < _SEEN_LATE:
        return 0.0
    return min(max(guess, least), most) if least <= most else guess


def clocks(snapshots: Iterable[Snapshot]) -> dict[str, Clock]:
    """Return each host's skew, from the moments at which its ranks left shared collectives."""
    spans: dict[str, dict[CallKey, _Span]] = {}
    for snapshot in sorted(snapshots, key=lambda snapshot: snapshot.rank):
        own = spans.setdefault(snapshot.host, {})
        for key, call in synchronizing_calls(snapshot):
            started, ended = own.get(key, (call.started, call.ended))
            own[key] = _Span(max(started, call.started), min(ended, call.ended))
    found = {}
    while spans:
        known = spans.pop(reference := next(iter(spans)))
        found[reference] = Clock(reference)
        placed = 0
        while placed < len(found):
            placed = len(found)
            for host in list(spans):
                if (ahead := _ahead(spans[host], known)) is not None:
                    found[host] = Clock(reference, ahead)
                    for key, (started, ended) in spans.pop(host).items():
                        known.setdefault(key, _Span(started - ahead, ended - ahead))
    return found
