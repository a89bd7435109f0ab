"""gloo as on Windows and macOS, where no call can be cut short."""

import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from jobs import marked_lines, run

import safe_dist
from safe_dist._rank.backends import gloo
from safe_dist._rank.torch_api import c10d


def start(seconds):
    gloo.transport = lambda: "UV"
    safe_dist.init("gloo", timeout=seconds, grace=0.5)


def test_torch_keeps_its_timeout_and_the_user_is_told_once():
    def body(rank):
        start(7)
        dist.barrier(dist.new_group())
        return c10d.group_timeout(dist.group.WORLD) == timedelta(seconds=7)

    outcome = run(body, start=None).healthy()
    assert outcome.results == [True, True]
    assert outcome.output.count("cannot be interrupted on its UV transport") == 1


@pytest.mark.parametrize("working", [False, True])
def test_a_call_that_torch_times_out_names_the_rank_that_never_came(working):
    def body(rank, working):
        start(3)
        dist.barrier()
        for _ in range(6000 * rank):
            time.sleep(0.1)  # HERE
            if working:
                safe_dist.progress()
        dist.all_reduce(torch.ones(1))

    outcome = run(body, args=[working], start=None)
    outcome.stopped("wait-limit" if working else "rank-stalled", [1], *marked_lines(body))
    assert "DistributedError" in outcome.output


def test_a_mismatch_is_reported_at_once_and_raised_at_torchs_timeout():
    def body(rank):
        start(5)
        dist.all_reduce(torch.ones(1)) if rank else dist.recv(torch.ones(1), 1)

    outcome = run(body, start=None)
    outcome.stopped("deadlock", None, "recv", "all_reduce")
    assert outcome.output.count("DistributedError: [deadlock]") == 2
