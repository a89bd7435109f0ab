"""How often `straggler` is right on seeded simulated jobs, half of which have a slow rank."""

import argparse
import statistics
from collections import Counter

import common  # noqa: F401  (It puts the tests' helpers on the path.)
from paced_jobs import WARN_AFTER, PacedJob, draw


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=400)
    parser.add_argument("--first-seed", type=int, default=100_000)
    options = parser.parse_args()
    counts, delays = Counter(), []
    for seed in range(options.first_seed, options.first_seed + options.jobs):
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
    print(f"{counts['healthy with a look']} of {counts['healthy']} healthy jobs ever had a leader")


if __name__ == "__main__":
    main()
