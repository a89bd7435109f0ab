"""This module reads one run's files. A file that cannot be read becomes a note, not a failure."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from safe_dist import _process
from safe_dist._diagnose import Assessment
from safe_dist._diagnose.job import SILENT_AFTER
from safe_dist._explain.runs.saved_run import RankFile, SavedRun, last_seen_at
from safe_dist._explain.runs.search import FINDING, JOURNAL
from safe_dist._explain.trust import require_file
from safe_dist._journal import layout
from safe_dist._journal.reader import JournalFile
from safe_dist._model.codec import UnreadableError, decode_snapshot
from safe_dist._model.digest import MARK_EVERY
from safe_dist._model.finding import Finding
from safe_dist._model.protocol import beat_for
from safe_dist._model.snapshot import Snapshot
from safe_dist._report.files import load_finding

_CALLS_IN_ALL = 200_000
_FEWEST_PER_GROUP = 64
_MOST_PER_GROUP = 2000
_LARGEST_WORLD = 1 << 22


@dataclass
class Run:
    name: str
    findings: list[Finding]
    saved: SavedRun
    problems: list[str]

    @property
    def read_whole(self) -> bool:
        return not (self.problems or any(f.cut_short for f in self.saved.rank_files.values()))


def _as_seen_now(snapshot: Snapshot, path: Path) -> Snapshot:
    """The rank must be alive on this machine, so that its clock is this one."""
    silent = time.time() - last_seen_at(snapshot)
    if snapshot.gone or silent < SILENT_AFTER + beat_for(snapshot.world):
        return snapshot
    known = _process.has_open(snapshot.pid, path)
    return snapshot._replace(
        silent=silent,
        process="stopped" if known and _process.is_stopped(snapshot.pid) else "alive",
        paused=known and _process.is_in_debugger(snapshot.pid),
        stacks=(),
    )


def _read_journal(path: Path, per_group: int, focus: Mapping[str, int]) -> RankFile:
    with contextlib.closing(JournalFile(path)) as file:
        # Asked first: a rank that ends in between must not look dead with its old state.
        lives = bool(file.owner_lives())
        cut_short = path.stat().st_size < layout.SIZE
        snapshot = file.reader().snapshot(per_group, focus)
    return RankFile(
        _as_seen_now(snapshot, path) if lives else snapshot,
        is_journal=True,
        lives=lives,
        cut_short=cut_short,
    )


def _read_rank(path: Path, per_group: int, focus: Mapping[str, int]) -> RankFile:
    if path.match(JOURNAL):
        rank_file = _read_journal(path, per_group, focus)
    else:
        text = path.read_bytes()
        snapshot = decode_snapshot(text)
        # Decoding stops at the first damaged call, which loses the older ones as a cut does.
        whole = text.endswith(b"\n") and len(snapshot.history) >= len(text.strip().splitlines()) - 1
        rank_file = RankFile(snapshot, cut_short=not whole)
    if not 0 <= rank_file.snapshot.rank < rank_file.snapshot.world <= _LARGEST_WORLD:
        raise UnreadableError("its rank does not fit its number of ranks")
    return rank_file


def _with_all_marks(snapshot: Snapshot, path: Path) -> Snapshot:
    """A published snapshot has only the latest marks; the live watchdog would ask for all."""
    marks: dict[str, list[tuple[int, int]]] = defaultdict(list)
    with contextlib.closing(JournalFile(path)) as file:
        for _, call, _, digest in file.reader().select(layout.RECORDS, {}):
            if call.position % MARK_EVERY == 0 and not call.operation.is_message:
                marks[call.group].append((call.position, digest))
    groups = (state._replace(marks=tuple(marks[state.name])) for state in snapshot.groups)
    return snapshot._replace(groups=tuple(groups))


def _look_back(rank_files: dict[Path, RankFile], per_group: int) -> None:
    """The journals are read again if the ranks first differed before the calls at hand."""
    journals = [path for path, rank_file in rank_files.items() if rank_file.is_journal]
    snapshots = {path: rank_file.snapshot for path, rank_file in rank_files.items()}
    if not journals or not Assessment(snapshots.values()).look_back():
        return
    # A live rank can remove its journal at any moment.
    with contextlib.suppress(OSError, UnreadableError):
        snapshots |= {path: _with_all_marks(snapshots[path], path) for path in journals}
        focus = Assessment(snapshots.values()).look_back()
        rank_files |= {path: _read_rank(path, per_group, focus) for path in journals}


def cannot_read(path: Path, error: Exception) -> str:
    return f"cannot read {path}: {getattr(error, 'strerror', None) or error}"


def load_run(name: str, paths: list[Path], most_calls: int = _MOST_PER_GROUP) -> Run:
    per_group = min(max(_CALLS_IN_ALL // len(paths), _FEWEST_PER_GROUP), most_calls)
    findings: dict[tuple[str, str], Finding] = {}
    rank_files: dict[Path, RankFile] = {}
    problems = []
    # By length first, so that finding-10 follows finding-9.
    for path in sorted(paths, key=lambda path: (len(path.name), path.name)):
        try:
            require_file(path)
            if path.match(FINDING):
                finding = load_finding(path)
                # Every machine saves its own copy.
                findings.setdefault((finding.code, finding.summary), finding)
            else:
                rank_files[path] = _read_rank(path, per_group, {})
        except (OSError, UnreadableError) as error:
            problems.append(cannot_read(path, error))
    _look_back(rank_files, per_group)
    return Run(name, list(findings.values()), SavedRun(rank_files.values()), problems)
