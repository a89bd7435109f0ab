"""Fine-tunes distilgpt2 with DDP on the Zen of Python. Needs `transformers`, and downloads 350 MB.

torchrun --nproc-per-node 2 examples/finetune_gpt2.py           prints a digest of the weights
torchrun --nproc-per-node 2 examples/finetune_gpt2.py --stock   the same digest, without safe_dist
torchrun --nproc-per-node 2 examples/finetune_gpt2.py --bug     one rank skips a batch
"""

import hashlib
import subprocess
import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer

import safe_dist

NAME = "distilbert/distilgpt2"


def train(rank):
    torch.manual_seed(0)
    with safe_dist.rank_zero_first(local=True):
        tokenizer = AutoTokenizer.from_pretrained(NAME)
        plain = AutoModelForCausalLM.from_pretrained(NAME).train()
    model = DistributedDataParallel(plain)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    lines = subprocess.check_output([sys.executable, "-m", "this"], text=True).splitlines()[2:14]
    for line in lines[rank :: dist.get_world_size()]:
        tokens = tokenizer(line, return_tensors="pt").input_ids
        loss = model(tokens, labels=tokens).loss
        if "--bug" in sys.argv and "Flat" in line:
            continue
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    dist.barrier()
    weights = hashlib.sha256()
    for parameter in plain.parameters():
        weights.update(parameter.detach().numpy())
    print(f"rank {rank}: weights {weights.hexdigest()[:16]}\n", end="")


if __name__ == "__main__":
    (dist.init_process_group if "--stock" in sys.argv else safe_dist.init)("gloo")
    train(dist.get_rank())
    dist.destroy_process_group()
