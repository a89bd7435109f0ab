"""This module decides which run the user means."""

import os
from collections.abc import Sequence
from pathlib import Path

from safe_dist._cli.terminal import InputError
from safe_dist._diagnose.wording.phrases import plural
from safe_dist._explain.dumps import dump_search
from safe_dist._explain.dumps.dump_loading import load_dumps
from safe_dist._explain.runs import search
from safe_dist._explain.runs.loading import Run, load_run
from safe_dist._explain.trust import is_planted, temporary_folder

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


def _places(arguments: Sequence[str]) -> tuple[list[Path], list[Path], str]:
    """This returns safe_dist's files, the dumps, and the names of the places that were searched."""
    default = search.default_report_dir()
    if all(means_the_default(a) and not default.exists() for a in arguments):
        below = list(search.folders_below())
        reports = [default, *(folder for folder, _ in below if search.is_run_folder(folder))]
        searched = (folder for folder in reports if folder.is_dir() and not is_planted(folder))
        saved = [file for folder in searched for file in search.files_under(folder)]
        dumps = [dump for listing in below for dump in dump_search.named_by_torch(*listing)]
        places = f"{default}, below this folder or in {temporary_folder()}"
        return [*saved, *search.local_journals()], dumps, places
    paths = list(map(Path, arguments))
    for path in paths:
        if not os.path.exists(path):
            raise InputError(f"{path} does not exist; {where_else()}")
        if not os.access(path, os.R_OK):
            raise InputError(f"cannot read {path}: permission denied")
        if not is_evidence(path):
            raise InputError(f"{path} is not a folder, or a finding, trace, journal or dump")
    ours = [path for path in paths if path.is_dir() or search.is_ours(path)]
    files = [file for path in ours for file in search.files_under(path)]
    dumps = [dump for path in paths for dump in dump_search.dumps_under(path)]
    return files, dumps, ", ".join(arguments)


def is_evidence(path: Path) -> bool:
    return path.is_dir() or (path.is_file() and (search.is_ours(path) or dump_search.is_dump(path)))


def _found_below(files: list[Path]) -> list[str]:
    default = search.default_report_dir()
    folders = {f.parent for f in files if not (f.is_absolute() or f.is_relative_to(default))}
    return [f"found in {folder}" for folder in sorted(folders)[:1]]


def choose_run(arguments: Sequence[str], wanted: str | None) -> tuple[Run, list[str]]:
    """The latest job is chosen, unless part of a name is given. The notes name the others."""
    files, dumps, places = _places(arguments)
    watched = search.by_run(files)
    # A watched job saves torch's dumps among its reports, which know more.
    dumped = dump_search.by_job(d for d in dumps if d.parent.parent.name not in watched)
    if not (runs := [*dumped, *watched]):
        raise InputError(
            f"no finding, trace, journal or dump in {places}; {where_else()}. "
            "To read logs, name the log files themselves"
        )
    names = [wanted] if wanted in runs else [n for n in runs if wanted is None or wanted in n]
    if wanted is not None and len(names) != 1:
        problem = "several runs are" if names else "no run is"
        raise InputError(f"{problem} named like {wanted!r}; there are {_listed(names or runs)}")
    notes = []
    local = search.by_run(search.local_journals())
    if names[-1] in dumped:
        run = load_dumps(names[-1], dumped[names[-1]])
    else:
        name = names[-1]
        run = load_run(name, search.distinct([*local.get(name, ()), *watched[name]]))
    if not arguments and run.name in watched:
        notes += _found_below(watched[run.name])
    if others := [other for other in runs if other != run.name]:
        notes.append(f"other runs, for --run: {_listed(others)}")
    if not (run.findings or run.saved.snapshots):
        raise InputError("; ".join([*run.problems[:3], *notes]))
    unlisted = local.keys() - watched.keys() if run.name in watched else ()
    if any(other > run.name and other[0].isdigit() for other in unlisted):
        notes.append(f"a later run has journals in {temporary_folder()}: give no path to read them")
    return run, notes
