"""The ranks have different numbers of batches: stop with the first, or go on with `join()`."""

import torch.distributed as dist
from toy import batches, descend, loss_of, run, say

import safe_dist


def train(model, optimizer):
    data = batches(5 + 3 * dist.get_rank())

    stream, steps = iter(data), 0
    while safe_dist.all_ranks((batch := next(stream, None)) is not None):
        descend(optimizer, loss_of(model, batch))
        steps += 1
    say(f"{steps} steps together")

    with model.join():
        for batch in data:
            descend(optimizer, loss_of(model, batch))
    say(f"{len(data)} steps under join()")


if __name__ == "__main__":
    run(train)
