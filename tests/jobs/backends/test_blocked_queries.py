"""A query of a CUDA event can block. safe_dist makes none that would then keep the GIL."""

import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from setups import NCCL, needs_legacy, needs_simulator, on, start, total, work

from safe_dist._rank.torch_api.events import DeviceClock

pytestmark = needs_simulator


def blocking(rank):
    return {"NCCL_SIM_BLOCK_QUERIES": f"blocked-{rank}"}


@on(NCCL)
def test_other_threads_run_while_a_steps_times_are_read(setup):
    def body(rank):
        clock = DeviceClock(0)
        origin, moment = clock.at_once(), clock()
        torch.cuda.synchronize()
        Path("blocked-0").touch()
        threading.Timer(0.5, Path("blocked-0").unlink).start()
        began = time.monotonic()
        reading = clock.read(origin, [moment])
        return len(reading.seconds), time.monotonic() - began > 0.25

    assert setup.run(body, 1, env=blocking, limit=15).healthy().results == [[1, True]]


@on(NCCL)
def test_a_rank_keeps_its_heartbeat_while_it_waits_behind_a_message(setup):
    """The message overwrites the legacy class's counter, so the recorder's entries are wanted."""

    def body(rank):
        start(rank, 3)
        value = torch.full((1,), total())
        dist.recv(value, 0) if rank else dist.send(value, 1)
        value.item()
        time.sleep(1)
        if rank == 0:
            Path("blocked-0").touch()
            threading.Timer(4, Path("blocked-0").unlink).start()
        work(5 * rank)
        dist.all_reduce(value)
        return value.item()

    assert setup.run(body, env=blocking, limit=20).healthy().results == [4, 4]


@on(NCCL)
def test_a_finding_does_not_wait_for_the_flight_recorder(setup):
    def body(rank):
        start(rank, grace=1)
        total()
        value = torch.ones(1)
        dist.broadcast(value, 0) if rank else dist.all_reduce(value)
        Path(f"blocked-{rank}").touch()
        time.sleep(30)

    outcome = setup.run(body, env=blocking)
    outcome.stopped("collective-mismatch")
    assert "killing rank" not in outcome.output


@needs_legacy
@on(NCCL)
def test_torchs_heartbeat_monitor_stays_in_force(setup):
    def body(rank):
        start(rank, grace=1)
        total()
        if rank == 0:
            Path("blocked-0").touch()
        work(30 * rank)
        total()

    def env(rank):
        return blocking(rank) | {"TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC": "2"}

    with setup.job(body, env=env) as job:
        job.until(lambda: job.statuses[0] is not None, 25)
        assert job.statuses[0] and "watchdog got stuck" in job.output, job.output
