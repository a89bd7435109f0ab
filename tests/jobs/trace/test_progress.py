"""Whose progress keeps a peer waiting, and for how long."""

import os
import pdb
import sys
import threading
import time

import pytest
import taps
import torch
import torch.distributed as dist
from jobs import run
from torch.utils.data import DataLoader


@pytest.mark.parametrize("tap", ["python", "compiled"])
def test_a_heartbeat_thread_does_not_hide_a_stuck_main_thread(tap):
    def body(rank):
        def beat(group):
            while True:
                dist.all_reduce(torch.ones(1), group=group)
                time.sleep(0.4 * (rank == 0))  # Rank 1's thread is nearly always in a call.

        threading.Thread(target=beat, args=[dist.new_group()], daemon=True).start()
        threading.Event().wait() if rank else dist.barrier()

    run(body, timeout=2, grace=0.5, env=taps.variables(tap)).stopped("rank-stalled", [1])


@pytest.mark.parametrize("tap", ["python", "compiled"])
@pytest.mark.parametrize("worker", ["no daemon", "on the default group", "steps"])
def test_a_worker_threads_calls_count_while_the_main_thread_sleeps(worker, tap):
    def body(rank, worker):
        def work():
            if worker == "on the default group":
                dist.barrier()
            for step in range(15 if rank else 0):
                dist.all_reduce(torch.ones(1), group=pair)
                if worker == "steps":
                    optimizer.step()
                time.sleep(0.3 if step else 0)

        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
        pair = dist.new_group([1, 2])
        dist.barrier()
        thread = threading.Thread(target=work, daemon=worker != "no daemon")
        thread.start()
        thread.join()
        dist.barrier()

    run(body, 3, args=[worker], timeout=2, env=taps.variables(tap)).healthy()


def test_a_background_threads_work_counts_for_its_own_group():
    def body(rank):
        def evaluate(group):
            dist.barrier(group)
            for _ in DataLoader(range(15 * rank)):
                time.sleep(0.3)
            dist.barrier(group)

        thread = threading.Thread(target=evaluate, args=[dist.new_group()], daemon=True)
        thread.start()
        thread.join()

    run(body, timeout=2).healthy()


def test_passes_that_repeat_count_up_to_section_timeout():
    def body(rank):
        while rank:
            for _ in DataLoader(range(3)):
                time.sleep(0.1)
        dist.barrier()

    outcome = run(body, timeout=2, section_timeout=4, grace=0.5)
    outcome.stopped("wait-limit", [1], "section_timeout, 4s", "began again")


def test_one_pass_outlasts_section_timeout():
    def body(rank):
        for _ in DataLoader(range(15 * rank)):
            time.sleep(0.3)
        dist.barrier()

    run(body, timeout=2, section_timeout=2).healthy()


def test_a_loop_that_every_rank_runs_is_not_limited():
    def body(rank):
        for _ in range(15 + 10 * rank):
            for _ in DataLoader(range(1)):
                time.sleep(0.3)
        dist.barrier()

    run(body, timeout=2, section_timeout=5, max_idle=3).healthy()


def test_a_debugger_without_a_terminal_is_a_stall():
    def body(rank):
        if rank:
            silent_pipe, _ = os.pipe()
            os.dup2(silent_pipe, 0)
            pdb.Pdb(stdin=os.fdopen(silent_pipe), stdout=sys.stdout, nosigint=True).set_trace()
        dist.barrier()

    run(body, timeout=2, grace=0.5).stopped("rank-stalled", [1])
