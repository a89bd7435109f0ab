"""Collect one run's reports, with notes on how complete the evidence is."""

import dataclasses
from typing import NamedTuple

from safe_dist._diagnose.circumstances import with_circumstances
from safe_dist._diagnose.divergence import DIFFERENT_CALLS, Divergence, divergences
from safe_dist._diagnose.job import Job
from safe_dist._diagnose.wording.phrases import plural
from safe_dist._explain.dumps.dumped_run import DumpedRun
from safe_dist._explain.runs import attempt_list, post_mortem, verdicts
from safe_dist._explain.runs.loading import Run
from safe_dist._explain.runs.saved_run import SavedRun, last_seen_at
from safe_dist._model.codes import NO_FAULT, UNKNOWN
from safe_dist._model.durations import spell
from safe_dist._model.finding import Diagnosis, Finding
from safe_dist._model.ranks import name_ranks
from safe_dist._model.snapshot import RUNNING, TERMINATED
from safe_dist._report.text import render

_MAX_PROBLEMS_SHOWN = 5
_MIN_NOTED_SKEW_S = 1.0


class Account(NamedTuple):
    """All that `explain` and `timeline` say about one run."""

    reports: list[Finding]
    """The most serious first. The last may have the code `NO_FAULT` or `UNKNOWN`."""
    notes: list[str]

    @property
    def findings(self) -> list[Finding]:
        """The reports that name a fault."""
        return [report for report in self.reports if report.code not in (NO_FAULT, UNKNOWN)]

    @property
    def shows_no_fault(self) -> bool:
        """Whether every report says that there is no fault. `UNKNOWN` does not."""
        return all(report.code == NO_FAULT for report in self.reports)

    def marks(self, job: Job) -> list[Divergence]:
        """Return the positions at which the ranks' calls first differ.

        In a healthy job some rank is always a call behind, which does not count.
        """
        found = divergences(job, code := self.reports[0].code)
        return [mark for mark in found if code != NO_FAULT or mark.kind == DIFFERENT_CALLS]


def _render(diagnosis: Diagnosis, saved: SavedRun) -> Finding:
    """Render a diagnosis with its hosts and step, dated at the run's last record."""
    last_moment = max(map(last_seen_at, saved.snapshots.values()))
    report = render(with_circumstances(diagnosis, saved.snapshots), when=last_moment)
    return dataclasses.replace(report, text=report.text.rstrip())


def _reports(run: Run) -> list[Finding]:
    """Return the saved findings, and what can be diagnosed from the snapshots."""
    # What the monitor saved rests on more than the files do: it could ask the ranks.
    reports = sorted(run.findings, key=lambda finding: finding.severity != "error")
    has_error = bool(reports) and reports[0].severity == "error"
    # Only the record knows that a crash of every rank has come before.
    if run.attempt and not has_error and (run.attempt.recurred or not run.saved.snapshots):
        recorded = render(attempt_list.diagnose(run.attempt))
        recorded = dataclasses.replace(recorded, text=recorded.text.rstrip())
        return [recorded, *reports] if run.attempt.diagnosis else reports or [recorded]
    if not run.saved.snapshots:
        return reports
    if isinstance(run.saved, DumpedRun):
        diagnosis = run.saved.diagnose()
        is_whole = diagnosis.code != NO_FAULT or run.read_whole
        return [_render(diagnosis if is_whole else verdicts.partly_read(diagnosis), run.saved)]
    if has_error:
        lost = reports[0].culprits if reports[0].code == "rank-lost" else ()
        older = post_mortem.earlier_fault(run.saved, lost)
        return [*reports, _render(older, run.saved)] if older else reports
    known = {finding.code for finding in reports}
    warnings = post_mortem.warnings(run.saved)
    reports += [_render(warning, run.saved) for warning in warnings if warning.code not in known]
    diagnosis = post_mortem.diagnose(run.saved)
    if diagnosis.code == NO_FAULT and not run.read_whole:
        diagnosis = verdicts.partly_read(diagnosis)
    verdict = _render(diagnosis, run.saved)
    if verdict.code == NO_FAULT:
        return reports or [verdict]
    return [*reports, verdict] if verdict.code == UNKNOWN else [verdict, *reports]


def _note_on_ending(saved: SavedRun) -> str:
    """Return a note on how the ranks that left journals ended."""
    if saved.live:
        return "the job is still running"
    journals = [w.snapshot for w in saved.rank_files.values() if w.is_journal]
    verbs = {TERMINATED: "got SIGTERM", RUNNING: "ended without a word, as under SIGKILL"}
    ranks = {state: [s.rank for s in journals if s.state == state] for state in verbs}
    return "; ".join(f"{name_ranks(ranks[s])} {verb}" for s, verb in verbs.items() if ranks[s])


def _notes_on_gaps(saved: SavedRun) -> list[str]:
    """Return notes on missing or outdated files, and on clock skew."""
    notes = []
    if saved.absent:
        notes.append(
            f"the evidence from {name_ranks(saved.absent)} is missing, which is no sign of "
            "blame: each machine keeps its own files, and an orderly exit removes the journal"
        )
    if saved.outdated:
        notes.append(f"the last moments of {name_ranks(saved.outdated)} are missing")
    if cut := [rank for rank, rank_file in saved.rank_files.items() if rank_file.cut_short]:
        notes.append(f"some calls of {name_ranks(cut)} are missing: the file is cut short")
    if saved.quiet:
        lead = spell(min(saved.lead[rank] for rank in saved.quiet))
        notes.append(f"the records of {name_ranks(saved.quiet)} end {lead} before the rest")
    clocks = saved.clocks.values()
    if len({clock.reference for clock in clocks}) > 1:
        notes.append("some machines share no finished collective, so their clocks may disagree")
    if (skew := max((abs(clock.ahead) for clock in clocks), default=0)) > _MIN_NOTED_SKEW_S:
        notes.append(f"the machines' clocks differ by up to {spell(skew)}, which was corrected")
    return notes


def _notes_on_sources(run: Run) -> list[str]:
    """Return notes on which files were read, and what they lack."""
    if isinstance(run.saved, DumpedRun):
        read = plural(len(run.saved.snapshots), "Flight Recorder dump")
        return [f"run {run.name}, read from {read}", *run.saved.gaps()]
    rank_files = run.saved.rank_files.values()
    journals = sum(rank_file.is_journal for rank_file in rank_files)
    counts = (
        (len(run.findings), "saved finding"),
        (len(rank_files) - journals, "trace"),
        (journals, "journal"),
        (run.attempt is not None, "attempt's record"),
    )
    read = ", ".join(plural(count, noun) for count, noun in counts if count)
    return [
        f"run {run.name}, read from {read}",
        _note_on_ending(run.saved),
        *_notes_on_gaps(run.saved),
    ]


def account_of(run: Run) -> Account:
    """Diagnose a loaded run, and return its reports and notes."""
    notes = [*_notes_on_sources(run), *run.problems[:_MAX_PROBLEMS_SHOWN]]
    if len(run.problems) > _MAX_PROBLEMS_SHOWN:
        notes.append(f"cannot read {len(run.problems) - _MAX_PROBLEMS_SHOWN} more of the files")
    return Account(_reports(run), list(filter(None, notes)))
