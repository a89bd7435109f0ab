"""Drive the checks' probes in a rank."""

from typing import TYPE_CHECKING

from safe_dist._checks.straggler.pace import PaceWatch
from safe_dist._model.replicas import DRIFT, REPEATS
from safe_dist._rank.evidence import main_thread

if TYPE_CHECKING:
    from safe_dist._rank.trace.recorder import Recorder


class Probes:
    def __init__(self, recorder: "Recorder") -> None:
        self._recorder = recorder
        self._stopped: set[str] = set()
        self.pace = PaceWatch(recorder.stopwatch)

    def stop(self, code: str) -> None:
        """Turn off the probe of a check that has been reported. Any code may be passed."""
        self._stopped.add(code)
        self._recorder.replicas.reported |= code == DRIFT
        self._recorder.samples.reported |= code == REPEATS

    def tick(self) -> None:
        settings = self._recorder.settings
        if "straggler" in self._stopped or "straggler" in settings.ignore:
            self.pace.stop()
        else:
            self.pace.update(settings.warn_after.total_seconds(), main_thread.line())
