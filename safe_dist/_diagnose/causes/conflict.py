"""A conflict holds the ranks that disagree, and works out where they parted.

A hang often shows well after its fault, since calls of one kind and size match by chance.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

from safe_dist._diagnose.causes import paths
from safe_dist._diagnose.job import Job
from safe_dist._diagnose.rules.call_sites import Parting, identity, parting
from safe_dist._diagnose.wording.phrases import describe, frames_of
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
    brief: str = ""
    """This much of it is said where it supports another clue."""


class Skip(NamedTuple):
    """Some ranks made a call that others, as far as is known, went on without."""

    call: Record
    makers: tuple[int, ...]
    skippers: tuple[int, ...]
    proven: bool
    """The skippers are seen to have come past it."""
    branches: tuple[tuple[Frame, Branch], ...]


Finder = Callable[["Conflict"], Clue | None]


def in_a_frameworks_loop(call: Record) -> bool:
    return call.site.entry_point.function in ("fit", "train")


def _progress(call: Record) -> tuple[int, int, bool]:
    """This orders calls where a framework's loop hides their order from the user's frames."""
    return call.forwards, call.steps, call.site.via.endswith("backward")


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

    @cached_property
    def parties(self) -> tuple[tuple[int, ...], ...]:
        """These are the smallest side and the largest, unless all are on one."""
        calls = [(rank, self.calls.get(rank)) for rank in self.ranks]
        # Ranks on one side may still come from different lines, as a broadcast's root does.
        found = sides(calls, lambda call: call and (call.group, call.operation.terms()))
        if len(found) == 1:
            found = sides(calls, lambda call: call and identity(call))
        return (tuple(sorted(found[0])), tuple(sorted(found[-1]))) if len(found) > 1 else ()

    @cached_property
    def by_chance(self) -> Parting | None:
        """The ranks parted before the calls at hand."""
        rank, call = next(iter(self.calls.items()), (0, None))
        group = call and self.job.group_of(rank, call.group)
        if call is None or group is None or call.operation.is_message or not self.parties:
            return None
        odd, usual = self.parties
        return parting(self.job, group, odd[0], usual[0], end=call.position)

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

    def last_place(self, rank: int) -> paths.Frames:
        return call.site.frames if (call := self.before(rank)) else ()

    def place(self, rank: int) -> paths.Frames:
        if call := self.first.get(rank):
            return call.site.frames
        snapshot = self.job.ranks[rank]
        if snapshot.gone:
            return snapshot.left_at.frames if snapshot.left_at else ()
        return snapshot.stacks[0].frames if snapshot.stacks else ()

    def values(self, ranks: tuple[int, int], frame: Frame, name: str) -> tuple[str, str] | None:
        """Return, in words, the values that the name now has on two ranks."""
        found = (self.job.ranks[rank].values for rank in ranks)
        mine, theirs = (
            next((v for v in vs if v[:2] == (frame.function, name)), None) for vs in found
        )
        if mine is None or theirs is None:
            return None
        if mine.text == theirs.text and mine.digest != theirs.digest:
            return mine.text, f"different {theirs.digest_of or 'values'}"
        return mine.text, theirs.text

    def _a_round_ahead(self, maker: int, skipper: int) -> bool | None:
        """The counter of a loop that both are in can show which rank is ahead."""
        here, there, _ = paths.fork(self.place(maker), self.place(skipper))
        if here is None or there is None or self.by_chance:
            return None
        for name in (n for b in here.branches if b in there.branches for n in b.counters):
            mine, theirs = self.values((maker, skipper), here, name) or ("", "")
            if mine.isdigit() and theirs.isdigit() and abs(int(theirs) - int(mine)) == 1:
                return int(theirs) > int(mine)
        return None

    def _skip(self, makers: tuple[int, ...], skippers: tuple[int, ...]) -> Skip | None:
        maker = makers[0]
        skipper = skippers[0]
        call = self.first.get(maker)
        group = call and self.job.group_of(maker, call.group)
        if call is None or call.operation.is_message or not group or skipper not in group.members:
            return None
        theirs = self.place(skipper)
        passed = paths.passed_over(call.site.frames, theirs, self.last_place(skipper))
        here, there, _ = paths.fork(call.site.frames, theirs)
        if here and there and any(map(in_a_frameworks_loop, self.first.values())):
            passed = here.line < there.line
        if self.by_chance and self.by_chance.extra:
            passed = self.by_chance.extra == (maker,)
        elif skipper not in self.first:
            # A rank that is merely late may yet come to it.
            passed = self.job.ranks[skipper].gone or bool(passed)
        elif (ahead := self._a_round_ahead(maker, skipper)) is not None:
            passed = ahead
        elif passed is None and _progress(self.first[skipper]) > _progress(call):
            passed = True
        if passed is False:
            return None
        branches = tuple(paths.deciding(call.site.frames, theirs))
        if not theirs:
            entered = set(paths.entered_once(self.last_place(skipper)))
            branches = tuple((frame, branch) for frame, branch in branches if branch not in entered)
        return Skip(call, makers, skippers, proven=bool(passed), branches=branches)

    @cached_property
    def skips(self) -> list[Skip]:
        pairs = (self.parties, self.parties[::-1]) if self.parties else ()
        return list(filter(None, (self._skip(*pair) for pair in pairs)))

    def parting_entries(self) -> Iterator[Entry]:
        if found := self.by_chance:
            heading = f"first difference: collective #{found.position} matched only by chance;"
            for side in self.parties:
                call = self.first[side[0]]
                yield Entry(f"{heading} {name_ranks(side)}: {describe(call)}", frames_of(call.site))
                heading = "and"

    def last_agreed(self) -> Iterator[Entry]:
        if self.first and (call := self.before(min(self.first))):
            yield Entry(f"the last call before they parted: {describe(call)}", call.site.frames[:2])
