"""The one table of rules, for live jobs, journals and Flight Recorder dumps."""

import importlib
from collections.abc import Callable
from typing import TypeVar

from safe_dist import _log
from safe_dist._checks import Check
from safe_dist._diagnose.rule import Evidence, Rule
from safe_dist._diagnose.rules import (
    call_sites,
    deadlock,
    departures,
    frozen,
    groups,
    mismatch,
    stalls,
)

_T = TypeVar("_T")

ERRORS = (
    Rule(Evidence.JOURNAL, lambda a: groups.group_mismatch(a.job)),
    Rule(Evidence.JOURNAL, lambda a: groups.gpu_conflict(a.job)),
    Rule(Evidence.DUMP, lambda a: mismatch.collective_mismatch(a.job)),
    Rule(Evidence.JOURNAL, lambda a: departures.departure(a.job, a.conditions.store_host)),
    Rule(Evidence.JOURNAL, lambda a: stalls.failed_link(a.job)),
    Rule(Evidence.JOURNAL, lambda a: deadlock.deadlock(a.job)),
    Rule(
        Evidence.JOURNAL,
        lambda a: stalls.overdue(a.job, a.timings, a.conditions.max_wait, a.conditions.cut_off),
    ),
    Rule(Evidence.JOURNAL, lambda a: departures.early_read(a.job)),
    Rule(Evidence.LIVE, lambda a: frozen.overdue(a.job, a.conditions.section_timeout)),
)
"""In order of cause: each rule's fault would also set off the rules after it."""

WARNINGS = (Rule(Evidence.JOURNAL, lambda a: iter(call_sites.call_site_mismatch(a.job))),)
"""The rules of `CHECKS` follow these."""

_failed_checks: set[str] = set()


def ask(check: Check, question: Callable[[Rule], _T]) -> _T | None:
    """Import a check's rule and apply `question` to it. A rule that raises is not asked again."""
    if check.code in _failed_checks:
        return None
    try:
        return question(importlib.import_module(check.rule).RULE)
    except Exception as error:
        _failed_checks.add(check.code)
        _log.say(f"{check.code} is turned off: its rule failed: {error!r:.200}")
        return None
