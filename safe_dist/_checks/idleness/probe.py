"""Measure for how long a rank has done nothing that counts as work."""

from safe_dist._checks.probe import Probe
from safe_dist._rank.evidence import main_thread
from safe_dist._rank.stop import spared
from safe_dist._rank.trace.events import Events, SnapshotRequest

_STACK_POLL_INTERVAL_S = 1.0


class IdlenessProbe(Probe):
    """Times the rank's idleness, on the agent's thread.

    A save, a signal handler, an import, `init` and `torch.compile` show no progress, and count as
    work all the same, for up to `section_timeout`.
    """

    field = "at_rest"
    needs = ("optimizer steps", "DataLoader batches")

    _polled_at = 0.0
    _worked_at = 0.0
    _idle_seconds = 0.0

    def subscribe(self, events: Events, code: str) -> None:
        events.tick.subscribe(code, self._tick)

    def _tick(self, now: float, progressed_at: float) -> None:
        due = now - max(progressed_at, self._polled_at) >= _STACK_POLL_INTERVAL_S
        if due and now - progressed_at < self.recorder.settings.section_timeout.total_seconds():
            self._polled_at = now
            prepares = main_thread.starts_the_group() or main_thread.imports_or_compiles()
            if prepares or spared.is_working():
                self._worked_at = now
        self._idle_seconds = round(now - max(progressed_at, self._worked_at), 1)

    def sample(self, request: SnapshotRequest) -> float:
        return self._idle_seconds


PROBE = IdlenessProbe
