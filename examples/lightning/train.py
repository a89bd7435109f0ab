"""An ordinary Lightning script with one call added. It runs on two CPU processes.

python examples/lightning/train.py

Add --mistake to see a report.
"""

import sys

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset

import safe_dist

safe_dist.install(timeout="10m")


class Line(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(1, 1)

    def train_dataloader(self):
        x = torch.linspace(-1, 1, 64).unsqueeze(1)
        return DataLoader(TensorDataset(x, 3 * x + 1), batch_size=4)

    def training_step(self, batch):
        x, y = batch
        loss = (self.linear(x) - y).square().mean()
        if "--mistake" not in sys.argv or self.trainer.is_global_zero:
            self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.3)


if __name__ == "__main__":
    lightning.seed_everything(0)
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=4, default_root_dir="work_dirs"
    )
    model = Line()
    trainer.fit(model)
    trainer.print(f"y = {model.linear.weight.item():.1f} x + {model.linear.bias.item():.1f}")
