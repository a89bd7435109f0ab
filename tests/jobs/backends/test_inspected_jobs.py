"""A correct job is unharmed, under either tap, while torch's own tools look into it."""

import contextlib
import time
from datetime import timedelta

import pytest
import taps
import torch
import torch.distributed as dist
from setups import GLOO, NCCL, on, start
from torch.utils.flop_counter import FlopCounterMode

# The first of them compiles.
pytestmark = [
    pytest.mark.patient,
    pytest.mark.timeout(600),
    pytest.mark.parametrize("tap", ["python", "compiled"]),
]


@on(GLOO, NCCL)
def test_calls_with_lists_of_tensors_under_the_flop_counter(setup, tap):
    def body(rank):
        start(rank)
        everyones, gathered = ([torch.zeros(1), torch.zeros(1)] for _ in range(2))
        with FlopCounterMode(display=False):
            for _ in range(4):
                dist.all_gather(everyones, torch.full((1,), rank + 1.0))
                dist.gather(torch.full((1,), rank + 3.0), None if rank else gathered)
        return [tensor.item() for tensor in everyones + gathered]

    outcome = setup.run(body, env=taps.variables(tap)).healthy()
    assert outcome.results == [[1, 2, 3, 4], [1, 2, 0, 0]]


@on(GLOO)
def test_asynchronous_calls_under_the_profiler_with_saved_tensor_hooks(setup, tap):
    """Activation checkpointing sets such hooks, and gloo's thread then needs the GIL to finish."""

    def body(rank):
        start(rank)
        values = torch.ones(40, 4, 1)
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x)
        with torch.profiler.profile(), hooks:
            for milliseconds, row in enumerate(values):
                works = []
                for value in row:
                    works.append(dist.all_reduce(value, async_op=True))
                    busy_until = time.monotonic() + milliseconds / 1000
                    while time.monotonic() < busy_until:
                        pass
                for work in works:
                    work.wait()
        return values.unique().tolist()

    assert setup.run(body, env=taps.variables(tap), limit=90).healthy().results == [[2], [2]]


@on(GLOO)
def test_a_wait_that_gives_up_just_as_its_call_ends(setup, tap):
    def body(rank):
        start(rank)
        values = torch.ones(600, 1)
        for turn, value in enumerate(values):
            time.sleep(rank * (turn % 20) / 10_000)
            work = dist.all_reduce(value, async_op=True)
            with contextlib.suppress(RuntimeError):
                work.wait(timedelta(milliseconds=1))
            while not work.is_completed():
                time.sleep(0.0005)
        time.sleep(3)
        dist.barrier()
        return values.unique().tolist()

    assert setup.run(body, env=taps.variables(tap), limit=90).healthy().results == [[2], [2]]
