"""What a rank asks of the store, outside the watchdog's exchange, does not grow with the job."""

import contextlib

import pytest
import torch.distributed as dist
from crowd import Crowd

from safe_dist._diagnose.rules import launch
from safe_dist._model.calls import Operation
from safe_dist._model.launch_checks import absent
from safe_dist._rank.guards import strict
from safe_dist._rank.launch.handshake import FAILED, READY, WAITING


@contextlib.contextmanager
def crowd_of(world):
    server = dist.TCPStore("127.0.0.1", 0, None, True, wait_for_workers=False)
    crowd = Crowd(server.port, world)
    with contextlib.closing(crowd.client):
        yield crowd, server


def late_machine(crowd):
    outcomes = crowd.handshake(late=range(800, 808))
    assert {outcome.state for outcome in outcomes} == {READY}
    assert crowd.meanwhile.state == WAITING
    assert absent(crowd.info(1), crowd.meanwhile.present) == list(range(800, 808))


def one_gpu_for_all(crowd):
    outcomes = crowd.handshake(lambda info: info._replace(bound_gpu=info.gpus[0]))
    assert {(o.state, o.diagnosis.code) for o in outcomes} == {(FAILED, "gpu-conflict")}
    assert outcomes[0].diagnosis.culprits == crowd.members


def equal_models(crowd):
    assert set(crowd.model_check()) == {None}


def one_odd_model(crowd):
    assert {found.culprits for found in crowd.model_check(lambda rank: 4 + (rank == 7))} == {(7,)}


def a_model_for_each_rank(crowd):
    assert {found.code for found in crowd.model_check(int)} == {"model-mismatch"}


def a_result(crowd):
    assert set(crowd.broadcast(b"result")) == {b"result"}


def machine_leaders(crowd):
    assert crowd.machine_leaders() == [(rank - rank % 8, 8) for rank in crowd.members]


def strict_all_to_all(crowd):
    splits = (1,) * crowd.world
    assert all(crowd.strict(lambda rank: Operation("all_to_all", sends=splits, receives=splits)))


@pytest.mark.parametrize(
    ("scenario", "small"),
    [
        (late_machine, 4104),  # Up to 512 machines, every rank is told all their names.
        (one_gpu_for_all, 1024),
        (equal_models, 256),
        (one_odd_model, 256),
        (a_model_for_each_rank, 256),
        (a_result, 256),
        (machine_leaders, 256),
        (strict_all_to_all, 256),
    ],
)
def test_twice_the_ranks_cost_the_store_twice_as_much(scenario, small):
    costs = []
    for world in (small, 2 * small):
        with crowd_of(world) as (crowd, _):
            scenario(crowd)
            costs.append(crowd.cost)
    for measure in ("requests", "bytes"):
        assert costs[1][measure] < 2.2 * costs[0][measure]


def test_ranks_that_are_absent_here_and_there_are_not_called_present():
    scattered = {rank for rank in range(1024, 2048) if rank * rank % 7 == 2}
    with crowd_of(2048) as (crowd, _):
        crowd.handshake(late=scattered)
    assert (
        "or absent too"
        in launch.incomplete(crowd.info(1), crowd.meanwhile.present, 1).entries[-1].heading
    )
    assert len(str(crowd.meanwhile)) < 2000


def test_a_setting_that_differs_on_one_rank_of_many_is_named(capfd):
    def change(info):
        other = (("the setting timeout", "1m"), *info.facts[1:])
        return info._replace(facts=other) if info.rank == 70 else info

    with crowd_of(128) as (crowd, _):
        crowd.handshake(change)
    assert (
        "timeout differs between ranks (rank 70: 1m; ranks 0-69, 71-127" in capfd.readouterr().err
    )


def test_the_model_check_says_which_ranks_it_leaves_out(capfd):
    with crowd_of(100) as (crowd, _):
        crowd.model_check(int)
    assert "leaves out ranks 64-99: of 100 different models" in capfd.readouterr().err


@pytest.mark.parametrize("world", [3, 100])
@pytest.mark.parametrize("odd", [0, 1, -1])
@pytest.mark.parametrize("change", [{"numel": 5}, {"parts": (1, 2)}])
def test_strict_refuses_a_mismatch_on_every_rank_whoever_comes_first(world, odd, change):
    usual = Operation("all_gather", 4, "float32", parts=(2, 1))
    with crowd_of(world) as (crowd, _):
        agreed = crowd.strict(lambda r: usual._replace(**change) if r == odd % world else usual)
    assert not any(agreed)


def test_strict_leaves_a_bounded_number_of_keys(monkeypatch):
    monkeypatch.setattr(strict, "_KEPT", 2)
    with crowd_of(65) as (crowd, server):
        keys = []
        for position in range(1, 6):
            assert all(crowd.strict(position=position))
            keys.append(server.num_keys())
    assert keys[0] < keys[1] == keys[-1]
