"""A conflict holds the ranks that disagree, and works out where they parted.

A hang often shows well after its fault, since calls of one kind and size match by chance.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

from safe_dist._diagnose import paths
from safe_dist._diagnose.call_sites import Parting, identity, parting
from safe_dist._diagnose.job import Job
from safe_dist._diagnose.phrases import describe, frames_of
from safe_dist._model.calls import Branch, Frame, Record
from safe_dist._model.finding import Entry
from safe_dist._model.ranks import name_ranks
from safe_dist._model.snapshot import Training
from safe_dist._model.vote import sides

GUESS = 1
SUGGESTIVE = 3
SEEN = 5
"""Evidence of this strength or more was recorded for that very cause, and may blame a rank."""


class Clue(NamedTuple):
    """A clue is something that the ranks recorded, which several causes may cite."""

    text: str
    strength: int = SEEN
    ranks: tuple[int, ...] = ()
    """It points at these."""
    remedy: str = ""
    call: Record | None = None
    """The remedy is for this call."""
    entries: tuple[Entry, ...] = ()


class Skip(NamedTuple):
    """Some ranks made a call that others, as far as is known, went on without."""

    call: Record
    makers: tuple[int, ...]
    skippers: tuple[int, ...]
    proven: bool
    """The skippers are seen to have come past it."""
    branches: tuple[tuple[Frame, Branch], ...]


Finder = Callable[["Conflict"], Clue | None]


class Conflict:
    """Each rank in `calls` is in the call given, and the `others` are in none."""

    def __init__(self, job: Job, calls: dict[int, Record], others: Iterable[int] = ()) -> None:
        self.job = job
        self.calls = {rank: call for rank, call in calls.items() if rank in job.ranks}
        self.ranks = sorted(rank for rank in {*calls, *others} if rank in job.ranks)
        self._clues: dict[Finder, Clue | None] = {}

    def clue(self, finder: Finder) -> Clue | None:
        if finder not in self._clues:
            self._clues[finder] = finder(self)
        return self._clues[finder]

    def training(self, rank: int) -> Training:
        return self.job.ranks[rank].training

    def some(self, test: Callable[[int], object]) -> tuple[int, ...]:
        """This returns the ranks that pass the test, or none if all do."""
        found = tuple(rank for rank in self.ranks if test(rank))
        return found if len(found) < len(self.ranks) else ()

    def calling_from(self, *vias: str) -> tuple[int, ...]:
        return self.some(lambda rank: rank in self.calls and self.calls[rank].site.via in vias)

    def without(self, ranks: Iterable[int]) -> tuple[int, ...]:
        return tuple(sorted(set(self.ranks).difference(ranks)))

    def _sides(self, calls: dict[int, Record]) -> list[tuple[int, ...]]:
        found = sides(((r, calls.get(r)) for r in self.ranks), lambda c: c and identity(c))
        return [tuple(sorted(side)) for side in found]

    @cached_property
    def by_chance(self) -> Parting | None:
        """The ranks parted before the calls at hand."""
        parties = self._sides(self.calls)
        if len(parties) == 1:
            parties = [(rank,) for rank in self.ranks[:2]]
        call = next(iter(self.calls.values()), None)
        group = call and self.job.group_of(next(iter(self.calls)), call.group)
        if call is None or group is None or call.operation.is_message or len(parties) < 2:
            return None
        return parting(self.job, group, parties[0][0], parties[-1][0], end=call.position)

    @cached_property
    def first(self) -> dict[int, Record]:
        """These are the first calls in which the ranks differed."""
        if (found := self.by_chance) is None:
            return self.calls
        made = ((r, self.job.collectives(found.group, r).get(found.position)) for r in self.ranks)
        return {rank: call for rank, call in made if call}

    def before(self, rank: int) -> Record | None:
        """This is the last call that the rank made before the ranks parted."""
        call = self.first.get(rank)
        earlier = (
            record
            for record in reversed(self.job.ranks[rank].history)
            if call is None or (record.group == call.group and record.position < call.position)
        )
        return next(earlier, None)

    def place(self, rank: int) -> paths.Frames:
        if call := self.first.get(rank):
            return call.site.frames
        snapshot = self.job.ranks[rank]
        if snapshot.gone:
            return snapshot.left_at.frames if snapshot.left_at else ()
        return snapshot.stacks[0].frames if snapshot.stacks else ()

    def _skip(self, makers: tuple[int, ...], skippers: tuple[int, ...]) -> Skip | None:
        maker = makers[0]
        skipper = skippers[0]
        call = self.first.get(maker)
        group = call and self.job.group_of(maker, call.group)
        if call is None or call.operation.is_message or not group or skipper not in group.members:
            return None
        theirs = self.place(skipper)
        before = self.before(maker)
        passed = paths.passed_over(call.site.frames, theirs, before.site.frames if before else ())
        if self.by_chance and self.by_chance.extra:
            passed = self.first.get(self.by_chance.extra[0]) in map(self.first.get, makers)
        elif skipper not in self.first:
            # A rank that is merely late may yet come to it.
            passed = self.job.ranks[skipper].gone or bool(passed)
        if passed is False:
            return None
        branches = tuple(paths.deciding(call.site.frames, theirs))
        return Skip(call, makers, skippers, proven=bool(passed), branches=branches)

    @cached_property
    def skips(self) -> list[Skip]:
        parties = self._sides(self.first)
        pairs = [(parties[0], parties[-1]), (parties[-1], parties[0])] if len(parties) > 1 else []
        return list(filter(None, (self._skip(*pair) for pair in pairs)))

    def parting_entries(self) -> Iterator[Entry]:
        if found := self.by_chance:
            heading = f"first difference: collective #{found.position} matched only by chance;"
            parties = [side for side in self._sides(self.first) if side[0] in self.first]
            for side in dict.fromkeys((parties[0], parties[-1])):
                call = self.first[side[0]]
                yield Entry(f"{heading} {name_ranks(side)}: {describe(call)}", frames_of(call.site))
                heading = "and"

    def last_agreed(self) -> Iterator[Entry]:
        if self.first and (call := self.before(min(self.first))):
            yield Entry(f"the last call before they parted: {describe(call)}", call.site.frames[:2])
