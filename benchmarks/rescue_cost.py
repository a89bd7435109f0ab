"""What `rescue` adds to a healthy step, and how long its save and its load take.

Loops with and without it take short turns in the same two watched ranks, in random order. Each
ratio is of a turn's median step to that of the plain turn in the same round.
"""

import argparse
import contextlib
import random
import statistics
import time

import torch
import torch.distributed as dist
from common import hardware, run, spread
from rescued_jobs import Uninterrupted
from torch import nn

import safe_dist

CONTENDERS = ("plain", "rescue", "plain again")
STEP_S = 0.02


def healthy(rank, rounds):
    torch.manual_seed(0)
    blocks = [(nn.Linear(128, 128), nn.BatchNorm1d(128), nn.ReLU()) for _ in range(8)]
    net = nn.parallel.DistributedDataParallel(nn.Sequential(*sum(blocks, ()), nn.Dropout()))
    optimizer = torch.optim.AdamW(net.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 100)

    def turn(name, rows):
        block = contextlib.nullcontext(Uninterrupted())
        if name == "rescue":
            block = safe_dist.rescue("rescue", model=net, optimizer=optimizer, scheduler=scheduler)
        clocks = []
        with block as loop:
            for batch in loop.batches([torch.randn(rows, 128)] * 14):
                clocks.append((time.perf_counter(), time.thread_time()))
                optimizer.zero_grad()
                net(batch).square().mean().backward()
                optimizer.step()
                scheduler.step()
        steps = torch.tensor(clocks[3:], dtype=torch.float64).diff(dim=0)
        return steps.median(dim=0).values.tolist()

    rows = torch.tensor(512.0)
    for _ in range(5):
        rows *= STEP_S / turn("plain", int(rows))[0]
        dist.broadcast(rows.clamp_(min=8), 0)
    order = random.Random(0)
    turns = (order.sample(CONTENDERS, len(CONTENDERS)) for _ in range(rounds))
    return [{name: turn(name, int(rows)) for name in names} for names in turns]


def save_and_load(rank, megabytes):
    """Return the seconds of the save, of the load, and of a `torch.save` and `torch.load`."""
    width = int((megabytes * 1e6 / 12 / 16) ** 0.5)  # Adam keeps two values for each weight.
    torch.manual_seed(0)
    net = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(16)))
    optimizer = torch.optim.Adam(net.parameters())
    objects = {"model": net, "optimizer": optimizer}
    with contextlib.suppress(KeyError), safe_dist.rescue("rescue", **objects) as loop:
        for _ in loop.batches(range(2)):
            if loop.step:
                dist.barrier()
                began = time.perf_counter()
                raise KeyError
            net(torch.ones(width)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    dist.barrier()
    times = [time.perf_counter() - began]
    began = time.perf_counter()
    with safe_dist.rescue("rescue", **objects) as loop:
        times.append(time.perf_counter() - began)
        assert loop.step == 1
    dist.barrier()
    began = time.perf_counter()
    if rank == 0:
        torch.save({name: one.state_dict() for name, one in objects.items()}, "plain.pt")
    dist.barrier()
    times.append(time.perf_counter() - began)
    began = time.perf_counter()
    for name, state in torch.load("plain.pt").items():
        objects[name].load_state_dict(state)
    dist.barrier()
    return [*times, time.perf_counter() - began]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--megabytes", type=int, nargs="*", default=[10, 1000])
    options = parser.parse_args()
    print(hardware())
    if options.rounds:
        rounds = run(healthy, args=[options.rounds], limit=900).healthy().results[0]
        print(f"a plain step: {spread([1e3 * one['plain'][0] for one in rounds], ' ms', 1)}")
        for name in CONTENDERS[1:]:
            ratios = [one[name][0] / one["plain"][0] for one in rounds]
            added = statistics.median(one[name][1] - one["plain"][1] for one in rounds)
            print(f"{name}: {spread(ratios)}, {added * 1e6:+.0f} µs of the thread's CPU time")
    for megabytes in options.megabytes:
        runs = [run(save_and_load, args=[megabytes], limit=300).results[0] for _ in range(3)]
        save, load, plain_save, plain_load = map(statistics.median, zip(*runs, strict=True))
        print(
            f"{megabytes} MB: save {save:.2f} s (torch.save, with no fsync, {plain_save:.2f} s), "
            f"load {load:.2f} s (torch.load {plain_load:.2f} s)"
        )


if __name__ == "__main__":
    main()
