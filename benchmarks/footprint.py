"""The agent's and the monitor's CPU time, memory over many calls, and the cost of starting."""

import argparse
import time
from itertools import chain
from pathlib import Path

import torch
import torch.distributed as dist
from common import Job, hardware, run, spread
from jobs import on_machines, signal_ready
from models import fit, wrapped

import safe_dist
from safe_dist import _threads


def agent_share(rank, seconds):
    def used():
        return sum(time.clock_gettime(time.pthread_getcpuclockid(t)) for t in _threads.idents)

    def train():
        before, began = used(), time.monotonic()
        for _ in range(20 * seconds):
            fit(model, rank, 1)
            time.sleep(0.05)
        return 100 * (used() - before) / (time.monotonic() - began)

    model = wrapped()
    train()  # The first imports are over by then.
    signal_ready()
    shares = [train() for _ in range(5)]
    Path(f"done-{rank}").touch()
    time.sleep(1)
    return len(_threads.idents), shares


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


def cpu_time_of(pid):
    """This is the kernel's number for the CPU clock of a process."""
    return time.clock_gettime(~pid << 3 | 2)


def measure_threads(options):
    for ranks, per_machine in ((2, 2), (8, 8), (8, 4)):
        machines = on_machines([rank // per_machine for rank in range(ranks)])
        with Job(agent_share, ranks, args=[4], env=machines) as job:
            job.ready()
            monitors = job.monitors
            before, began = list(map(cpu_time_of, monitors)), time.monotonic()
            job.until(lambda: list(job.folder.glob("done-*")), 170)
            used = max(cpu_time_of(pid) - at for pid, at in zip(monitors, before, strict=True))
            share = 100 * used / (time.monotonic() - began)
            pages = max(int(Path(f"/proc/{p}/statm").read_text().split()[1]) for p in monitors)
            threads, shares = zip(*job.finish().healthy().results, strict=True)
        print(f"{ranks} ranks, {per_machine} on a node:")
        print(f"  a rank's {max(threads)} thread: {spread([*chain(*shares)], '% of a core', 2)}")
        print(f"  a monitor: {share:.2f}% of a core, {pages / 256:.0f} MiB", flush=True)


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
