"""Find the saved runs that the arguments name, and choose one."""

import itertools
import os
from collections.abc import Sequence
from pathlib import Path

from safe_dist._cli.terminal import InputError
from safe_dist._diagnose.wording.phrases import plural
from safe_dist._explain.dumps import dump_search
from safe_dist._explain.dumps.dump_loading import load_dumps
from safe_dist._explain.runs import attempt_list, search
from safe_dist._explain.runs.loading import Run, load_run
from safe_dist._explain.trust import is_untrusted, temporary_folder

_MAX_RUNS_NAMED = 5


def _list_runs(runs: Sequence[str]) -> str:
    """Return the names of the latest runs, newest first, with a count of the rest."""
    more = len(runs) - _MAX_RUNS_NAMED
    return ", ".join(reversed(runs[-_MAX_RUNS_NAMED:])) + (f" and {more} older" if more > 0 else "")


def hint_other_places() -> str:
    """Return a hint for an error message on where else a job's evidence may be."""
    count = len(search.local_journals())
    folder = temporary_folder()
    if not count:
        return (
            "a report folder is made only when there is something to report or keep_trace is "
            f"set, and no killed job has left a journal in {folder}"
        )
    return (
        f"a killed job writes no report, but {folder} has {plural(count, 'journal')}: "
        "give no path to read them"
    )


def is_default_report_dir(argument: str) -> bool:
    """Return whether an argument is the default report folder, which need not exist.

    A job that was killed never made the folder, and its journals are read instead.
    """
    return os.path.abspath(argument) == os.path.abspath(search.default_report_dir())


def _find_files(arguments: Sequence[str]) -> tuple[list[Path], list[Path], str]:
    """Return safe_dist's files, the dumps, and the names of the places that were searched."""
    default = search.default_report_dir()
    if all(is_default_report_dir(a) and not default.exists() for a in arguments):
        below = list(search.folders_below())
        reports = [default, *(folder for folder, _ in below if search.is_run_folder(folder))]
        searched = (folder for folder in reports if folder.is_dir() and not is_untrusted(folder))
        saved = [file for folder in searched for file in search.files_under(folder)]
        dumps = [dump for listing in below for dump in dump_search.named_by_torch(*listing)]
        places = f"{default}, below this folder or in {temporary_folder()}"
        return [*saved, *search.local_journals()], dumps, places
    paths = list(map(Path, arguments))
    for path in paths:
        if not os.path.exists(path):
            raise InputError(f"{path} does not exist; {hint_other_places()}")
        if not os.access(path, os.R_OK):
            raise InputError(f"cannot read {path}: permission denied")
        if not is_evidence(path):
            raise InputError(f"{path} is not a folder, or a finding, trace, journal or dump")
    ours = [path for path in paths if path.is_dir() or search.is_ours(path)]
    files = [file for path in ours for file in search.files_under(path)]
    dumps = [dump for path in paths for dump in dump_search.dumps_under(path)]
    return files, dumps, ", ".join(arguments)


def is_evidence(path: Path) -> bool:
    """Return whether a path is a folder, a finding, a trace, a journal or a dump."""
    return path.is_dir() or (path.is_file() and (search.is_ours(path) or dump_search.is_dump(path)))


def _note_on_folder(files: list[Path]) -> list[str]:
    """Return a note that names where files were found, if not in a default place."""
    default = search.default_report_dir()
    folders = {f.parent for f in files if not (f.is_absolute() or f.is_relative_to(default))}
    return [f"found in {folder}" for folder in sorted(folders)[:1]]


def choose_run(arguments: Sequence[str], wanted: str | None) -> tuple[Run, list[str]]:
    """Load the latest run, or the one whose name contains `wanted`. Return it with notes."""
    files, dumps, places = _find_files(arguments)
    watched = search.by_run(files)
    # A watched job saves torch's dumps among its reports, which know more.
    dumped = dump_search.by_job(d for d in dumps if d.parent.parent.name not in watched)
    if not (runs := [*dumped, *watched]):
        raise InputError(
            f"no finding, trace, journal or dump in {places}; {hint_other_places()}. "
            "To read logs, name the log files themselves"
        )
    names = [wanted] if wanted in runs else [n for n in runs if wanted is None or wanted in n]
    if wanted is not None and len(names) != 1:
        problem = "several runs are" if names else "no run is"
        raise InputError(f"{problem} named like {wanted!r}; there are {_list_runs(names or runs)}")
    notes = []
    local = search.by_run(search.local_journals())
    if names[-1] in dumped:
        run = load_dumps(names[-1], dumped[names[-1]])
    else:
        name = names[-1]
        run = load_run(name, search.distinct([*local.get(name, ()), *watched[name]]))
        if run.attempt:
            run.attempts = attempt_list.up_to(run.attempt, itertools.chain(*watched.values()))
    if not arguments and run.name in watched:
        notes += _note_on_folder(watched[run.name])
    listed = {run.name, *(attempt.run for attempt in run.attempts)}
    if others := [other for other in runs if other not in listed]:
        notes.append(f"other runs, for --run: {_list_runs(others)}")
    if not (run.findings or run.saved.snapshots or run.attempt):
        raise InputError("; ".join([*run.problems[:3], *notes]))
    unlisted = local.keys() - watched.keys() if run.name in watched else ()
    if any(other > run.name and other[0].isdigit() for other in unlisted):
        notes.append(f"a later run has journals in {temporary_folder()}: give no path to read them")
    return run, notes
