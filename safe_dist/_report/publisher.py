"""Print and save each finding, once on each machine, and save the traces that go with it."""

import os
import time
from collections import Counter
from pathlib import Path

from safe_dist import _log
from safe_dist._faults import tolerate
from safe_dist._model import codec
from safe_dist._model.digest import fingerprint
from safe_dist._model.finding import Diagnosis
from safe_dist._model.snapshot import Snapshot
from safe_dist._model.verdict import Verdict
from safe_dist._report import files
from safe_dist._report.folders import absolute, claim, new_run_name
from safe_dist._report.text import render

_TOGETHER_S = 20
_times_published: Counter[str] = Counter()


def topic_of(diagnosis: Diagnosis, earlier_errors: int | None) -> str:
    """Return the name under which a finding is printed once. Errors that stop calls are counted."""
    if earlier_errors is None:
        return f"{diagnosis.severity}-{diagnosis.code}"
    return f"error-{earlier_errors}"


class Publisher:
    """Processes with one `shared_name` print a topic once."""

    def __init__(self, run: str, report_dir: str, shared_name: str = "") -> None:
        self.run = run
        self.shared_name = shared_name or run
        self.folder = Path(absolute(report_dir), run)

    def claim(self, verdict: Verdict, topic: str) -> bool:
        """Return whether this process is to print the finding. `safe-dist status` reads it."""
        return claim(self.shared_name, topic, codec.dumps(verdict))

    def publish(self, verdict: Verdict, topic: str, when: float, number: int = 1) -> str:
        """Save and print the finding, and return where it was saved, unless another process has."""
        if not self.claim(verdict, topic):
            return ""
        saved = files.save_finding(verdict.diagnosis, when, self.folder, number)
        print_finding(verdict.diagnosis, saved, when)
        return saved

    def save_trace(self, snapshot: Snapshot) -> bool:
        with tolerate("saving a trace", OSError):
            files.save_trace(snapshot, self.folder)
            return True
        return False

    def save_flight_record(self, rank: int, dump: bytes) -> None:
        with tolerate("saving the flight recorder's dump", OSError):
            files.save_flight_record(rank, dump, self.folder)


def print_finding(diagnosis: Diagnosis, saved: str, when: float) -> None:
    _log.write(f"\n{render(diagnosis, saved, when).text}\n")


def unwatched_publisher(diagnosis: Diagnosis, report_dir: str, run: str) -> Publisher:
    """Processes that never agreed on a run know each other by their launcher and complaint."""
    _times_published[diagnosis.summary] += 1
    attempt = _times_published[diagnosis.summary]
    likeness = os.getppid(), diagnosis.summary, attempt, time.time() // _TOGETHER_S
    return Publisher(run or new_run_name(), report_dir, run or f"{fingerprint(likeness):x}")
