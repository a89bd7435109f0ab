"""A job's helper process, such as `async_save`'s, can form a group and leave a run of its own.

That run starts later than the job's, so it would pass for the latest. No file records a process's
parent, so a helper is known by when and where it ran, and by how little it did.
"""

from collections.abc import Mapping
from pathlib import Path

from safe_dist._explain.runs.account import account_of
from safe_dist._explain.runs.loading import Run, load_run
from safe_dist._explain.runs.search import head_of

_FILES_SAMPLED = 16
# A spawned process that runs only library code has this one frame outside the libraries.
_SPAWN_COMMAND = "<string>"


def _standing(run: Run) -> tuple[bool, bool]:
    """A run that trained outranks one that only made calls from a script, and that one the rest."""
    snapshots = run.saved.snapshots.values()
    sites = {call.site for snapshot in snapshots for call in snapshot.history}
    trained = any(s.training.steps or s.training.forwards for s in snapshots)
    return trained, any(frame.file != _SPAWN_COMMAND for site in sites for frame in site.frames)


def _ran_beside(paths: list[Path], run: Run) -> bool:
    began: dict[str, float] = {}
    for snapshot in run.saved.snapshots.values():
        start = min((call.started for call in snapshot.history), default=snapshot.taken)
        began[snapshot.host] = min(start, began.get(snapshot.host, start))
    heads = filter(None, map(head_of, paths[:_FILES_SAMPLED]))
    return any(head.host in began and head.taken >= began[head.host] for head in heads)


def job_helped_by(run: Run, earlier: Mapping[str, list[Path]]) -> Run | None:
    """This returns the job among the earlier runs, oldest first, if `run` is likely its helper."""
    trained, _ = standing = _standing(run)
    if trained:
        return None
    for name, paths in reversed(list(earlier.items())):
        if _ran_beside(paths, run) and _standing(job := load_run(name, paths)) > standing:
            # The guess must never hide trouble behind a run that shows none.
            troubled = not account_of(run).shows_no_fault
            return None if troubled and account_of(job).shows_no_fault else job
    return None
