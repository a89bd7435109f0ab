"""Prints and saves each finding, once per machine."""

import contextlib
import logging
import os
import time
import uuid
from pathlib import Path

from safe_dist import _log
from safe_dist._journal import layout
from safe_dist._model import codec
from safe_dist._model.finding import Diagnosis, Finding
from safe_dist._model.snapshot import Snapshot
from safe_dist._report import files
from safe_dist._report.text import render


def new_run_name() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"


def unwritable(report_dir: str) -> str | None:
    folder = Path(os.path.abspath(report_dir))
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if not nearest.is_dir():
        return f"{nearest} is not a folder"
    return None if os.access(nearest, os.W_OK | os.X_OK) else f"{nearest} is not writable"


class Publisher:
    def __init__(self, run: str, report_dir: str, shared_name: str = "") -> None:
        """Processes with one `shared_name`, by default the run's, print a finding only once."""
        self.run, self._shared = run, shared_name or run
        self.report_dir = os.path.abspath(report_dir)
        self._count = 0

    def _marker(self, topic: str) -> Path:
        return layout.folder() / f"{layout.PREFIX}{self._shared}-{topic}.printed"

    def _claim(self, topic: str, diagnosis: Diagnosis) -> bool:
        try:
            descriptor = os.open(self._marker(topic), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        except FileExistsError:
            return False
        except OSError:
            return True  # Better twice than never.
        with contextlib.suppress(OSError), open(descriptor, "w", encoding="utf-8") as file:
            file.write(codec.dumps(diagnosis))
        return True

    def printed_here(self, topic: str) -> Diagnosis | None:
        """How the ranks on one machine share a verdict when the store is gone."""
        with contextlib.suppress(OSError):
            return codec.decode_or_none(Diagnosis, self._marker(topic).read_bytes())
        return None

    def publish(self, diagnosis: Diagnosis, topic: str) -> tuple[Finding, bool]:
        """Also returns whether it was this process that printed it."""
        self._count += 1
        if not self._claim(topic, diagnosis):
            return render(diagnosis), False
        finding = files.save_finding(diagnosis, Path(self.report_dir, self.run), self._count)
        _log.write("\n" + finding.text + "\n")
        return finding, True

    def save_trace(self, snapshot: Snapshot) -> bool:
        try:
            files.save_trace(snapshot, Path(self.report_dir, self.run))
        except OSError:
            return False
        return True


def tell_loggers(finding: Finding) -> None:
    _log.forward(finding.text, logging.ERROR if finding.severity == "error" else logging.WARNING)
