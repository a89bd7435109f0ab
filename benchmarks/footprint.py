"""The watchdog's CPU time, memory over a million calls, and the cost of starting up."""

import argparse
import threading
import time
from itertools import chain
from pathlib import Path

import torch
import torch.distributed as dist
from common import hardware, run, spread
from jobs import on_machines
from models import fit, wrapped

import safe_dist


def watchdog_share(rank, seconds):
    def used():
        own = (t for t in threading.enumerate() if t.name.startswith("safe_dist"))
        return sum(time.clock_gettime(time.pthread_getcpuclockid(t.ident)) for t in own)

    def train():
        before, began = used(), time.monotonic()
        for _ in range(20 * seconds):
            fit(model, rank, 1)
            time.sleep(0.05)
        return 100 * (used() - before) / (time.monotonic() - began)

    model = wrapped()
    train()  # The first imports and the search for local ranks are over by then.
    return [train() for _ in range(5)]


def resident(rank, calls):
    sizes, one = [], torch.zeros(1)
    for number in range(1, calls + 1):
        dist.all_reduce(one)
        if number in (calls // 10, calls):
            sizes.append(int(Path("/proc/self/statm").read_text().split()[1]) / 256)
    return sizes


def kept_per_group(rank, groups):
    sizes = []
    for count in (100, groups):
        for _ in range(count):
            group = dist.new_group([0, 1])
            dist.all_reduce(torch.ones(1), group=group)
            dist.destroy_process_group(group)
        sizes.append(int(Path("/proc/self/statm").read_text().split()[1]) * 4)
    return (sizes[1] - sizes[0]) / groups


def start_up(rank, watched):
    began = time.perf_counter()
    (safe_dist.init if watched else dist.init_process_group)("gloo")
    dist.barrier()
    return time.perf_counter() - began


def model_check(rank):
    layers = (torch.nn.ParameterList(torch.zeros(1) for _ in range(100)) for _ in range(1000))
    model, times = torch.nn.ModuleList(layers), []
    for _ in range(5):
        dist.barrier()
        began = time.perf_counter()
        safe_dist.check_model(model)
        times.append(time.perf_counter() - began)
    return times


def measure_threads(options):
    for ranks, per_machine in ((2, 2), (8, 8), (8, 4)):
        machines = on_machines([rank // per_machine for rank in range(ranks)])
        shares = run(watchdog_share, ranks, args=[4], env=machines, limit=170).healthy().results
        print(f"safe_dist's threads, {ranks} ranks, {per_machine} on a machine:")
        others = (own for rank, own in enumerate(shares) if rank % per_machine)
        for who, theirs in (("a speaker", shares[::per_machine]), ("another rank", others)):
            print(f"  {who}: {spread([*chain(*theirs)], '% of a core', 2)}", flush=True)


def measure_start_up(options):
    added = []
    for _ in range(5):
        stock, watched = (max(run(start_up, args=[w], start=None).results) for w in (False, True))
        added.append(watched - stock)
    print(f"added to init, imports included: {spread(added, ' s', 2)}")
    print(f"check_model, 100,000 parameters: {spread(run(model_check).results[0], ' s', 2)}")


def measure_memory(options):
    calls = options.calls
    stock, watched = (
        run(resident, args=[calls], start=start, limit=3000).results[0]
        for start in ("stock", "safe")
    )
    for count, mine, theirs in zip((calls // 10, calls), watched, stock, strict=True):
        print(f"memory over stock after {count:,} calls: {mine - theirs:.1f} MiB")


def measure_groups(options):
    stock, watched = (
        run(kept_per_group, args=[1000], start=start, limit=300).results[1]
        for start in ("stock", "safe")
    )
    print(f"memory over stock for each of 1,000 destroyed groups: {watched - stock:.1f} KiB")


PARTS = {
    "threads": measure_threads,
    "start": measure_start_up,
    "memory": measure_memory,
    "groups": measure_groups,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=1_000_000)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    options = parser.parse_args()
    print(hardware())
    for part in options.only:
        PARTS[part](options)


if __name__ == "__main__":
    main()
