"""Say once that the compiled tap would help, if the Python tap takes over 1% of the job's time."""

import functools
import logging
import os
import sys

from safe_dist import _log
from safe_dist._settings import wants_python_tap

_SAVING_PER_CALL_S = 20e-6
"""Less than the compiled tap saved on any machine measured, so that the estimate errs low."""
_MIN_SHARE_OF_TIME = 0.01
_MIN_JOB_AGE_S = 60.0


def check(cacheable_calls: int, job_age_s: float) -> None:
    """Give the notice if `cacheable_calls` have cost too much of the job's time so far."""
    cost_s = cacheable_calls * _SAVING_PER_CALL_S
    if job_age_s >= _MIN_JOB_AGE_S and cost_s > _MIN_SHARE_OF_TIME * job_age_s:
        _say_once()


@functools.cache
def _say_once() -> None:
    if sys.platform == "linux" and not wants_python_tap(os.environ):
        _log.say(
            "this job makes so many calls that tracing them in Python takes over 1% of its time; "
            "run `safe-dist build-tap` once to remove most of that",
            logging.INFO,
        )
