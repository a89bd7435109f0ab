"""A batch that is bad on one rank is skipped on all, before backward communicates."""

import torch
import torch.distributed as dist
from toy import batches, descend, loss_of, run, say

import safe_dist


def train(model, optimizer):
    data = batches(10)
    if dist.get_rank() == 1:
        data[4][0][0, 0] = float("nan")
    for step, batch in enumerate(data):
        try:
            loss = loss_of(model, batch)
        except torch.cuda.OutOfMemoryError:
            loss = None
        if safe_dist.any_rank(loss is None or not loss.isfinite()):
            say(f"skipped step {step}")
            continue
        descend(optimizer, loss)


if __name__ == "__main__":
    run(train)
