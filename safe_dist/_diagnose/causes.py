"""These rules recognise the common ways in which ranks fall out of step.

A hang often shows well after its fault, so these look back as well as at the calls in conflict.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from safe_dist._diagnose.job import Job
from safe_dist._diagnose.phrases import call_name, frames_of, lines_of, plural, who
from safe_dist._model.calls import Record, Site
from safe_dist._model.finding import Entry
from safe_dist._model.places import at
from safe_dist._model.ranks import name_ranks
from safe_dist._model.snapshot import Training

_TRAINING_CALLS = ("ddp-buffers", "ddp-forward", "ddp-backward", "fsdp", "fsdp-backward")
_GUARD = "with @safe_dist.on_rank_zero and call it on every rank"


class Cause(NamedTuple):
    why: str
    fix: str
    culprits: tuple[int, ...] = ()
    """The cause blames these ranks, where a vote cannot tell."""
    entries: tuple[Entry, ...] = ()


class Conflict:
    """A conflict holds the ranks that disagree, each with the call that it made, if any."""

    def __init__(self, job: Job, calls: dict[int, Record], others: Iterable[int] = ()) -> None:
        self.job = job
        self.calls = calls
        self.ranks = sorted(rank for rank in {*calls, *others} if rank in job.ranks)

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

    def forwards(self, rank: int) -> int:
        # As of the call: on a GPU the rank may have run far ahead since.
        return self.calls[rank].forwards if rank in self.calls else self.training(rank).forwards


def _work(site: Site) -> str:
    """The advice names the user's function if the work has one of its own."""
    frames = frames_of(site)
    if len(frames) > 1 and frames[0].function not in ("main", "<module>", "forward"):
        return f"decorate {frames[0].function}()"
    return "move that work into a function, decorate it"


def _exception_in_flight(conflict: Conflict) -> Cause | None:
    odd = conflict.some(lambda rank: rank in conflict.calls and conflict.job.ranks[rank].handling)
    if not odd or (handled := conflict.job.ranks[odd[0]].handling) is None:
        return None
    return Cause(
        f"{name_ranks(odd)} made its call from an except or finally block, and "
        f"{name_ranks(conflict.without(odd))} had no exception: likely that exception is the first "
        "cause",
        "fix that exception, and keep collectives out of except and finally blocks; if it is "
        "expected, catch it and act together with safe_dist.any_rank(failed)",
        culprits=odd,
        entries=(
            Entry(
                f"first difference: rank {odd[0]} raised {handled.text}", frames_of(handled.site)
            ),
        ),
    )


def _parameter_without_gradient(conflict: Conflict) -> Cause | None:
    if not (odd := conflict.some(lambda rank: conflict.training(rank).without_gradient)):
        return None
    training = conflict.training(odd[0])
    names = training.without_gradient
    listed = ", ".join(names[:4]) + (" and more" if len(names) > 4 else "")
    forward = training.last_forward
    heading = f"first difference: this forward pass of {name_ranks(odd)} left out {listed}"
    return Cause(
        f"{listed} got no gradient on {name_ranks(odd)}, so DDP never finished that step's "
        "gradient sync there",
        "use every parameter in every step on every rank, or pass find_unused_parameters=True "
        "to DistributedDataParallel",
        culprits=odd,
        entries=(Entry(heading, frames_of(forward.site)),) if forward else (),
    )


def _forward_without_backward(conflict: Conflict) -> Cause | None:
    skipped = {r: {f.number: f for f in conflict.training(r).unanswered} for r in conflict.ranks}
    # Only the latest are kept, so older ones say nothing about a rank whose list has moved on.
    known_from = max((min(found) for found in skipped.values() if len(found) >= 8), default=0)
    reached = max(conflict.training(rank).forwards for rank in conflict.ranks)
    if len({len(found) for found in skipped.values()}) == 1 and not known_from:
        return None
    for number in sorted({n for found in skipped.values() for n in found if n >= known_from}):
        odd = tuple(rank for rank in conflict.ranks if number in skipped[rank])
        rest = conflict.without(odd)
        if not rest or all(conflict.training(rank).forwards < number for rank in rest):
            continue
        forward = skipped[odd[0]][number]
        if number == conflict.training(odd[0]).forwards and set(odd) & set(
            conflict.calling_from(*_TRAINING_CALLS)
        ):
            continue  # Its backward pass may be yet to come.
        ago = f", {plural(reached - number, 'forward pass', 'forward passes')} ago"
        return Cause(
            f"{name_ranks(odd)} ran DDP forward pass #{number}{at(forward.site)} and no backward "
            f"for it{ago if reached > number else ''}; likely a batch was skipped, and DDP has "
            "been one gradient sync short there since",
            "skip a batch on every rank or on none: `if safe_dist.any_rank(bad): continue` "
            "before backward()",
            culprits=odd,
            entries=(
                Entry(
                    f"first difference: {who(conflict.job, odd)} made no backward after this "
                    "forward",
                    frames_of(forward.site),
                ),
            ),
        )
    return None


def _ddp_built_on_some(conflict: Conflict) -> Cause | None:
    if not (odd := conflict.calling_from("ddp-init")):
        return None
    rest = conflict.without(odd)
    again = " again" if conflict.training(odd[0]).wraps > 1 else ""
    return Cause(
        f"{name_ranks(odd)} built DistributedDataParallel{again}, which communicates, and "
        f"{name_ranks(rest)} had not done so",
        "wrap the model on every rank, or use the plain module (model.module) for work on one rank",
        culprits=odd if again else (),
    )


def _state_dict_on_some(conflict: Conflict) -> Cause | None:
    if odd := conflict.calling_from("full-tensor"):
        return Cause(
            f"full_tensor() gathers a sharded tensor from every rank, and only {name_ranks(odd)} "
            "asked for it",
            "call full_tensor() on every rank; print or save the result on rank 0 alone",
            culprits=odd,
        )
    if not (odd := conflict.calling_from("state-dict")):
        return None
    return Cause(
        f"a sharded model's state_dict gathers from every rank, and only {name_ranks(odd)} "
        "asked for it",
        "call state_dict() (or the checkpoint function) on every rank; "
        "write the file on rank 0 alone",
        culprits=odd,
    )


def _evaluation_on_some(conflict: Conflict) -> Cause | None:
    # Only the first of several passes in a row communicates, so their number says nothing.
    latest = {r: f for r in conflict.ranks if (f := conflict.training(r).last_evaluation)}
    newest = max((found.number for found in latest.values()), default=0)
    odd = conflict.some(lambda rank: rank in latest and latest[rank].number == newest)
    if not odd or not any(call.site.via in _TRAINING_CALLS for call in conflict.calls.values()):
        return None
    forward = latest[odd[0]]
    # Others that evaluate at this very line have only not come to it yet.
    if any(lines_of(f.site) == lines_of(forward.site) for r, f in latest.items() if r not in odd):
        return None
    call = conflict.calls.get(odd[0])
    fix = f"{_work(forward.site)} {_GUARD}, or evaluate with model.module"
    if call and lines_of(call.site) == lines_of(forward.site):
        why = "a forward pass through DistributedDataParallel communicates, and only "
        return Cause(f"{why}{name_ranks(odd)} made this one", fix, culprits=odd)
    # DDP syncs buffers in the forward pass after one with gradients, and in no other.
    earlier = {r.site.via for r in conflict.job.ranks[odd[0]].history}
    if "ddp-buffers" not in earlier and not conflict.calling_from("ddp-buffers", "ddp-forward"):
        return None
    heading = f"first difference: {who(conflict.job, odd)} ran this forward pass without gradients"
    return Cause(
        f"likely the forward pass through DistributedDataParallel that only {name_ranks(odd)} "
        f"made{at(forward.site)}: it communicates, and it changes what the next one sends",
        fix,
        culprits=odd,
        entries=(Entry(heading, frames_of(forward.site)),),
    )


def _under_a_rank_test(conflict: Conflict) -> Cause | None:
    def test_of(rank: int) -> str:
        frames = conflict.calls[rank].site.frames if rank in conflict.calls else ()
        return next((frame.rank_test for frame in frames if frame.rank_test), "")

    any_message = any(call.operation.is_message for call in conflict.calls.values())
    if any_message or not (odd := conflict.some(test_of)):
        return None
    call = conflict.calls[odd[0]]
    rest = conflict.without(odd)
    group = conflict.job.group_of(odd[0], call.group)
    if group is None or rest[0] not in group.members:
        return None
    return Cause(
        f"{call_name(call)}{at(call.site)} depends on `if {test_of(odd[0])}`, so likely "
        f"{name_ranks(rest)} never came to it; every rank of the group has to",
        "move the call out of that branch, and keep only the work that needs no peer inside it",
    )


def _sync_skipped(conflict: Conflict) -> Cause | None:
    if not (syncing := conflict.calling_from("ddp-backward")):
        return None
    call = conflict.calls[syncing[0]]
    rest = conflict.without(syncing)
    other = conflict.calls.get(rest[0]) or conflict.training(rest[0])
    if other.forwards != call.forwards or other.steps <= call.steps:
        return None
    return Cause(
        f"{name_ranks(rest)} finished the step of DDP forward pass #{call.forwards}, which "
        f"{name_ranks(syncing)} could not, so likely their numbers of gradient syncs differ: "
        "no_sync() or gradient accumulation on different steps",
        "enter no_sync() on the same steps on every rank, and give DistributedDataParallel the "
        "same arguments",
    )


def _unequal_batches(conflict: Conflict) -> Cause | None:
    if not (ahead := conflict.calling_from(*_TRAINING_CALLS)):
        return None
    rest = conflict.without(ahead)
    mine = conflict.forwards(ahead[0])
    theirs = conflict.forwards(rest[0])
    call = conflict.calls[ahead[0]]
    if call.site.via.startswith("fsdp"):
        return Cause(
            f"every pass through an FSDP model communicates, and {name_ranks(ahead)} made one "
            f"that {name_ranks(rest)} did not: likely unequal numbers of batches, or an "
            "evaluation on some ranks only",
            "run the model the same number of times on every rank (DistributedSampler, or "
            "`if safe_dist.any_rank(done): break`)",
        )
    if mine <= theirs:
        return None
    return Cause(
        f"likely unequal numbers of batches: {name_ranks(ahead)} reached DDP forward pass "
        f"#{mine} while {name_ranks(rest)} stopped after #{theirs}, and every step communicates",
        "give every rank the same number of batches (DistributedSampler, drop_last), stop "
        "together with safe_dist.any_rank(done), or train inside `with model.join():`",
    )


def _longer_loop(conflict: Conflict) -> Cause | None:
    def repeats(rank: int, like: Record) -> int:
        """This counts how often the rank last made that call in a row."""
        call = conflict.calls.get(rank)
        lines = lines_of(like.site)
        count = 0
        for record in reversed(conflict.job.ranks[rank].history):
            if record.group != like.group or (call and record.position > call.position):
                continue
            if lines_of(record.site) != lines and count:
                break
            count += lines_of(record.site) == lines
        return count

    examples = {lines_of(call.site): rank for rank, call in conflict.calls.items()}
    for lines, rank in list(examples.items())[:4]:
        call = conflict.calls[rank]
        here = {r for r, other in conflict.calls.items() if lines_of(other.site) == lines}
        if call.site.via or call.operation.is_message or not (rest := conflict.without(here)):
            continue
        mine = repeats(rank, call)
        theirs = repeats(rest[0], call)
        if mine > theirs > 0 and not (call.site.api.endswith(("object", "list")) and mine <= 2):
            return Cause(
                f"likely a loop that ran more often on {name_ranks(here)}: it called "
                f"{call.operation.name}{at(call.site)} {mine} times in a row, and "
                f"{name_ranks(rest)} {plural(theirs, 'time')}",
                "loop over the same keys or batches on every rank, or add up locally and reduce "
                "once after the loop",
            )
    return None


_RULES = (
    _parameter_without_gradient,
    _exception_in_flight,
    _ddp_built_on_some,
    _state_dict_on_some,
    _evaluation_on_some,
    _forward_without_backward,
    _under_a_rank_test,
    _sync_skipped,
    _unequal_batches,
    _longer_loop,
)


def likely_cause(conflict: Conflict) -> Cause | None:
    if len(conflict.ranks) < 2:
        return None
    return next(filter(None, (rule(conflict) for rule in _RULES)), None)
