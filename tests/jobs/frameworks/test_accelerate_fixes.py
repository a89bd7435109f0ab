"""Reports give Accelerate's own fixes, and these work."""

import functools
import importlib.util
from pathlib import Path

import jobs
import models
import pytest
import torch
from mends import Mends, assert_written, gives, in_step, write_late
from torch.utils.data import DataLoader

from safe_dist._diagnose.wording import fixes

pytestmark = [
    pytest.mark.patient,
    pytest.mark.skipif(not importlib.util.find_spec("accelerate"), reason="needs Accelerate"),
]

ENV = {"ACCELERATE_USE_CPU": "true", "LOCAL_WORLD_SIZE": "2"}
run = functools.partial(jobs.run, preload=["accelerate"], switch="1", start=None, env=ENV)

ACCELERATE = Mends(*fixes.FRAMEWORKS["Accelerate"])


def start(**for_ddp):
    from accelerate import Accelerator, DistributedDataParallelKwargs

    return Accelerator(kwargs_handlers=[DistributedDataParallelKwargs(**for_ddp)])


@ACCELERATE.of("gather", "gather_for_metrics", "reduce", fixes.ALONE, fixes.SIZES)
def gather_on_every_rank(rank):
    accelerator = start()
    padded = accelerator.pad_across_processes(torch.ones(2 + rank))
    results = [
        accelerator.gather(padded),
        accelerator.gather_for_metrics(padded),
        accelerator.reduce(padded, "sum"),
    ]
    if accelerator.is_main_process:
        assert [result.sum() for result in results] == [5, 5, 5]


@ACCELERATE.of("wait_for_everyone", fixes.BARRIER)
def wait_for_the_file(rank):
    accelerator = start()
    if accelerator.is_main_process:
        write_late("first")
    accelerator.wait_for_everyone()
    assert_written("first")
    with accelerator.main_process_first():
        if accelerator.is_main_process:
            write_late("second")
        assert_written("second")


@ACCELERATE.of(fixes.BATCHES, fixes.EVALUATE, fixes.WRAP)
def train_and_evaluate(rank):
    accelerator = start()
    loader = DataLoader(torch.randn(9, 5, generator=torch.Generator().manual_seed(0)), 2)
    model, loader = accelerator.prepare(models.network(norm=True), loader)
    assert accelerator.even_batches
    for batch in loader:
        accelerator.backward(model(batch).mean())
    with torch.no_grad():
        assert sum(len(accelerator.gather_for_metrics(model(batch))) for batch in loader) == 9
        if accelerator.is_main_process:
            accelerator.unwrap_model(model)(models.inputs(0))
    models.fit(model, rank, 2)
    in_step(model)


@ACCELERATE.of("save_state", "save_model", "get_state_dict")
def save_on_every_rank(rank):
    accelerator = start()
    model = accelerator.prepare(models.network())
    accelerator.save_state("state")
    accelerator.save_model(model, "model")
    assert "0.weight" in accelerator.get_state_dict(model)
    accelerator.wait_for_everyone()
    assert all(Path(folder, "model.safetensors").exists() for folder in ("state", "model"))


@ACCELERATE.of(fixes.DECIDE)
def stop_together(rank):
    accelerator = start()
    for step in range(5):
        if rank == 1 and step == 2:
            accelerator.set_trigger()
        if accelerator.check_trigger():
            break
    assert step == 2


@ACCELERATE.of(fixes.UNUSED, fixes.BUFFER)
def configure_ddp(rank):
    network = models.network()
    network.register_buffer("cache", torch.zeros(1))
    if rank == 1:
        network.forward = network[0].forward
    model = start(find_unused_parameters=True, broadcast_buffers=False).prepare(network)
    network.cache = torch.zeros(2 + rank)
    models.fit(model, rank, 3)
    in_step(model)


def test_every_fix_works():
    def body(rank):
        return ACCELERATE.apply(rank)

    ACCELERATE.check(run(body))


def test_gather_for_metrics_on_one_rank():
    def body(rank):
        accelerator = start()
        if accelerator.is_main_process:
            accelerator.gather_for_metrics(torch.ones(2))
        accelerator.wait_for_everyone()

    gives(run(body), ACCELERATE.fixes["gather_for_metrics"], "if accelerator.is_main_process")


def test_wait_for_everyone_on_one_rank():
    def body(rank):
        accelerator = start()
        model = accelerator.prepare(models.network())
        for step in range(3):
            accelerator.backward(model(models.inputs(rank, step)).mean())
            if accelerator.is_main_process and step == 1:
                accelerator.wait_for_everyone()

    gives(run(body), ACCELERATE.fixes["wait_for_everyone"], "if accelerator.is_main_process")


def test_gather_for_metrics_of_unequal_sizes():
    def body(rank):
        accelerator = start()
        accelerator.gather_for_metrics(torch.ones(2 + rank))
        accelerator.wait_for_everyone()

    gives(run(body), ACCELERATE.fixes[fixes.SIZES])
