"""A launch that is refused, or a guard that fails with no session, has no stopper to report it."""

from safe_dist._model.finding import Diagnosis, Finding
from safe_dist._model.verdict import Verdict
from safe_dist._rank.stop.callbacks import callbacks
from safe_dist._rank.stop.termination import sigterm_put_off
from safe_dist._report.publisher import tell_loggers, unwatched_publisher
from safe_dist._settings import Settings


def publish_unwatched(diagnosis: Diagnosis, settings: Settings, run: str = "") -> Finding:
    publisher = unwatched_publisher(diagnosis, settings.report_dir, run)
    finding = publisher.publish(Verdict(diagnosis), "refusal").finding
    tell_loggers(finding)
    if callbacks:
        # The first rank to raise has its launcher end the rest.
        with sigterm_put_off():
            limit = settings.section_timeout.total_seconds()
            callbacks.tell(finding, limit, publisher.claim, stops=finding.severity == "error")
            callbacks.wait()
    return finding
