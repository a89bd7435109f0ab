"""Find clues for ranks that diverge inside a framework's loop, below any line of the user's.

What set them apart has returned by then, so each clue is a guess from where the loop took them.
"""

from collections.abc import Iterator

from safe_dist._diagnose.causes import paths
from safe_dist._diagnose.causes.conflict import GUESS, Clue, Conflict, in_a_frameworks_loop
from safe_dist._diagnose.causes.ddp import DDP_STEP
from safe_dist._diagnose.wording import fixes
from safe_dist._diagnose.wording.phrases import plural
from safe_dist._model.calls import METRIC, Record
from safe_dist._model.ranks import name_ranks
from safe_dist._model.serves import kind_of

_OR_RESUMED_PHRASE = "or the ranks resumed from different steps"
_Side = tuple[int, ...]
_LIGHTNINGS_LOOPS = [("Lightning", function) for function in ("fit", "validate", "test")]
# Trainer comes to each of these functions only when such a flag of its control is set.
_TRAINER_FLAGS = {
    "evaluation_loop": "should_evaluate",
    "nested_gather": "should_log",
    "_nested_gather": "should_log",
    "store_flos": "should_save or should_training_stop",
}


def _sides_at_same_step(conflict: Conflict) -> Iterator[tuple[_Side, Record, _Side, Record]]:
    """Yield `(side, call, other side, its call)` both ways, if both made as many steps."""
    for side, rest in (conflict.parties, conflict.parties[::-1]) if conflict.parties else ():
        call = conflict.first.get(side[0])
        theirs = conflict.first.get(rest[0])
        if call and theirs and call.steps == theirs.steps:
            yield side, call, rest, theirs


def _flagged_function(call: Record | None) -> str:
    """Return the function in `_TRAINER_FLAGS` through which Trainer made a call, or ""."""
    inner = call.site.inner if call and call.site.entry_point == ("Trainer", "train") else ()
    return next((frame.function for frame in inner if frame.function in _TRAINER_FLAGS), "")


def _lengths_differ(conflict: Conflict, rank: int, other: int) -> bool:
    """Return whether one loader has different lengths on two ranks."""
    lengths = {p.loop: p.length for p in conflict.training(rank).passes}
    return any(lengths.get(p.loop, p.length) != p.length for p in conflict.training(other).passes)


def control_flag_on_some(conflict: Conflict) -> Clue | None:
    """Return a clue if Trainer evaluated, logged or saved on some ranks only."""
    for side, call, rest, theirs in _sides_at_same_step(conflict):
        function = _flagged_function(call)
        only_there = (
            function and not _flagged_function(theirs) and "Trainer" in theirs.site.frameworks
        )
        both_began_it = function == _flagged_function(conflict.before(rest[0])) == "evaluation_loop"
        if only_there and not both_began_it and not _lengths_differ(conflict, side[0], rest[0]):
            return Clue(
                f"a callback set control.{_TRAINER_FLAGS[function]} on {name_ranks(side)} and "
                f"not on {name_ranks(rest)}, {_OR_RESUMED_PHRASE}: after optimizer step "
                f"{call.steps:,}, Trainer's loop took only {name_ranks(side)} into {function}()",
                strength=GUESS,
                remedy=fixes.DECIDE,
            )
    return None


def _both_finished_the_pass(conflict: Conflict, rank: int, other: int) -> bool:
    """Return whether `other` finished the rank's last loader pass, with as many batches.

    A rank that stops early also reduces its metrics while the others go on.
    """
    theirs = conflict.training(other).passes
    return any(
        (same.loop, same.number, same.given) == (own.loop, own.number, own.given)
        and (same.ended or same is not theirs[-1])
        for own in conflict.training(rank).passes[-1:]
        for same in theirs
    )


def metric_logged_on_some(conflict: Conflict) -> Clue | None:
    """Return a clue if Lightning reduced a metric at an epoch's end on some ranks only."""
    for side, call, rest, theirs in _sides_at_same_step(conflict):
        only_there = kind_of(call.serves) == METRIC and kind_of(theirs.serves) != METRIC
        at_the_end = call.site.entry_point in _LIGHTNINGS_LOOPS
        if only_there and at_the_end and _both_finished_the_pass(conflict, side[0], rest[0]):
            return Clue(
                f"only {name_ranks(side)} logged {call.serves} in this epoch: Lightning reduced it "
                f"there at the epoch's end, and {name_ranks(rest)} went on without it",
                strength=GUESS,
                remedy=fixes.METRICS,
            )
    return None


def framework_loop_left(conflict: Conflict) -> Clue | None:
    """Return a clue if some ranks left a framework's training loop while others went on.

    None of the user's lines decides when such a loop ends, evaluates or saves.
    """
    for skip in conflict.skips:
        call = skip.call
        if skip.branches or not in_a_frameworks_loop(call):
            continue
        if paths.fork(call.site.frames, conflict.place(skip.skippers[0])).mine:
            steps = plural(conflict.training(skip.skippers[0]).steps, "optimizer step")
            text = (
                f"a callback or hook ended the training on {name_ranks(skip.skippers)} alone, "
                f"{_OR_RESUMED_PHRASE}: {call.site.called} returned there after {steps}, and "
                "goes on elsewhere"
            )
        elif (
            call.site.via in DDP_STEP
            and call.forwards > conflict.training(skip.skippers[0]).forwards
        ):
            text = (
                f"a callback or hook had {name_ranks(skip.skippers)} alone stop, evaluate or save, "
                f"{_OR_RESUMED_PHRASE}: {name_ranks(skip.makers)} began another step of "
                f"{call.site.called}"
            )
        else:
            continue
        return Clue(text, strength=GUESS, remedy=fixes.DECIDE)
    return None


def epoch_ended_on_some(conflict: Conflict) -> Clue | None:
    """Return a clue if Lightning ended an epoch early on some ranks only."""
    for side, call, _, theirs in _sides_at_same_step(conflict):
        only_there = kind_of(call.serves) == METRIC and kind_of(theirs.serves) != METRIC
        for last in conflict.training(side[0]).passes[-1:]:
            in_fit = call.site.entry_point == ("Lightning", "fit")
            if only_there and in_fit and last.given < last.length:
                return Clue(
                    f"a hook or callback ended the epoch on {name_ranks(side)} alone: Lightning "
                    f"reduced the epoch's {call.serves} there after {last.given:,} of "
                    f"{last.length:,} batches",
                    strength=GUESS,
                    remedy=fixes.LEAVE,
                )
    return None
