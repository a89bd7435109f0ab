"""One rank on each machine builds a cache, however long it takes, and the others then read it."""

import time
from pathlib import Path

import torch
import torch.distributed as dist
from toy import batches, descend, loss_of, run, say

import safe_dist

CACHE = Path("toy_cache.pt")


def train(model, optimizer):
    with safe_dist.rank_zero_first(local=True, timeout="4h"):
        if not CACHE.exists():
            say("building the cache")
            time.sleep(2)
            torch.save(batches(10 * dist.get_world_size()), CACHE)
        data = torch.load(CACHE, weights_only=True)[dist.get_rank() :: dist.get_world_size()]

    # Slow work that every rank does for itself needs only a sign of life.
    for inputs, _ in data:
        inputs.clamp_(-3, 3)
        safe_dist.progress("clamping")

    for batch in data:
        descend(optimizer, loss_of(model, batch))
    say(f"trained on {len(data)} cached batches")


if __name__ == "__main__":
    run(train)
