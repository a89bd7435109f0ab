"""Stopping a job spares the work that saves a run."""

import contextlib
import ctypes
import functools
import os
import pickle
import signal
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from jobs import compare, run, run_torchrun, signal_ready

import safe_dist
from safe_dist import _process
from safe_dist._rank.session import Session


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


def in_a_handler(seconds):
    def handler(seconds, *_):
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        time.sleep(seconds)

    signal.signal(signal.SIGUSR1, functools.partial(handler, seconds))
    time.sleep(0.6)  # The watchdog sees the handler at its next beat.
    signal.raise_signal(signal.SIGUSR1)


def in_a_section(seconds):
    with safe_dist.section("upload"):
        time.sleep(seconds)


def in_torch_save(seconds):
    torch.save(Slow(seconds), "last.pt")


def in_a_background_save(seconds):
    saver = threading.Thread(target=in_torch_save, args=[seconds])
    saver.start()
    saver.join()


@pytest.mark.parametrize("work", [in_a_handler, in_a_section, in_torch_save, in_a_background_save])
def test_spared_work_finishes_and_the_process_then_ends(work):
    def body(rank, work):
        if rank:
            deadlock()
        globals()[work](3.5)
        Path("finished").touch()
        time.sleep(600)

    outcome = run(body, 3, args=[work.__name__], grace=0.5)
    outcome.stopped("deadlock")
    assert (outcome.folder / "finished").exists()
    assert (
        "ending rank 0: it is still running after error[deadlock] (on_error=stop" in outcome.output
    )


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


def test_a_section_is_spared_only_up_to_its_limit():
    def body(rank):
        if rank:
            deadlock()
        with safe_dist.section("upload", "2s"):
            time.sleep(600)

    run(body, 3, grace=0.2).stopped("deadlock")


def test_a_doomed_call_raises_inside_a_section_too():
    def body(rank):
        with safe_dist.section("evaluate"):
            dist.recv(torch.empty(1), 1 - rank)

    run(body).stopped("deadlock")


@pytest.mark.parametrize("saving", [True, False])
def test_the_kernel_timer_spares_a_save_that_keeps_the_gil_and_says_when_it_kills(saving):
    def body(rank, saving):
        with contextlib.suppress(safe_dist.DistributedError):
            dist.recv(torch.empty(1), 1 - rank)
        if rank and saving:
            torch.save(Slow(5, keep_the_gil=True), "last.pt")
        elif rank:
            sum(range(10**14))
        return "finished"

    outcome = run(body, args=[saving], grace=0.5)
    assert outcome.statuses == [1, 1 if saving else -signal.SIGKILL]
    assert len(outcome.results) == 1 + saving
    assert "safe-dist: ending rank 1" in outcome.output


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
        time.sleep(600)

    outcome = run_torchrun(body, 3, grace=0)
    outcome.stopped("deadlock")
    assert (outcome.folder / "peers").read_text().count("pid-") == 3


def lives(pid_file):
    return Path("/proc", pid_file.name.removeprefix("pid-")).exists()


@pytest.mark.parametrize("keep_the_gil", [False, True])
def test_a_rank_that_exits_within_the_beat_of_the_error_stays_for_a_save(keep_the_gil):
    def body(rank, keep_the_gil):
        def act_and_dawdle(*args):
            act_on(*args)
            time.sleep(0.3)

        stopper = Session.current.stopper
        act_on = stopper.act_on
        stopper.act_on = act_and_dawdle
        dist.all_gather_object(pids := [0] * 3, os.getpid())
        try:
            dist.barrier() if rank == 1 else dist.all_reduce(torch.ones(1))
        finally:
            if rank == 2:
                with safe_dist.section("save") if keep_the_gil else contextlib.nullcontext():
                    torch.save(Slow(5, keep_the_gil), "last.pt")
                Path("peers").write_text(str(sum(map(_process.is_running, pids))))

    outcome = run(body, 3, args=[keep_the_gil])
    outcome.stopped("collective-mismatch")
    assert (outcome.folder / "peers").read_text() == "3"


def test_a_launchers_sigterm_waits_for_the_save_after_an_error():
    def body(rank):
        if rank:
            deadlock()
        threading.Timer(2.5, os.kill, (os.getpid(), signal.SIGTERM)).start()
        torch.save(Slow(7), "last.pt")
        time.sleep(600)

    outcome = run(body, 3, on_error="raise")
    assert outcome.statuses == [-signal.SIGTERM, 1, 1]
    assert torch.load(outcome.folder / "last.pt", weights_only=False) == 0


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


@pytest.mark.parametrize("work", ["handler", "pickle"])
def test_a_rank_that_saves_is_not_ended_when_its_peer_dies_of_the_timeout(work):
    def body(rank, work):
        def handler(*_):
            end = time.monotonic() + 6
            while time.monotonic() < end:
                ctypes.PyDLL(None).sleep(6)

        signal.signal(signal.SIGUSR1, handler)
        time.sleep(0.6)
        if rank:
            dist.barrier()
        with open("last", "wb") as file:
            if work == "handler":
                signal.raise_signal(signal.SIGUSR1)
            pickle.dump(Slow(5 * (work == "pickle")), file)

    assert compare(body, args=[work], timeout=1.5, grace=0.2).same().statuses == [0, 1]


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


def test_sigterm_is_not_held_once_the_job_has_recovered():
    def body(rank):
        trainers, side = dist.new_group([0, 1]), dist.new_group([0, 2])
        dist.barrier()
        if rank == 2:
            os._exit(0)
        with contextlib.suppress(RuntimeError):
            rank or dist.barrier(side)
        dist.barrier(trainers)
        time.sleep(1)
        dist.barrier(trainers)
        with safe_dist.section("evaluate"):
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(600)

    assert run(body, 3, grace=0.2).statuses == [-signal.SIGTERM, -signal.SIGTERM, 0]
