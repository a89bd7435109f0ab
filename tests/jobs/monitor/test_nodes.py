"""Real ranks on nodes that are only folders: each has a monitor, and they talk by the store."""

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
def test_a_rank_is_heard_after_the_one_that_started_its_monitor_has_stopped(fate):
    def body(rank):
        trio = dist.new_group([0, 1, 3])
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


def coordinator():
    """A rank asks the store who has the lease."""
    journal = next(Path(os.environ["TMPDIR"]).rglob("*.journal"))
    run = journal.stem.removeprefix(layout.PREFIX).rpartition("-")[0]
    with contextlib.closing(TcpClient("127.0.0.1", int(os.environ["MASTER_PORT"]))) as client:
        return client.peek(f"{run}/lease").partition(b":")[0]


def monitor_of(job, variables):
    mark = f"TMPDIR={variables['TMPDIR']}\0".encode()
    (pid,) = (p for p in job.monitors if mark in Path(f"/proc/{p}/environ").read_bytes())
    return pid


def test_another_monitor_coordinates_after_the_coordinator_has_stopped():
    def body(rank):
        first, second = dist.new_group([0, 1]), dist.new_group([2, 3])
        if rank == 1:
            signal_ready()
            dist.barrier(first)  # This is the only suspicion, so rank 1's monitor takes the lease.
        while rank == 0 and coordinator() != b"1":
            time.sleep(0.05)
        wait_for("go")
        try:
            dist.barrier(second) if rank == 2 else dist.all_reduce(torch.ones(1), group=second)
        except safe_dist.DistributedError as error:
            Path(f"told-{rank}-{error.finding.code}").touch()
        time.sleep(60)

    machines = on_machines([0, 1, 2, 3])
    with Job(body, 4, env=machines) as job:
        job.ready()
        job.signal_monitor(monitor_of(job, machines(1)), signal.SIGSTOP)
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
