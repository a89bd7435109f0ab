"""Rank 0 alone prepares the model again for a final test. Rank 1 does what the argument says."""

import sys

import torch
from accelerate import Accelerator

accelerator = Accelerator()
assert accelerator.num_processes == 2
model = accelerator.prepare(torch.nn.Linear(3, 3))
accelerator.backward(model(torch.ones(1, 3)).sum())
if accelerator.is_main_process:
    model = accelerator.prepare(accelerator.unwrap_model(model))
elif sys.argv[1] == "waits":
    accelerator.wait_for_everyone()
elif sys.argv[1] == "gathers":
    accelerator.gather(torch.tensor([24]))
