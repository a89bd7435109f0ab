"""Two ranks conflict where NCCL says that they do: on one GPU of one host."""

import pytest
from setups import BOUND, LAZY, MIXED, NCCL, Setup, needs_simulator, on, start, total

ONE_GPU = {"CUDA_VISIBLE_DEVICES": "0"}


def on_the_first_gpu(rank):
    start(rank, gpu=0)
    return total()


@on(NCCL, BOUND, LAZY)
def test_more_ranks_than_gpus_are_refused(setup):
    outcome = setup.run(on_the_first_gpu, gpus=1, env=ONE_GPU)
    outcome.stopped("gpu-conflict", [0, 1], "2 ranks and 1 visible GPU")


@on(NCCL, BOUND, LAZY, MIXED, Setup("mixed-bound", MIXED.backend, bound=True))
def test_ranks_that_choose_one_gpu(setup):
    setup.run(on_the_first_gpu).stopped("gpu-conflict", [0, 1], "use the same GPU")


@needs_simulator
@on(NCCL, BOUND)
@pytest.mark.parametrize("variable", ["NCCL_HOSTID", "NCCL_MULTI_RANK_GPU_ENABLE"])
def test_sharing_that_nccl_allows(setup, variable):
    def env(rank):
        return ONE_GPU | {variable: f"host-{rank}" if variable == "NCCL_HOSTID" else "1"}

    assert setup.run(on_the_first_gpu, gpus=1, env=env).healthy().results == [2, 2]


@on(NCCL)
def test_one_host_id_for_all_allows_no_sharing(setup):
    env = ONE_GPU | {"NCCL_HOSTID": "shared"}
    setup.run(on_the_first_gpu, gpus=1, env=env).stopped("gpu-conflict", [0, 1])
