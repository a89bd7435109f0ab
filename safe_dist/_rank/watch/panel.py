"""A panel is what the rules are shown of a large job: a few ranks, and stand-ins for the rest.

Two rules keep a finding on the panel true of the job. A group is shown only if it is whole: each
member is on the panel, or has a stand-in with the same calls there. A wait is shown only if it is
closed: each rank that it needs, directly or through other waits, is shown with all its own waits.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from safe_dist._diagnose import scope
from safe_dist._model.ranks import StandIn, everyone
from safe_dist._model.snapshot import GroupState, Snapshot, Wait
from safe_dist._model.verdict import Verdict
from safe_dist._rank.watch.census import PACE, Census, training_facets, wait_key

GroupKey = tuple[str, str]
"""A group is known by its name and its packed members."""
CYCLES = ("deadlock", "group-mismatch")
_FROM_WAITS = {*scope.STALLS, "deadlock", "transport-stalled"} - {"wait-limit"}
"""A call reaches a wait-limit by its age alone, whatever the other ranks have done since."""


class Shown(NamedTuple):
    whole: set[GroupKey]
    closed: set[Hashable]
    needed: set[int]
    """Closed waits lead to these ranks."""
    facets: set[int]
    """Each stand-in agrees on these with the ranks that it stands for."""
    slowest: set[int]
    """All groups of these ranks are whole, so their paces can be judged."""
    only_a_cycle: bool = False
    """Some waits pass for closed and are not. A cycle among the ranks shown is one all the same."""


def _as_counted(snapshot: Snapshot, counted: Snapshot) -> Snapshot:
    """What a stand-in has done since the census, the ranks that it stands for may not have."""
    states = {state.name: state for state in counted.groups}
    latest = {one.model: one.checks[-1].moment for one in counted.replicas if one.checks}

    def as_then(state: GroupState) -> GroupState:
        then = states[state.name]
        marks = tuple(mark for mark in state.marks if mark[0] <= then.calls)
        return then._replace(marks=marks, created=state.created, gpu="")

    replicas = []
    for replica in snapshot.replicas:
        moments = [check.moment for check in replica.checks]
        if (moment := latest.get(replica.model)) in moments:
            replicas.append(replica._replace(checks=replica.checks[: moments.index(moment) + 1]))
    known = {wait.record[:2] for wait in counted.waits}
    return snapshot._replace(
        groups=tuple(as_then(state) for state in snapshot.groups if state.name in states),
        groups_made=counted.groups_made,
        waits=tuple(wait for wait in snapshot.waits if wait.record[:2] in known),
        history=tuple(
            record
            for record in snapshot.history
            if record.group not in states
            or record.operation.is_message
            or record.position <= states[record.group].calls
        ),
        non_finite=counted.non_finite,
        replicas=tuple(replicas),
    )


class Panel:
    """With `shown` as None, the panel is the whole job as it is."""

    def __init__(self, census: Census, ranks: Iterable[int], shown: Shown | None = None) -> None:
        self.census = census
        self._ranks: Mapping[int, int] = {int(rank): rank for rank in sorted(ranks)}
        self.heartbeats = {rank: census.heartbeat(rank) for rank in self._ranks}
        self.merges = any(isinstance(rank, StandIn) for rank in self._ranks.values())
        self._shown = shown

    @property
    def hides_waits(self) -> bool:
        return self._shown is not None and max(self.census.column("waited")) >= 0

    def _hides(self, snapshot: Snapshot, wait: Wait) -> bool:
        assert self._shown
        return not wait.excused and wait_key(snapshot, wait) not in self._shown.closed

    def view(self, snapshots: Iterable[Snapshot]) -> list[Snapshot]:
        """This leaves in the panel's heartbeats, or details, what the rules may judge."""
        shown = self._shown
        return [self._view(snapshot, shown) if shown else snapshot for snapshot in snapshots]

    def _view(self, snapshot: Snapshot, shown: Shown) -> Snapshot:
        def is_shown(training: Snapshot) -> bool:
            return shown.facets >= training_facets(training).keys()

        rank = self._ranks[snapshot.rank]
        if isinstance(rank, StandIn):
            snapshot = _as_counted(snapshot, self.heartbeats[rank])
        bare = Snapshot(rank, snapshot.world)
        groups = tuple(state for state in snapshot.groups if state[:2] in shown.whole)
        nan = snapshot.non_finite
        return snapshot._replace(
            rank=rank,
            groups=groups,
            waits=tuple(
                wait._replace(excused=True) if self._hides(snapshot, wait) else wait
                for wait in snapshot.waits
            ),
            non_finite=nan if nan and any(state.name == nan.group for state in groups) else None,
            replicas=tuple(r for r in snapshot.replicas if is_shown(bare._replace(replicas=(r,)))),
            samples=snapshot.samples if is_shown(bare._replace(samples=snapshot.samples)) else None,
            pace=snapshot.pace if PACE in shown.facets else None,
        )

    def _has_moved_on(self, snapshot: Snapshot, shown: Shown, code: str) -> bool:
        counted = self.heartbeats[snapshot.rank]
        stands_in = isinstance(self._ranks[snapshot.rank], StandIn)
        if stands_in and (
            snapshot.state != counted.state or (snapshot.silent and not counted.silent)
        ):
            return True
        if code not in _FROM_WAITS or snapshot.rank not in shown.needed:
            return False
        before, after = ([state[:3] for state in one.groups] for one in (counted, snapshot))
        return (stands_in and before != after) or any(
            self._hides(snapshot, w) for w in snapshot.waits
        )

    def _are_alone_of_their_kind(self, ranks: list[int]) -> bool:
        kinds = self.census.column("kind")
        return sum(map(kinds.count, {kinds[rank] for rank in ranks})) == len(ranks)

    def for_the_job(self, verdict: Verdict, details: Sequence[Snapshot]) -> Verdict | None:
        """The answer is None where the panel may have misled the rules."""
        if (shown := self._shown) is None:
            return verdict
        diagnosis = verdict.diagnosis
        if any(self._has_moved_on(snapshot, shown, diagnosis.code) for snapshot in details):
            return None
        if diagnosis.code == "straggler" and not shown.slowest.issuperset(diagnosis.culprits):
            return None
        if shown.only_a_cycle and diagnosis.code not in CYCLES:
            return None
        culprits = sorted(everyone(diagnosis.culprits))
        if shown.only_a_cycle and not self._are_alone_of_their_kind(culprits):
            # A minority in a part of the cycle need be none in the job.
            culprits = []
            diagnosis = diagnosis._replace(hosts=())
        return verdict._replace(
            diagnosis=diagnosis._replace(
                culprits=tuple(culprits),
                departed=tuple(sorted(everyone(diagnosis.departed))),
                hosts=tuple(sorted({*diagnosis.hosts, *self.census.hosts(culprits)})),
            )
        )
