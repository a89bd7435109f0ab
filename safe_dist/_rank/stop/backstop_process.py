"""A kernel timer runs this, in a process of its own, for a rank whose Python threads cannot run."""

import os
import time
from pathlib import Path

from safe_dist._diagnose import Assessment
from safe_dist._diagnose.circumstances import with_circumstances
from safe_dist._diagnose.rules import stalls
from safe_dist._diagnose.wording.phrases import waiter_entries, whereabouts
from safe_dist._journal.local_ranks import LocalRanks
from safe_dist._journal.reader import JournalFile
from safe_dist._model import codec
from safe_dist._model.finding import Diagnosis
from safe_dist._model.places import at
from safe_dist._model.snapshot import Snapshot
from safe_dist._model.verdict import Verdict
from safe_dist._rank.stop import other_processes, spared
from safe_dist._report import error_file
from safe_dist._report.publisher import Publisher

_SECOND_LOOK = 2.0


def end(pid: str, stack_file: str, spare_until: str, line: str, *handlers: str) -> None:
    """This kills the parent, unless that is in spared work: the timer then fires again."""
    parent = int(pid)
    if os.getppid() == parent:
        stacks = other_processes.fetch_stacks(parent, parent, int(stack_file))
        in_time = time.monotonic() < float(spare_until)
        busy = in_time and any(spared.kind_of(stack, handlers) for stack in stacks)
        if not busy and os.getppid() == parent:
            other_processes.kill(parent, line)


def diagnose(journal: str, report_dir: str, on_error: str) -> None:
    """A call of the journal's rank has outlasted its timeout."""
    try:
        file = JournalFile(Path(journal))
    except FileNotFoundError:
        return  # The rank has left its group meanwhile.
    before = file.reader().published()
    # A job that was suspended finds its timers expired, and its watchdog comes back.
    time.sleep(_SECOND_LOOK)
    if file.reader().published() != before or not file.owner_lives():
        return
    last = codec.decode_snapshot(before)
    local_ranks = LocalRanks(last.run, -1)
    local_ranks.discover()
    heartbeats = local_ranks.heartbeats(0)
    known = [local_ranks.details(heartbeat, 64, {}) for heartbeat in heartbeats.values()]
    own = heartbeats.get(last.rank)
    if own is None or own.paused or not _diagnose(last.rank, known):
        return
    known = [other_processes.with_stacks(local_ranks, details) for details in known]
    if diagnosis := _diagnose(last.rank, known):
        publisher = Publisher(last.run, report_dir)
        finding = publisher.publish(Verdict(diagnosis), "error-0").finding
        error_file.write(finding, time.time() - 1)
        for snapshot in known:
            publisher.save_trace(snapshot)
        if on_error == "stop":
            frozen = [snapshot.rank for snapshot in known if snapshot.process]
            other_processes.kill_frozen(local_ranks, frozen, diagnosis.code)


def _diagnose(rank: int, known: list[Snapshot]) -> Diagnosis | None:
    job = Assessment(known).job
    own = [waiter for waiter in job.waiters if waiter.rank == rank and not waiter.wait.excused]
    # A call that every rank has made may have finished after the frozen rank's last heartbeat.
    lacking = [waiter for waiter in own if any(r in job.ranks for r in waiter.need.missing)]
    for waiter in lacking or own:
        absent = [r for r in waiter.need.missing if r in job.ranks]
        # A call on the CPU may have finished unseen, and stock torch would not end the rank for it.
        if not (absent or waiter.wait.on_device):
            continue
        awaited = (job.ranks[r] for r in absent if job.heard(r) and not job.ranks[r].gone)
        # Only a call on a device is looked at again, when the peer's section may be over.
        if any(peer.idle < max(2, peer.allowance * waiter.wait.on_device) for peer in awaited):
            continue
        record = waiter.wait.record
        stuck = sorted({rank, *absent})
        diagnosis = Diagnosis(
            "rank-stalled",
            culprits=tuple(absent or [rank]),
            summary=f"{record.operation.name}{at(record.site)} on rank {rank} has outlasted its "
            "timeout, and no Python thread of that rank can run",
            context="found by the backstop timer, from the journals on this machine",
            entries=whereabouts(job, stuck, lambda r: stalls.doing(job, r).partition(" for ")[0])
            + waiter_entries(job, [waiter]),
            why="likely a native call that keeps the GIL and never returns",
            fix="fix the call shown; if it is only slow, raise the timeout",
        )
        return with_circumstances(diagnosis, job.ranks)
    return None
