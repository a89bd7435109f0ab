"""The CPU time that each tap adds to a collective, as a ratio to what torch's Flight Recorder adds.

Waiting for a peer would drown microseconds, so each contender is rank 0 of two, over a backend that
serves it alone. The contenders share one core, in short turns and random order, and only the CPU
time of the calling thread counts. A disturbance can only lengthen a turn, so each figure is the
first decile of the turns. "noise" is the difference between two stock processes.
"empty" is a Python kernel that only passes the call on: no Python tap can cost less.
The compiled tap is built first, in this checkout's `build` folder. `--gpu` needs one GPU.
"""

import argparse
import contextlib
import importlib
import multiprocessing
import os
import random
import signal
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from common import free_port, hardware, taps
from torch import nn
from torch.distributed import _functional_collectives as functional

import safe_dist
from safe_dist._compiled_tap import built
from safe_dist._rank import backends as _backends
from safe_dist._rank.torch_api import dispatcher
from safe_dist._rank.trace.operations import KINDS

TAPS = ("python", "compiled")
BASELINES = ("stock", "stock again", "no recorder", "empty")
WORKLOADS = ("all_reduce", "all_gather", "functional", "ddp")
BUCKETS = 32
WARM_UP_ROUNDS = 5


class Workload(NamedTuple):
    step: Callable[[], object]
    steps_in_a_turn: int
    calls_in_a_step: int = 1


class OneBucketEach(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.ones(1) for _ in range(BUCKETS))

    def forward(self, _):
        return torch.cat(tuple(self.weights.parameters())).sum()


def make_workloads(device):
    value = torch.zeros(1, device=device)
    gathered = torch.zeros(1, device=device)
    world = dist.group.WORLD
    all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    model = nn.parallel.DistributedDataParallel(
        OneBucketEach().to(device), bucket_cap_mb=1e-6, init_sync=False
    )
    return {
        "all_reduce": Workload(lambda: dist.all_reduce(value), 20),
        "all_gather": Workload(lambda: all_gather(gathered, value), 20),
        "functional": Workload(lambda: functional.all_reduce(value, "sum", world).wait(), 8),
        "ddp": Workload(lambda: model(value).backward(), 1, BUCKETS),
    }


def below(frames, step):
    return below(frames - 1, step) if frames else step()


# The frames of a real model are mostly torch's, which a tap cannot stop at as it can at the user's.
below.__code__ = below.__code__.replace(co_filename=nn.modules.module.__file__)


def microseconds_a_call(workload, depth):
    step = workload.step
    below(depth, step)  # The turn before this one has left the processor's caches cold.
    began = time.thread_time_ns()
    for _ in range(workload.steps_in_a_turn):
        below(depth, step)
    taken = time.thread_time_ns() - began
    return taken / 1000 / (workload.steps_in_a_turn * workload.calls_in_a_step)


def solitary_backend(store, rank, size, timeout):
    """The group keeps the job's size, since safe_dist does not record a group of one."""
    group = dist.ProcessGroup(store, rank, size)
    gloo = dist.ProcessGroupGloo(dist.HashStore(), 0, 1, timeout)
    group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, gloo)
    return group


def solitary_nccl(store, rank, size, timeout):
    group = dist.ProcessGroup(store, rank, size)
    nccl = dist.ProcessGroupNCCL(dist.HashStore(), 0, 1)
    group._register_backend(torch.device("cuda"), dist.ProcessGroup.BackendType.NCCL, nccl)
    return group


def empty_kernel(operator):
    lower = dispatcher.keys_below()
    return lambda keys, *args: operator.redispatch(keys & lower, *args)


def install_empty_kernels():
    """The kernels stay for as long as the answer is held."""
    undo = []
    for namespace, names in (("c10d", KINDS), (dispatcher.FUNCTIONAL, ["wait_tensor"])):
        found = filter(None, (dispatcher.find(name, namespace) for name in names))
        undo.append(
            dispatcher.register({each.name: empty_kernel(each) for each in found}, namespace)
        )
    return undo


def contend(name, device, rank, port, pipe):
    if name == "no recorder":
        os.environ["TORCH_FR_BUFFER_SIZE"] = "0"
    # Under an unknown name, the tap could not see a call end, and would follow DDP's in Python.
    _backends._CLASSES["solitary"] = _backends._CLASSES["nccl" if device == "cuda" else "gloo"]
    if device == "cuda":
        torch.autograd.set_multithreading_enabled(False)  # Only this thread's time counts.
    create = solitary_nccl if device == "cuda" else solitary_backend
    dist.Backend.register_backend("solitary", create, devices=[device])
    dist.init_process_group("solitary", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    workloads = make_workloads(device)
    _held = install_empty_kernels() if name == "empty" else None
    if name in TAPS:
        os.environ.update(taps.variables(name))
        safe_dist.install()
        if built.in_use() != (name == "compiled"):
            raise SystemExit(f"the {name} tap is not the one in use: {built.problem()}")
    while rank != 0:
        signal.pause()
    while True:
        workload, depth = pipe.recv()
        pipe.send(microseconds_a_call(workloads[workload], depth))


@contextlib.contextmanager
def contender(name, device):
    """This yields the pipe on which its rank 0 takes a case and answers with a turn's figure."""
    fork = multiprocessing.get_context("fork")
    ours, theirs = fork.Pipe()
    port = free_port()
    ranks = [fork.Process(target=contend, args=(name, device, n, port, theirs)) for n in (0, 1)]
    with contextlib.ExitStack() as stack:
        for process in ranks:
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
        theirs.close()
        yield ours


def measure(names, device, cases, rounds):
    """This returns the microseconds a call, by case and contender."""
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    importlib.import_module("torch._dynamo")  # Otherwise DDP imports it once in each process.
    turns = {case: {name: [] for name in names} for case in cases}
    with tempfile.TemporaryDirectory() as tempfile.tempdir, contextlib.ExitStack() as stack:
        pipes = {name: stack.enter_context(contender(name, device)) for name in names}
        for _ in range(WARM_UP_ROUNDS + rounds):
            for case in cases:
                for name in random.sample(names, len(names)):
                    pipes[name].send(case)
                    if not pipes[name].poll(120):
                        raise SystemExit(f"the contender {name!r} does not answer")
                    turns[case][name].append(pipes[name].recv())
    return {
        case: {
            name: statistics.quantiles(figures[WARM_UP_ROUNDS:], n=10, method="inclusive")[0]
            for name, figures in by_name.items()
        }
        for case, by_name in turns.items()
    }


def print_table(costs, chosen):
    print(f"{hardware()}; CPU microseconds a call, and ratios to what the recorder adds")
    chosen = ("empty", *chosen)
    heads = "".join(f"{tap:>10}{'ratio':>8}" for tap in chosen)
    print(f"{'call':12}{'frames':>6}{'stock':>8}{'noise':>8}{'recorder':>10}{heads}")
    for (workload, depth), cost in costs.items():
        stock = cost["stock"]
        noise = cost["stock again"] - stock
        recorder = stock - cost["no recorder"]
        row = f"{workload:12}{depth:6}{stock:8.1f}{noise:+8.1f}{recorder:+10.1f}"
        for added in (cost[tap] - stock for tap in chosen):
            ratio = f"{added / recorder:.2f}x" if recorder > abs(noise) else "-"
            row += f"{added:+10.1f}{ratio:>8}"
        print(row)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=150)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--taps", nargs="+", choices=TAPS, default=TAPS)
    parser.add_argument("--frames", nargs="+", type=int, default=(0, 40), help="depths of stack")
    parser.add_argument("--gpu", action="store_true", help="measure over NCCL, not gloo")
    options = parser.parse_args()
    if options.rounds < 2 or not all(0 <= depth <= 500 for depth in options.frames):
        parser.error("--rounds must be at least 2, and --frames from 0 to 500")
    chosen = tuple(dict.fromkeys(options.taps))
    if "compiled" in chosen:
        taps.build()
    cases = [(workload, depth) for workload in options.only for depth in options.frames]
    device = "cuda" if options.gpu else "cpu"
    print_table(measure((*BASELINES, *chosen), device, cases, options.rounds), chosen)


if __name__ == "__main__":
    main()
