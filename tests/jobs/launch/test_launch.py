"""Every way to start a job, and launches that cannot work."""

import os
import socket
import sys
import time

import pytest
import torch
import torch.distributed as dist
from jobs import free_port, run, run_command, run_torchrun
from models import fit, wrapped

import safe_dist
from safe_dist._diagnose import Assessment
from safe_dist._diagnose.rules import launch
from safe_dist._model.calls import Operation, Record, Site
from safe_dist._model.rank_info import RankInfo
from safe_dist._model.snapshot import GroupState, Snapshot, Wait
from safe_dist._rank.backends.gpus import visible_gpus

MISMATCH = "launch-mismatch"


def start(rank, method, port):
    if method == "store":
        store = dist.TCPStore("127.0.0.1", port, 2, is_master=rank == 1)
        safe_dist.init("gloo", store=dist.PrefixStore("mine", store), rank=rank, world_size=2)
    elif method == "late":
        dist.init_process_group("gloo")
        dist.barrier()
        safe_dist.install()
    elif method == "imported":
        from torch.distributed import init_process_group

        safe_dist.install()
        init_process_group("gloo")
    else:
        url = f"tcp://127.0.0.1:{port}" if method == "tcp" else f"file://{os.getcwd()}/meet"
        safe_dist.init("gloo", url, rank=rank, world_size=2)


@pytest.mark.parametrize("method", ["tcp", "file", "store", "late", "imported"])
def test_each_way_to_start_is_watched(method):
    def body(rank, method, port, faulty):
        start(rank, method, port)
        fit(wrapped(), rank, 2)
        if faulty:
            dist.recv(torch.empty(1), 1 - rank)

    run(body, args=[method, free_port(), False], start=None).healthy()
    run(body, args=[method, free_port(), True], start=None).stopped("deadlock")


def test_init_and_destroy_over_and_over_on_one_port():
    def body(rank):
        for _ in range(8):
            safe_dist.init("gloo", timeout=30)
            with pytest.raises(ValueError, match="init was called twice"):
                safe_dist.init("gloo")
            dist.barrier()
            dist.destroy_process_group()

    assert run(body, start=None).healthy().output.count("safe-dist: watching") == 8


@pytest.mark.patient
def test_a_restart_is_not_confused_by_the_last_attempts_keys():
    def body(rank):
        dist.barrier(dist.new_group())
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            dist.recv(torch.empty(1), 1 - rank)
        fit(wrapped(), rank, 2)
        time.sleep(1)

    outcome = run_torchrun(body, options=["--max-restarts=1"])
    outcome.finding("deadlock")
    assert outcome.statuses == [0], outcome.output


SPAWNED = """
import sys, torch, safe_dist as dist

def main(rank, port):
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    if rank:
        raise ValueError("bad sample 17")
    dist.barrier()

if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, (sys.argv[1],), 2, start_method=sys.argv[2])
"""


@pytest.mark.parametrize("method", ["spawn", "fork"])
@pytest.mark.patient
def test_a_crash_under_mp_spawn(method, tmp_path):
    (tmp_path / "train.py").write_text(SPAWNED)
    outcome = run_command([sys.executable, "train.py", free_port(), method], folder=tmp_path)
    outcome.stopped("rank-crashed", [1], "bad sample 17", "train.py:7")


def launch_with(env, ranks=2, timeout=60, backend="gloo", late=0):
    def body(rank, timeout, backend, late):
        time.sleep(late)
        safe_dist.init(backend, timeout=timeout, warn_after=1)
        dist.barrier()

    return run(body, ranks, args=[timeout, backend, late], start=None, env=env)


def test_a_rank_that_never_comes():
    outcome = launch_with({"WORLD_SIZE": "3"}, timeout=3)
    outcome.stopped("rendezvous-incomplete", [2], f"ranks 0-1: on {socket.gethostname()}")
    assert "long wait: rank 2 not heard from" in outcome.output


def test_rank_zero_never_comes():
    launch_with({"RANK": "1", "WORLD_SIZE": "2"}, 1, 1).stopped("rendezvous-incomplete", [0])


def test_a_latecomer_with_another_world_size_frees_those_who_wait():
    def body(rank):
        time.sleep(2.5 * (rank == 2))
        try:
            safe_dist.init("gloo", rank=rank, world_size=3 + (rank == 2))
        except safe_dist.DistributedError as error:
            return error.finding.code

    outcome = run(body, 3, start=None)
    outcome.finding(MISMATCH, [2], "WORLD_SIZE=4")
    assert outcome.results == [MISMATCH] * 3


def test_two_processes_with_one_rank():
    launch_with(lambda rank: {"RANK": str(min(rank, 1))}, 3).stopped(MISMATCH, [1], "RANK=1")


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ({"RANK": "5"}, "RANK=5 is out of range"),
        ({"RANK": "$SLURM_PROCID"}, "RANK='$SLURM_PROCID' is not a whole number"),
        ({"MASTER_PORT": ""}, "MASTER_PORT is not set"),
        ({"MASTER_ADDR": "127.0.0.1:29500"}, "MASTER_ADDR='127.0.0.1:29500' cannot be resolved"),
    ],
)
def test_bad_variables(env, words):
    launch_with(env, 1).stopped(MISMATCH, None, words)


def test_a_port_in_use():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        launch_with({"MASTER_PORT": str(port)}, 1).stopped(MISMATCH, [0], f"MASTER_PORT={port}")


def test_nccl_without_a_gpu():
    outcome = launch_with({"CUDA_VISIBLE_DEVICES": ""}, backend="nccl")
    outcome.stopped("gpu-conflict", [0, 1], "2 ranks and 0 visible GPUs")


def test_different_settings_get_a_notice():
    outcome = launch_with(lambda rank: {"SAFE_DIST_GRACE": f"{rank + 1}s", "SAFE_DIST_STRIC": "1"})
    assert "the setting grace differs between ranks" in outcome.healthy().output
    assert "did you mean 'SAFE_DIST_STRICT'" in outcome.output


EIGHT = [f"GPU-{index}abc" for index in range(8)]


@pytest.mark.parametrize(
    ("processes", "refusal"),
    [
        ([("a", None, EIGHT[:1])] * 8, "a has 8 ranks and 1 visible GPU"),
        ([("a", None, EIGHT)] * 8, None),
        ([("a", "0", [uuid]) for uuid in EIGHT], None),  # SLURM shows each process one GPU as 0.
        ([("a", str(index), EIGHT) for index in range(8)], None),
        ([("a", f"MIG-{index}", EIGHT[:1]) for index in range(7)], None),
        ([("a", "MIG-1", EIGHT[:1])] * 2, "a has 2 ranks and 1 visible GPU"),
        (
            [("a", "0,GPU-1a", EIGHT)] * 2 + [("b", "0,-1,2", EIGHT)] * 2,
            "b has 2 ranks and 1 visible GPU",
        ),
        ([("a", None, [])], "a has 1 rank and 0 visible GPUs"),
        ([("a", "0", None)] * 2, None),
    ],
)
def test_the_gpu_decision_on_described_machines(processes, refusal):
    infos = [
        RankInfo(rank, len(processes), host, gpus=visible_gpus(visible, machine))
        for rank, (host, visible, machine) in enumerate(processes)
    ]
    found = launch.too_few_gpus(infos)
    assert (found and found.summary) == refusal
    assert launch.too_few_gpus([info._replace(gpus=None) for info in infos]) is None


@pytest.mark.parametrize(("gpus", "culprits"), [("aab", (0, 1)), ("abc", None)])
def test_two_ranks_on_one_gpu_at_the_first_call(gpus, culprits):
    first = (Wait(Record("0", 1, Operation("broadcast"), Site()), 0.5, True),)
    found = Assessment(
        Snapshot(rank, 3, groups=(GroupState("0", "0:3:1", 1, gpu=gpu),), waits=first)
        for rank, gpu in enumerate(gpus)
    ).diagnosis()
    assert (found and found.culprits) == culprits


def test_backends_clash_only_where_torch_could_not_connect_them():
    def conflict(*backends):
        infos = [RankInfo(r, 2, backend=str(b), backends=b) for r, b in enumerate(backends)]
        return launch.conflict(infos, complete=True)

    gloo = (("cpu", "gloo"), ("cuda", "gloo"))
    assert conflict(gloo, (("cpu", "gloo"),)) is None
    assert "backend=" in conflict(gloo, (("cuda", "nccl"),)).summary
