"""Stopping a job spares the work that saves a run."""

import contextlib
import ctypes
import os
import signal
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from jobs import Job, compare, on_machines, run, run_torchrun, signal_ready

import safe_dist
from safe_dist import _other_process


class Slow:
    """This stands for a large checkpoint."""

    def __init__(self, seconds, keep_the_gil=False):
        self.seconds = seconds
        self.keep_the_gil = keep_the_gil

    def __reduce__(self):
        end = time.monotonic() + self.seconds
        while time.monotonic() < end:
            ctypes.PyDLL(None).sleep(self.seconds) if self.keep_the_gil else time.sleep(0.05)
        return int, ()


def deadlock(group=None):
    """Ranks 1 and 2 wait for each other, which is fatal to the whole job."""
    dist.recv(torch.empty(1), 3 - dist.get_rank(), group)


def in_a_section(seconds):
    with safe_dist.section("upload"):
        time.sleep(seconds)


def in_torch_save(seconds):
    torch.save(Slow(seconds), "last.pt")


def in_a_background_save(seconds):
    saver = threading.Thread(target=in_torch_save, args=[seconds])
    saver.start()
    saver.join()


def in_local_code(seconds):
    time.sleep(seconds)


@pytest.mark.parametrize("work", [in_local_code, in_a_section, in_torch_save, in_a_background_save])
@pytest.mark.parametrize("machines", [[0, 0, 0], [0, 1, 1]])
def test_the_ranks_that_were_failed_early_stay_until_the_job_is_at_rest(work, machines):
    def body(rank, work):
        dist.all_gather_object(pids := [0] * 3, os.getpid())
        if rank:
            deadlock()
        if work != "in_local_code":
            with contextlib.suppress(safe_dist.DistributedError):
                dist.barrier()
        globals()[work](4)
        Path("peers").write_text(str(sum(map(_other_process.is_running, pids))))

    outcome = run(body, 3, args=[work.__name__], env=on_machines(machines), grace=0.5)
    assert all(outcome.statuses), outcome.output
    assert (outcome.folder / "peers").read_text() == "3", outcome.output


def test_they_stay_no_longer_than_stock_torch_would_have_left_them_waiting():
    def body(rank):
        deadlock() if rank else time.sleep(600)

    with Job(body, 3, timeout=3) as job:
        job.until(lambda: None not in job.statuses[1:])
        assert job.statuses == [None, 1, 1] and "error[deadlock]" in job.output


def test_local_code_gets_no_exception_until_its_next_call():
    def body(rank):
        if rank:
            deadlock()
        for _ in range(50):
            time.sleep(0.05)
        with pytest.raises(safe_dist.DistributedError):
            dist.barrier()
        return "undisturbed"

    outcome = run(body, 3)
    outcome.stopped("deadlock")
    assert outcome.results == ["undisturbed"]


def test_a_section_is_waited_for_only_up_to_its_limit():
    def body(rank):
        if rank:
            deadlock()
        with safe_dist.section("upload", "2s"):
            with contextlib.suppress(safe_dist.DistributedError):
                dist.barrier()
            time.sleep(600)

    with Job(body, 3) as job:
        job.until(lambda: None not in job.statuses[1:])
        assert job.statuses == [None, 1, 1] and "error[deadlock]" in job.output


def test_a_doomed_call_raises_inside_a_section_too():
    def body(rank):
        with safe_dist.section("evaluate"):
            dist.recv(torch.empty(1), 1 - rank)

    run(body).stopped("deadlock")


@pytest.mark.patient
def test_under_torchrun_the_others_stay_until_the_save_is_whole():
    def body(rank):
        if rank:
            try:
                deadlock()
            finally:
                dist.destroy_process_group()
        torch.save(Slow(5), "last.pt")
        Path("peers").write_text(str([p.name for p in Path().glob("pid-*") if lives(p)]))

    outcome = run_torchrun(body, 3, grace=0)
    outcome.stopped("deadlock")
    assert (outcome.folder / "peers").read_text().count("pid-") == 3


def lives(pid_file):
    return Path("/proc", pid_file.name.removeprefix("pid-")).exists()


@pytest.mark.parametrize("keep_the_gil", [False, True])
def test_the_others_stay_for_a_save_that_begins_as_the_error_is_raised(keep_the_gil):
    def body(rank, keep_the_gil):
        dist.all_gather_object(pids := [0] * 3, os.getpid())
        try:
            dist.barrier() if rank == 1 else dist.all_reduce(torch.ones(1))
        finally:
            if rank == 2:
                with safe_dist.section("save") if keep_the_gil else contextlib.nullcontext():
                    torch.save(Slow(5, keep_the_gil), "last.pt")
                Path("peers").write_text(str(sum(map(_other_process.is_running, pids))))

    outcome = run(body, 3, args=[keep_the_gil])
    outcome.stopped("collective-mismatch")
    assert (outcome.folder / "peers").read_text() == "3"


@pytest.mark.patient
def test_a_distributed_save_finishes_on_its_own_group():
    def body(rank):
        import torch.distributed.checkpoint as checkpoint

        state = {"weights": torch.ones(2), f"slow{rank}": Slow(3)}
        saved = checkpoint.async_save(state, checkpoint_id="last", process_group=dist.new_group())
        with contextlib.suppress(safe_dist.DistributedError):
            dist.recv(torch.empty(1), 1 - rank)
        saved.result()
        return Path("last/.metadata").exists()

    outcome = run(body, grace=0.5, limit=90)
    assert all(outcome.statuses) and outcome.results == [True, True], outcome.output


def test_a_preempted_job_saves_in_its_handler_whoever_else_has_gone():
    def body(rank):
        def preempted(*_):
            if rank == 0:
                torch.save(Slow(3), "last.pt")
            sys.exit()

        signal.signal(signal.SIGTERM, preempted)
        signal_ready()
        time.sleep(600 * (rank < 2))
        dist.barrier()

    def preempt(job):
        job.ready()
        time.sleep(0.3)
        job.signal_all(signal.SIGTERM)

    assert compare(body, 3, during=preempt, grace=0.2).same().statuses == [0, 0, 0]


@pytest.mark.patient
@pytest.mark.parametrize("crashing", [[1], [0, 1]])
def test_a_background_save_outlives_an_uncaught_exception(crashing):
    def body(rank, crashing):
        import torch.distributed.checkpoint as checkpoint

        state = {"weights": torch.ones(2), f"slow{rank}": Slow(2.5 * rank)}
        saved = checkpoint.async_save(
            state, checkpoint_id="tmp/last", process_group=dist.new_group()
        )
        if rank in crashing:
            raise KeyError
        saved.result()

    outcome = compare(body, args=[crashing], limit=90).same()
    assert (outcome.folder / "tmp/last/.metadata").exists(), outcome.output


@pytest.mark.parametrize("keep_the_gil", [False, True])
def test_a_rank_that_saves_is_not_ended_when_its_peer_dies_of_the_timeout(keep_the_gil):
    def body(rank, keep_the_gil):
        if rank:
            dist.barrier()
        torch.save(Slow(8, keep_the_gil), "tmp/last")

    outcome = run(body, args=[keep_the_gil], timeout=1.5, grace=2)
    assert outcome.statuses == [0, 1], outcome.output


def test_a_save_that_never_returns_does_not_hold_a_rank_that_has_timed_out():
    def body(rank):
        torch.save(Slow(600), "tmp/last") if rank else dist.barrier()

    with Job(body, timeout=1.5) as job:
        job.until(lambda: job.statuses[0] is not None)
        assert job.statuses == [1, None] and "error[rank-stalled]" in job.output


def test_a_handler_that_runs_as_a_wait_returns_is_no_stall():
    def body(rank):
        signal.signal(signal.SIGALRM, lambda *_: time.sleep(3.5))
        if rank:
            signal.setitimer(signal.ITIMER_REAL, 0.3)
            return dist.recv(torch.empty(1), 0)
        time.sleep(0.6)
        dist.send(torch.ones(1), 1)
        time.sleep(3.5)

    compare(body, timeout=1.5).same().healthy()
