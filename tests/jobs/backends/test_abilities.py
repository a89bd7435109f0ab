"""torch's timeout is lengthened only where a call's end can be seen, and the call cut short."""

import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from setups import BOUND, GLOO, LEGACY, NCCL, on, set_timeout, start, total

from safe_dist._rank.backends.generic import Ability
from safe_dist._rank.backends.gloo import Gloo
from safe_dist._rank.session import Session
from safe_dist._rank.torch_api import c10d
from safe_dist._rank.trace.groups import LONG_TIMEOUT

TIMEOUT = 20
NOTICE = "keep torch's timeout"


def timeouts_after_a_call():
    groups = [dist.group.WORLD, dist.new_group(timeout=timedelta(seconds=TIMEOUT))]
    assert list(map(total, groups)) == [2, 2]
    return [c10d.group_timeout(group).total_seconds() for group in groups]


def assert_torch_keeps_the_timeout(outcome, reason):
    assert outcome.healthy().results == [[TIMEOUT, TIMEOUT]] * 2
    assert outcome.output.count(NOTICE) == 1 and reason in outcome.output, outcome.output


@on(GLOO, NCCL, BOUND)
def test_with_both_abilities_the_timeout_is_lengthened(setup):
    def body(rank):
        start(rank, TIMEOUT)
        return timeouts_after_a_call()

    outcome = setup.run(body).healthy()
    assert outcome.results == [[LONG_TIMEOUT.total_seconds()] * 2] * 2
    assert NOTICE not in outcome.output


@on(GLOO)
def test_a_backend_that_cannot_be_interrupted(setup):
    def body(rank):
        Gloo.can_unblock = lambda _: Ability(obstacle="this transport cannot be interrupted")
        start(rank, TIMEOUT)
        return timeouts_after_a_call()

    assert_torch_keeps_the_timeout(setup.run(body), "this transport cannot be interrupted")


@on(NCCL)
def test_blocking_waits(setup):
    def body(rank):
        start(rank, TIMEOUT)
        return timeouts_after_a_call()

    outcome = setup.run(body, env={"TORCH_NCCL_BLOCKING_WAIT": "1"})
    assert_torch_keeps_the_timeout(outcome, "TORCH_NCCL_BLOCKING_WAIT")


@on(NCCL, BOUND)
@pytest.mark.parametrize("variable_stays", [True, False])
def test_a_flight_recorder_that_is_off(setup, variable_stays):
    def body(rank, variable_stays):
        os.environ["TORCH_FR_BUFFER_SIZE"] = "0"
        torch._C._distributed_c10d._dump_nccl_trace(False, False, False)  # This fixes its size.
        if not variable_stays:
            del os.environ["TORCH_FR_BUFFER_SIZE"]
        start(rank, TIMEOUT)
        timeouts = timeouts_after_a_call()
        set_timeout(2)
        total()
        time.sleep(4)
        return timeouts

    outcome = setup.run(body, 2, variable_stays)
    if LEGACY and torch.__version__ >= "2.8":
        assert_torch_keeps_the_timeout(outcome, "Flight Recorder off")
    else:  # Every call returns a `Work`.
        assert outcome.healthy().results == [[LONG_TIMEOUT.total_seconds()] * 2] * 2


@on(GLOO, NCCL)
def test_a_script_that_changes_the_timeout_and_puts_back_what_it_had_read(setup):
    def body(rank):
        start(rank, TIMEOUT)
        total()
        traces = Session.current.recorder.traces
        before = c10d.group_timeout(dist.group.WORLD).total_seconds()
        seen = []
        for seconds in (5, before):
            set_timeout(seconds)
            assert c10d.group_timeout(dist.group.WORLD) == LONG_TIMEOUT
            seen.append(traces.timeout(traces.default))
        return seen

    assert setup.run(body).healthy().results == [[5, TIMEOUT]] * 2
