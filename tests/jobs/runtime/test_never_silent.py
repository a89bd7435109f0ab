"""safe_dist says what it gives up, and why it ends a process."""

import contextlib
import logging
import os
import socket
import tempfile
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from jobs import on_machines, run

import safe_dist
from safe_dist._rank.session import Session


def test_a_broken_connection_to_the_store_is_not_taken_for_its_end():
    def body(rank):
        tempfile.tempdir = tempfile.mkdtemp()  # The ranks cannot fall back on local journals.
        safe_dist.init("gloo")
        for _ in range(3):
            with contextlib.suppress(OSError):
                Session.current.guards.client._latest.socket.shutdown(socket.SHUT_RDWR)
            time.sleep(0.4)
            dist.barrier()
        with pytest.raises(safe_dist.DistributedError) as caught:
            dist.recv(torch.empty(1), 1 - rank)
        return caught.value.finding.code

    outcome = run(body, start=None)
    assert outcome.results == ["deadlock"] * 2, outcome.output
    assert "lost the job's store" not in outcome.output


def test_a_lost_store_is_said_once():
    def body(rank):
        pair = dist.new_group([1, 2])
        for _ in range(12 if rank else 0):
            time.sleep(0.25)
            dist.barrier(pair)

    outcome = run(body, 3, env=on_machines([0, 1, 1])).healthy()
    assert outcome.output.count("has lost the job's store") == 1


def test_a_group_that_is_no_longer_compared_is_said_once():
    def body(rank):
        for _ in range(0 if rank else 2):
            with pytest.raises(RuntimeError):
                dist.monitored_barrier(timeout=timedelta(seconds=0.2))
        time.sleep(1.5 * rank)

    assert run(body).healthy().output.count("no longer compares calls on the default group") == 1


def test_a_changed_exit_status_is_explained():
    def body(rank):
        with contextlib.suppress(safe_dist.DistributedError):
            dist.recv(torch.empty(1), 1 - rank)

    outcome = run(body)
    outcome.stopped("deadlock")
    assert outcome.output.count("went on after error[deadlock] (on_error=stop)") == 2


def test_a_second_refused_launch_is_printed_like_the_first():
    def body(rank):
        del os.environ["MASTER_ADDR"]
        for _ in range(2):
            with pytest.raises(ValueError):
                safe_dist.init("gloo")

    assert run(body, 1, start=None).output.count("safe-dist: error[launch-mismatch]") == 2


def test_a_word_that_is_not_a_switch_gets_a_notice():
    def body(rank):
        pass

    assert run(body, env={"SAFE_DIST": "enabled"}).healthy().output.count("not a switch") == 1


@pytest.mark.parametrize("variable", ["0", "1"])
def test_the_debug_log_has_decisions_and_swallowed_exceptions(variable):
    def body(rank):
        lines = []
        handler = logging.Handler()
        handler.emit = lambda record: lines.append(record.getMessage())
        logging.getLogger("safe_dist").addHandler(handler)
        logging.getLogger("safe_dist").setLevel(logging.DEBUG)
        safe_dist.init("gloo")
        with pytest.raises(RuntimeError):
            dist.all_gather([torch.empty(1)] * 2, torch.ones(1), group=dist.new_group([0]))
        dist.destroy_process_group()
        return " ".join(lines)

    outcome = run(body, 1, start=None, env={"SAFE_DIST_DEBUG": variable})
    assert "rank 0 is now watching" in outcome.results[0]
    assert ("debug: rank 0 is now closed" in outcome.output) == (variable == "1")
    assert "unknown variable" not in outcome.output
