"""These functions signal a loader worker, or a local rank in which no Python thread can run.

The backstop process uses this module too, so it must not import torch.
"""

import os
import signal
import time
from collections.abc import Collection

from safe_dist import _log
from safe_dist._faults import tolerate
from safe_dist._journal.local_ranks import LocalRanks
from safe_dist._model.sites import Raw
from safe_dist._model.snapshot import Snapshot, Stack
from safe_dist._rank.stop import spared
from safe_dist._stacks import frames, stack_dump
from safe_dist._stacks.sample_marks import marks

_TO_FALL_SILENT = 2.5


def fetch_stacks(pid: int, owner: int, descriptor: int) -> list[list[Raw]]:
    return [[Raw(*frame) for frame in stack] for stack in stack_dump.fetch(pid, owner, descriptor)]


def with_workers(details: Snapshot, workers: list[int]) -> Snapshot:
    """This adds the stacks of those loader workers that are in the script's code."""
    found: list[Stack] = []
    for index, pid in enumerate(workers[:16]):
        for stack in fetch_stacks(pid, details.pid, details.stack_file)[:1]:
            # Below the worker's loop lie the frames that its parent had when it forked.
            names = [raw.function for raw in stack]
            own = stack[: names.index("_worker_loop")] if "_worker_loop" in names else stack
            described = frames.describe_stack(f"DataLoader worker {index} (pid {pid})", own)
            found.append(described._replace(loading=marks.loading(pid)))
    main, *others = details.stacks
    return details._replace(stacks=(main, *(stack for stack in found if stack.frames), *others))


def _frozen_stacks(local_ranks: LocalRanks, rank: Snapshot) -> list[list[Raw]]:
    can_answer = rank.process == "alive" and local_ranks.is_the_rank(rank)
    return fetch_stacks(rank.pid, rank.pid, rank.stack_file) if can_answer else []


def with_stacks(local_ranks: LocalRanks, details: Snapshot) -> Snapshot:
    stacks = [frames.describe_stack("thread", raw) for raw in _frozen_stacks(local_ranks, details)]
    shown = (*stacks[:1], *(stack for stack in stacks[1:] if stack.frames))
    return details._replace(stacks=shown or details.stacks)


def kill(pid: int, line: str) -> None:
    _log.say(line)
    with tolerate(f"killing process {pid}", OSError):
        os.kill(pid, signal.SIGKILL)


def _is_saving_by_itself(local_ranks: LocalRanks, rank: Snapshot) -> bool:
    """A save that keeps the GIL behind an unfinished call on its device will never finish."""
    held_up = any(wait.on_device for wait in local_ranks.details(rank, 8, {}).waits)
    stacks = () if held_up else _frozen_stacks(local_ranks, rank)
    return any(spared.kind_of(stack, rank.handlers) for stack in stacks)


def kill_frozen(local_ranks: LocalRanks, ranks: Collection[int], code: str) -> None:
    """Such a rank can never learn that the job is over.

    A rank can freeze within the beat that tells it, so one more heartbeat does not clear it, unless
    it has removed its journal for the error.
    """
    # Fetching its stack may have freed it for long enough to write one more heartbeat.
    beats = {r: {seen.taken} for r, seen in local_ranks.heartbeats(0, ranks).items()}
    deadline = time.monotonic() + _TO_FALL_SILENT
    while beats and time.monotonic() < deadline:
        for rank, seen in local_ranks.heartbeats(0, beats).items():
            beats[rank].add(seen.taken)
            if seen.gone or seen.process or len(beats[rank]) > 1 + local_ranks.has_journal(rank):
                del beats[rank]
                frozen = seen.process and not seen.paused and local_ranks.is_the_rank(seen)
                if frozen and not _is_saving_by_itself(local_ranks, seen):
                    why = f"no Python thread of it can run after error[{code}]"
                    kill(seen.pid, f"killing rank {rank}: {why} (on_error=stop)")
        time.sleep(0.05)
