"""Rank 0 suggests the compiled tap only where it would help."""

import time

import pytest
import taps
import torch
import torch.distributed as dist
from jobs import run

NO_BUILD = {"SAFE_DIST_TAP": "auto", "XDG_CACHE_HOME": str(taps.WITHOUT_A_BUILD)}


def busy_job(rank, call, old_enough):
    from safe_dist._rank.session import Session
    from safe_dist._rank.trace import cost_notice

    cost_notice._SAVING_PER_CALL_S = 1.0
    if old_enough:
        cost_notice._MIN_JOB_AGE_S = 0.0
    for _ in range(20):
        dist.barrier() if call == "barrier" else dist.all_reduce(torch.ones(1))
    snapshots = Session.current.snapshots
    for _ in range(3):
        before = snapshots.now
        while snapshots.now == before:
            time.sleep(0.02)


@pytest.mark.parametrize(
    ("call", "old_enough", "tap", "notices"),
    [
        ("all_reduce", True, None, 1),
        ("all_reduce", False, None, 0),
        ("barrier", True, None, 0),
        ("all_reduce", True, "python", 0),
        ("all_reduce", True, "compiled", 0),
    ],
)
def test_the_notice(call, old_enough, tap, notices):
    env = taps.variables(tap) if tap else NO_BUILD
    outcome = run(busy_job, args=[call, old_enough], env=env).healthy()
    assert outcome.output.count("safe-dist build-tap") == notices, outcome.output
