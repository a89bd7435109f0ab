"""This module chooses a panel from a census: it follows the trouble, and merges all the rest."""

import heapq
import math
import random
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import chain, compress

from safe_dist._diagnose import Assessment
from safe_dist._model import protocol
from safe_dist._model.calls import NONE
from safe_dist._model.ranks import StandIn, size, unpack
from safe_dist._model.snapshot import Wait
from safe_dist._rank.watch.census import FEW, PACE, Census, group_facet, training_facets, wait_key
from safe_dist._rank.watch.panel import CYCLES, GroupKey, Panel, Shown

_ROOM = 1024
"""A panel grows beyond about this only for a wait that has reached its limit."""
_SEEDS = 2
_ODD_RANKS = 8
_SLOWEST = 64
_SHOWN_APART = 64
"""So many ranks of the rarest sorts get no stand-in, so that a report has each one's machine."""
_LONG = 30.0


class _Plan:
    """This would come onto the panel."""

    def __init__(self) -> None:
        self.apart: set[int] = set()
        self.needed: set[int] = set()
        self.whole: set[GroupKey] = set()
        self.closed: set[Hashable] = set()
        self.size = 0
        self.cut_short = False
        """A wait leads to too many others, which were not followed."""


class _Choice:
    def __init__(self, census: Census) -> None:
        self._census = census
        self._kinds = census.column("kind")
        self._waits = census.column("waits")
        self._idle = census.column("idle")
        self._parts_of: dict[GroupKey, list[list[int]]] = {}
        self._leads_to: dict[Hashable, list[list[int]]] = {}
        self.chosen = _Plan()
        self.loose: set[Hashable] = set()
        """These waits were followed only in part."""
        self.facets: set[int] = set()
        self.slowest: set[int] = set()

    def _split(self, ranks: list[int], column: Sequence[Hashable]) -> list[list[int]]:
        values = list(map(column.__getitem__, ranks))
        if values.count(values[0]) == len(values):
            return [ranks]
        parts = defaultdict(list)
        for rank, value in zip(ranks, values, strict=True):
            parts[value].append(rank)
        return list(parts.values())

    def _parts(self, group: GroupKey) -> list[list[int]]:
        """The members in each part are of one kind, and agree on the group or all lack it."""
        if group not in self._parts_of:
            if size(group[1]) <= FEW:
                self._parts_of[group] = [[rank] for rank in unpack(group[1])]
            else:
                sides = self._census.sides(group_facet(*group))
                if sum(map(len, sides)) < size(group[1]):
                    sides.append(list(set(unpack(group[1])).difference(*sides)))
                parts = (part for side in sides for part in self._split(side, self._kinds))
                self._parts_of[group] = list(parts)
        return self._parts_of[group]

    def _make_whole(self, plan: _Plan, group: GroupKey, room: float) -> None:
        if group in plan.whole or group in self.chosen.whole:
            return
        plan.whole.add(group)
        plan.size += len(parts := self._parts(group))
        for part in parts if plan.size <= room else ():
            # Another group of the same name may be the very fault.
            for state in self._census.heartbeat(part[0]).groups:
                if state.name == group[0]:
                    self._make_whole(plan, state[:2], room)

    def _awaited(self, group: GroupKey, wait: Wait) -> list[list[int]]:
        """The ranks in each list are in the very same calls, so one is followed for all."""
        call = wait.record.operation
        if call.is_message:
            return [[rank] for rank in (unpack(group[1]) if call.peer == NONE else [call.peer])]
        missing = []
        gone = []
        for part in self._parts(group):
            example = self._census.heartbeat(part[0])
            made = next((state.calls for state in example.groups if state[:2] == group), -1)
            if made < wait.record.position:
                missing.append(part)
            elif example.gone:
                gone.append(part)
        parts = missing + gone if missing else self._parts(group)
        return [same for part in parts for same in self._split(part, self._waits)]

    def _commit(self, plan: _Plan, room: float) -> bool:
        if fits := plan.size <= room:
            chosen = self.chosen
            chosen.apart |= plan.apart
            chosen.whole |= plan.whole
            chosen.size += plan.size
            if plan.cut_short:
                self.loose |= plan.closed
            else:
                chosen.needed |= plan.needed
                chosen.closed |= plan.closed
        return fits

    def _room(self) -> int:
        return max(_ROOM - self.chosen.size, _ROOM // 8)

    def show_groups(self, rank: int) -> bool:
        """This returns whether all of the rank's groups fit."""
        self.chosen.apart.add(rank)
        fits = True
        for state in self._census.heartbeat(rank).groups:
            self._make_whole(plan := _Plan(), state[:2], room := self._room())
            fits &= self._commit(plan, room)
        return fits

    def show_training(self, rank: int) -> None:
        for facet in training_facets(self._census.heartbeat(rank)):
            if len(self._census.sides(facet)) <= _ROOM:
                self.facets.add(facet)

    def follow(self, start: int, *, at_any_cost: bool = False) -> bool:
        """This returns whether all that the rank's waits lead to fits, so that they are closed."""
        room = math.inf if at_any_cost else self._room()
        # A cycle through the whole job has a short one in it, which its narrow waits may show.
        return self._follow(start, room, room / 4) or self._follow(start, room, FEW)

    def _follow(self, start: int, room: float, widest: float) -> bool:
        plan = _Plan()
        roots = []
        todo = [[start]]
        while todo and plan.size <= room:
            same = todo.pop()
            rank = min(same, key=self._idle.__getitem__)
            plan.needed.update(same)
            if rank in plan.apart:
                continue
            plan.apart.add(rank)
            plan.size += rank not in self.chosen.apart
            snapshot = self._census.heartbeat(rank)
            groups = {state.name: state[:2] for state in snapshot.groups}
            waits = [w for w in snapshot.waits if not w.excused and w.record.group in groups]
            roots += [rank] * (snapshot.gone or not waits)
            for wait in waits:
                key = wait_key(snapshot, wait)
                if key in plan.closed or key in self.chosen.closed:
                    continue
                plan.closed.add(key)
                self._make_whole(plan, groups[wait.record.group], room)
                if key not in self._leads_to and plan.size <= room:
                    self._leads_to[key] = self._awaited(groups[wait.record.group], wait)
                if len(awaited := self._leads_to.get(key, [])) > widest:
                    plan.cut_short = True
                else:
                    todo += awaited
        if not self._commit(plan, room) or plan.cut_short:
            return False
        for rank in roots[:_SEEDS]:
            self.show_groups(rank)  # Why it does not come may show in any of its groups.
        return True

    def _sorts(self) -> list[list[int]]:
        """The ranks of each sort agree in all that is shown. The rarest comes first."""
        labels: list[Hashable] = list(self._kinds)
        divisions = chain(
            ([rank] for rank in self.chosen.apart),
            *map(self._parts, self.chosen.whole),
            *map(self._census.sides, self.facets),
        )
        for number, ranks in enumerate(divisions):
            relabelled = {label: (number, label) for label in set(map(labels.__getitem__, ranks))}
            for rank in ranks:
                labels[rank] = relabelled[labels[rank]]
        sorts = defaultdict(list)
        for rank, label in enumerate(labels):
            sorts[label].append(rank)
        return sorted(sorts.values(), key=len)

    def panel(self) -> Panel:
        ranks: list[int] = []
        spare = _SHOWN_APART
        for sort in self._sorts():
            if (spare := spare - len(sort) + 1) >= 0 or len(sort) == 1:
                ranks += sort
            else:
                # A wait for them all is then timed as it would be without the stand-in.
                ranks.append(StandIn(min(sort, key=self._idle.__getitem__), sort))
        chosen = self.chosen
        shown = Shown(chosen.whole, chosen.closed, chosen.needed, self.facets, self.slowest)
        if self.loose - chosen.closed:
            closed = chosen.closed | self.loose
            loose = Panel(self._census, ranks, shown._replace(closed=closed, only_a_cycle=True))
            found = Assessment(loose.view(loose.heartbeats.values())).error()
            if found and found.code in CYCLES:
                return loose
        return Panel(self._census, ranks, shown)


def _top(column: Sequence[float], count: int, among: Iterable[int]) -> list[int]:
    return heapq.nlargest(count, among, key=column.__getitem__)


def _odd_ones(ranks: list[int], kinds: Sequence[float], rng: random.Random) -> list[int]:
    """These are of the rarest kinds. Chance picks among equals, so none is passed over for good."""
    turn = rng.randrange(len(ranks) or 1)
    ranks = ranks[turn:] + ranks[:turn]
    theirs = list(map(kinds.__getitem__, ranks))
    counts = Counter(theirs)
    return [
        ranks[theirs.index(kind)]
        for kind in heapq.nsmallest(_ODD_RANKS, counts, key=counts.__getitem__)
    ]


def _show_the_slowest(choice: _Choice, census: Census) -> None:
    work = census.column("work")
    slowest = _top(work, _SLOWEST, range(census.world))
    usual = sorted(work)[census.world // 2]
    choice.facets.add(PACE)
    for rank in slowest:
        if work[rank] > (work[slowest[0]] + 2 * usual) / 3 and choice.show_groups(rank):
            choice.slowest.add(rank)


def _follow_the_waits(choice: _Choice, census: Census, rng: random.Random) -> None:
    """In a hang every wait leads to the first cause, and one near it leads to little else."""
    everybody = range(census.world)
    waited = census.column("waited")
    due = census.column("due")
    waiting = [rank for rank in everybody if waited[rank] >= 0]
    overdue = [rank for rank in waiting if due[rank] <= 0]
    free = (rank for rank in everybody if waited[rank] < 0)
    odd = _odd_ones(waiting, census.column("kind"), rng)
    # Whoever waits in a group of an idle rank, or of an odd one, may well wait for that rank.
    for rank in (*_top(census.column("idle"), _SEEDS, free), *odd[:_SEEDS]) if waiting else ():
        for state in census.heartbeat(rank).groups:
            others = (member for member in unpack(state.members) if member != rank)
            choice.follow(max(others, key=waited.__getitem__, default=rank))
    for rank in (
        *_top(waited, _SEEDS, waiting),
        *odd,
        *rng.sample(waiting, min(len(waiting), _SEEDS)),
    ):
        choice.follow(rank)
    seeds = heapq.nsmallest(_SEEDS, overdue, key=due.__getitem__)
    seeds += rng.sample(overdue, min(len(overdue), _SEEDS))
    followed = [choice.follow(rank) for rank in seeds]
    if seeds and not any(followed):
        choice.follow(seeds[0], at_any_cost=True)


def choose(census: Census) -> Panel | None:
    """The answer is None for a job whose ranks are in many different places, and in no trouble."""
    everybody = range(census.world)
    if census.world <= protocol.SMALL_WORLD:
        return Panel(census, everybody)
    kinds = census.column("kind")
    at_rest = census.column("at_rest")
    flagged = list(compress(everybody, census.column("flagged")))
    slow = any(census.column("slow"))
    for_long = max(max(census.column("waited")), min(at_rest)) > _LONG
    if len(set(kinds)) > _ROOM and not (
        flagged or slow or for_long or min(census.column("due")) <= 0
    ):
        return None
    rng = random.Random(census.name)
    choice = _Choice(census)
    stricken = census.column("stricken")
    # Only the first ranks to be stricken can be at fault.
    first = heapq.nsmallest(
        _SEEDS, compress(everybody, map(math.isfinite, stricken)), key=stricken.__getitem__
    )
    odd = _odd_ones(flagged, kinds, rng)
    for rank in (*first, *odd):
        choice.show_groups(rank)
        choice.show_training(rank)
        choice.follow(rank)
    # Ranks that share a GPU are on one machine.
    choice.chosen.apart.update(census.machine(odd[0]) if odd else ())
    if slow:
        _show_the_slowest(choice, census)
    _follow_the_waits(choice, census, rng)
    if min(at_rest) > 0:
        choice.show_groups(min(everybody, key=at_rest.__getitem__))
    return choice.panel()
