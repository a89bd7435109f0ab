"""When safe_dist's own machinery fails, the job is no worse off than on stock torch."""

import os
import resource
import signal
import time

import pytest
import torch
import torch.distributed as dist
from jobs import marked_lines, on_machines, run
from models import fit, wrapped

import safe_dist
from safe_dist._model.protocol import CONTROL_KEYS
from safe_dist._rank.session import Session


def break_agent():
    Session.current.snapshots.tick = None


def test_a_dead_agent_says_so_once_and_the_job_finishes():
    def body(rank):
        if rank == 1:
            break_agent()
        for _ in range(6):
            time.sleep(0.2)
            fit(wrapped(), rank, 2)
        return safe_dist.on_rank_zero(lambda: 5)()

    outcome = run(body)
    assert (outcome.statuses, outcome.findings, outcome.results) == ([0, 0], [], [5, 5])
    assert outcome.output.count("has stopped watching") == 1


def test_a_dead_agent_still_times_the_calls_that_it_took_over():
    def body(rank):
        if rank:
            return time.sleep(7)
        work = dist.barrier(async_op=True)  # HERE
        break_agent()
        work.wait()

    run(body, timeout=2).finding("wait-limit", [], *marked_lines(body))


def test_a_fault_in_the_tap_does_not_reach_the_script():
    def body(rank):
        model = wrapped()
        if rank == 0:
            Session.current.recorder.describe = None
        fit(model, rank, 3)
        time.sleep(1)
        fit(model, rank, 3)

    outcome = run(body)
    assert (outcome.statuses, outcome.findings) == ([0, 0], [])
    assert "tracing failed" in outcome.output


def test_a_disk_that_takes_nothing():
    def body(rank):
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        safe_dist.init("gloo", report_dir="/proc/reports")
        dist.recv(torch.empty(1), 1 - rank)

    outcome = run(body, start=None)
    outcome.stopped("deadlock")
    assert "keeps its trace in memory only" in outcome.output


def test_junk_in_the_store():
    def body(rank):
        session, model = Session.current, wrapped()
        junk = [b"\xff\x00", b"null", b"[[1]]", b'{"format": 1, "snapshot": [0, "x"]}', b"[" * 9999]
        names = (*CONTROL_KEYS, "answers/0", "heartbeat/0", "heartbeat/1")
        for value in junk:
            session.guards.client.put({f"{session.guards.run}/{name}": value for name in names})
            time.sleep(0.4)
            fit(model, rank, 1)
        dist.recv(torch.empty(1), 1 - rank)

    outcome = run(body, env=on_machines([0, 1]))
    assert all(outcome.statuses) and outcome.output.count("safe-dist: error[deadlock]") == 2
    assert "stopped watching" not in outcome.output


@pytest.mark.parametrize("watched", [0, 1])
def test_safe_dist_on_one_rank_only(watched):
    def body(rank, watched):
        (safe_dist.init if rank == watched else dist.init_process_group)("gloo")
        fit(wrapped(), rank, 3)

    run(body, args=[watched], start=None).healthy()


@pytest.mark.parametrize(("name", "value"), [("PROTOCOL", 0), ("VERSION", "9.0.0")])
def test_a_rank_of_another_release(name, value):
    def body(rank, name, value):
        from safe_dist._rank.launch import rank_info

        if rank:
            setattr(rank_info, name, value)
        safe_dist.init("gloo", grace=1 + rank)
        fit(wrapped(), rank, 3)
        return safe_dist.on_rank_zero(os.getenv)("RANK")

    outcome = run(body, args=[name, value], start=None).healthy()
    assert outcome.output.count("safe-dist:") == 1, outcome.output
    assert "not watching this job" in outcome.output and "rank 1 another release" in outcome.output
    assert outcome.results == ["0", "0"]


@pytest.mark.parametrize("large", [0, 1])
def test_a_heartbeat_that_outgrows_the_journal(large):
    def body(rank, large):
        from safe_dist._rank.trace.activity import activity

        dist.barrier()
        if rank == large:
            activity.note = "x" * 300_000  # It stands for thousands of groups.
        time.sleep(3)
        dist.barrier()

    outcome = run(body, args=[large])
    assert (outcome.statuses, outcome.findings) == ([0, 0], []), outcome.output
    assert outcome.output.count("stopped watching") == 1
    assert f"rank {large} has stopped watching: its heartbeat" in outcome.output


def test_a_torch_whose_private_interface_has_moved():
    def body(rank):
        del torch._C._dispatch_keyset_full_after
        safe_dist.init("gloo", timeout=2)
        assert safe_dist.on_rank_zero(lambda: rank)() == 0
        if rank:
            return time.sleep(3)
        with pytest.raises(RuntimeError, match="Timed out"):
            dist.barrier()

    assert "only timeouts and guards" in run(body, start=None).healthy().output
