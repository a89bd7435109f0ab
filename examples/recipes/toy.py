"""The model and data that the recipes share. Run one with `torchrun --nproc-per-node 2 FILE`."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import safe_dist


def batches(count):
    generator = torch.Generator().manual_seed(dist.get_rank())
    inputs = [torch.randn(16, 3, generator=generator) for _ in range(count)]
    return [(x, x.sum(dim=1, keepdim=True)) for x in inputs]


def loss_of(model, batch):
    return nn.functional.mse_loss(model(batch[0]), batch[1])


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def say(text):
    print(f"rank {dist.get_rank()}: {text}\n", end="", flush=True)


def run(recipe):
    safe_dist.init("gloo")
    torch.manual_seed(0)
    model = DistributedDataParallel(nn.Linear(3, 1))
    recipe(model, torch.optim.SGD(model.parameters(), lr=0.1))
    safe_dist.check_same({"weights": model.state_dict()})
    del model
    dist.destroy_process_group()
