"""The publisher prints and saves each finding, once for each machine."""

import logging
import os
import time
import uuid
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from safe_dist import _log
from safe_dist._faults import swallow, tolerate
from safe_dist._journal import layout
from safe_dist._model import codec
from safe_dist._model.digest import fingerprint
from safe_dist._model.finding import Diagnosis, Finding
from safe_dist._model.snapshot import Snapshot
from safe_dist._model.verdict import Verdict
from safe_dist._report import files
from safe_dist._report.text import render

_TOGETHER = 20
_times_published: Counter[str] = Counter()


def new_run_name() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"


def absolute(report_dir: str) -> str:
    """The folder stays where it is when the script changes its working folder."""
    with tolerate("finding the working folder", FileNotFoundError):
        return os.path.abspath(report_dir)
    return report_dir


def unwritable(report_dir: str) -> str | None:
    folder = Path(absolute(report_dir))
    if not folder.is_absolute():
        return "the working folder was deleted"
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if not nearest.is_dir():
        return f"{nearest} is not a folder"
    return None if os.access(nearest, os.W_OK | os.X_OK) else f"{nearest} is not writable"


class Published(NamedTuple):
    finding: Finding
    printed: bool
    """It was this process that printed the finding."""


class Publisher:
    """One thread at a time may publish. Processes with one `shared_name` print a topic once."""

    def __init__(self, run: str, report_dir: str, shared_name: str = "") -> None:
        self.run = run
        self.report_dir = absolute(report_dir)
        self._shared = shared_name or run
        self._count = 0

    def _marker(self, topic: str) -> Path:
        return layout.folder() / f"{layout.PREFIX}{self._shared}-{topic}.printed"

    def claim(self, topic: str, content: str = "") -> bool:
        try:
            descriptor = os.open(self._marker(topic), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        except FileExistsError:
            return False
        except OSError as error:
            swallow("marking a finding as printed", error)
            return True  # It is better said twice than never.
        with tolerate("writing a marker", OSError), open(descriptor, "w", encoding="utf-8") as file:
            file.write(content)
        return True

    def is_claimed(self, topic: str) -> bool:
        with tolerate("looking for a marker", OSError):
            return self._marker(topic).exists()
        return False

    def printed_here(self, topic: str) -> Verdict | None:
        """The ranks on one machine share a verdict in this way when the store is gone."""
        with tolerate("reading a marker", OSError):
            if (marker := self._marker(topic)).is_file():
                return codec.decode_or_none(Verdict, marker.read_bytes())
        return None

    def publish(
        self, verdict: Verdict, topic: str, diagnosis: Diagnosis | None = None
    ) -> Published:
        """The `diagnosis` is the verdict's, with whatever only this rank could add."""
        diagnosis = diagnosis or verdict.diagnosis
        self._count += 1
        if not self.claim(topic, codec.dumps(verdict)):
            return Published(render(diagnosis, when=time.time()), printed=False)
        folder = Path(self.report_dir, self.run)
        finding = files.save_finding(diagnosis, folder, self._count)
        _log.write("\n" + finding.text + "\n")
        return Published(finding, printed=True)

    def save_trace(self, snapshot: Snapshot) -> bool:
        with tolerate("saving a trace", OSError):
            files.save_trace(snapshot, Path(self.report_dir, self.run))
            return True
        return False

    def save_flight_record(self, rank: int, dump: bytes) -> None:
        files.save_flight_record(rank, dump, Path(self.report_dir, self.run))


def tell_loggers(finding: Finding) -> None:
    _log.forward(finding.text, logging.ERROR if finding.severity == "error" else logging.WARNING)


def unwatched_publisher(diagnosis: Diagnosis, report_dir: str, run: str) -> Publisher:
    """Processes that never agreed on a run know each other by their launcher and complaint."""
    _times_published[diagnosis.summary] += 1
    attempt = _times_published[diagnosis.summary]
    likeness = os.getppid(), diagnosis.summary, attempt, time.time() // _TOGETHER
    return Publisher(run or new_run_name(), report_dir, run or f"{fingerprint(likeness):x}")
