"""A job in which every rank is at rest, with no call pending, is told so, and may be ended."""

import importlib
import os
import pdb
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist
from jobs import Job, marked_lines, run, signal_ready

import safe_dist


def test_a_job_at_rest_is_warned_once_and_ended_at_max_idle():
    def body(rank):
        dist.barrier()
        try:
            if rank == 0:
                time.sleep(600)  # HERE
            time.sleep(600)  # HERE
        finally:
            print("an exception was injected")

    outcome = run(body, 3, timeout=2, max_idle="8s", grace=0.5)
    warning, error = outcome.findings
    assert (warning["code"], warning["severity"]) == ("job-stalled", "warning"), outcome.output
    assert (error["code"], error["severity"], error["culprits"]) == ("job-stalled", "error", [])
    for finding in (warning, error):
        assert outcome.output.count(finding["text"]) == 1
        for words in (*marked_lines(body), "ranks 1-2", "max_idle=8s"):
            assert words in finding["text"]
    assert outcome.statuses == [1, 1, 1] and "injected" not in outcome.output
    for rank in range(3):
        assert outcome.output.count(f"ending rank {rank} after") == 1, outcome.output


def test_under_raise_the_error_comes_at_the_next_call_though_the_warning_is_ignored():
    def body(rank):
        time.sleep(3.5)
        try:
            dist.barrier()
        except safe_dist.DistributedError as error:
            return error.finding.code

    outcome = run(body, max_idle=1, on_error="raise", ignore="job-stalled")
    outcome.finding("job-stalled", [])
    assert (outcome.statuses, outcome.results) == ([0, 0], ["job-stalled"] * 2)


class SlowToSave:
    def __reduce__(self):
        time.sleep(4)
        return int, ()


class SlowKeyboard:
    def readline(self):
        time.sleep(4)
        return "continue\n"


def at_work(rank, kind):
    """Rank 1 is at rest throughout, and would be ended if rank 0's work did not count."""
    dist.barrier()
    signal_ready()
    if rank == 1 or kind == "suspended":
        time.sleep(4)
    elif kind == "section":
        with safe_dist.section("upload"):
            time.sleep(4)
    elif kind == "save":
        torch.save(SlowToSave(), "checkpoint")
    elif kind == "progress":
        for _ in range(20):
            time.sleep(0.2)
            safe_dist.progress()
    elif kind == "debugger":
        os.dup2(os.openpty()[1], 0)
        pdb.Pdb(stdin=SlowKeyboard(), stdout=sys.stdout, nosigint=True).set_trace()
    elif kind == "import":
        Path("slow-packages").mkdir()
        Path("slow-packages/big.py").write_text("import time; time.sleep(4)")
        sys.path.append("slow-packages")
        importlib.import_module("big")


def test_work_that_shows_no_call_is_not_rest():
    def outcome_of(kind):
        with Job(at_work, args=[kind], max_idle=2.5) as job:
            if kind == "suspended":
                job.ready()
                job.signal_all(signal.SIGSTOP)
                time.sleep(4)
                job.signal_all(signal.SIGCONT)
            return job.finish()

    kinds = ["section", "save", "progress", "debugger", "import", "suspended"]
    with ThreadPoolExecutor(len(kinds)) as pool:
        for outcome in pool.map(outcome_of, kinds):
            outcome.healthy()


def test_a_slow_start_is_not_rest():
    def body(rank):
        def register_late(group):
            time.sleep(5)  # As when a name server keeps torch's store or gloo waiting.
            register(group)

        register = dist.distributed_c10d._update_default_pg
        dist.distributed_c10d._update_default_pg = register_late
        safe_dist.init("gloo", max_idle=2.5)

    run(body, start=None).healthy()


def test_a_rank_that_outlasts_its_section_after_the_others_have_left():
    def body(rank):
        dist.barrier()
        if rank == 0:
            with safe_dist.section("upload", timeout=3):
                time.sleep(600)  # HERE

    outcome = run(body, max_idle=1, grace=0.5)
    words = "past the 3s that section 'upload' allows", "rank 1: left the job"
    outcome.finding("job-stalled", [], *words, *marked_lines(body))
    assert outcome.statuses[0] == 1
