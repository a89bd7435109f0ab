"""Find the script's branches and loops that let some ranks skip a call."""

import operator
import re
from typing import NamedTuple

from safe_dist._diagnose.causes import paths
from safe_dist._diagnose.causes.conflict import GUESS, SEEN, SUGGESTIVE, Clue, Conflict, Skip
from safe_dist._diagnose.rules.call_sites import identity
from safe_dist._diagnose.wording import fixes
from safe_dist._diagnose.wording.phrases import VIA, call_name, have, is_ddp_model_check, plural
from safe_dist._model.calls import JUMPS, LOOPS, Branch, Frame, Record, Site
from safe_dist._model.conditions import holds_on_all_but_one, singles_out_a_rank
from safe_dist._model.places import at, place
from safe_dist._model.ranks import name_ranks
from safe_dist._model.vote import minority

_SETTING = re.compile(r"(\b|_)(args|cfg|conf|config|opts?|hparams|params|FLAGS)\.")
_ONLY_THIS_RANK = re.compile(
    r"if (?:[\w.]*\.)?(?:rank|get_rank\(\)) == (\d+)(?: and (?!.* or ).*)?"
)
_MAX_TIED_SUSPECTS = 2
_Values = dict[str, tuple[str, str]]
_REMEDY_BY_VIA = {
    "ddp-init": fixes.WRAP,
    "state-dict": fixes.STATE_DICT,
    "full-tensor": fixes.FULL_TENSOR,
    "ddp-buffers": fixes.EVALUATE,
    "ddp-forward": fixes.EVALUATE,
}
_BACKWARD_VIAS = ("ddp-backward", "fsdp-backward")


class _Suspect(NamedTuple):
    """A branch that may have caused a skip, with the strength of the evidence for it."""

    strength: int
    skip: Skip
    frame: Frame
    branch: Branch
    evidence: str


def _really_differ(mine: str, theirs: str) -> bool:
    """Return whether two ranks' values differ by more than a step counter that moved on by one."""
    if mine.isdigit() and theirs.isdigit() and min(int(mine), int(theirs)) > 1:
        return int(theirs) - int(mine) not in (0, 1)
    return mine != theirs


def _earlier_calls(conflict: Conflict, skip: Skip, rank: int) -> list[Record]:
    """Return a rank's calls on the skipped call's group, before that call's position."""
    call = skip.call
    history = conflict.job.ranks[rank].history
    return [r for r in history if r.group == call.group and r.position < call.position]


def _made_before(conflict: Conflict, skip: Skip, rank: int) -> bool:
    """Return whether a rank made the skipped call on an earlier occasion."""
    return identity(skip.call) in map(identity, _earlier_calls(conflict, skip, rank))


def _counterpart(conflict: Conflict, skip: Skip) -> Record | None:
    """Return the call from another line with which the skipper last matched this call, if any."""
    line = skip.call.site.frames[:1]
    mine = {
        r.position
        for r in _earlier_calls(conflict, skip, skip.makers[0])
        if r.site.frames[:1] == line
    }
    theirs = (
        r for r in reversed(_earlier_calls(conflict, skip, skip.skippers[0])) if r.position in mine
    )
    met = next(theirs, None)
    return met if met and met.site.frames[:1] != line else None


def _is_half_of_a_pair(conflict: Conflict, skip: Skip, branch: Branch) -> bool:
    """Return whether a call under a rank test is meant to match one from another line.

    For example, all ranks but one wait at `if rank != 0: barrier()` until that one makes its own.
    """
    waits = skip.call.operation.name == "barrier" and branch.kind == "if"
    if waits and holds_on_all_but_one(branch.text):
        return True
    earlier = _earlier_calls(conflict, skip, skip.makers[0])
    held_before = any(branch in frame.branches for r in earlier for frame in r.site.frames)
    return held_before and _counterpart(conflict, skip) is not None


def _as_many_batches(conflict: Conflict, skip: Skip, frame: Frame, loop: Branch) -> bool:
    """Return whether the skipper took at least as many batches in a loop as the maker did."""

    def given(rank: int) -> int | None:
        """Return the number of batches in a rank's latest pass of the loop, if known."""
        passes = reversed(conflict.training(rank).passes)
        return next((p.given for p in passes if paths.line_in(p.place, frame) == loop.line), None)

    mine = given(skip.makers[0])
    theirs = given(skip.skippers[0])
    return mine is not None and theirs is not None and mine <= theirs


def _is_batch_loop(skip: Skip, frame: Frame, loop: Branch) -> bool:
    """Return whether `loop` is the innermost `for` around a DDP or FSDP training step."""
    site = skip.call.site
    loops = [(f, b) for f in reversed(site.frames) for b in f.branches if b.kind in LOOPS]
    in_a_step = site.via.startswith(("ddp", "fsdp")) and site.via != "ddp-init"
    return in_a_step and loop.kind == "for" and loops[-1] == (frame, loop)


def _describe_iterations(conflict: Conflict, skip: Skip, *, over_batches: bool) -> str:
    """Return a phrase on how often each side went round a loop, or "" if that is unrecorded."""
    call = skip.call
    maker = skip.makers[0]
    skipper = skip.skippers[0]
    theirs = conflict.first.get(skipper) or conflict.training(skipper)
    if call.site.via.startswith("ddp") and call.forwards > theirs.forwards:
        prefix = "unequal numbers of batches: " if over_batches else ""
        return (
            f"{prefix}rank {maker} reached DDP forward "
            f"pass #{call.forwards}, and rank {skipper} stopped after #{theirs.forwards}"
        )

    def in_a_row(rank: int, end: int) -> int:
        """Return how many times in a row a rank made the call, up to position `end`."""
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
    """Return the strength of the evidence that a loop ran more often on the makers."""
    if _differing_names(frame, loop, known):
        return SUGGESTIVE
    counters = [known[name] for name in loop.counters if name in known]
    as_often = bool(counters) and all(mine == theirs for mine, theirs in counters)
    if (as_often and not conflict.by_chance) or _as_many_batches(conflict, skip, frame, loop):
        return 0
    was_inside = paths.covers(loop, paths.line_in(conflict.last_place(skip.makers[0]), frame))
    return GUESS if was_inside else 0


def _differing_names(frame: Frame, branch: Branch, known: _Values) -> list[str]:
    """Return the names that a branch tests whose values differ, loop counters aside."""
    counters = {name for loop in frame.branches for name in loop.counters}
    differ = operator.ne if branch.kind == "for" else _really_differ
    return [n for n in branch.names if n in known and n not in counters and differ(*known[n])]


def _is_the_same_everywhere(
    conflict: Conflict, skip: Skip, frame: Frame, branch: Branch, known: _Values
) -> bool:
    """Return whether a branch tests only values that are equal on both sides."""
    counters = {name for loop in frame.branches for name in loop.counters}

    def is_the_same(name: str) -> bool:
        """Return whether one tested name has the same value on both sides."""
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


def _weigh_branch(
    conflict: Conflict, skip: Skip, frame: Frame, branch: Branch, known: _Values
) -> int:
    """Return the strength of the evidence that a branch caused a skip, or 0 if it did not."""
    if _is_the_same_everywhere(conflict, skip, frame, branch, known):
        return 0
    if branch.kind in LOOPS:
        return _weigh_loop(conflict, skip, frame, branch, known)
    if singles_out_a_rank(branch.text):
        if branch.kind not in JUMPS:
            return 0 if _is_half_of_a_pair(conflict, skip, branch) else SEEN
        named = _ONLY_THIS_RANK.fullmatch(branch.text)
        return 0 if named and int(named[1]) not in skip.skippers else SEEN
    return (
        SUGGESTIVE if _differing_names(frame, branch, known) or branch.kind == "except" else GUESS
    )


def _suspect(conflict: Conflict, skip: Skip, frame: Frame, branch: Branch) -> _Suspect:
    """Weigh one branch as the cause of a skip, and word the evidence for it."""
    ranks = skip.makers[0], skip.skippers[0]
    names = branch.names + branch.counters
    known = {name: pair for name in names if (pair := conflict.values(ranks, frame, name))}
    strength = _weigh_branch(conflict, skip, frame, branch, known)
    # In a loop, calls that one rank skipped look like extra calls of the other's.
    either_way = conflict.by_chance and (len(conflict.skips) > 1 or branch.kind == "try")
    if strength < SUGGESTIVE and (either_way or not skip.proven):
        strength = 0
    # After a `continue`, or calls that matched by chance, the rank has moved on.
    current = strength < SEEN and branch.kind != "continue" and not conflict.by_chance
    telling = [
        n for n in _differing_names(frame, branch, known) if known[n] != tuple(map(str, ranks))
    ]
    shown = (
        f"{name} is now {known[name][0]} on rank {skip.makers[0]} and {known[name][1]} on rank "
        f"{skip.skippers[0]}"
        for name in (telling[:2] if current else ())
    )
    rounds = ""
    if branch.kind in LOOPS:
        rounds = _describe_iterations(
            conflict, skip, over_batches=_is_batch_loop(skip, frame, branch)
        )
    return _Suspect(strength, skip, frame, branch, "; ".join(filter(None, (rounds, *shown))))


def _suspects(conflict: Conflict) -> list[_Suspect]:
    """Return the suspect branches, strongest first. A `try` and its handler's jump are one."""
    found = [_suspect(conflict, s, frame, b) for s in conflict.skips for frame, b in s.branches]
    if any(s.branch.kind in ("break", "return") and s.strength >= SUGGESTIVE for s in found):
        found = [suspect for suspect in found if suspect.branch.kind != "for"]
    distinct: dict[tuple[str, int], _Suspect] = {}
    # A framework's own test, which has no line, comes after the user's.
    for suspect in sorted(found, key=lambda suspect: (-suspect.strength, not suspect.branch.line)):
        distinct.setdefault((suspect.frame.function, suspect.branch.line), suspect)
    return list(distinct.values())


def quote(frame: Frame, branch: Branch) -> str:
    """Return a branch's source in backticks, with its file and line."""
    where = f" at {place(frame._replace(line=branch.line))}" if branch.line else ""
    if branch.kind in JUMPS:
        return f"`{branch.text}: {branch.kind}`{where}"
    return f"`{branch.text}`{where}"


def call_phrase(call: Record) -> str:
    """Return a phrase that names a call as its user knows it, with its line."""
    site = call.site
    name = call_name(call)
    if site.called and site.frames:
        name = f"{name} in {site.called}"
    elif site.via in VIA and not is_ddp_model_check(call):
        name = f"{name} ({VIA[site.via]})"
    purpose = f" for {call.serves}" if call.serves else ""
    return f"the {name}{purpose}{at(site)}"


def _sentence(suspect: _Suspect, call: str) -> str:
    """Return the sentence that says how a suspect branch made some ranks skip `call`."""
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
    """Return the key in `fixes` of the remedy for a suspect branch."""
    call = suspect.skip.call
    kind = suspect.branch.kind
    if kind in LOOPS:
        if _is_batch_loop(suspect.skip, suspect.frame, suspect.branch):
            return fixes.BATCHES
        return fixes.DECIDE if kind == "while" or call.site.via else fixes.LOOP
    if kind in ("try", "except") or suspect.branch.text.startswith("except"):
        return fixes.EXCEPTION
    if suspect.strength == SEEN:
        if call.site.via == "fsdp":
            return fixes.LAYERS if _inside_a_forward(suspect) else fixes.SHARDED
        return _REMEDY_BY_VIA.get(call.site.via, fixes.ALONE)
    return fixes.SKIP_BATCH if call.site.via in _BACKWARD_VIAS and kind != "break" else fixes.DECIDE


def _ranks_to_blame(conflict: Conflict, suspect: _Suspect) -> tuple[int, ...]:
    """Return the ranks to blame for a suspect branch: the minority, or the rank it tests for."""
    skip = suspect.skip
    branch = suspect.branch
    if outvoted := minority([skip.makers, skip.skippers]):
        return outvoted
    both_ways = sum(
        (f.function, b.line) == (suspect.frame.function, branch.line)
        for other in conflict.skips
        for f, b in other.branches
    )
    negated = holds_on_all_but_one(branch.text) != (branch.kind in ("else", *JUMPS))
    return () if both_ways > 1 else skip.skippers if negated else skip.makers


def branch_taken_by_some(conflict: Conflict) -> Clue | None:
    """Return a clue if one or two branches best explain why some ranks skipped a call."""
    suspects = _suspects(conflict)
    best = [s for s in suspects if s.strength == suspects[0].strength > 0]
    if not best or (len(best) > _MAX_TIED_SUSPECTS and best[0].strength < SEEN):
        return None
    first = best[0]
    # Under two tests of the rank, either is enough.
    rivals = [s for s in best[1:] if first.strength < SEEN or s.skip is not first.skip]
    return Clue(
        "; or else ".join(_sentence(s, call_phrase(s.skip.call)) for s in (first, *rivals[:1])),
        brief="" if rivals else _sentence(first, "that call"),
        strength=min(first.strength, SUGGESTIVE) if rivals else first.strength,
        ranks=_ranks_to_blame(conflict, first),
        remedy=_remedy(first),
        call=first.skip.call,
    )


def hidden_collective_skipped(conflict: Conflict) -> Clue | None:
    """Return a clue if some ranks skipped a call, like `state_dict()`, that hides a collective."""
    for skip in conflict.skips:
        via = skip.call.site.via
        if (
            skip.proven
            and not skip.branches
            and (via in _REMEDY_BY_VIA or fixes.for_function(skip.call))
        ):
            return Clue(
                f"{call_phrase(skip.call)} needs every rank, and {name_ranks(skip.skippers)} "
                "went on without it",
                strength=GUESS,
                remedy=_REMEDY_BY_VIA.get(via, fixes.ALONE),
                call=skip.call,
            )
    return None


def half_of_a_pair(conflict: Conflict) -> Clue | None:
    """Return a clue if a call is written twice, for different ranks, and one half was skipped."""
    for skip in conflict.skips:
        around = ((f, b) for f, b in skip.branches if b.kind not in JUMPS)
        tests = ((f, b) for f, b in around if singles_out_a_rank(b.text))
        test = next((t for t in tests if _is_half_of_a_pair(conflict, skip, t[1])), None)
        if not (skip.proven and test):
            continue
        text = (
            f"{call_phrase(skip.call)} is under {quote(*test)}, and "
            f"{name_ranks(skip.skippers)} went on with no call to match it"
        )
        if met := _counterpart(conflict, skip):
            frame = met.site.frames[0]
            due = (frame, *skip.call.site.frames[1:])
            skipper = skip.skippers[0]
            if not paths.passed_over(due, conflict.place(skipper), conflict.last_place(skipper)):
                continue
            jumps = [quote(frame, branch) for branch in frame.branches if branch.kind in JUMPS]
            text += f"; before, that was the one{at(met.site)}"
            if jumps:
                text += f", which {' or '.join(jumps[-2:])} can skip"
        return Clue(text, strength=SUGGESTIVE - 1, remedy=fixes.UNKNOWN)
    return None


def exit_taken_by_some(conflict: Conflict) -> Clue | None:
    """Return a clue if some ranks left the job under a condition that can vary by rank."""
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


def enclosing_branches_clause(conflict: Conflict) -> str:
    """Return a clause that quotes the branches around the odd call, for a report with no cause."""
    varying = (s for s in _suspects(conflict) if s.branch.names or s.branch.opaque)
    quoted = [quote(suspect.frame, suspect.branch) for suspect in varying][:3]
    return f"; one side's call depends on {' and '.join(quoted)}" if quoted else ""
