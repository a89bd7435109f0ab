"""`safe-dist status` reads the journals of live ranks, which neither notice nor take part."""

import contextlib
import os
from argparse import Namespace
from pathlib import Path

from safe_dist._cli import search
from safe_dist._cli.loading import load_run
from safe_dist._cli.terminal import CANNOT_TELL, OK, InputError, answer
from safe_dist._cli.trust import temporary_folder
from safe_dist._diagnose.job import Job
from safe_dist._diagnose.phrases import plural
from safe_dist._journal.reader import JournalFile
from safe_dist._model.codec import UnreadableError
from safe_dist._report.calls import one_line
from safe_dist._report.status import describe_job

_RECENT_CALLS = 256


def _lives(path: Path) -> bool:
    with (
        contextlib.suppress(OSError, UnreadableError),
        contextlib.closing(JournalFile(path)) as file,
    ):
        return bool(file.owner_lives())
    return False


def status(options: Namespace) -> int:
    folder = Path(options.folder) if options.folder else temporary_folder()
    if not os.path.isdir(folder):
        raise InputError(f"{folder} is not a folder; give the job's temporary folder, its TMPDIR")
    texts = []
    runs = []
    notes = []
    ended = 0
    starting = 0
    for name, paths in search.by_run(search.local_journals(folder)).items():
        if not (alive := sum(map(_lives, paths))):
            ended += 1
        elif (run := load_run(name, paths, _RECENT_CALLS)).saved.live:
            text, data = describe_job(Job(run.saved.at_the_end()))
            texts.append(text)
            runs.append(data)
            notes += run.problems
        else:
            starting += alive
    if starting:
        notes.append(f"{plural(starting, 'process', 'processes')} not watched yet: still in init")
    if runs:
        notes.append("only the ranks on this machine are seen")
    else:
        texts.append(f"safe-dist: no watched job of yours is running with its journals in {folder}")
        notes.append("for a job with another TMPDIR, give that folder")
        if ended:
            notes.append(f"`safe-dist explain` reads the journals of {plural(ended, 'ended run')}")
    texts.append("\n".join(f"note: {one_line(note)}" for note in notes))
    answer("\n\n".join(texts), {"runs": runs}, as_json=options.json)
    return OK if runs else CANNOT_TELL
