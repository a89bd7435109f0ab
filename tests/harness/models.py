"""Small models and data for test jobs."""

import hashlib
import time

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import Dataset


def network(norm=False):
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7) if norm else nn.Tanh(), nn.Linear(7, 3))


def wrapped(norm=False, **options):
    return DistributedDataParallel(network(norm), **options)


def inputs(rank, step=0):
    return torch.randn(4, 5, generator=torch.Generator().manual_seed(97 * rank + step))


def digest(model):
    values = [tensor.flatten().tolist() for tensor in model.parameters()]
    return hashlib.sha256(repr(values).encode()).hexdigest()


def fit(model, rank, steps):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for step in range(steps):
        optimizer.zero_grad()
        model(inputs(rank, step)).pow(2).mean().backward()
        optimizer.step()


class SlowSamples(Dataset):
    def __init__(self, count, seconds, stuck_at=None):
        self.count, self.seconds, self.stuck_at = count, seconds, stuck_at

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        time.sleep(self.seconds)
        while index == self.stuck_at:
            time.sleep(60)  # a decoder that never returns
        return torch.ones(5)


def uneven_losses(self, x, mode):
    """An MMEngine model's forward pass, in which only rank 0's samples reach the extra head."""
    output = self.layers(x)
    losses = {"loss_main": output.square().mean()}
    if torch.distributed.get_rank() == 0:
        losses["loss_extra"] = self.extra(output[:, :2]).square().mean()
    return losses
