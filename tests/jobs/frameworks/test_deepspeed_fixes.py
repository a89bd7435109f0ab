"""Reports give DeepSpeed's own fixes, and these work."""

import importlib.util
from pathlib import Path

import models
import pytest
from jobs import run
from mends import Mends, gives, in_step
from test_deepspeed import OPTIONS, zero_engine
from torch.utils.data import DataLoader, DistributedSampler

import safe_dist
from safe_dist._diagnose.wording import fixes

pytestmark = [
    pytest.mark.patient,
    pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs DeepSpeed"),
]

DEEPSPEED = Mends(*fixes.FRAMEWORKS["DeepSpeed"])


def learn(engine, batch):
    engine.backward(engine(batch).square().mean())
    engine.step()


@DEEPSPEED.of(fixes.BATCHES, fixes.EXCEPTION, "forward", "all_gather")
def run_on_every_rank(rank):
    import deepspeed

    engine = zero_engine(3)
    points = [models.inputs(0, step) for step in range(5)]
    for batch in DataLoader(points, sampler=DistributedSampler(points, drop_last=True)):
        learn(engine, batch)
    batches = (models.inputs(rank, step) for step in range(3 + rank))
    for step in range(9):
        if safe_dist.any_rank((batch := next(batches, None)) is None):
            break
        if safe_dist.any_rank(rank == 1 and step == 1):
            continue
        learn(engine, batch)
    with deepspeed.zero.GatheredParameters(list(engine.parameters())):
        in_step(engine)


@DEEPSPEED.of("save_checkpoint", "load_checkpoint", "save_16bit_model")
def save_on_every_rank(rank):
    engine = zero_engine(3, stage3_gather_16bit_weights_on_model_save=True)
    for step in range(2):
        learn(engine, models.inputs(rank, step))
    engine.save_checkpoint("checkpoint")
    assert engine.load_checkpoint("checkpoint")[0]
    assert engine.save_16bit_model("model")
    assert rank == 1 or Path("model/pytorch_model.bin").exists()


def test_every_fix_works():
    def body(rank):
        return DEEPSPEED.apply(rank)

    DEEPSPEED.check(run(body, **OPTIONS))


@pytest.mark.parametrize("name", ["save_checkpoint", "forward", "all_gather"])
def test_a_call_on_one_rank(name):
    def body(rank, name):
        import deepspeed

        engine = zero_engine(3)
        for step in range(2):
            learn(engine, models.inputs(rank, step))
        if rank == 0:
            if name == "save_checkpoint":
                engine.save_checkpoint("checkpoint")
            elif name == "forward":
                engine(models.inputs(0))
            else:
                with deepspeed.zero.GatheredParameters(list(engine.parameters())):
                    print(models.digest(engine))
        deepspeed.comm.broadcast(models.inputs(rank), 0)

    gives(run(body, args=[name], **OPTIONS), DEEPSPEED.fixes[name], "if rank == 0")
