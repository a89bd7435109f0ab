"""Run by the backstop timer, in a process of its own, for a rank whose watchdog cannot run."""

import time
from pathlib import Path

from safe_dist._diagnose import Assessment, stalls
from safe_dist._diagnose.phrases import waiter_entries, whereabouts
from safe_dist._journal.local_ranks import LocalRanks
from safe_dist._journal.reader import JournalFile
from safe_dist._model import codec
from safe_dist._model.finding import Diagnosis
from safe_dist._model.places import at
from safe_dist._model.snapshot import Snapshot
from safe_dist._report.publisher import Publisher

_SECOND_LOOK = 2.0


def main(journal: str, report_dir: str, on_error: str) -> None:
    file = JournalFile(Path(journal))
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
    if (
        last.rank not in heartbeats
        or heartbeats[last.rank].paused
        or not _diagnose(last.rank, known)
    ):
        return
    known = [local_ranks.details(p, 64, {}, stack=True) for p in heartbeats.values()]
    if diagnosis := _diagnose(last.rank, known):
        publisher = Publisher(last.run, report_dir)
        publisher.publish(diagnosis, "error")
        for snapshot in known:
            publisher.save_trace(snapshot)
        for heartbeat in heartbeats.values() if on_error == "stop" else ():
            if heartbeat.process:
                local_ranks.kill(heartbeat)


def _diagnose(rank: int, known: list[Snapshot]) -> Diagnosis | None:
    job = Assessment(known).job
    for waiter in job.waiters:
        absent = [r for r in waiter.need.missing if r in job.ranks]
        # A call on the CPU may have finished unseen, and stock torch would not end the rank for it.
        if waiter.rank != rank or waiter.wait.excused or not (absent or waiter.wait.on_device):
            continue
        if any(job.heard(r) and job.ranks[r].idle < 2 and not job.ranks[r].gone for r in absent):
            continue
        record, stuck = waiter.wait.record, sorted({rank, *absent})
        return Diagnosis(
            "rank-stalled",
            tuple(absent or [rank]),
            f"{record.operation.name}{at(record.site)} on rank {rank} has outlasted its timeout, "
            "and no Python thread of that rank can run",
            "found by the backstop timer, from the journals on this machine",
            whereabouts(job, stuck, lambda r: stalls.doing(job, r).partition(" for ")[0])
            + waiter_entries(job, [waiter]),
            "likely a native call that keeps the GIL and never returns",
            "fix the call shown; if it is only slow, raise the timeout",
        )
    return None
