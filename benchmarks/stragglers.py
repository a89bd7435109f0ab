"""How often `straggler` is right on seeded simulated jobs, and what watching for it costs."""

import argparse
import statistics
import time
from collections import Counter

import torch
import torch.distributed as dist
from common import hardware, run
from models import wrapped
from paced_jobs import WARN_AFTER, PacedJob, draw


def cpu_share(rank, pause, calls, steps):
    """This is the CPU time in the stopwatch and the agent's part, over the steps' time."""
    from safe_dist._checks.straggler.pace import PaceTracker
    from safe_dist._checks.straggler.stopwatch import Stopwatch

    spent = []

    def metered(function):
        def call(*args, **kwargs):
            began = time.thread_time()
            result = function(*args, **kwargs)
            spent.append(time.thread_time() - began)
            return result

        return call

    for name in ("call_begins", "call_returned", "wait_begins", "wait_ends", "enter"):
        setattr(Stopwatch, name, metered(getattr(Stopwatch, name)))
    PaceTracker.update = metered(PaceTracker.update)
    model = wrapped()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    spent.clear()
    began = time.perf_counter()
    for _ in range(steps):
        time.sleep(pause)
        for _ in range(calls):
            dist.all_reduce(torch.ones(1))
        model(torch.ones(4, 5)).mean().backward()
        optimizer.step()
    return sum(spent) / (time.perf_counter() - began)


def cost():
    print(hardware())
    for pause, calls, steps in ((0.01, 0, 1200), (0.1, 0, 150), (0.1, 200, 80)):
        shares = run(cpu_share, args=[pause, calls, steps], warn_after=5).healthy().results
        print(f"{pause * 1000:g} ms of work and {calls + 1} calls a step: {max(shares):.3%}")


def accuracy(seeds):
    """Half of the jobs have a slow rank."""
    counts, delays = Counter(), []
    for seed in seeds:
        job = PacedJob(plan := draw(seed, faulty=seed % 2))
        found = job.run()
        named = found.culprits if found else ()
        counts["faulty" if plan.culprits else "healthy"] += 1
        counts["warned"] += bool(named)
        counts["healthy with a look"] += bool(job.looks and not plan.culprits)
        if named != plan.culprits:
            print(f"named {named} after {job.looks} looks: {plan}", flush=True)
        elif named:
            counts["right"] += 1
            delays.append((job.ranks[0].now - plan.onset) / WARN_AFTER)
    print(f"precision: {counts['right']} of {counts['warned']} warnings named exactly the culprits")
    print(f"recall: {counts['right']} of {counts['faulty']} jobs with a slow rank")
    print(f"median time to the warning: {statistics.median(delays):.1f} x warn_after")
    print(f"{counts['healthy with a look']} of {counts['healthy']} healthy jobs ever had a scan")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["accuracy", "cost"])
    parser.add_argument("--jobs", type=int, default=400)
    parser.add_argument("--first-seed", type=int, default=100_000)
    options = parser.parse_args()
    if options.only != "cost":
        accuracy(range(options.first_seed, options.first_seed + options.jobs))
    if options.only != "accuracy":
        cost()


if __name__ == "__main__":
    main()
