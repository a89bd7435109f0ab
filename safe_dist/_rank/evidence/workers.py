"""Fetch the stacks of the DataLoader workers that this rank is waiting for."""

from safe_dist._model.sites import Raw
from safe_dist._model.snapshot import LOADER_WORKER, Snapshot, Stack
from safe_dist._rank.evidence.threads import awaited_workers
from safe_dist._stacks import frames, stack_dump
from safe_dist._stacks.sample_marks import marks

_MOST_WORKERS = 16


def with_worker_stacks(details: Snapshot) -> Snapshot:
    """Return the details with the stacks of those workers that are in the script's code."""
    found: list[Stack] = []
    for index, pid in enumerate(awaited_workers()[:_MOST_WORKERS]):
        for dumped in stack_dump.fetch(pid, details.pid, details.stack_file)[:1]:
            stack = [Raw(*frame) for frame in dumped]
            # Below the worker's loop lie the frames that its parent had when it forked.
            names = [raw.function for raw in stack]
            own = stack[: names.index("_worker_loop")] if "_worker_loop" in names else stack
            described = frames.describe_stack(f"{LOADER_WORKER} {index} (pid {pid})", own)
            found.append(described._replace(loading=marks.loading(pid)))
    main, *others = details.stacks
    return details._replace(stacks=(main, *(stack for stack in found if stack.frames), *others))
