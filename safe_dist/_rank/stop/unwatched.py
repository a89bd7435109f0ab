"""Publish a finding from the rank itself, where no monitor is there to do it."""

import logging
import time

from safe_dist import _log
from safe_dist._model.finding import Diagnosis, Finding
from safe_dist._model.verdict import Verdict
from safe_dist._rank.stop.callbacks import callbacks
from safe_dist._report.text import render
from safe_dist._settings import Settings


def tell_loggers(finding: Finding) -> None:
    _log.forward(finding.text, logging.ERROR if finding.severity == "error" else logging.WARNING)


def publish_unwatched(diagnosis: Diagnosis, settings: Settings, run: str = "") -> Finding:
    """Report a refused launch, or a guard that fails with no session, and wait for callbacks."""
    from safe_dist._report.publisher import unwatched_publisher

    publisher = unwatched_publisher(diagnosis, settings.report_dir, run)
    when = time.time()
    finding = render(diagnosis, publisher.publish(Verdict(diagnosis), "refusal", when), when)
    limit = settings.section_timeout.total_seconds()
    callbacks.tell(finding, limit, publisher.shared_name, stops=finding.severity == "error")
    tell_loggers(finding)
    callbacks.wait()
    return finding
