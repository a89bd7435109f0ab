"""A rule declares the evidence that it needs, so that one table serves every kind of input."""

import enum
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from safe_dist._diagnose.job import Job
from safe_dist._model import codec
from safe_dist._model.finding import Diagnosis
from safe_dist._model.snapshot import Snapshot

if TYPE_CHECKING:
    from safe_dist._diagnose import Assessment
    from safe_dist._diagnose.inquiry import Inquiry

_T = TypeVar("_T")


class Evidence(enum.IntEnum):
    """How much is known about a job. Each level includes those below it."""

    DUMP = 1
    """The calls alone, as in a Flight Recorder dump."""
    JOURNAL = 2
    """Also each rank's last state, progress and samples, as in a journal or a saved trace."""
    LIVE = 3
    """Also the job's settings, and ranks that can be asked for details."""


class Rule(NamedTuple):
    """One row of the table of rules. Only a check's rule has a use for the last three fields."""

    needs: Evidence
    diagnose: Callable[["Assessment"], Diagnosis | Iterator[Diagnosis] | None]
    suspicious: Callable[[Snapshot, Sequence[Snapshot], "Inquiry"], bool] = lambda *_: False
    """Whether the heartbeats of a rank and of its ring peers are worth a job-wide scan."""
    delays_exit: Callable[[Sequence[Snapshot]], bool] = lambda _: False
    """Whether these ranks may yet have a finding, which the first one's exit could lose."""
    second_look: Callable[[Job], dict[str, int]] = lambda _: {}
    """The focus of the details that would complete the diagnosis."""


def reading(snapshot: Snapshot, code: str, kind: type[_T]) -> _T | None:
    """Return the sample of a check that has no field of its own in `Snapshot`."""
    return codec.decode_or_none(kind, dict(snapshot.readings).get(code))
