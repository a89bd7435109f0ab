"""Give the script's threads their `DistributedError`, at the calls that they make."""

import sys
import threading
import time
from collections.abc import Callable
from typing import NoReturn

from safe_dist._errors import DistributedError, RendezvousError
from safe_dist._faults import is_interruption
from safe_dist._model.calls import Operation, Record, Site
from safe_dist._model.finding import Diagnosis, Finding
from safe_dist._model.protocol import verdict_within
from safe_dist._model.verdict import Verdict
from safe_dist._rank.evidence.threads import scripts_own
from safe_dist._rank.stop.stopper import Stopper
from safe_dist._rank.trace.activity import this_thread
from safe_dist._rank.trace.groups import GroupTrace
from safe_dist._rank.trace.pending import Call, Description
from safe_dist._rank.trace.recorder import Recorder

_VERDICT_MARGIN_S = 2.0
"""Kept short: a preempted job gets no verdict, and may have a checkpoint to save."""


class Raiser:
    """Only the script's threads come here. It keeps no state, and reads the stopper's."""

    def __init__(self, recorder: Recorder, stopper: Stopper) -> None:
        self._recorder = recorder
        self._stopper = stopper

    def _raise(
        self, finding: Finding, torchs_words: str = "", call: Call | None = None
    ) -> NoReturn:
        self._stopper.before_raising()
        creating = call and call.description.operation.name == "new_group"
        error = (RendezvousError if creating else DistributedError)(finding)
        # torch's error is an echo, such as of the connections that safe_dist closed to free it.
        raise error._saying(torchs_words) from scripts_own(sys.exc_info()[1])

    def _torchs_words(self, call: Call, failure: str = "") -> str:
        """Return the message that stock torch's error would have had."""
        trace = call.description.trace
        if self._stopper.timed_out(trace):
            return "Timed out"
        return failure if failure and "pair closure" not in failure else "Connection closed by peer"

    def _await(self, done: Callable[[], object]) -> None:
        deadline = time.monotonic() + verdict_within(self._stopper.world) + _VERDICT_MARGIN_S
        while not (done() or self._stopper.warned_of_an_error) and time.monotonic() < deadline:
            time.sleep(0.02)

    def fail(self, diagnosis: Diagnosis) -> None:
        """Report an error that the thread found, and raise it unless the job is to go on."""
        self._stopper.report(diagnosis)
        self.fail_unless_told_better(diagnosis)

    def fail_unless_told_better(self, diagnosis: Diagnosis) -> None:
        """Raise the job's first verdict, or this diagnosis if none comes in time."""
        self._await(lambda: self._stopper.fatal)
        self._stopper.act_alone(Verdict(diagnosis))
        if self._stopper.fatal:
            self._raise(self._stopper.fatal)

    def admit(self, what: Description) -> None:
        """Raise if a new call is doomed by a fatal error, or forbidden by a guard."""
        rank = self._recorder.rank
        record = Record(what.trace.name, 0, what.operation, what.site)
        if self._stopper.fatal and (
            threading.get_ident() not in self._stopper.spared_threads()
            or self._stopper.interrupter.has_cut(what.trace)
            or any(error.verdict.dooms(rank, record) for error in self._stopper.errors)
        ):
            self._stopper.end_if_swallowed()
            self._raise(self._stopper.fatal)
        if this_thread.guard and len(what.trace.members) > 1:
            from safe_dist._diagnose.wording.guards import violation

            self.fail(violation(rank, this_thread.guard, record))

    def raise_if_doomed(self, awaited: Call | GroupTrace) -> None:
        """Raise if the awaited call, or the awaited group, can never finish."""
        if not self._stopper.errors:
            return
        if isinstance(awaited, GroupTrace):
            what = Description(awaited, Operation("barrier"), Site(), 0)
            awaited = Call.of(what, awaited.head, 0.0, threading.get_ident())
        if finding := self._stopper.finding_for(awaited, self._stopper.spared_threads()):
            self._raise(
                finding, "" if self._stopper.fatal else self._torchs_words(awaited), awaited
            )

    def raise_if_undelivered(self) -> None:
        if self._stopper.fatal and not (
            self._stopper.interrupter.delivered or self._stopper.spared_threads()
        ):
            self._raise(self._stopper.fatal)

    def explain(self, failure: BaseException, failed: list[Call]) -> None:
        if isinstance(failure, DistributedError) or is_interruption(failure):
            return
        for call in self._recorder.unfinished():
            call.interrupted = False

        def explained() -> dict[Call, Finding]:
            return {
                call: found for call in failed if (found := self._stopper.finding_for(call, set()))
            }

        if failed and not explained():
            if wake := self._stopper.to_monitor:
                wake(None)
                self._await(explained)
            elif diagnosis := self._stopper.explain_unwatched():
                self._stopper.act_alone(Verdict(diagnosis))
        if self._stopper.fatal:
            self._raise(self._stopper.fatal)
        if found := explained():
            call, finding = found.popitem()
            self._recorder.forget(call)  # Each of the others may yet have a wait of its own.
            self._raise(finding, self._torchs_words(call, str(failure).partition("\n")[0]), call)
