"""Explain a rank's crash on a file that another rank was to write."""

import re

from safe_dist._diagnose.causes import paths
from safe_dist._diagnose.causes.conditions import quote
from safe_dist._diagnose.causes.ranking import Cause
from safe_dist._diagnose.job import Job
from safe_dist._diagnose.wording import fixes
from safe_dist._diagnose.wording.phrases import last_seen
from safe_dist._model.calls import LOOPS
from safe_dist._model.conditions import singles_out_a_rank
from safe_dist._model.ranks import name_ranks
from safe_dist._model.snapshot import CRASHED, Snapshot

_PER_RANK_NAME = re.compile(r"\{[\w.()]*(rank|process_index)[^}]*\}|(format|str)\([\w.]*rank")
"""Matches a file name that includes the rank, which no other rank would write."""
_MISSING_FILE_ERROR = re.compile(
    r"FileNotFoundError|No such file or directory|failed finding central directory"
    r"|Ran out of input|pickle data was truncated|^EOFError"
)


def readers(job: Job) -> list[int]:
    """Return the ranks that crashed on a missing or truncated file."""
    crashed = (s for s in job.ranks.values() if s.state == CRASHED)
    return sorted(s.rank for s in crashed if _MISSING_FILE_ERROR.search(s.error))


def _place(snapshot: Snapshot) -> paths.Frames:
    """Return the frames of a rank's first unfinished call, or else of its stack."""
    waits = (wait.record.site.frames for wait in snapshot.waits)
    return next(waits, snapshot.stacks[0].frames if snapshot.stacks else ())


def _evidence(reader: Snapshot, other: Snapshot) -> tuple[str, bool] | None:
    """Return why `other` explains the reader's crash, and whether an unshared disk is at fault."""
    read = reader.left_at.frames if reader.left_at else ()
    there = _place(other)
    if read and _PER_RANK_NAME.search(read[0].text) and not reader.file_appeared:
        return None
    gates = (found for found in paths.deciding(there, read) if singles_out_a_rank(found[1].text))
    if not other.waits and paths.passed_over(there, read, ()) and (gate := next(gates, None)):
        return (
            f"rank {other.rank} was still{last_seen(other)}, under {quote(*gate)}, and nothing "
            "made the others wait: likely it had yet to write the file"
        ), False
    if reader.file_appeared:
        return "the file is there now, so it was read before it had been written", False
    in_a_loop = any(b.kind in LOOPS for frame in read for b in frame.branches)
    got_past = paths.passed_over(read, there, ()) and not in_a_loop
    # A framework that fails on one rank has brought the other to its next call.
    at_its_next = other.waits and there == read and reader.left_at and reader.left_at.called
    if (got_past or at_its_next) and other.host != reader.host:
        return (
            f"rank {other.rank}, on {other.host}, got past that line, and the file is missing on "
            f"{reader.host}: likely the machines do not share that disk"
        ), True
    return None


def cause(job: Job, crashed: list[int]) -> Cause | None:
    """Return the cause if the `crashed` ranks read a file too early, or on another disk."""
    if not set(crashed) <= set(readers(job)):
        return None
    running = [snapshot for snapshot in job.ranks.values() if not snapshot.gone]
    found = (_evidence(job.ranks[crashed[0]], other) for other in running[:16])
    if (evidence := next(filter(None, found), None)) is None:
        return None
    why, unshared = evidence
    fix = fixes.fix(fixes.BARRIER, job, crashed)
    if unshared:
        fix = "put the file on a disk that every machine shares, or write it on each machine"
    elif len({snapshot.host for snapshot in job.ranks.values()}) > 1:
        fix += f"; {name_ranks(crashed)} must also see the writer's disk"
    return Cause(why, fix)
