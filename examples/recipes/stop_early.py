"""Each rank sees its own loss, so the decision to stop has to be a joint one."""

from toy import batches, descend, loss_of, run, say

import safe_dist


def train(model, optimizer):
    for step, batch in enumerate(batches(200)):
        loss = loss_of(model, batch)
        descend(optimizer, loss)
        if safe_dist.all_ranks(loss < 0.01):
            say(f"stopped after step {step}")
            break


if __name__ == "__main__":
    run(train)
