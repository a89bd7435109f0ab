"""A callback hears of each finding on every rank, and cannot harm the job."""

import os
import signal
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from jobs import marked_lines, run

import safe_dist


def note(rank, word):
    with open(f"heard-{rank}", "a") as file:
        file.write(word + "\n")


def heard(outcome):
    return [path.read_text().split() for path in sorted(outcome.folder.glob("heard-*"))]


async def coroutine(finding):
    pass


@pytest.mark.parametrize("wrong", [None, "notify", coroutine])
def test_what_cannot_be_called_back_is_refused(wrong):
    with pytest.raises(TypeError, match="on_finding needs a plain function"):
        safe_dist.on_finding(wrong)


def test_each_finding_comes_once_and_before_the_error_though_another_callback_raises():
    def body(rank):
        @safe_dist.on_finding
        def broken(finding):
            raise KeyError("no token")  # HERE

        @safe_dist.on_finding
        def slow(finding):
            time.sleep(1.5 * (finding.severity == "error"))
            note(rank, finding.code)

        assert safe_dist.on_finding(slow) is slow
        safe_dist.init("gloo", grace=0.3, check_finite=True)
        dist.all_reduce(torch.tensor([float("nan") if rank else 1.0]))
        while not Path(f"heard-{rank}").exists():
            time.sleep(0.05)
        try:
            dist.barrier() if rank else dist.broadcast(torch.ones(1), 1)
        finally:
            note(rank, "raised")

    outcome = run(body, start=None)
    assert heard(outcome) == [["non-finite", "collective-mismatch", "raised"]] * 2, outcome.output
    assert outcome.statuses == [1, 1]
    assert outcome.output.count("on_finding callback") == 1
    assert "broken raised KeyError: 'no token' at " in outcome.output
    assert marked_lines(body)[0] in outcome.output


def test_one_that_hangs_holds_up_neither_the_others_nor_the_watchdog_nor_the_end():
    def body(rank):
        safe_dist.on_finding(lambda finding: time.sleep(600))
        safe_dist.on_finding(lambda finding: note(rank, finding.code))
        dist.all_reduce(torch.tensor([float("nan")]))
        while not Path(f"heard-{rank}").exists():
            time.sleep(0.05)
        safe_dist.check_same({"seed": rank})

    outcome = run(body, grace=0.3, section_timeout=1.5, check_finite=True)
    assert heard(outcome) == [["non-finite", "value-mismatch"]] * 2, outcome.output
    assert outcome.statuses == [1, 1]
    assert outcome.output.count("has not returned in 1.5s") == 1, outcome.output


def test_a_refused_launch_is_heard_of_despite_the_launchers_sigterm():
    def body(rank):
        @safe_dist.on_finding
        def slow(finding):
            if rank == 0:
                os.kill(os.getpid(), signal.SIGTERM)
                time.sleep(0.3)
            note(rank, finding.code)

        os.environ["WORLD_SIZE"] = str(2 + rank)
        safe_dist.init("gloo")

    outcome = run(body, start=None)
    assert heard(outcome) == [["launch-mismatch"]] * 2, outcome.output
    assert outcome.statuses == [-signal.SIGTERM, 1]


def test_a_rank_that_was_leaving_in_good_order_hears_too():
    def body(rank):
        @safe_dist.on_finding
        def slow(finding):
            time.sleep(1)
            note(rank, finding.code)

        dist.barrier()
        if rank:
            raise SystemExit
        dist.barrier()

    outcome = run(body)
    assert heard(outcome) == [["rank-exited"]] * 2, outcome.output
    assert outcome.statuses == [1, 0]
