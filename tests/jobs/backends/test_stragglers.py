"""A rank whose processor is slower is found, even where its CPU runs ahead as fast as the rest."""

import time
from pathlib import Path

import torch
import torch.distributed as dist
from setups import BOUND, GLOO, NCCL, SIMULATED, on, start
from torch.nn.parallel import DistributedDataParallel

WARN_AFTER = 1
MOST_STEPS = 400


def compute(tensor, seconds):
    if not tensor.is_cuda:
        time.sleep(seconds)
    else:
        # The simulator counts nanoseconds, and a GPU its cycles.
        torch.cuda._sleep(int(seconds * (1e9 if SIMULATED else 1.5e9)))


class Busy(torch.autograd.Function):
    @staticmethod
    def forward(context, x, forward_seconds, backward_seconds):
        context.seconds = backward_seconds
        compute(x, forward_seconds)
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        compute(gradient, context.seconds)
        return gradient, None, None


class Layer(torch.nn.Linear):
    def __init__(self, forward_seconds, backward_seconds):
        super().__init__(4, 4)
        self.seconds = forward_seconds, backward_seconds

    def forward(self, x):
        return Busy.apply(super().forward(x), *self.seconds)


def train(model):
    """The loop ends on all ranks at once, soon after the warning."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(MOST_STEPS):
        model(torch.ones(2, 4)).sum().backward()
        optimizer.step()
        warned = torch.tensor(float(any(Path().glob("safe_dist_reports/*/finding*"))))
        dist.all_reduce(warned)
        if warned.item():
            break


@on(GLOO, NCCL)
def test_a_slow_backward_pass_under_ddp(setup):
    def body(rank):
        start(rank, warn_after=WARN_AFTER)
        model = torch.nn.Sequential(Layer(0.02, 0.02), Layer(0.02, 0.08 if rank == 1 else 0.02))
        train(DistributedDataParallel(model, bucket_cap_mb=1e-5))

    outcome = setup.run(body, 3, limit=80)
    clock = "own clock" if setup is GLOO else "own GPU"
    finding = outcome.finding("straggler", [1], "spent in backward", "DDP's gradient sync", clock)
    assert outcome.statuses == [0, 0, 0] and len(finding["hosts"]) == 1


@on(BOUND)
def test_a_slow_forward_pass_under_fsdp(setup):
    def body(rank):
        from torch.distributed.fsdp import fully_shard

        start(rank, warn_after=WARN_AFTER)
        layers = [fully_shard(Layer(0.15 if rank == 0 else 0.05, 0.05)) for _ in range(2)]
        train(fully_shard(torch.nn.Sequential(*layers)))

    outcome = setup.run(body, limit=120)
    outcome.finding("straggler", [0], "spent in the forward pass")
    assert outcome.statuses == [0, 0]


@on(NCCL)
def test_equal_cpus_that_are_out_of_phase(setup):
    """Nothing makes a CPU wait for its GPU, so the rank that began late stays late for good.

    Before the loop, rank 0 is seen blocked at a line for long, which says nothing of its steps.
    """

    def body(rank):
        start(rank, warn_after=WARN_AFTER)
        time.sleep(3 * rank)
        dist.barrier()
        time.sleep(0.1 * rank)
        for _ in range(120):
            time.sleep(0.05)
            dist.all_reduce(torch.ones(1))
        torch.cuda.synchronize()

    setup.run(body).healthy()
