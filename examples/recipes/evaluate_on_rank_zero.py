"""Every rank calls `evaluate`, rank 0 runs it, and all get the result."""

import torch
from toy import batches, descend, loss_of, run, say

import safe_dist


@safe_dist.on_rank_zero(timeout="30m")
@torch.no_grad()
def evaluate(model):
    return sum(loss_of(model, batch).item() for batch in batches(5)) / 5


def train(model, optimizer):
    for epoch in range(2):
        for batch in batches(10):
            descend(optimizer, loss_of(model, batch))
        say(f"epoch {epoch}, validation loss {evaluate(model):.4f}")


if __name__ == "__main__":
    run(train)
