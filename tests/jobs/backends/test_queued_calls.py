"""A script that runs far ahead of its GPU leaves no object behind for each call."""

import gc
import time

import pytest
import taps
import torch
import torch.distributed as dist
from setups import BOUND, NCCL, on, start, total
from torch.distributed import _functional_collectives as functional

from safe_dist._rank.session import Session
from safe_dist._rank.trace.pending import Call

CALLS = 300


@on(NCCL, BOUND)
@pytest.mark.parametrize("tap", ["python", "compiled"])
def test_queued_calls_are_not_objects_and_all_are_seen_to_end(setup, tap):
    def body(rank):
        start(rank)
        recorder = Session.current.recorder

        def drain():
            torch.cuda.synchronize()
            deadline = time.monotonic() + 20
            while recorder.unfinished() and time.monotonic() < deadline:
                time.sleep(0.05)
            return len(recorder.unfinished(everything=True))

        total()
        drain()
        time.sleep(3 * rank)  # Until then none of rank 0's calls can finish.
        value = torch.zeros(1)
        for _ in range(CALLS // 2):
            dist.all_reduce(value)
            functional.all_reduce(value, "sum", dist.group.WORLD).wait()
        recorder.unfinished()
        objects = sum(type(each) is Call for each in gc.get_objects())
        return objects, drain()

    for objects, left in setup.run(body, limit=90, env=taps.variables(tap)).healthy().results:
        assert objects < CALLS // 10
        assert left == 0
