"""Choose the best supported cause of a conflict, from a table of clues."""

from typing import NamedTuple

from safe_dist._diagnose.causes import calls, conditions, ddp, exceptions, framework_loops, loaders
from safe_dist._diagnose.causes.conflict import SEEN, Clue, Conflict, Finder
from safe_dist._diagnose.wording import fixes
from safe_dist._model.finding import Entry


class Cause(NamedTuple):
    """A report's `why` and `fix`, with the evidence for them."""

    why: str
    fix: str
    culprits: tuple[int, ...] = ()
    """The ranks that the evidence blames, whatever a vote says. A guess blames none."""
    entries: tuple[Entry, ...] = ()
    certain: bool = False


class _Candidate(NamedTuple):
    """A possible cause: its main clue, and the clues that support it or rule it out."""

    evidence: Finder
    supported_by: tuple[Finder, ...] = ()
    contradicted_by: tuple[Finder, ...] = ()


_BRANCH = conditions.branch_taken_by_some
_CANDIDATES = (
    _Candidate(
        exceptions.caught_exception,
        supported_by=(ddp.forward_without_backward, loaders.batch_not_trained_on),
    ),
    _Candidate(exceptions.exception_in_flight, contradicted_by=(exceptions.caught_exception,)),
    _Candidate(ddp.parameter_without_gradient),
    _Candidate(ddp.ddp_arguments_differ),
    _Candidate(ddp.buffers_differ),
    _Candidate(loaders.loader_is_shorter, contradicted_by=(ddp.under_join,)),
    _Candidate(ddp.syncs_left_out, contradicted_by=(ddp.under_join,)),
    _Candidate(loaders.batch_not_trained_on, contradicted_by=(ddp.under_join,)),
    _Candidate(calls.threads_share_the_group),
    _Candidate(calls.backward_left_out_a_call),
    _Candidate(ddp.forward_without_backward, supported_by=(_BRANCH,)),
    _Candidate(
        ddp.evaluation_on_some,
        supported_by=(_BRANCH,),
        contradicted_by=(ddp.evaluation_yet_to_come, loaders.loader_is_shorter),
    ),
    _Candidate(
        calls.sharded_modules_differ,
        supported_by=(_BRANCH,),
        contradicted_by=(exceptions.caught_exception, loaders.loader_is_shorter),
    ),
    _Candidate(
        calls.metrics_differ,
        supported_by=(_BRANCH,),
        contradicted_by=(exceptions.caught_exception, loaders.loader_is_shorter),
    ),
    _Candidate(_BRANCH, contradicted_by=(calls.threads_share_the_group,)),
    _Candidate(conditions.hidden_collective_skipped, contradicted_by=(_BRANCH,)),
    _Candidate(conditions.half_of_a_pair),
    _Candidate(conditions.exit_taken_by_some),
    _Candidate(framework_loops.control_flag_on_some),
    _Candidate(framework_loops.metric_logged_on_some),
    _Candidate(framework_loops.epoch_ended_on_some),
    _Candidate(framework_loops.framework_loop_left, contradicted_by=(_BRANCH,)),
)


def _clues(conflict: Conflict, candidate: _Candidate) -> list[Clue]:
    """Return a candidate's main and supporting clues, or none if it is absent or ruled out."""
    main = conflict.clue(candidate.evidence)
    if main is None or any(map(conflict.clue, candidate.contradicted_by)):
        return []
    return [main, *filter(None, map(conflict.clue, candidate.supported_by))]


def _hedged_text(clue: Clue) -> str:
    """Return a clue's text, with `likely` in front if the evidence is weak."""
    return clue.text if clue.strength >= SEEN - 1 else f"likely {clue.text}"


def best_cause(conflict: Conflict) -> Cause | None:
    """Return the cause with the strongest clues, or None if there is no clue."""
    if len(conflict.ranks) < 2:
        return None
    cases = [_clues(conflict, candidate) for candidate in _CANDIDATES]
    if not (clues := max(cases, key=lambda found: sum(clue.strength for clue in found))):
        return None
    main = clues[0]
    sure = [clue for clue in clues if clue.strength >= SEEN]
    # A test of the rank says best what to change.
    cure = sure[0] if sure else main
    said = [main, *(clue._replace(text=clue.brief) for clue in clues[1:] if clue.brief)]
    return Cause(
        why="; ".join(map(_hedged_text, said)),
        fix=fixes.fix(cure.remedy, conflict.job, conflict.ranks, cure.call),
        culprits=next((clue.ranks for clue in sure if clue.ranks), ()),
        entries=main.entries or tuple(conflict.parting_entries()),
        certain=bool(sure),
    )


def no_cause(conflict: Conflict, why: str, remedy: str = fixes.UNKNOWN) -> Cause:
    """Return a `Cause` that names no reason, and shows where the ranks diverged."""
    return Cause(
        f"{why}{conditions.enclosing_branches_clause(conflict)}",
        fixes.fix(remedy, conflict.job, conflict.ranks),
        entries=tuple(conflict.parting_entries()) or tuple(conflict.last_agreed()),
    )
