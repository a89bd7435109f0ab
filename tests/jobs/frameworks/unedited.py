"""Trains with the framework that the argument names, knowing nothing of safe_dist."""

import gc
import sys
from pathlib import Path

import torch
from torch.distributed import get_rank, get_world_size, init_process_group
from torch.utils.data import DataLoader

torch.manual_seed(0)
points = list(torch.randn(16, 3))
network = torch.nn.Linear(3, 1)


def plain():
    init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x in points[get_rank() :: 2]:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()


def mismatch():
    init_process_group("gloo")
    torch.distributed.all_reduce(torch.ones(1, dtype=[torch.int32, torch.float32][get_rank()]))
    torch.distributed.barrier()


def trainer():
    from transformers import Trainer, TrainingArguments

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.network = network

        def forward(self, x):
            return {"loss": self.network(x).square().mean()}

    arguments = TrainingArguments(
        "out", use_cpu=True, per_device_train_batch_size=2, learning_rate=0.1, report_to=[]
    )
    Trainer(Model(), arguments, train_dataset=[{"x": x} for x in points]).train()


def lightning():
    from lightning import LightningModule, Trainer

    class Model(LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network

        def training_step(self, x):
            return self.network(x).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    trainer = Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, logger=False)
    trainer.fit(Model(), DataLoader(points, batch_size=2))


untrained = network.weight.tolist()
globals()[sys.argv[1]]()
assert get_world_size() == 2 and network.weight.tolist() != untrained
Path(f"result-{get_rank()}").write_text(str(network.weight.tolist()))
gc.collect()  # A DDP wrapper would keep gloo's threads alive, which can abort stock torch's exit.
torch.distributed.destroy_process_group()
