"""These clues are the script's own statements that let some ranks skip a call."""

import operator
import re
from typing import NamedTuple

from safe_dist._diagnose.causes import paths
from safe_dist._diagnose.causes.conflict import GUESS, SEEN, SUGGESTIVE, Clue, Conflict, Skip
from safe_dist._diagnose.rules.call_sites import identity
from safe_dist._diagnose.wording import fixes
from safe_dist._diagnose.wording.phrases import VIA, call_name, have, is_ddp_model_check, plural
from safe_dist._model.calls import JUMPS, LOOPS, Branch, Frame, Record, Site
from safe_dist._model.conditions import holds_on_the_rest, singles_out_a_rank
from safe_dist._model.places import at, place
from safe_dist._model.ranks import name_ranks
from safe_dist._model.vote import minority

_SETTING = re.compile(r"(\b|_)(args|cfg|conf|config|opts?|hparams|params|FLAGS)\.")
_ONLY_THIS_RANK = re.compile(
    r"if (?:[\w.]*\.)?(?:rank|get_rank\(\)) == (\d+)(?: and (?!.* or ).*)?"
)
_ALTERNATIVES = 2
_Values = dict[str, tuple[str, str]]
_BY_PART = {
    "ddp-init": fixes.WRAP,
    "state-dict": fixes.STATE_DICT,
    "full-tensor": fixes.FULL_TENSOR,
    "ddp-buffers": fixes.EVALUATE,
    "ddp-forward": fixes.EVALUATE,
}
_STEP = ("ddp-backward", "fsdp-backward")


class _Suspect(NamedTuple):
    strength: int
    skip: Skip
    frame: Frame
    branch: Branch
    evidence: str


def _really_differ(mine: str, theirs: str) -> bool:
    """A rank that went on to the next step has counted one more."""
    if mine.isdigit() and theirs.isdigit() and min(int(mine), int(theirs)) > 1:
        return int(theirs) - int(mine) not in (0, 1)
    return mine != theirs


def _earlier(conflict: Conflict, skip: Skip, rank: int) -> list[Record]:
    call = skip.call
    history = conflict.job.ranks[rank].history
    return [r for r in history if r.group == call.group and r.position < call.position]


def _made_before(conflict: Conflict, skip: Skip, rank: int) -> bool:
    return identity(skip.call) in map(identity, _earlier(conflict, skip, rank))


def _counterpart(conflict: Conflict, skip: Skip) -> Record | None:
    """The skipper last met this line's call with a call from another line of its own."""
    line = skip.call.site.frames[:1]
    mine = {
        r.position for r in _earlier(conflict, skip, skip.makers[0]) if r.site.frames[:1] == line
    }
    theirs = (r for r in reversed(_earlier(conflict, skip, skip.skippers[0])) if r.position in mine)
    met = next(theirs, None)
    return met if met and met.site.frames[:1] != line else None


def _is_half_of_a_pair(conflict: Conflict, skip: Skip, branch: Branch) -> bool:
    """All ranks but one wait at `if rank != 0: barrier()` until that one makes its own."""
    waits = skip.call.operation.name == "barrier" and branch.kind == "if"
    if waits and holds_on_the_rest(branch.text):
        return True
    earlier = _earlier(conflict, skip, skip.makers[0])
    held_before = any(branch in frame.branches for r in earlier for frame in r.site.frames)
    return held_before and _counterpart(conflict, skip) is not None


def _as_many_batches(conflict: Conflict, skip: Skip, frame: Frame, loop: Branch) -> bool:
    def given(rank: int) -> int | None:
        passes = reversed(conflict.training(rank).passes)
        return next((p.given for p in passes if paths.line_in(p.place, frame) == loop.line), None)

    mine = given(skip.makers[0])
    theirs = given(skip.skippers[0])
    return mine is not None and theirs is not None and mine <= theirs


def _over_batches(skip: Skip, frame: Frame, loop: Branch) -> bool:
    """This is the innermost loop around a training step."""
    site = skip.call.site
    loops = [(f, b) for f in reversed(site.frames) for b in f.branches if b.kind in LOOPS]
    in_a_step = site.via.startswith(("ddp", "fsdp")) and site.via != "ddp-init"
    return in_a_step and loop.kind == "for" and loops[-1] == (frame, loop)


def _rounds(conflict: Conflict, skip: Skip, *, over_batches: bool) -> str:
    """This says how often each side went round a loop, where the record shows it."""
    call = skip.call
    maker = skip.makers[0]
    skipper = skip.skippers[0]
    theirs = conflict.first.get(skipper) or conflict.training(skipper)
    if call.site.via.startswith("ddp") and call.forwards > theirs.forwards:
        return (
            f"{'unequal numbers of batches: ' * over_batches}rank {maker} reached DDP forward "
            f"pass #{call.forwards}, and rank {skipper} stopped after #{theirs.forwards}"
        )

    def in_a_row(rank: int, end: int) -> int:
        made = (r for r in conflict.job.ranks[rank].history if r.group == call.group)
        back = [identity(r) for r in made if r.position <= end][::-1]
        return next((i for i, found in enumerate(back) if found != identity(call)), len(back))

    fewer = in_a_row(skipper, call.position - 1)
    if call.site.via or call.site.api.endswith(("object", "list")) or not fewer:
        return ""
    return (
        f"rank {maker} called {call.operation.name}{at(call.site)} "
        f"{in_a_row(maker, call.position)} times in a row, and rank {skipper} "
        f"{plural(fewer, 'time')}"
    )


def _weigh_loop(conflict: Conflict, skip: Skip, frame: Frame, loop: Branch, known: _Values) -> int:
    if _differing(frame, loop, known):
        return SUGGESTIVE
    counters = [known[name] for name in loop.counters if name in known]
    as_often = bool(counters) and all(mine == theirs for mine, theirs in counters)
    if (as_often and not conflict.by_chance) or _as_many_batches(conflict, skip, frame, loop):
        return 0
    return GUESS * paths.covers(loop, paths.line_in(conflict.last_place(skip.makers[0]), frame))


def _differing(frame: Frame, branch: Branch, known: _Values) -> list[str]:
    counters = {name for loop in frame.branches for name in loop.counters}
    differ = operator.ne if branch.kind == "for" else _really_differ
    return [n for n in branch.names if n in known and n not in counters and differ(*known[n])]


def _is_the_same_everywhere(
    conflict: Conflict, skip: Skip, frame: Frame, branch: Branch, known: _Values
) -> bool:
    counters = {name for loop in frame.branches for name in loop.counters}

    def is_the_same(name: str) -> bool:
        mine, theirs = known.get(name, ("", ""))
        if name in counters:
            apart = mine.isdigit() and theirs.isdigit() and abs(int(mine) - int(theirs)) > 1
            return bool(conflict.by_chance) or not apart
        if name in known:
            return mine == theirs
        # A setting that let the other rank make the call before has not changed since.
        is_a_setting = name.isupper() or bool(_SETTING.search(name))
        return is_a_setting and _made_before(conflict, skip, skip.skippers[0])

    tests_names = branch.text.startswith(("if", "for", "while")) and not branch.opaque
    return tests_names and all(map(is_the_same, branch.names))


def _weigh(conflict: Conflict, skip: Skip, frame: Frame, branch: Branch, known: _Values) -> int:
    if _is_the_same_everywhere(conflict, skip, frame, branch, known):
        return 0
    if branch.kind in LOOPS:
        return _weigh_loop(conflict, skip, frame, branch, known)
    if singles_out_a_rank(branch.text):
        if branch.kind not in JUMPS:
            return 0 if _is_half_of_a_pair(conflict, skip, branch) else SEEN
        named = _ONLY_THIS_RANK.fullmatch(branch.text)
        return 0 if named and int(named[1]) not in skip.skippers else SEEN
    return SUGGESTIVE if _differing(frame, branch, known) or branch.kind == "except" else GUESS


def _suspect(conflict: Conflict, skip: Skip, frame: Frame, branch: Branch) -> _Suspect:
    ranks = skip.makers[0], skip.skippers[0]
    names = branch.names + branch.counters
    known = {name: pair for name in names if (pair := conflict.values(ranks, frame, name))}
    strength = _weigh(conflict, skip, frame, branch, known)
    # In a loop, calls that one rank skipped look like extra calls of the other's.
    either_way = conflict.by_chance and (len(conflict.skips) > 1 or branch.kind == "try")
    if strength < SUGGESTIVE and (either_way or not skip.proven):
        strength = 0
    # After a `continue`, or calls that matched by chance, the rank has moved on.
    current = strength < SEEN and branch.kind != "continue" and not conflict.by_chance
    telling = [n for n in _differing(frame, branch, known) if known[n] != tuple(map(str, ranks))]
    shown = (
        f"{name} is now {known[name][0]} on rank {skip.makers[0]} and {known[name][1]} on rank "
        f"{skip.skippers[0]}"
        for name in telling[: 2 * current]
    )
    rounds = ""
    if branch.kind in LOOPS:
        rounds = _rounds(conflict, skip, over_batches=_over_batches(skip, frame, branch))
    return _Suspect(strength, skip, frame, branch, "; ".join(filter(None, (rounds, *shown))))


def _suspects(conflict: Conflict) -> list[_Suspect]:
    """The strongest come first. A `try` and the jump in its handler are one suspect."""
    found = [_suspect(conflict, s, frame, b) for s in conflict.skips for frame, b in s.branches]
    if any(s.branch.kind in ("break", "return") and s.strength >= SUGGESTIVE for s in found):
        found = [suspect for suspect in found if suspect.branch.kind != "for"]
    distinct: dict[tuple[str, int], _Suspect] = {}
    # A framework's own test, which has no line, comes after the user's.
    for suspect in sorted(found, key=lambda suspect: (-suspect.strength, not suspect.branch.line)):
        distinct.setdefault((suspect.frame.function, suspect.branch.line), suspect)
    return list(distinct.values())


def quote(frame: Frame, branch: Branch) -> str:
    where = f" at {place(frame._replace(line=branch.line))}" if branch.line else ""
    if branch.kind in JUMPS:
        return f"`{branch.text}: {branch.kind}`{where}"
    return f"`{branch.text}`{where}"


def called(call: Record) -> str:
    """This names a call as its user thinks of it."""
    site = call.site
    name = call_name(call)
    if site.called and site.frames:
        name = f"{name} in {site.called}"
    elif site.via in VIA and not is_ddp_model_check(call):
        name = f"{name} ({VIA[site.via]})"
    return f"the {name}{f' for {call.serves}' * bool(call.serves)}{at(site)}"


def _sentence(suspect: _Suspect, call: str) -> str:
    _, skip, frame, branch, evidence = suspect
    makers = name_ranks(skip.makers)
    skippers = name_ranks(skip.skippers)
    statement = quote(frame, branch)
    if branch.kind in LOOPS:
        text = (
            f"the loop {statement} ran more often on {makers}, and {skippers} "
            f"{have(skip.skippers)} left it"
        )
    elif branch.kind == "try":
        text = f"{skippers} skipped {call} by an exception that {statement} caught"
    elif branch.kind in JUMPS:
        text = f"{statement} let {skippers} skip {call}"
    elif branch.kind in ("except", "decorator"):
        text = f"{statement} had only {makers} make {call}, which needs {skippers} too"
    else:
        holding, rest = (makers, skippers) if branch.kind == "if" else (skippers, makers)
        text = f"{statement} held on {holding} and not on {rest}, so only {makers} made {call}"
    return f"{text} ({evidence})" if evidence else text


def _inside_a_forward(suspect: _Suspect) -> bool:
    """Return whether the branch chooses among a model's layers, and not whether the model runs."""
    frames = suspect.skip.call.site.frames
    outward = frames[frames.index(suspect.frame) :] if suspect.frame in frames else ()
    return any(frame.function == "forward" for frame in outward)


def _remedy(suspect: _Suspect) -> str:
    call = suspect.skip.call
    kind = suspect.branch.kind
    if kind in LOOPS:
        if _over_batches(suspect.skip, suspect.frame, suspect.branch):
            return fixes.BATCHES
        return fixes.DECIDE if kind == "while" or call.site.via else fixes.LOOP
    if kind in ("try", "except") or suspect.branch.text.startswith("except"):
        return fixes.EXCEPTION
    if suspect.strength == SEEN:
        if call.site.via == "fsdp":
            return fixes.LAYERS if _inside_a_forward(suspect) else fixes.SHARDED
        return _BY_PART.get(call.site.via, fixes.ALONE)
    return fixes.SKIP_BATCH if call.site.via in _STEP and kind != "break" else fixes.DECIDE


def _singled_out(conflict: Conflict, suspect: _Suspect) -> tuple[int, ...]:
    skip = suspect.skip
    branch = suspect.branch
    if outvoted := minority([skip.makers, skip.skippers]):
        return outvoted
    both_ways = sum(
        (f.function, b.line) == (suspect.frame.function, branch.line)
        for other in conflict.skips
        for f, b in other.branches
    )
    negated = holds_on_the_rest(branch.text) != (branch.kind in ("else", *JUMPS))
    return () if both_ways > 1 else skip.skippers if negated else skip.makers


def branch_taken_by_some(conflict: Conflict) -> Clue | None:
    suspects = _suspects(conflict)
    best = [s for s in suspects if s.strength == suspects[0].strength > 0]
    if not best or (len(best) > _ALTERNATIVES and best[0].strength < SEEN):
        return None
    first = best[0]
    # Under two tests of the rank, either is enough.
    rivals = [s for s in best[1:] if first.strength < SEEN or s.skip is not first.skip]
    return Clue(
        "; or else ".join(_sentence(s, called(s.skip.call)) for s in (first, *rivals[:1])),
        brief="" if rivals else _sentence(first, "that call"),
        strength=min(first.strength, SUGGESTIVE) if rivals else first.strength,
        ranks=_singled_out(conflict, first),
        remedy=_remedy(first),
        call=first.skip.call,
    )


def call_that_communicates_unseen(conflict: Conflict) -> Clue | None:
    """Users seldom know that these calls communicate."""
    for skip in conflict.skips:
        via = skip.call.site.via
        if skip.proven and not skip.branches and (via in _BY_PART or fixes.for_function(skip.call)):
            return Clue(
                f"{called(skip.call)} needs every rank, and {name_ranks(skip.skippers)} went on "
                "without it",
                strength=GUESS,
                remedy=_BY_PART.get(via, fixes.ALONE),
                call=skip.call,
            )
    return None


def half_of_a_pair(conflict: Conflict) -> Clue | None:
    """The script writes one call twice, for different ranks, and one half was left out."""
    for skip in conflict.skips:
        around = ((f, b) for f, b in skip.branches if b.kind not in JUMPS)
        tests = ((f, b) for f, b in around if singles_out_a_rank(b.text))
        test = next((t for t in tests if _is_half_of_a_pair(conflict, skip, t[1])), None)
        if not (skip.proven and test):
            continue
        text = (
            f"{called(skip.call)} is under {quote(*test)}, and {name_ranks(skip.skippers)} went on "
            "with no call to match it"
        )
        if met := _counterpart(conflict, skip):
            frame = met.site.frames[0]
            due = (frame, *skip.call.site.frames[1:])
            skipper = skip.skippers[0]
            if not paths.passed_over(due, conflict.place(skipper), conflict.last_place(skipper)):
                continue
            jumps = [quote(frame, branch) for branch in frame.branches if branch.kind in JUMPS]
            text += f"; before, that was the one{at(met.site)}"
            text += f", which {' or '.join(jumps[-2:])} can skip" * bool(jumps)
        return Clue(text, strength=SUGGESTIVE - 1, remedy=fixes.UNKNOWN)
    return None


def exit_taken_by_some(conflict: Conflict) -> Clue | None:
    left = conflict.some(lambda rank: conflict.job.ranks[rank].gone and rank not in conflict.calls)
    if not left or conflict.by_chance:
        return None
    rest = conflict.without(left)
    place_left = conflict.place(left[0])
    around = paths.deciding(place_left, conflict.place(rest[0]))
    tests = [(f, b) for f, b in around if b.kind in ("if", "else", "except") and b.line]
    went_on = paths.passed_over(place_left, conflict.place(rest[0]), conflict.last_place(rest[0]))
    varying = [t for t in tests if t[1].names or t[1].opaque or t[1].kind == "except"]
    if not (went_on and (varying := [t for t in varying if not _SETTING.search(t[1].text)])):
        return None
    return Clue(
        f"{name_ranks(left)} left{at(Site(place_left))} under {quote(*varying[-1])}, and "
        f"{name_ranks(rest)} went on",
        strength=SEEN if any(singles_out_a_rank(b.text) for _, b in varying) else SUGGESTIVE,
        ranks=left,
        remedy=fixes.LEAVE,
    )


def enclosing(conflict: Conflict) -> str:
    """A report that cannot tell still shows the statements that decide about the odd call."""
    varying = (s for s in _suspects(conflict) if s.branch.names or s.branch.opaque)
    quoted = [quote(suspect.frame, suspect.branch) for suspect in varying][:3]
    return f"; one side's call depends on {' and '.join(quoted)}" if quoted else ""
