"""DeepSpeed's ZeRO on two gloo ranks."""

import importlib.util

import pytest
from jobs import compare, run

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs DeepSpeed")

OPTIONS = {"preload": ["deepspeed"], "env": {"DS_ACCELERATOR": "cpu"}}


def zero_engine(stage, **more):
    import deepspeed
    import models
    import torch

    # On CPUs DeepSpeed would compile an all-reduce of its own, which needs a compiler.
    deepspeed.ops.__compatible_ops__ = {}
    deepspeed.init_distributed("gloo")
    model = models.network()
    zero = {"stage": stage, "reduce_bucket_size": 1000, **more}
    zero |= {"stage3_param_persistence_threshold": 0} if stage == 3 else {}
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 1.0,
        "zero_optimization": zero,
    }
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def train_save_and_load(rank, stage):
    import deepspeed
    import models

    engine = zero_engine(stage)
    losses = []
    for step in range(8):
        loss = engine(models.inputs(rank)).square().mean()
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
        if step == 3:
            engine.save_checkpoint("checkpoint")
            assert engine.load_checkpoint("checkpoint")[0]
    assert losses[-1] < losses[0]
    with deepspeed.zero.GatheredParameters(list(engine.parameters())):
        return losses, models.digest(engine)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.patient
def test_a_healthy_job_is_watched_and_gives_the_same_weights(stage):
    stock, safe = compare(train_save_and_load, args=(stage,), **OPTIONS)
    assert safe.healthy().results == stock.healthy().results and len(safe.results) == 2
    assert safe.files.keys() == stock.files.keys()
    assert safe.output.count("safe-dist:") == safe.output.count("watching this job") == 1


@pytest.mark.patient
def test_a_forward_pass_on_one_rank_is_stopped_under_zero_3():
    def body(rank):
        import models

        import safe_dist

        safe_dist.install()
        engine = zero_engine(3)
        if rank == 0:
            engine(models.inputs(rank))
        safe_dist.barrier()

    outcome = run(body, start=None, **OPTIONS)
    outcome.stopped("collective-mismatch", None, "engine(models.inputs(rank))", "DeepSpeed")
