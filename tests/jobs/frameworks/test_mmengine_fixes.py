"""Reports give MMEngine's own fixes, and these work."""

import functools
import importlib.util

import jobs
import models
import pytest
import torch
from mends import Mends, assert_written, gives, in_step, write_late

from safe_dist._diagnose.wording import fixes

pytestmark = [
    pytest.mark.patient,
    pytest.mark.skipif(not importlib.util.find_spec("mmengine"), reason="needs MMEngine"),
]

run = functools.partial(jobs.run, preload=["mmengine.runner"], start=None)

MMENGINE = Mends(*fixes.FRAMEWORKS["MMEngine"])


def train(rank, forward=None, after_train_iter=None, options=None):
    """Trains a model with an extra layer if `forward` is given, which then uses it."""
    import mmengine_parts as parts
    from mmengine.hooks import Hook

    config = "val_cfg = val_dataloader = val_evaluator = None\ntrain_cfg['max_epochs'] = 1\n"
    options = {"model.extra_layer": bool(forward)} | (options or {})
    runner = parts.build(rank, parts.BASE + parts.two_lines() + config, options)
    if forward:
        runner.model.module.forward = functools.partial(forward, runner.model.module)
    if after_train_iter:
        runner.register_hook(type("Custom", (Hook,), {"after_train_iter": after_train_iter})())
    runner.train()
    in_step(runner.model)


@MMENGINE.of(fixes.ALONE, fixes.EVALUATE, fixes.SIZES, fixes.BARRIER)
def communicate_outside_master_only(rank):
    from mmengine.dist import all_gather, all_gather_object, barrier, is_main_process, master_only

    @master_only
    def show(runner):
        print(runner.model.module(models.inputs(0), mode="predict"))

    def after_train_iter(self, runner, **_):
        values = torch.ones(2 + rank)
        padded = all_gather(torch.nn.functional.pad(values, (0, 3 - len(values))))
        assert sum(padded).sum() == sum(map(len, all_gather_object(values))) == 5
        show(runner)
        if is_main_process():
            write_late("written")
        barrier()
        assert_written("written")

    train(rank, after_train_iter=after_train_iter)


@MMENGINE.of(fixes.BATCHES)
def as_many_batches(rank):
    from mmengine.registry import DATASETS

    rows = torch.cat([models.inputs(0, step) for step in range(3)])[:9]
    DATASETS.register_module("Nine", module=lambda: torch.utils.data.TensorDataset(rows))
    data = {"train_dataloader.dataset.type": "Nine"}
    train(rank, options=data | {"train_dataloader.sampler.round_up": True})
    endless = {"train_dataloader.sampler.type": "InfiniteSampler"}
    by_iteration = {"_delete_": True, "by_epoch": False, "max_iters": 4}
    train(rank, options=data | endless | {"train_cfg": by_iteration})


@MMENGINE.of(fixes.UNUSED, fixes.METRICS)
def return_the_same_loss_keys(rank):
    from mmengine.dist import all_reduce_dict

    def forward(self, x, mode):
        output = self.extra(torch.ones(2))
        return {"loss_extra": 0 * output.sum()} | models.uneven_losses(self, x, mode)

    def after_train_iter(self, runner, outputs, **_):
        all_reduce_dict({key: value.detach() for key, value in outputs.items()})

    train(rank, forward, after_train_iter)


@MMENGINE.of(fixes.UNUSED)
def find_the_unused(rank):
    from mmengine.model import MMDistributedDataParallel
    from mmengine.runner import runner

    train(rank, models.uneven_losses, options={"model_wrapper_cfg.find_unused_parameters": True})
    # test_adapters_on_nccl.py sets it in FlexibleRunner's strategy.model_wrapper.
    # With no model_wrapper_cfg, the runner names a GPU.
    runner.MMDistributedDataParallel = lambda device_ids, **rest: MMDistributedDataParallel(**rest)
    train(
        rank,
        models.uneven_losses,
        options={"model_wrapper_cfg": None, "find_unused_parameters": True},
    )


@MMENGINE.of(fixes.EXCEPTION)
def return_a_zero_loss(rank):
    def forward(self, x, mode):
        try:
            return {"loss": self.extra(self.layers(x)[:, : 2 + rank]).square().mean()}
        except RuntimeError:
            return dict(loss=sum(p.sum() for p in self.parameters()) * 0)  # noqa: C408

    train(rank, forward)


def test_every_fix_works():
    def body(rank):
        return MMENGINE.apply(rank)

    MMENGINE.check(run(body))


def test_a_collective_under_master_only():
    def body(rank):
        from mmengine.dist import all_reduce, master_only

        @master_only
        def after_train_iter(self, runner, outputs, **_):
            all_reduce(outputs["loss"].detach())

        train(rank, after_train_iter=after_train_iter)

    gives(run(body), MMENGINE.fixes[fixes.ALONE], "`@master_only`")


def test_a_loss_key_on_one_rank():
    def body(rank):
        train(rank, models.uneven_losses)

    gives(run(body), MMENGINE.fixes[fixes.UNUSED], "extra.weight")


def test_unequal_loss_keys_are_reduced():
    def body(rank):
        from mmengine.dist import all_reduce_dict

        def after_train_iter(self, runner, outputs, **_):
            all_reduce_dict({key: value.detach() for key, value in outputs.items()})

        train(
            rank,
            models.uneven_losses,
            after_train_iter,
            {"model_wrapper_cfg.find_unused_parameters": True},
        )

    gives(run(body), MMENGINE.fixes[fixes.METRICS], "loss_extra")
