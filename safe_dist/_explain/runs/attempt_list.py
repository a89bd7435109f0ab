"""List the attempts of a job that was restarted."""

import contextlib
from collections.abc import Iterable, Sequence
from pathlib import Path

from safe_dist._model import attempts
from safe_dist._model.attempts import Attempt
from safe_dist._model.codec import UnreadableError
from safe_dist._model.codes import NO_FAULT, UNKNOWN
from safe_dist._model.finding import Diagnosis
from safe_dist._report.attempt_files import ATTEMPT_GLOB, load_attempt
from safe_dist._report.calls import one_line

_ENDINGS = {
    attempts.STARTED: "has no end on record",
    attempts.FINISHED: "ran to its end",
    attempts.SIGNALLED: "got SIGTERM",
    attempts.REFUSED: "was refused, since the fault had recurred",
}


def up_to(last: Attempt, files: Iterable[Path]) -> list[Attempt]:
    """Return the attempts of `last`'s job that have a record among the files, oldest first."""
    records = []
    for path in files:
        with contextlib.suppress(OSError, UnreadableError):
            records += [load_attempt(path)] if path.match(ATTEMPT_GLOB) else []
    return [*attempts.before(last.launch, records), last]


def _outcome(attempt: Attempt) -> str:
    if attempt.ending == attempts.FAILED and (diagnosis := attempt.diagnosis):
        return f"error[{diagnosis.code}]: {diagnosis.summary}"
    return _ENDINGS.get(attempt.ending, "ended with no finding")


def as_text(listed: Sequence[Attempt]) -> str:
    rows = (one_line(f"{n}. {one.run}: {_outcome(one)}") for n, one in enumerate(listed, 1))
    return "\n  ".join(["attempts:", *rows])


def as_json(attempt: Attempt) -> dict[str, object]:
    diagnosis = attempt.diagnosis
    fault = {key: diagnosis and getattr(diagnosis, key) for key in ("code", "summary", "step")}
    return {"run": attempt.run, "ending": attempt.ending, **fault}


def diagnose(attempt: Attempt) -> Diagnosis:
    """Return what an attempt's record says, for a run that left nothing else."""
    told = f"the attempt {_outcome(attempt)}"
    if attempt.ending == attempts.FINISHED:
        return Diagnosis(NO_FAULT, (), f"no sign of a fault: {told}")
    return attempt.diagnosis or Diagnosis(UNKNOWN, (), f"no trace or journal is at hand: {told}")
