"""Adapt safe_dist to Accelerate, through its config file or a call of `install`."""

from typing import Any as _Any

from _safe_dist_shared import debug as _debug
from _safe_dist_shared import switch as _switch

__all__ = ["install"]


def install(**settings: _Any) -> None:
    """Call `safe_dist.install`, and run Accelerate's main-process work in sections.

    Call it before `Accelerator()` or `notebook_launcher`. Called later, it attaches to the group.
    """
    # Not at the top: every import of Accelerate imports this package, before Accelerate is whole.
    from accelerate import PartialState

    import safe_dist
    from safe_dist_accelerate._state import adapt

    safe_dist.install(**settings)
    if _switch() is False:
        _debug("Accelerate is left as it is: SAFE_DIST is off")
    else:
        adapt(PartialState)
