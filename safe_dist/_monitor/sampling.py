"""Choose the few ranks of a large job that are asked for their calls and stacks."""

import heapq
from collections import defaultdict
from collections.abc import Hashable

from safe_dist._diagnose.job import Job
from safe_dist._model.finding import Diagnosis
from safe_dist._model.protocol import SMALL_WORLD_RANKS
from safe_dist._model.snapshot import Snapshot

_SUSPECTS = 8
_MEMBERS_PER_GROUP = 8
_KINDS = 16
_RANKS_PER_KIND = 2


def _kind(snapshot: Snapshot) -> Hashable:
    waits = [(w.record.operation.name, w.record.site.frames[:1], w.failed) for w in snapshot.waits]
    return snapshot.state, bool(snapshot.silent), tuple(waits)


def ranks_to_ask(job: Job, suspicion: Diagnosis | None, *, calls_differ: bool) -> list[int]:
    """Return the suspects, some members of their groups, and examples of the rarest kinds of rank.

    Where calls differ and the heartbeats do not show how, only all histories give a true vote.
    """
    if len(job.ranks) <= SMALL_WORLD_RANKS or (calls_differ and not suspicion):
        return sorted(job.ranks)
    suspects = [*suspicion.departed, *suspicion.culprits] if suspicion else []
    suspects = suspects[:_SUSPECTS] + [r for r, s in job.ranks.items() if s.disagrees][:_SUSPECTS]
    chosen = set(suspects)
    for rank in suspects[:2]:
        for state in job.ranks[rank].groups:
            chosen.update(job.groups[state.name, state.members].members[:_MEMBERS_PER_GROUP])
    kinds = defaultdict(list)
    for rank, snapshot in job.ranks.items():
        kinds[_kind(snapshot)].append(rank)
    for ranks in heapq.nsmallest(_KINDS, kinds.values(), key=len):
        chosen.update(ranks[:_RANKS_PER_KIND])
    return sorted(chosen)
