"""Fine-tunes distilgpt2 on the Zen of Python. Needs `transformers`, and downloads 350 MB.

torchrun --nproc-per-node 2 examples/finetune_gpt2.py           prints a digest of the weights
torchrun --nproc-per-node 2 examples/finetune_gpt2.py --stock   the same digest, without safe_dist
torchrun --nproc-per-node 2 examples/finetune_gpt2.py --bug     one rank skips a batch

It uses DDP on gloo. `--fsdp` shards the model instead, and `--nccl` puts each rank on a GPU.
"""

import hashlib
import os
import subprocess
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer

import safe_dist

NAME = "distilbert/distilgpt2"
DEVICE = "cuda" if "--nccl" in sys.argv else "cpu"


def wrap(model):
    if "--fsdp" not in sys.argv:
        return DistributedDataParallel(model)
    mesh = init_device_mesh(DEVICE, (dist.get_world_size(),))
    for block in model.transformer.h:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def train(rank):
    torch.manual_seed(0)
    with safe_dist.rank_zero_first(local=True):
        tokenizer = AutoTokenizer.from_pretrained(NAME)
        plain = AutoModelForCausalLM.from_pretrained(NAME).train().to(DEVICE)
    model = wrap(plain)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    lines = subprocess.check_output([sys.executable, "-m", "this"], text=True).splitlines()[2:14]
    for line in lines[rank :: dist.get_world_size()]:
        tokens = tokenizer(line, return_tensors="pt").input_ids.to(DEVICE)
        loss = model(tokens, labels=tokens).loss
        if "--bug" in sys.argv and "Flat" in line:
            continue
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    dist.barrier()
    weights = hashlib.sha256()
    for parameter in plain.parameters():
        whole = parameter.full_tensor() if "--fsdp" in sys.argv else parameter
        weights.update(whole.detach().cpu().numpy())
    print(f"rank {rank}: weights {weights.hexdigest()[:16]}\n", end="")


if __name__ == "__main__":
    if DEVICE == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    init = dist.init_process_group if "--stock" in sys.argv else safe_dist.init
    init("nccl" if DEVICE == "cuda" else "gloo")
    train(dist.get_rank())
    dist.destroy_process_group()
