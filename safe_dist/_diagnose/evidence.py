"""These clues are what the ranks recorded of their training loops, loaders and exceptions."""

from safe_dist._diagnose import fixes, paths
from safe_dist._diagnose.conditions import called, quote
from safe_dist._diagnose.conflict import GUESS, SEEN, Clue, Conflict, in_a_frameworks_loop
from safe_dist._diagnose.phrases import frames_of, lines_of, plural, who
from safe_dist._model.calls import FSDP_MODULE, METRIC, Record
from safe_dist._model.finding import Entry
from safe_dist._model.places import at, place
from safe_dist._model.ranks import name_ranks
from safe_dist._model.snapshot import DEAD, SYNCED_KEPT, UNANSWERED_KEPT, UNUSED_KEPT, Caught, Pass
from safe_dist._model.vote import first, minority, sides

_FORWARDS_COMPARED = 4096
_DDP = ("ddp-buffers", "ddp-forward", "ddp-backward")


def _headline(error: str) -> str:
    lines = error.splitlines() or [""]
    return f"{lines[-1] if '...' in lines else lines[0]:.200}"


def _cuts_short(raised: paths.Frames, forward: paths.Frames) -> bool:
    """The exception came through the forward pass, or its handler leaves the step out."""
    here, there, _ = paths.fork(raised, forward)
    if here is None or there is None:
        return True
    continues = {b.line for b in there.branches if b.kind == "continue"}
    tries = (branch for branch in here.branches if branch.kind == "try")
    return any(paths.covers(branch, there.line) or branch.line in continues for branch in tries)


def _skipped_by(conflict: Conflict, rank: int, caught: Caught) -> str | None:
    """This says what the exception made the rank skip, if anything that the others did."""
    raised = caught.error.site.frames
    forward = conflict.training(rank).last_forward
    if forward and _cuts_short(raised, forward.site.frames):
        if caught.forwards in _unanswered(conflict, rank):
            return "and went on with no backward pass for that step"
        if (unused := conflict.clue(batch_not_trained_on)) and rank in unused.ranks:
            return "and went on to the next batch"
    for skip in conflict.skips:
        for frame, branch in skip.branches if rank in skip.skippers else ():
            line = paths.line_in(raised, frame)
            tries = [b for f in raised if f.line == line for b in f.branches if b.kind == "try"]
            if any(b.line == branch.line for b in tries):
                return f"with {quote(frame, tries[-1])}, and so skipped {called(skip.call)}"
    return None


def caught_exception(conflict: Conflict) -> Clue | None:
    def times(rank: int, like: Caught) -> int:
        lines = lines_of(like.error.site)
        same = (c.times for c in conflict.training(rank).caught if lines_of(c.error.site) == lines)
        return sum(same)

    examples = {
        lines_of(caught.error.site): caught
        for rank in conflict.ranks
        for caught in conflict.training(rank).caught
    }
    for caught in sorted(examples.values(), key=lambda caught: -caught.when)[:8]:
        counts = {rank: times(rank, caught) for rank in conflict.ranks}
        fewest = min(counts.values())
        if not (odd := tuple(rank for rank, count in counts.items() if count > fewest)):
            continue
        lines = lines_of(caught.error.site)
        own = next(c for c in conflict.training(odd[0]).caught if lines_of(c.error.site) == lines)
        if (skipped := _skipped_by(conflict, odd[0], own)) is not None:
            text, site = own.error
            return Clue(
                f"{name_ranks(odd)} caught {_headline(text)} (raised{at(site)}) {skipped}",
                strength=SEEN + 2,
                ranks=odd,
                remedy=fixes.EXCEPTION,
                entries=(Entry(f"first difference: rank {odd[0]} caught {text}", frames_of(site)),),
            )
    return None


def exception_in_flight(conflict: Conflict) -> Clue | None:
    odd = conflict.some(lambda rank: rank in conflict.calls and conflict.job.ranks[rank].handling)
    if not odd or (handled := conflict.job.ranks[odd[0]].handling) is None:
        return None
    return Clue(
        f"{name_ranks(odd)} made its call from an except or finally block, after "
        f"{_headline(handled.text)}, and {name_ranks(conflict.without(odd))} had no exception",
        strength=SEEN + 2,
        ranks=odd,
        remedy=fixes.HANDLER,
        entries=(
            Entry(
                f"first difference: rank {odd[0]} raised {handled.text}", frames_of(handled.site)
            ),
        ),
    )


def parameter_without_gradient(conflict: Conflict) -> Clue | None:
    if not (odd := conflict.some(lambda rank: conflict.training(rank).without_gradient)):
        return None
    training = conflict.training(odd[0])
    names = training.without_gradient
    listed = ", ".join(names[:4]) + (" and more" if len(names) > 4 else "")
    forward = training.last_forward
    heading = f"first difference: this forward pass of {name_ranks(odd)} left out {listed}"
    return Clue(
        f"{listed} got no gradient on {name_ranks(odd)}, so DDP never finished that step's "
        "gradient sync there",
        strength=SEEN + 3,
        ranks=odd,
        remedy=fixes.UNUSED,
        entries=(Entry(heading, frames_of(forward.site)),) if forward else (),
    )


def _unanswered(conflict: Conflict, rank: int) -> set[int]:
    """The rank's latest forward pass may yet get its backward, unless it has gone past that."""
    training = conflict.training(rank)
    went_past = any(
        skip.proven and rank in skip.skippers and skip.call.site.via == "ddp-backward"
        for skip in conflict.skips
    )
    numbers = {forward.number for forward in training.unanswered}
    return numbers if went_past else numbers - {training.forwards}


def forward_without_backward(conflict: Conflict) -> Clue | None:
    skipped = {rank: _unanswered(conflict, rank) for rank in conflict.ranks}
    # Only the latest are kept, so older ones say nothing about a rank whose list has moved on.
    full = (min(found) for found in skipped.values() if len(found) >= UNANSWERED_KEPT)
    known_from = max(full, default=0)
    if len({len(found) for found in skipped.values()}) == 1 and not known_from:
        return None
    reached = max(conflict.training(rank).forwards for rank in conflict.ranks)
    for number in sorted({n for found in skipped.values() for n in found if n >= known_from}):
        odd = tuple(rank for rank in conflict.ranks if number in skipped[rank])
        rest = conflict.without(odd)
        if not rest or all(conflict.training(rank).forwards < number for rank in rest):
            continue
        forward = next(f for f in conflict.training(odd[0]).unanswered if f.number == number)
        ago = f", {plural(reached - number, 'forward pass', 'forward passes')} ago"
        heading = f"first difference: {who(conflict.job, odd)} made no backward after this forward"
        return Clue(
            f"{name_ranks(odd)} ran DDP forward pass #{number}{at(forward.site)} and no backward "
            f"for it{ago if reached > number else ''}, so DDP is one gradient sync short there",
            ranks=odd,
            remedy=fixes.SKIP_BATCH,
            entries=(Entry(heading, frames_of(forward.site)),),
        )
    return None


def evaluation_on_some(conflict: Conflict) -> Clue | None:
    # Only the first of several passes in a row communicates, so their number says nothing.
    latest = {r: f for r in conflict.ranks if (f := conflict.training(r).last_evaluation)}
    newest = max((found.number for found in latest.values()), default=0)
    odd = conflict.some(lambda rank: rank in latest and latest[rank].number == newest)
    if not odd:
        return None
    forward = latest[odd[0]]
    lines = lines_of(forward.site)
    # Others that evaluate at this very line have only not come to it yet.
    if any(lines_of(f.site) == lines for r, f in latest.items() if r not in odd):
        return None
    made = [r for r in conflict.job.records(odd[0]) if lines_of(r.site) == lines]
    if not made or made[-1].forwards < conflict.training(odd[0]).forwards - 1:
        return None
    heading = f"first difference: {who(conflict.job, odd)} ran this forward pass without gradients"
    return Clue(
        f"only {name_ranks(odd)} made the forward pass through DistributedDataParallel"
        f"{at(forward.site)}, which communicates",
        ranks=odd,
        remedy=fixes.EVALUATE,
        call=made[-1],
        entries=()
        if made[-1] == conflict.calls.get(odd[0])
        else (Entry(heading, forward.site.frames),),
    )


def evaluation_yet_to_come(conflict: Conflict) -> Clue | None:
    """A rank is held up before an evaluation that the others have begun."""
    found = conflict.clue(evaluation_on_some)
    held_up = found and any(
        skip.proven and set(skip.skippers) <= set(found.ranks) for skip in conflict.skips
    )
    skipped = found and any(set(skip.makers) <= set(found.ranks) for skip in conflict.skips)
    return Clue("the others have yet to come to it") if held_up and not skipped else None


def syncs_left_out(conflict: Conflict) -> Clue | None:
    # A dead rank's journal counts forward passes for longer than it lists them.
    if not conflict.parties or any(conflict.job.ranks[r].state == DEAD for r in conflict.ranks):
        return None
    both = [conflict.training(side[0]) for side in conflict.parties]
    lists = [training.synced for training in both if training.synced is not None]
    last = min(training.forwards for training in both)
    start = max((known[0] for known in lists if len(known) == SYNCED_KEPT), default=1)
    for number in range(max(start, last - _FORWARDS_COMPARED), last + 1) if lists else ():
        syncs = [training.synced is None or number in training.synced for training in both]
        if syncs[0] != syncs[1]:
            inside, outside = conflict.parties[:: -1 if syncs[0] else 1]
            return Clue(
                f"DDP forward pass #{number} was under no_sync() on {name_ranks(inside)} and not "
                f"on {name_ranks(outside)}, so their gradient syncs are out of step",
                ranks=minority(conflict.parties),
                remedy=fixes.NO_SYNC,
            )
    return None


def _only_unused_by(own: Pass, theirs: Pass) -> bool:
    """A loader that fetches ahead leaves batches unused for a while, but alike on all ranks."""
    known_from = theirs.unused[0] if len(theirs.unused) == UNUSED_KEPT else 0
    # Until the other rank asks for the next batch, it is not known whether it uses this one.
    return any(known_from <= n < theirs.given and n not in theirs.unused for n in own.unused)


def batch_not_trained_on(conflict: Conflict) -> Clue | None:
    for odd, rest in (conflict.parties, conflict.parties[::-1]) if conflict.parties else ():
        training = conflict.training(odd[0])
        others = {(p.loop, p.number): p for p in conflict.training(rest[0]).passes}
        for own in training.passes:
            theirs = others.get((own.loop, own.number))
            if not (theirs and theirs.communicates and _only_unused_by(own, theirs)):
                continue
            if len(own.unused) <= len(theirs.unused) < UNUSED_KEPT:
                continue
            step = training.last_forward or conflict.first.get(rest[0])
            frames = step.site.frames if step else ()
            jumps = [quote(f, b) for f in frames for b in f.branches if b.kind == "continue"]
            return Clue(
                f"{name_ranks(odd)} took a batch from {_loader(own)} and did not train on it, "
                f"while {name_ranks(rest)} did"
                + f"; likely {' or '.join(jumps[-2:])} skipped it"
                * bool(jumps),
                ranks=odd,
                remedy=fixes.SKIP_BATCH,
            )
    return None


def framework_loop_left(conflict: Conflict) -> Clue | None:
    """None of the user's lines decides when a framework's loop ends, evaluates or saves."""
    for skip in conflict.skips:
        call = skip.call
        if skip.branches or not in_a_frameworks_loop(call):
            continue
        if paths.fork(call.site.frames, conflict.place(skip.skippers[0])).mine:
            steps = plural(conflict.training(skip.skippers[0]).steps, "optimizer step")
            text = (
                f"a callback or hook ended the training on {name_ranks(skip.skippers)} alone: "
                f"{call.site.called} returned there after {steps}, and goes on elsewhere"
            )
        elif call.site.via in _DDP and call.forwards > conflict.training(skip.skippers[0]).forwards:
            text = (
                f"a callback or hook had {name_ranks(skip.skippers)} alone stop, evaluate or save: "
                f"{name_ranks(skip.makers)} began another step of {call.site.called}"
            )
        else:
            continue
        return Clue(text, strength=GUESS, remedy=fixes.DECIDE)
    return None


def _loader(over: Pass) -> str:
    return f"the loader{''.join(f' at {place(frame)}' for frame in over.place)}"


def ddp_arguments_differ(conflict: Conflict) -> Clue | None:
    vias = {call.site.via for call in conflict.first.values()}
    given = {rank: dict(conflict.training(rank).arguments) for rank in conflict.ranks}
    for name in given[conflict.ranks[0]] if all(given.values()) else ():
        parties = sides(((r, values.get(name)) for r, values in given.items()), lambda v: v)
        matters = {"ddp-buffers"} if name == "broadcast_buffers" else set(_DDP)
        if len(parties) > 1 and vias & matters:
            odd, usual = parties[0], parties[-1]
            return Clue(
                f"DistributedDataParallel was given {name}={first(odd)} on {name_ranks(odd)} and "
                f"{first(usual)} on {name_ranks(usual)}, which changes what it sends",
                strength=SEEN + 4,
                ranks=minority(parties),
                remedy=fixes.ARGUMENTS,
            )
    return None


def buffers_differ(conflict: Conflict) -> Clue | None:
    if not all(call.site.via == "ddp-buffers" for call in conflict.calls.values()):
        return None
    changed = {rank: dict(conflict.training(rank).buffers) for rank in conflict.ranks}
    for name in dict.fromkeys(name for found in changed.values() for name in found):
        parties = sides(((r, found.get(name)) for r, found in changed.items()), lambda v: v)
        if len(parties) > 1:
            odd, usual = sorted((parties[0], parties[-1]), key=lambda side: first(side) is None)
            return Clue(
                f"DDP copies the buffers in each forward pass, and {name} has become {first(odd)} "
                f"on {name_ranks(odd)} and is {first(usual) or 'unchanged'} on {name_ranks(usual)}",
                ranks=tuple(odd) if first(usual) is None else minority(parties),
                remedy=fixes.BUFFER,
            )
    return None


def _pass_just_over(conflict: Conflict, rank: int, loop: int) -> Pass | None:
    """The rank made its odd call after this pass's last batch, and before another's first."""
    call = conflict.first.get(rank)
    passes = [p for p in conflict.training(rank).passes if p.loop == loop]
    begun = [p for p in passes if call is None or p.began <= call.started]
    if not begun or not begun[-1].ended or (call and begun[-1].latest > call.started):
        return None
    return begun[-1]


def _shorter_pass(conflict: Conflict, short: int, long: int) -> tuple[Pass, Pass] | None:
    for theirs in reversed(conflict.training(long).passes):
        own = _pass_just_over(conflict, short, theirs.loop)
        if own is None or own.number != theirs.number:
            continue
        longer = not theirs.ended and own.given == own.length < theirs.length
        if own.given >= theirs.given and not (longer and own.given == theirs.given):
            continue
        # A loop that makes no calls may have any length.
        if theirs.communicates or not (own.given or theirs.ended):
            return own, theirs
    # The ranks may have gone on for passes, with calls that matched by chance.
    mine = {p.loop: p for p in conflict.training(short).passes if p.ended}
    for theirs in reversed(conflict.training(long).passes):
        own = mine.get(theirs.loop)
        if own and theirs.ended and theirs.communicates and own.given < theirs.given:
            return (own, theirs) if _leaves_a_loop(conflict, short, theirs) else None
    return None


def _leaves_a_loop(conflict: Conflict, rank: int, over: Pass) -> bool:
    return any(
        branch.kind == "for" and branch.line == paths.line_in(over.place, frame)
        for skip in conflict.skips
        if rank in skip.skippers
        for frame, branch in skip.branches
    )


def loader_is_shorter(conflict: Conflict) -> Clue | None:
    for short, long in (conflict.parties, conflict.parties[::-1]) if conflict.parties else ():
        if (found := _shorter_pass(conflict, min(short), min(long))) is None:
            continue
        own, theirs = found
        loader = _loader(own)
        if own.given < own.length and theirs.length == own.length:
            return Clue(
                f"on {name_ranks(short)}, {loader} ended after {own.given:,} of its "
                f"{own.length:,} batches, while on {name_ranks(long)} it has given "
                f"{theirs.given:,}, and each step communicates",
                strength=SEEN + 1,
                ranks=tuple(sorted(short)),
                remedy=fixes.LOADER,
            )
        more = f"{max(theirs.length, theirs.given):,}"
        return Clue(
            f"unequal numbers of batches: {loader} gave {plural(own.given, 'batch', 'batches')} on "
            f"{name_ranks(short)} and has {'at least ' * (theirs.length < 0 and not theirs.ended)}"
            f"{more} on {name_ranks(long)}, and each step communicates",
            strength=SEEN + 1,
            ranks=minority([short, long]),
            remedy=fixes.BATCHES,
        )
    return None


def under_join(conflict: Conflict) -> Clue | None:
    examples = (*conflict.ranks[:8], *conflict.ranks[-8:])
    joined = any(r.site.via == "ddp-join" for rank in examples for r in conflict.job.records(rank))
    return Clue("join() stands in for the ranks that have run out") if joined else None


def threads_share_the_group(conflict: Conflict) -> Clue | None:
    parties = sides(conflict.first.items(), lambda call: bool(call.site.thread))
    if len(parties) < 2 or len({call.group for call in conflict.first.values()}) > 1:
        return None
    aside, main = sorted(parties, key=lambda side: not first(side).site.thread)
    call = first(aside)
    threads = {r.site.thread for r in conflict.job.records(min(aside)) if r.group == call.group}
    if len(threads) < 2:
        return None
    return Clue(
        f"two threads use one group, so the order of their calls varies: thread "
        f"{call.site.thread!r} came first on {name_ranks(aside)}, with {called(call)}, and the "
        f"main thread on {name_ranks(main)}",
        remedy=fixes.ASYNC_SAVE if call.site.via == "state-dict" else fixes.THREAD,
    )


def _served_apart(conflict: Conflict, kind: str) -> list[dict[int, Record]]:
    calls = conflict.first
    alike = all(call.serves.startswith(kind) for call in calls.values())
    parties = sides(calls.items(), lambda call: call.serves) if alike else []
    return parties if len(parties) > 1 else []


def sharded_modules_differ(conflict: Conflict) -> Clue | None:
    if not (parties := _served_apart(conflict, FSDP_MODULE)):
        return None
    odd, usual = parties[0], parties[-1]
    if first(odd).site.via != first(usual).site.via:
        forward, backward = sorted((odd, usual), key=lambda side: first(side).site.via)
        return Clue(
            f"{name_ranks(forward)} ran a forward pass{at(first(forward).site)} where "
            f"{name_ranks(backward)} ran the backward pass{at(first(backward).site)}, and FSDP "
            "communicates in both",
            strength=SEEN - 1,
            remedy=fixes.SKIP_BATCH,
        )
    return Clue(
        f"{name_ranks(usual)} came to {first(usual).serves} where {name_ranks(odd)} came to "
        f"{first(odd).serves}; each one's weights are gathered from every rank",
        ranks=minority(parties),
        remedy=fixes.LAYERS,
    )


def metrics_differ(conflict: Conflict) -> Clue | None:
    if not (parties := _served_apart(conflict, METRIC)):
        return None
    odd, usual = parties[0], parties[-1]
    return Clue(
        f"{name_ranks(odd)} reduced {first(odd).serves} where {name_ranks(usual)} reduced "
        f"{first(usual).serves}",
        strength=SEEN - 1,
        remedy=fixes.METRICS,
    )


def backward_left_out_a_call(conflict: Conflict) -> Clue | None:
    """A collective's gradient is a collective, which a rank makes only if its loss needs it."""
    if not (making := conflict.calling_from("backward")):
        return None
    call = conflict.calls[making[0]]
    rest = conflict.without(making)
    theirs = conflict.calls.get(rest[0])
    same_pass = theirs is not None and theirs.site.via in ("ddp-backward", "fsdp-backward")
    went_on = any(skip.proven and skip.makers == making for skip in conflict.skips)
    backwards = {conflict.training(rank).backwards for rank in conflict.ranks}
    if len(backwards) > 1 or not (same_pass or went_on):
        return None
    return Clue(
        f"the backward pass{at(call.site)} reached a collective's gradient ({call.operation.name}) "
        f"on {name_ranks(making)} and not on {name_ranks(rest)}, whose loss does not depend on "
        "that collective's input",
        ranks=rest,
        remedy=fixes.GRAPH,
    )
