"""Real NCCL, with a rank on each GPU: `make test-gpu`."""

import functools
import subprocess
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
from jobs import marked_lines, run
from models import digest, inputs, network
from torch.nn.parallel import DistributedDataParallel

import safe_dist

pytestmark = pytest.mark.gpu


@functools.cache
def gpu_count():
    if not (torch.version.cuda and dist.is_nccl_available()):
        return 0
    program = "import torch; print(torch.cuda.device_count())"
    return int(subprocess.check_output([sys.executable, "-c", program], timeout=60))


def run_on_gpus(body, ranks, *args, gpus=None, **options):
    if gpu_count() < (gpus or ranks):
        pytest.skip(f"needs {gpus or ranks} GPUs")
    return run(body, ranks, args=args, start=None, limit=100, **options)


def start(rank, **settings):
    torch.cuda.set_device(rank)
    safe_dist.init("nccl", **settings)
    one = torch.ones(1, device="cuda")
    for _ in range(3):  # The watchdog takes over a group's timeout once it has seen calls finish.
        dist.all_reduce(one)
        time.sleep(0.5)
    return one


@pytest.mark.parametrize("ranks", [1, 2])
def test_ddp_gives_the_same_weights(ranks):
    def body(rank, watched):
        torch.cuda.set_device(rank)
        (safe_dist.init if watched else dist.init_process_group)("nccl")
        model = DistributedDataParallel(network(True).cuda(), device_ids=[rank])
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        for step in range(20):
            optimizer.zero_grad()
            model(inputs(rank, step).cuda()).square().mean().backward()
            optimizer.step()
        assert safe_dist.any_rank(rank == 0)
        return digest(model), safe_dist.on_rank_zero(digest)(model)

    watched, stock = (run_on_gpus(body, ranks, w).healthy().results for w in (True, False))
    assert watched == stock


def test_the_counters_that_show_completion_exist_and_move():
    def body(rank):
        from safe_dist._compat import c10d, nccl

        start(rank)
        backend = c10d.backend_of(dist.group.WORLD, "cuda")
        counters = nccl.counters()[nccl.recorder_id(backend)]
        return [*counters, c10d.calls_so_far(backend)]

    assert run_on_gpus(body, 1).healthy().results == [[3, 3, 3]]


@pytest.mark.parametrize("ranks", [1, 2])
def test_calls_in_a_cuda_graph(ranks):
    def body(rank):
        one, graph = start(rank, timeout=3).fill_(1), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            dist.all_reduce(one)
        graph.replay()
        time.sleep(5)
        return one.item()

    assert run_on_gpus(body, ranks).healthy().results == [ranks] * ranks


def test_two_ranks_on_one_gpu_are_refused():
    def body(rank):
        safe_dist.init("nccl")

    run_on_gpus(body, 2, gpus=1, env={"CUDA_VISIBLE_DEVICES": "0"}).stopped("gpu-conflict")


def test_a_forgotten_set_device():
    def body(rank):
        safe_dist.init("nccl")
        dist.all_reduce(torch.ones(1, device="cuda"))
        torch.cuda.synchronize()

    run_on_gpus(body, 2).stopped("gpu-conflict")


def test_a_mismatch_while_the_cpu_runs_ahead():
    def body(rank):
        one = start(rank)
        dist.broadcast(one, 0) if rank else dist.all_reduce(one)  # HERE
        for _ in range(50):
            dist.all_reduce(one)
        one.item()
        time.sleep(30)

    run_on_gpus(body, 2).stopped("collective-mismatch", None, *marked_lines(body))


@pytest.mark.parametrize("working", [True, False])
def test_only_lack_of_progress_runs_the_clock(working):
    def body(rank, working):
        one = start(rank, timeout=4)
        for _ in range(20 * rank):
            threading.Event().wait(0.5 if working else None)
            safe_dist.progress()
        dist.all_reduce(one)
        one.item()

    outcome = run_on_gpus(body, 2, working)
    outcome.healthy() if working else outcome.stopped("rank-stalled", [1])
