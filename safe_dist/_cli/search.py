"""This module finds the files that jobs left, and sorts them into runs by their first lines."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from safe_dist._journal import layout
from safe_dist._journal.reader import JournalFile
from safe_dist._model.codec import UnreadableError, decode_snapshot
from safe_dist._report.files import load_finding
from safe_dist._settings import resolve

FINDING = "finding*.json"
TRACE = "trace-*.jsonl"
JOURNAL = f"{layout.PREFIX}*.journal"
_RUN_NAME = re.compile(r"\d{8}-\d{6}-[0-9a-f]{6}")


def default_report_dir() -> Path:
    variable = "SAFE_DIST_REPORT_DIR"
    return Path(resolve({}, {variable: os.environ.get(variable, "")}).report_dir)


def is_ours(path: Path) -> bool:
    return any(path.match(pattern) for pattern in (FINDING, TRACE, JOURNAL))


def files_under(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
    for folder, _, names in os.walk(path):
        # Reading a pipe that happens to have such a name would never end.
        yield from filter(os.path.isfile, filter(is_ours, (Path(folder, n) for n in sorted(names))))


def local_journals(folder: Path | None = None) -> list[Path]:
    """Other users' journals cannot be read, and are none of this user's business."""
    found = sorted((folder or layout.folder()).glob(JOURNAL))
    return [path for path in found if os.path.isfile(path) and os.access(path, os.R_OK)]


def _stated_run(path: Path) -> str:
    with contextlib.suppress(OSError, UnreadableError):
        if path.match(TRACE):
            with path.open("rb") as file:
                return decode_snapshot(file.readline()).run
        if path.match(JOURNAL):
            with contextlib.closing(JournalFile(path)) as mapped:
                return decode_snapshot(mapped.reader().published()).run
        # A finding says where it was saved, which outlasts a copy to another folder.
        if named := _RUN_NAME.findall(load_finding(path).text.rpartition("\n")[2]):
            return str(named[-1])
    named = _RUN_NAME.findall(path.name if path.match(JOURNAL) else path.resolve().parent.name)
    return str(named[-1]) if named else ""


def _age_order(run: str, paths: list[Path]) -> tuple[str, float]:
    """A run's name begins with its start, to the second; a copy's own times mean less."""
    written = 0.0
    with contextlib.suppress(OSError):
        written = paths[0].stat().st_mtime
    return run.rpartition("-")[0] if _RUN_NAME.fullmatch(run) else "", written


def by_run(paths: Iterable[Path]) -> dict[str, list[Path]]:
    """The oldest run comes first."""
    stated = {path: _stated_run(path) for path in {p.resolve(): p for p in paths}.values()}
    in_folder: dict[Path, set[str]] = {}
    for path, run in stated.items():
        in_folder.setdefault(path.parent, set()).update(filter(None, [run]))
    runs: dict[str, list[Path]] = {}
    for path, run in stated.items():
        if not run:
            # A journal gets its run's name once all ranks have met, so this one is of no run.
            beside = set() if path.match(JOURNAL) else in_folder[path.parent]
            run = min(beside) if len(beside) == 1 else path.resolve().parent.name
        runs.setdefault(run, []).append(path)
    return dict(sorted(runs.items(), key=lambda item: _age_order(*item)))
