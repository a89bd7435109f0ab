"""This module decides which run the user means."""

import os
from collections.abc import Sequence
from pathlib import Path

from safe_dist._cli import search
from safe_dist._cli.helper_runs import job_helped_by
from safe_dist._cli.loading import Run, load_run
from safe_dist._cli.terminal import InputError
from safe_dist._cli.trust import is_planted, temporary_folder
from safe_dist._diagnose.phrases import plural

_RUNS_NAMED = 5


def _listed(runs: Sequence[str]) -> str:
    more = len(runs) - _RUNS_NAMED
    return ", ".join(reversed(runs[-_RUNS_NAMED:])) + (f" and {more} older" if more > 0 else "")


def where_else() -> str:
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


def means_the_default(argument: str) -> bool:
    """A job that was killed never made its report folder, and that is when it is asked for."""
    return os.path.abspath(argument) == os.path.abspath(search.default_report_dir())


def _files(arguments: Sequence[str]) -> tuple[list[Path], str]:
    """The files come with the names of the places that were searched."""
    default = search.default_report_dir()
    if all(means_the_default(a) and not default.exists() for a in arguments):
        saved = search.files_under(default) if default.is_dir() and not is_planted(default) else ()
        return [*saved, *search.local_journals()], f"{default} or {temporary_folder()}"
    for path in map(Path, arguments):
        if not os.path.exists(path):
            raise InputError(f"{path} does not exist; {where_else()}")
        if not os.access(path, os.R_OK):
            raise InputError(f"cannot read {path}: permission denied")
        if not (path.is_dir() or (path.is_file() and search.is_ours(path))):
            raise InputError(f"{path} is not a folder, or a finding, trace or journal of safe_dist")
    return [file for a in arguments for file in search.files_under(Path(a))], ", ".join(arguments)


def choose_run(arguments: Sequence[str], wanted: str | None) -> tuple[Run, list[str]]:
    """The latest job is chosen, unless part of a name is given. The notes name the others."""
    files, places = _files(arguments)
    if not (runs := search.by_run(files)):
        raise InputError(
            f"no finding, trace or journal in {places}; {where_else()}. "
            "To read logs, name the log files themselves"
        )
    names = [name for name in runs if wanted is None or wanted in name]
    if wanted is not None and len(names) != 1:
        problem = "several runs are" if names else "no run is"
        raise InputError(f"{problem} named like {wanted!r}; there are {_listed(names or [*runs])}")
    local = search.by_run(search.local_journals())
    paths = {name: search.distinct([*local.get(name, ()), *runs[name]]) for name in names}
    run = load_run(*paths.popitem())
    notes = []
    if job := job_helped_by(run, paths):
        notes.append(f"the later run {run.name} is likely that of a helper process of this job")
        run = job
    if others := [other for other in runs if other != run.name]:
        notes.append(f"other runs, for --run: {_listed(others)}")
    if not (run.findings or run.saved.snapshots):
        raise InputError("; ".join([*run.problems[:3], *notes]))
    if any(other > run.name and other[0].isdigit() for other in local.keys() - runs.keys()):
        notes.append(f"a later run has journals in {temporary_folder()}: give no path to read them")
    return run, notes
