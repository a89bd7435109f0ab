"""Start and stop the probes of the checks that are enabled in a rank."""

import importlib
from typing import TYPE_CHECKING, Any

from safe_dist import _log
from safe_dist._checks import CHECKS, Check
from safe_dist._checks.probe import Probe
from safe_dist._model import codec
from safe_dist._rank.patches.integration import installer
from safe_dist._rank.trace.events import SnapshotRequest

if TYPE_CHECKING:
    from safe_dist._rank.trace.recorder import Recorder


class Probes:
    """The script's thread calls `configure`. Any thread may call the other methods."""

    def __init__(self, recorder: "Recorder") -> None:
        self._recorder = recorder
        self._events = recorder.events
        self.running: dict[str, Probe] = {}
        self._finished: set[str] = set()
        """The codes of checks that were reported or have failed, and never start again."""
        self._events.failed.subscribe("the checks", self._finish)

    def configure(self) -> None:
        """Start the probes that the settings enable, and stop the others."""
        installer.announce(self._recorder.rank)
        for check in CHECKS:
            if not check.is_enabled(self._recorder.settings):
                self._events.unsubscribe(check.code)
                self._close(check.code)
            elif check.code not in self.running and check.code not in self._finished:
                with self._events.guarding(check.code):
                    self._start(check)

    def _start(self, check: Check) -> None:
        code = check.code
        kind: type[Probe] = importlib.import_module(check.probe).PROBE
        missing = [name for name in kind.needs if name not in installer.installed]
        for integration in () if missing else kind.integrations:
            installer.install(integration)
        if missing := missing or [i.name for i in kind.integrations if i.name in installer.failed]:
            self._finished.add(code)
            if self._recorder.rank == 0:
                _log.say(f"{code} is turned off: it needs the patch for {missing[0]}")
            return
        self.running[code] = probe = kind(self._recorder)

        def add_sample(request: SnapshotRequest, fields: dict[str, Any]) -> None:
            if (sample := probe.sample(request)) is None:
                return
            if probe.field:
                fields[probe.field] = sample
            else:
                fields["readings"] = (*fields.get("readings", ()), (code, codec.dumps(sample)))

        probe.subscribe(self._events, code)
        self._events.snapshot.subscribe(code, add_sample)

    def stop(self, code: str) -> None:
        """Turn off the probe of a check that has been reported. Any code may be passed.

        Its last sample stays in the snapshots, for `safe-dist explain`. A check whose warning can
        still become an error keeps running.
        """
        if code in self.running and not any(c.code == code and c.error_after for c in CHECKS):
            self._events.unsubscribe(code, keep=self._events.snapshot)
            self._finish(code)

    def _finish(self, code: str) -> None:
        self._finished.add(code)
        self._close(code)

    def _close(self, code: str) -> None:
        if probe := self.running.pop(code, None):
            self._events.guard(code, probe.close)()

    def sample(self, request: SnapshotRequest) -> dict[str, Any]:
        """Return the fields that the probes add to a snapshot."""
        fields: dict[str, Any] = {}
        self._events.snapshot(request, fields)
        return fields
