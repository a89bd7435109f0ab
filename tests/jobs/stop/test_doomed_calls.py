"""Whoever waits for a doomed call gets `DistributedError`, and never the backend's own error."""

import json
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from jobs import run
from models import SlowSamples, wrapped
from torch.utils.data import DataLoader

import safe_dist


def until_the_calls_are_cut(*_):
    while not list(Path().glob("safe_dist_reports/*/trace-0.jsonl")):
        time.sleep(0.05)
    time.sleep(0.5)


@pytest.mark.parametrize("attempt", ["late", *range(5)])
def test_backward_while_a_peer_stalls_in_its_loader(attempt):
    """The thread that cuts the call and the script's wake at once. A late script always loses."""

    def body(rank, late):
        model = wrapped()
        for step, batch in enumerate(DataLoader(SlowSamples(4, 0, stuck_at=2 if rank else None))):
            if late and step == 2:
                batch.requires_grad_().register_hook(until_the_calls_are_cut)
                batch = batch.clone()  # The hook then runs after DDP has issued its call.
            model(batch).sum().backward()

    def error_file(rank):
        return {"TORCHELASTIC_ERROR_FILE": f"error-{rank}.json"}

    outcome = run(body, args=[attempt == "late"], env=error_file, timeout=2, grace=0.2)
    finding = outcome.stopped("rank-stalled", [1])
    assert "DistributedError: [rank-stalled]" in outcome.output, outcome.output
    assert "pair closure" not in outcome.output
    root_cause = json.loads((outcome.folder / "error-0.json").read_text())
    assert finding["summary"] in root_cause["message"]["message"]


def test_each_of_several_waits_that_come_after_the_error():
    def body(rank):
        if rank:
            return until_the_calls_are_cut()
        works = [dist.all_reduce(torch.ones(1), async_op=True) for _ in range(4)]
        until_the_calls_are_cut()
        for work in works:
            with pytest.raises(safe_dist.DistributedError, match="rank-stalled"):
                work.wait()
        return "all raised"

    outcome = run(body, timeout=2)
    assert outcome.results == ["all raised", None], outcome.output
