"""Add to a diagnosis what a program acts on: the machines, the step, and `retry`."""

import re
from collections.abc import Mapping

from safe_dist._diagnose.wording.phrases import frames_of
from safe_dist._model.attempts import position_of, stage_of
from safe_dist._model.finding import Diagnosis
from safe_dist._model.snapshot import Snapshot

_HARDWARE = re.compile(
    r"uncorrectable (ECC|NVLink) error|\bXid\b|fallen off the bus|GPU is lost|busy or unavailable"
    r"|ncclRemoteError|ncclSystemError|Input/output error|Stale file handle"
)


def _by_accident(snapshot: Snapshot) -> bool:
    """Return whether the rank left on a hardware error, or from a signal handler."""
    signalled = any(frame.function in snapshot.handlers for frame in frames_of(snapshot.left_at))
    return signalled or bool(_HARDWARE.search(snapshot.error))


def with_circumstances(diagnosis: Diagnosis, ranks: Mapping[int, Snapshot]) -> Diagnosis:
    """Return the diagnosis with its hosts, step and `retry` filled in, where it lacks them."""
    blamed = [ranks[rank] for rank in diagnosis.culprits if rank in ranks]
    if not diagnosis.hosts:
        diagnosis = diagnosis._replace(hosts=tuple(sorted({s.host for s in blamed if s.host})))
    if diagnosis.step is None:
        counted = ([s.training.steps for s in some] for some in (blamed, ranks.values()))
        steps = (min(filter(None, counts), default=None) for counts in counted)
        diagnosis = diagnosis._replace(step=next(filter(None, steps), None))
    if diagnosis.stage is None:
        stage = stage_of(ranks.values(), blamed or ranks.values())
        diagnosis = diagnosis._replace(stage=stage, position=position_of(blamed or ranks.values()))
    left = diagnosis.code in ("rank-crashed", "rank-exited")
    if left and diagnosis.retry_override is None and any(map(_by_accident, blamed)):
        diagnosis = diagnosis._replace(retry_override=True)
    return diagnosis
