"""`safe-dist status`: show live ranks from their journals, without contacting them."""

import contextlib
import os
import sys
import time
from argparse import Namespace
from pathlib import Path
from typing import NamedTuple, NoReturn

from safe_dist._cli import terminal
from safe_dist._cli.printed import printed_findings
from safe_dist._cli.terminal import CANNOT_TELL, OK, InputError, print_result
from safe_dist._diagnose.job import Job
from safe_dist._diagnose.wording.phrases import plural
from safe_dist._explain.runs import search
from safe_dist._explain.runs.loading import load_run
from safe_dist._explain.trust import temporary_folder
from safe_dist._journal.reader import JournalFile
from safe_dist._model.codec import UnreadableError
from safe_dist._model.finding import Diagnosis
from safe_dist._report.calls import one_line
from safe_dist._report.prometheus import metrics
from safe_dist._report.status import RunStatus, describe_job

_MAX_CALLS_PER_GROUP = 256
_REDRAW_INTERVAL_S = 1.0


class _MachineStatus(NamedTuple):
    """The state of this machine's live jobs at one moment."""

    runs: list[RunStatus]
    findings: dict[str, list[Diagnosis]]
    text: str

    def as_json(self) -> dict[str, object]:
        return {"runs": [run.as_json(self.findings.get(run.run, ())) for run in self.runs]}


def _writer_is_alive(path: Path) -> bool:
    """Return whether the process that writes a journal is alive."""
    with (
        contextlib.suppress(OSError, UnreadableError),
        contextlib.closing(JournalFile(path)) as file,
    ):
        return bool(file.owner_lives())
    return False


def _read_status(folder: Path) -> _MachineStatus:
    """Read the journals in a temporary folder, and describe the jobs that are running."""
    jobs = {}
    notes = []
    ended = 0
    starting = 0
    for name, paths in search.by_run(search.local_journals(folder)).items():
        if not (alive := sum(map(_writer_is_alive, paths))):
            ended += 1
        elif (run := load_run(name, paths, _MAX_CALLS_PER_GROUP)).saved.live:
            jobs[name] = Job(run.saved.at_the_end())
            notes += run.problems
        else:
            starting += alive
    findings = printed_findings(folder, jobs.keys())
    described = [describe_job(name, job, findings.get(name, ())) for name, job in jobs.items()]
    texts = [text for text, _ in described]
    if starting:
        notes.append(f"{plural(starting, 'process', 'processes')} not watched yet: still in init")
    if jobs:
        notes.append("only the ranks on this machine are seen")
    else:
        texts.append(f"safe-dist: no watched job of yours is running with its journals in {folder}")
        notes.append("for a job with another TMPDIR, give that folder")
        if ended:
            notes.append(f"`safe-dist explain` reads the journals of {plural(ended, 'ended run')}")
    texts.append("\n".join(f"note: {one_line(note)}" for note in notes))
    return _MachineStatus([run for _, run in described], findings, "\n\n".join(texts))


def _watch(folder: Path, as_json: bool) -> NoReturn:
    """Print the status every second until interrupted, across the ends and starts of jobs."""
    in_place = terminal.supports_ansi() and not as_json
    if in_place:
        terminal.clear()
    while True:
        current = _read_status(folder)
        frame = f"{time.strftime('%H:%M:%S')}, Ctrl-C ends\n{current.text}"
        if in_place:
            terminal.redraw(frame)
        else:
            print_result(
                current.text if as_json else frame + "\n", current.as_json(), as_json=as_json
            )
        time.sleep(_REDRAW_INTERVAL_S)


def status(options: Namespace) -> int:
    """Run `safe-dist status`, and return the exit status."""
    folder = Path(options.folder) if options.folder else temporary_folder()
    if not os.path.isdir(folder):
        raise InputError(f"{folder} is not a folder; give the job's temporary folder, its TMPDIR")
    if options.prometheus and (options.json or options.watch):
        raise InputError(
            "--prometheus prints once, in its own format; leave out --json and --watch"
        )
    if options.watch:
        _watch(folder, options.json)
    current = _read_status(folder)
    if options.prometheus:
        # The format is UTF-8 under any locale, and to a collector an idle machine is no failure.
        sys.stdout.buffer.write(metrics(current.runs, current.findings).encode())
        sys.stdout.flush()
        return OK
    print_result(current.text, current.as_json(), as_json=options.json)
    return OK if current.runs else CANNOT_TELL
