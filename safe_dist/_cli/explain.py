"""`safe-dist explain` prints a code's manual entry, a log's reading, or a run's diagnosis."""

import difflib
import os
from argparse import Namespace
from pathlib import Path

from safe_dist._cli import search, selection
from safe_dist._cli.account import account_of
from safe_dist._cli.terminal import CANNOT_TELL, FAULT, OK, InputError, answer
from safe_dist._diagnose.job import Job
from safe_dist._model.codes import CODES, JOB_CODES, Code
from safe_dist._report import manual
from safe_dist._report.calls import one_line, side_by_side
from safe_dist._report.files import as_json


def _explain_code(code: Code, options: Namespace) -> int:
    data = {"code": code.name, "severity": code.severity, "summary": code.summary}
    answer(manual.as_text(code), {**data, "retry": code.retry}, as_json=options.json)
    return OK


def _explain_logs(options: Namespace) -> int:
    # Only a log needs the decoding libraries, so the other commands start without them.
    from safe_dist._logs import LogError, read_logs

    try:
        reading = read_logs(options.what)
    except LogError as error:
        raise InputError(str(error)) from None
    answer(reading.text(), reading.as_json(), as_json=options.json)
    return FAULT if reading.found else OK


def _explain_run(options: Namespace) -> int:
    run, other_runs = selection.choose_run(options.what, options.run)
    account = account_of(run)
    parts = [report.text for report in account.reports]
    if options.calls:
        job = Job(run.saved.at_the_end())
        parts.append(side_by_side(job, account.marks(job)))
    parts.append("\n".join(f"note: {one_line(note)}" for note in account.notes + other_runs))
    lead = account.reports[0]
    data = {
        "found": bool(account.findings),
        "code": lead.code,
        "summary": lead.summary,
        "culprits": lead.culprits,
        "hosts": lead.hosts,
        "time": lead.time,
        "step": lead.step,
        "retry": lead.retry,
        "run": run.name,
        "missing": sorted(run.saved.unknown),
        "findings": [as_json(finding) for finding in account.findings],
    }
    answer("\n\n".join(parts), data, as_json=options.json)
    return FAULT if account.findings else OK if account.shows_no_fault else CANNOT_TELL


def _is_code(argument: str) -> bool:
    """A file or folder may well be called `timeout` or `none`, and then it is what is meant."""
    return argument in CODES and (CODES[argument] in JOB_CODES or not os.path.exists(argument))


def _is_log(argument: str) -> bool:
    if argument == "-":
        return True
    if os.path.exists(argument):
        return not (os.path.isdir(argument) or search.is_ours(Path(argument)))
    if argument in CODES:
        raise InputError(f"give the code {argument} alone")
    if selection.means_the_default(argument):
        return False
    if close := difflib.get_close_matches(argument.lower(), CODES, n=1, cutoff=0.7):
        raise InputError(f"{argument} is no file, folder or code; did you mean {close[0]}?")
    hint = "" if os.path.splitext(argument)[1] else f"; {selection.where_else()}"
    raise InputError(f"{argument} does not exist{hint}")


def explain(options: Namespace) -> int:
    is_code = len(options.what) == 1 and _is_code(options.what[0])
    logs = [] if is_code else list(filter(_is_log, options.what))
    if not (is_code or logs):
        return _explain_run(options)
    if logs and len(logs) < len(options.what):
        raise InputError(f"{logs[0]} would be read as a log; explain logs and reports separately")
    if options.calls or options.run is not None:
        raise InputError("--calls and --run need traces or journals, not a log or a code")
    return _explain_code(CODES[options.what[0]], options) if is_code else _explain_logs(options)
