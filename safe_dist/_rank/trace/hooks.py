"""The callbacks by which the tap reaches the rest of the rank, on the calling thread."""

from collections.abc import Callable
from typing import Any, NamedTuple

from safe_dist._model.finding import Diagnosis
from safe_dist._rank.trace.pending import Call, Description


class Hooks(NamedTuple):
    admit: Callable[[Description], None]
    """Raise if a call must not go ahead."""
    raise_if_doomed: Callable[[Call], None]
    explain: Callable[[BaseException, list[Call]], None]
    """Raise the finding, if there is one, in place of torch's error about these calls."""
    compare_first: Callable[[Call, bool], None]
    retract: Callable[[Call], None]
    before_wrap: Callable[[Any, bool], None]
    report: Callable[[Diagnosis], None]
    """Report a finding that the rank has made by itself."""
    stand_down: Callable[[str], None]
    lose_monitor: Callable[[str], None]
    section_opened: Callable[[str, float], None]
