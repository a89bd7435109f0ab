"""An `on_finding` callback comes before the abort, and is never handed garbage by one."""

import io
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from setups import NCCL, on, start, total

import safe_dist

WORK = {
    "posts": lambda value: time.sleep(2),
    "reads": lambda value: value.item(),
    "keeps the GIL": lambda value: torch.save(value, io.BytesIO()),
}


def waits_for_a_crashed_rank(rank, work):
    value = torch.ones(1)

    def callback(finding):
        WORK[work](value)
        Path("called").touch()

    if rank == 0:
        safe_dist.on_finding(callback)
    total()
    if rank == 1:
        time.sleep(0.5)
        raise ValueError("bad batch")
    try:
        dist.all_reduce(value)
        torch.cuda.synchronize()
        Path("ran-on").touch()
    finally:
        Path("finally").write_text(Path("called").read_text())


@on(NCCL)
def test_a_callback_outlasts_the_grace_and_the_script_then_gets_its_error(setup):
    def body(rank):
        start(rank, grace=0.5)
        waits_for_a_crashed_rank(rank, "posts")

    outcome = setup.run(body)
    outcome.stopped("rank-crashed", [1])
    assert list(outcome.files) == ["called", "finally"], outcome.output


@on(NCCL)
@pytest.mark.parametrize("work", ["reads", "keeps the GIL"])
def test_one_that_waits_for_the_doomed_call_is_ended_no_later_than_by_stock_torch(setup, work):
    def body(rank, work):
        start(rank, 5, grace=0.5)
        waits_for_a_crashed_rank(rank, work)

    outcome = setup.run(body, 2, work)
    outcome.stopped("rank-crashed", [1])
    assert not outcome.files, outcome.output
