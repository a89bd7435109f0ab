"""This script writes the logs beside it, by running failing jobs on stock torch.

    tests/nccl_sim/run python tests/unit/logs/simulated/regenerate.py [JOB...]

Each job is three forked ranks that share one log, as under `srun` with no torchrun: rank 0 hosts
the store. The jobs mostly wait, so they all run at once.

Jobs whose names end in `nccl2` are for torch 2.16, and the rest for 2.14.1's legacy class.
"""

import os
import re
import signal
import socket
import sys
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

HERE = Path(__file__).resolve().parent
RANKS = 3
TIMEOUT = 8
LIFETIME = 36
ALL_JOBS = {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1000", "TORCH_NCCL_COORD_CHECK_MILSEC": "200"}
JOBS = {}
HAS_NO_LEGACY = torch.__version__ >= "2.16"


def job(**variables):
    return lambda body: JOBS.setdefault(body.__name__, (body, variables))[0]


def reduce(size=64):
    tensor = torch.ones(size, device="cuda")
    dist.all_reduce(tensor)
    return tensor.sum().item()


@job()
def stuck_rank(rank):
    if rank == 1:
        time.sleep(LIFETIME)
    reduce()


@job(TORCH_NCCL_DESYNC_DEBUG="1")
def stuck_rank_desync_debug(rank):
    stuck_rank(rank)


@job()
def stuck_rank_nccl2(rank):
    stuck_rank(rank)


@job()
def stuck_gpu(rank):
    if rank == 1:
        torch.cuda._sleep(LIFETIME * 10**9)
    reduce()


@job()
def sizes_differ(rank):
    reduce(57 if rank == 2 else 64)
    dist.broadcast(torch.ones(16, device="cuda"), 0)
    reduce()


def gather_in_a_batch(size):
    whole = torch.empty(RANKS * size, device="cuda")
    with dist._coalescing_manager():
        dist.all_gather_single(whole, torch.ones(size, device="cuda"))
    whole.sum().item()


@job()
def coalesced_sizes_differ(rank):
    torch.cuda._sleep(LIFETIME * 10**9)  # The simulator would let the smaller call finish.
    gather_in_a_batch(40 if rank == 2 else 64)


@job()
def coalesced_stuck_rank(rank):
    if rank == 1:
        time.sleep(LIFETIME)
    gather_in_a_batch(64)


@job()
def coalesced_receives(rank):
    send = dist.P2POp(dist.isend, torch.ones(8, device="cuda"), (rank + 1) % RANKS)
    receive = dist.P2POp(dist.irecv, torch.ones(8, device="cuda"), (rank - 1) % RANKS)
    dist.batch_isend_irecv([send, receive])  # Connecting has no timeout, so it is done first.
    receive.tensor = torch.ones(8 + rank, device="cuda")
    dist.batch_isend_irecv([receive])
    time.sleep(LIFETIME)


@job()
def store_host_dies(rank):
    if rank == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    reduce()


@job(NCCL_HOSTID="{rank}")
def peer_dies(rank):
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    reduce()


@job(NCCL_HOSTID="{rank}")
def peer_dies_nccl2(rank):
    peer_dies(rank)


@job(LATE_TO_INIT="0")
def late_to_init_nccl2(rank):
    reduce()


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body = torch.nn.Linear(4, 4)
        self.head = torch.nn.Linear(4, 4)

    def forward(self, x, how):
        if how == "twice":
            x = checkpoint(self.head, self.body(x), use_reentrant=True)
            return checkpoint(self.head, x, use_reentrant=True)
        return self.body(x) if how == "skip" else self.head(self.body(x))


def train(how):
    dist.set_debug_level(dist.DebugLevel.INFO)
    model = DistributedDataParallel(Model().cuda())
    for _ in range(2):
        model(torch.ones(4, device="cuda"), how).sum().backward()
    torch.cuda.synchronize()


@job()
def unused_parameters(rank):
    train("skip" if rank == 1 else "whole")


@job()
def marked_twice(rank):
    train("twice")


def be_a_rank(name, rank, port, folder):
    body, variables = JOBS[name]
    log = os.open(folder / name, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    signal.alarm(LIFETIME)
    os.environ.update(ALL_JOBS, TORCH_FR_DUMP_TEMP_FILE=f"{folder}/{name}_dump_")
    os.environ.update({key: value.format(rank=rank) for key, value in variables.items()})
    torch.cuda.set_device(rank)
    store = dist.TCPStore("127.0.0.1", port, RANKS, is_master=rank == 0)
    if os.environ.get("LATE_TO_INIT") == str(rank):
        time.sleep(LIFETIME)
    limit = timedelta(seconds=TIMEOUT)
    dist.init_process_group("nccl", store=store, rank=rank, world_size=RANKS, timeout=limit)
    reduce()
    time.sleep(1)
    body(rank)
    sys.exit()


def trimmed(log, folder):
    """C++ stacks and repeats are dropped, and paths are made alike on every machine."""
    log = log.replace(str(Path(torch.__file__).parent), "/env/site-packages/torch")
    log = log.replace(sys.base_prefix, "/env").replace(str(HERE), "/job")
    log = log.replace(str(folder), "/job")
    kept = {}
    for number, line in enumerate(log.splitlines(keepends=True)):
        if line.strip() and not re.search(r"frame #\d|Exception raised from|^[^^]*\^+$", line):
            is_warning = re.match(r"(\[rank\d\]:)\[W[^\]]*\](.*)", line)
            kept.setdefault(is_warning.groups() if is_warning else number, line)
    return "".join(kept.values())


def main():
    names = sys.argv[1:] or [name for name in JOBS if name.endswith("nccl2") == HAS_NO_LEGACY]
    folder = Path(tempfile.mkdtemp())
    for name in names:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        for rank in range(RANKS):
            if os.fork() == 0:
                be_a_rank(name, rank, port, folder)
    for _ in range(RANKS * len(names)):
        os.wait()
    for name in names:
        (HERE / f"{name}.log").write_text(trimmed((folder / name).read_text(), folder))


if __name__ == "__main__":
    main()
