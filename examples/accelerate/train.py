"""An ordinary Accelerate script. Only config.yaml mentions safe_dist.

accelerate launch --config_file examples/accelerate/config.yaml examples/accelerate/train.py

Set ACCELERATE_USE_CPU=true to run it without GPUs, and add --mistake to see a report.
"""

import sys

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, TensorDataset

accelerator = Accelerator()
torch.manual_seed(0)
with accelerator.main_process_first():
    points = torch.linspace(-1, 1, 64).unsqueeze(1)
    loader = DataLoader(TensorDataset(points, 3 * points + 1), batch_size=4)

model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
for x, y in loader:
    optimizer.zero_grad()
    loss = (model(x) - y).square().mean()
    accelerator.backward(loss)
    optimizer.step()

if "--mistake" in sys.argv and accelerator.is_main_process:
    model = accelerator.prepare(accelerator.unwrap_model(model))

losses = accelerator.gather(loss.detach())
state = accelerator.get_state_dict(model)  # Under FSDP, this gathers the shards on rank 0.
if accelerator.is_main_process:
    weights = [tensor.item() for tensor in state.values()]
    print(f"{len(losses)} processes, loss {losses.mean():.3f}, weights {weights}")
accelerator.end_training()
