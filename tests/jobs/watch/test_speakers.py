"""Real ranks on machines that are only folders: ranks that share no journals talk by the store."""

import contextlib
import os
import signal
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from jobs import Job, on_machines, signal_ready

import safe_dist
from safe_dist._journal import layout
from safe_dist._store.tcp import TcpClient


def wait_for(name):
    signal_ready()
    while not os.path.exists(name):
        time.sleep(0.02)


@pytest.mark.parametrize("fate", [signal.SIGSTOP, signal.SIGKILL])
def test_a_rank_is_heard_after_its_speaker_has_stopped(fate):
    def body(rank):
        trio = dist.new_group([0, 1, 3])
        time.sleep(1)  # Rank 3 has left the talking to rank 2 by then.
        wait_for("go")
        try:
            dist.barrier(trio) if rank == 3 else dist.all_reduce(torch.ones(1), group=trio)
        except safe_dist.DistributedError as error:
            Path(f"told-{rank}-{error.finding.code}-{error.finding.culprits}").touch()

    with Job(body, 4, env=on_machines([0, 0, 1, 1])) as job:
        job.ready()
        job.signal(2, fate)
        (job.folder / "go").touch()
        job.until(lambda: len(list(job.folder.glob("told-*"))) == 3)
    told = sorted(path.name for path in job.folder.glob("told-*"))
    assert told == [f"told-{rank}-collective-mismatch-[3]" for rank in (0, 1, 3)], job.output


def leader():
    """A rank asks the store who has the lease."""
    journal = next(Path(os.environ["TMPDIR"]).rglob("*.journal"))
    run = journal.stem.removeprefix(layout.PREFIX).rpartition("-")[0]
    with contextlib.closing(TcpClient("127.0.0.1", int(os.environ["MASTER_PORT"]))) as client:
        return client.peek(f"{run}/lead").partition(b":")[0]


@pytest.mark.parametrize("fate", [signal.SIGSTOP, signal.SIGKILL])
def test_the_next_rank_leads_after_the_leader_has_stopped(fate):
    def body(rank):
        pair = dist.new_group([2, 3])
        # Rank 2's wait is the only suspicion, so its speaker takes the lead.
        while rank == 0 and leader() != b"1":
            time.sleep(0.05)
        signal_ready() if rank == 2 else wait_for("go")
        try:
            dist.barrier(pair) if rank == 2 else dist.all_reduce(torch.ones(1), group=pair)
        except safe_dist.DistributedError as error:
            Path(f"told-{rank}-{error.finding.code}").touch()
        time.sleep(60)

    with Job(body, 4, env=on_machines([0, 1, 1, 2])) as job:
        job.ready()
        job.signal(1, fate)
        (job.folder / "go").touch()
        job.until(lambda: len(list(job.folder.glob("told-*"))) == 2)
    told = sorted(path.name for path in job.folder.glob("told-*"))
    assert told == [f"told-{rank}-collective-mismatch" for rank in (2, 3)], job.output


def test_a_mismatch_that_keeps_nobody_waiting_is_found_between_machines():
    def body(rank):
        dist.all_reduce(torch.ones(1), dist.ReduceOp.MAX if rank > 3 else dist.ReduceOp.SUM)
        while True:
            time.sleep(0.05)
            dist.barrier()

    with Job(body, 5, env=on_machines([0, 0, 1, 1, 2]), grace=1) as job:
        outcome = job.finish()
    assert all(outcome.statuses), outcome.output
    (finding,) = outcome.findings
    assert (finding["code"], finding["culprits"]) == ("collective-mismatch", [4])
    assert outcome.output.count(finding["text"]) == 3  # Each machine's log has it once.


def test_ranks_that_are_parked_at_a_frozen_store_exit_as_usual():
    def body(rank):
        dist.barrier()
        time.sleep(1)
        wait_for("go")

    with Job(body, 3, env=on_machines([0, 1, 2]), whole_exit=True) as job:
        job.ready()
        job.signal(0, signal.SIGSTOP)
        (job.folder / "go").touch()
        job.until(lambda: None not in job.statuses[1:])
        assert job.statuses[1:] == [0, 0], job.output
        assert "Traceback" not in job.output and "frame #" not in job.output
