"""These rules say how long a SIGTERM is put off."""

import os
import pickle
import signal
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from jobs import Job, run

from safe_dist import Settings
from safe_dist._rank.session import Session
from safe_dist._rank.stop import raiser, spared, termination
from safe_dist._rank.stop.sigterm import deferral

CALM = {"spared": False, "trouble": False, "waiting": False, "blocked": False}


@pytest.fixture
def signalled(monkeypatch):
    """Makes a rank that got SIGTERM so many seconds ago, and the mock that would end it."""

    def make(seconds_ago, world=2):
        monkeypatch.setattr(termination, "deferral", native := mock.Mock())
        recorder = SimpleNamespace(settings=Settings(section_timeout=60))
        stopper = SimpleNamespace(errors=(), fatal=None, world=world)
        ending = termination.Termination(recorder, stopper)
        ending.since = time.monotonic() - seconds_ago
        return ending, native

    monkeypatch.setattr(termination, "doing", dict)
    return make


@pytest.mark.parametrize("work", [spared.SAVE, spared.WRITE])
@pytest.mark.parametrize(("since_the_signal", "dies"), [(50, False), (70, True)])
def test_a_save_that_began_after_the_signal_has_section_timeout(
    monkeypatch, signalled, work, since_the_signal, dies
):
    monkeypatch.setattr(termination, "doing", lambda: {1: work})
    ending, native = signalled(since_the_signal)
    ending.consider(**CALM)
    assert native.die.called == dies
    native.hold.assert_called_once_with(not dies)


def test_the_save_after_the_one_that_the_signal_met_is_finished(monkeypatch, signalled):
    ending, native = signalled(0, 131_072)
    ending._earlier_saves = {(1, spared.SAVE)}
    for doing, held in [({1: spared.SAVE}, False), ({}, False), ({1: spared.SAVE}, True)]:
        monkeypatch.setattr(termination, "doing", doing.copy)
        ending.consider(spared=False, trouble=True, waiting=True, blocked=True)
        native.hold.assert_called_with(held)


@pytest.mark.parametrize(
    ("world", "state", "delay"),
    [
        (16, "trouble waiting blocked", 2.5),
        (16_384, "trouble waiting blocked", 4.5),
        (131_072, "trouble waiting blocked", 8.16),
        (1 << 20, "trouble waiting blocked", 9.5),
        (131_072, "trouble waiting", 2.5),
        (131_072, "waiting blocked", 0.3),
    ],
)
def test_only_a_rank_that_is_held_up_with_something_to_explain_waits_longer_in_a_large_job(
    monkeypatch, signalled, world, state, delay
):
    monkeypatch.setattr(termination, "time", SimpleNamespace(monotonic=lambda: 100, time=time.time))
    for since_the_signal in (delay - 0.01, delay + 0.01):
        ending, native = signalled(0, world)
        ending.since = 100 - since_the_signal
        ending.consider(**CALM | dict.fromkeys(state.split(), True))
        assert native.die.called == (since_the_signal > delay)
    assert delay < native.start.call_args.args[0] <= 10


@pytest.mark.parametrize("world", [2, 16_384, 131_072])
def test_a_failed_call_outwaits_the_signal_but_leaves_a_preempted_job_half_its_time(
    monkeypatch, world
):
    slept = []
    clock = SimpleNamespace(monotonic=lambda: sum(slept), sleep=slept.append)
    monkeypatch.setattr(raiser, "time", clock)
    stopper = SimpleNamespace(world=world, warned_of_an_error=bool)
    raiser.Raiser(None, stopper)._await(bool)
    assert termination._time_to_explain(world) < sum(slept) < 15


def test_the_native_thread_keeps_the_delay_that_was_set_last():
    def body(rank):
        deferral.start(0.1)
        deferral.start(600 if rank else 0.1)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(4 if rank else 600)

    assert run(body, start=None).statuses == [-signal.SIGTERM, 0]


class SlowToPickle:
    def __reduce__(self):
        time.sleep(1.5)
        return int, ("7",)


def test_a_file_that_the_script_begins_to_overwrite_during_the_delay_is_whole():
    def body(rank):
        time.sleep(600 * rank)
        Path("last").write_bytes(pickle.dumps(7))
        Session.current.guards.settled.wait()
        dist.all_reduce(torch.ones(1), async_op=True)
        os.kill(os.getpid(), signal.SIGTERM)
        while Session.current.watchdog._termination.came_at == 0:
            time.sleep(0.01)
        time.sleep(0.05)
        with open("last", "wb", buffering=0) as file:
            pickle.dump(SlowToPickle(), file)
        time.sleep(600)

    with Job(body) as job:
        job.until(lambda: job.statuses[0] is not None)
    assert job.statuses[0] == -signal.SIGTERM
    assert pickle.loads((job.folder / "last").read_bytes()) == 7
