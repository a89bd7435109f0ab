"""An ordinary script for Transformers' Trainer, which does not mention safe_dist.

SAFE_DIST=1 SAFE_DIST_TIMEOUT=10m torchrun --nproc-per-node 2 examples/trainer/train.py

It runs on CPUs. Add --mistake to see a report.
"""

import sys

import torch
from transformers import Trainer, TrainingArguments, set_seed


class Line(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(1, 1)

    def forward(self, x, labels):
        guesses = self.linear(x)
        return {"loss": (guesses - labels).square().mean(), "guesses": guesses}


arguments = TrainingArguments(
    "work_dirs/trainer",
    use_cpu=True,
    per_device_train_batch_size=4,
    num_train_epochs=8,
    learning_rate=0.3,
    report_to=[],
)
set_seed(0)
with arguments.main_process_first():
    points = [{"x": x, "labels": 3 * x + 1} for x in torch.linspace(-1, 1, 64).unsqueeze(1)]

trainer = Trainer(Line(), arguments, train_dataset=points, eval_dataset=points)
trainer.train()
if "--mistake" not in sys.argv or trainer.is_world_process_zero():
    metrics = trainer.evaluate()
trainer.accelerator.wait_for_everyone()
trainer.accelerator.print(f"evaluation loss {metrics['eval_loss']:.2f}")
trainer.accelerator.end_training()
