"""Jobs on several machines, none of which can read another's journals or reports."""

import json
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from jobs import RANK_MAIN, Job, marked_lines, prepare, run_command, signal_ready
from models import fit, wrapped
from network import Network, unavailable

import safe_dist

pytestmark = pytest.mark.hosts


@pytest.fixture
def network():
    if reason := unavailable():
        pytest.skip(reason)
    with Network(3) as made:
        yield made


def machine(folder, index):
    (folder / f"tmp{index}").mkdir(exist_ok=True)
    return {
        "GLOO_SOCKET_IFNAME": "eth0",
        "TMPDIR": f"{folder}/tmp{index}",
        "SAFE_DIST_REPORT_DIR": f"{folder}/reports{index}",
    }


def bare(network, tmp_path, body, where=(0, 1, 2), env=None, **options):
    """`where` gives each rank's machine. Rank 0 hosts the store."""

    def variables(rank):
        return machine(tmp_path, where[rank]) | {"MASTER_ADDR": network.address(0)} | (env or {})

    return Job(body, len(where), hosts=[network.hosts[i] for i in where], env=variables, **options)


def findings(folder):
    """By machine: the code and culprits of its one finding."""

    found = {}
    for path in sorted(folder.glob("reports*/*/finding*.json")):
        saved = json.loads(path.read_text())
        assert found.setdefault(int(path.parts[-3][-1]), saved) is saved
    return {index: (saved["code"], saved["culprits"]) for index, saved in found.items()}


def two_node_torchrun(network, body, per_node=2, **settings):
    folder = prepare(body, 2 * per_node, (), "safe", settings)

    def node(index):
        command = [sys.executable, "-m", "torch.distributed.run"]
        command += ["--nnodes=2", f"--node-rank={index}"]
        command += [f"--nproc-per-node={per_node}", f"--master-addr={network.address(0)}"]
        return run_command(
            [*command, RANK_MAIN, folder],
            env=machine(folder, index),
            folder=folder,
            warm=True,
            namespace=network.hosts[index],
        )

    with ThreadPoolExecutor(2) as pool:
        return folder, list(pool.map(node, range(2)))


@pytest.mark.patient
def test_gloos_size_abort_under_torchrun(network):
    def body(rank):
        dist.barrier()
        dist.all_reduce(torch.ones(300 if rank == 3 else 900))  # HERE
        dist.barrier()

    folder, nodes = two_node_torchrun(network, body)
    assert findings(folder) == dict.fromkeys((0, 1), ("collective-mismatch", [3])), nodes
    for node in nodes:
        assert node.output.count("collective #2 of") == 1  # Only the verdict is repeated.
        assert marked_lines(body)[0] in node.output


@pytest.mark.patient
def test_a_killed_rank_under_torchrun(network):
    def body(rank):
        model = wrapped()
        if rank == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        fit(model, rank, 2)

    folder, nodes = two_node_torchrun(network, body)
    assert findings(folder) == dict.fromkeys((0, 1), ("rank-lost", [2])), nodes


def test_a_mismatch_between_machines_whose_clocks_disagree(network, tmp_path):
    def body(rank):
        true_time = time.time
        time.time = lambda: true_time() + 5000 * (1 - rank)
        safe_dist.init("gloo", timeout=2)
        for _ in range(10 * (rank == 2)):
            time.sleep(0.3)
            safe_dist.progress()
        fit(wrapped(), rank, 2)
        dist.all_reduce(torch.ones(1, dtype=torch.int32 if rank == 1 else torch.float32))

    with bare(network, tmp_path, body, start=None) as job:
        assert all(job.finish().statuses)
    assert findings(tmp_path) == dict.fromkeys(range(3), ("collective-mismatch", [1]))


def keep_training(rank):
    model = wrapped()
    signal_ready()
    while not safe_dist.any_rank(os.path.exists("stop")):
        fit(model, rank, 1)
        time.sleep(0.05)


@pytest.mark.parametrize("victim", [0, 2])
def test_a_killed_rank_alone_on_its_machine(network, tmp_path, victim):
    with bare(network, tmp_path, keep_training) as job:
        job.ready()
        job.signal(victim, signal.SIGKILL)
        outcome = job.finish()
    # The victim's own monitor reports too, unless the store has gone with the victim.
    told = {0, 1, 2} - {0 if victim == 0 else None}
    assert findings(tmp_path) == dict.fromkeys(told, ("rank-lost", [victim])), outcome.output


def test_a_frozen_store_host(network, tmp_path):
    with bare(network, tmp_path, keep_training, (0, 1, 1), timeout=3) as job:
        job.ready()
        job.signal(0, signal.SIGSTOP)
        job.until(lambda: all(job.statuses[1:]))
        assert findings(tmp_path) == {1: ("rank-lost", [0])}, job.output


def test_a_partition(network, tmp_path):
    with bare(network, tmp_path, keep_training, timeout=3, grace=2) as job:
        job.ready()
        network.drop(2)
        outcome = job.finish()
    assert all(outcome.statuses)
    # The isolated machine cannot tell which side is at fault.
    expected = {0: ("rank-lost", [2]), 1: ("rank-lost", [2]), 2: ("rank-lost", [])}
    assert findings(tmp_path) == expected, outcome.output


def test_packet_loss_and_a_partition_that_heals(network, tmp_path):
    with bare(network, tmp_path, keep_training, timeout=30) as job:
        job.ready()
        for percent in (5, 100):
            network.drop(1, percent)
            time.sleep(3)
            network.heal(1)
        time.sleep(1)
        (job.folder / "stop").touch()
        job.finish().healthy()
    assert findings(tmp_path) == {}


def test_gloo_on_loopback(network, tmp_path):
    with bare(network, tmp_path, keep_training, (0, 1), {"GLOO_SOCKET_IFNAME": "lo"}) as job:
        assert "set GLOO_SOCKET_IFNAME" in job.finish().output
    assert findings(tmp_path) == dict.fromkeys((0, 1), ("launch-mismatch", [0, 1]))


@pytest.mark.parametrize(("address", "verb"), [("10.77.0.2", "reached"), ("nowhere", "resolved")])
def test_a_master_that_is_not_there(network, tmp_path, address, verb):
    network.drop(1)
    env = {"MASTER_ADDR": address, "RANK": "1", "WORLD_SIZE": "2"}
    with bare(network, tmp_path, keep_training, (2,), env, timeout=1) as job:
        assert f"MASTER_ADDR='{address}' cannot be {verb}" in job.finish().output
    assert findings(tmp_path) == {2: ("launch-mismatch", [])}
