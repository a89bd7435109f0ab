"""Strike rescued jobs at random moments, and count the wrong checkpoints.

After every step each rank logs a digest of its weights, optimizer, scaler, buffers, RNG and batch.
A step is wrong if that digest is ever not the one from an undisturbed job on stock torch. Under
`tests/nccl_sim/run`, `--nccl` uses simulated GPUs.
"""

import argparse
import collections
import random
import re
import signal
import sys
import time

from common import hardware
from rescued_jobs import BATCHES, attempt, new_story, undisturbed
from setups import GLOO, NCCL

FAULTS_PER_JOB = 10
EPOCHS = 40
JOBS = (
    {},
    {"report": True, "by_epoch": "last", "average": True, "loader": "shuffle"},
    {"accumulate": 2, "overflow": [5, 21, 23], "loader": "generator"},
    {"noise": True, "by_epoch": "first", "loader": "stream"},
    {"shard": 1},
)
SIGNALS = {
    "kill": signal.SIGKILL,
    "raise": signal.SIGUSR1,
    "hang": signal.SIGUSR2,
    "preempt one": signal.SIGTERM,
    "preempt all": signal.SIGTERM,
    "kill the saver": signal.SIGTERM,
}
WEIGHTS = 4, 4, 1, 1, 1, 2


def striker(story, kind, rng):
    """Return a function that signals a job a random time after a random number of steps."""
    steps = len(story.events("begin")) + rng.randint(3, 8)
    delay, victim = rng.uniform(0, 0.02), rng.randrange(2)

    def strike(job):
        job.until(lambda: len(story.events("begin")) >= steps or any(job.statuses), 100)
        time.sleep(delay)
        for rank in (0, 1) if kind in ("preempt all", "kill the saver") else (victim,):
            job.signal(rank, SIGNALS[kind])

    return strike


def campaign(setup, seed, tally):
    """Run one job through its faults. Return the steps that it got wrong."""
    rng = random.Random(seed)
    options = JOBS[seed % len(JOBS)] | {"epochs": EPOCHS}
    story = new_story()
    for kind in rng.choices(list(SIGNALS), WEIGHTS, k=FAULTS_PER_JOB):
        own = {"timeout": 4 if kind == "hang" else 60, "die_saving": kind == "kill the saver"}
        attempt(story, setup, options | own, during=striker(story, kind, rng))
        if not any(story.attempts[-1].statuses):
            tally["the job finished before its fault"] += 1
            break
        tally[f"faults: {kind}"] += 1
    else:
        attempt(story, setup, options)
    reference = undisturbed(setup, options)
    wrong = story.wrong_steps(reference)
    if not wrong:
        story.ends_as(reference)
    _tally_losses(story, options, tally)
    if wrong:
        print(f"seed {seed}: wrong at (rank, step) {wrong[:6]}, in {story.starts}\n{story.output}")
    return wrong


def _tally_losses(story, options, tally):
    """Count each restart by the steps that both ranks had finished, and that it then repeated."""
    ends = [_last_steps(story, rank) for rank in (0, 1)]
    for index, start in enumerate(story.starts[1:]):
        finished = min(ends[0][index], ends[1][index])
        lost = max(finished - start, 0) // options.get("accumulate", 1)
        if lost <= 1:
            tally[f"restarts that repeated {lost} finished steps"] += 1
            continue
        said = story.attempts[index].output + story.attempts[index + 1].output
        reasons = re.findall(r"(?:saves no rescue|not resuming from \S+): (.*)", said)
        reason = reasons[0] if reasons else "no reason given"
        tally[f"restarts from an earlier rescue: {re.sub(r'rank .', 'a rank', reason)}"] += 1
        if not reasons:
            print(story.attempts[index].output)


def _last_steps(story, rank):
    """Return for each attempt the number of batches that the rank had finished."""
    ends = []
    for name, step, *_ in story.log(rank):
        if name == "start":
            ends.append(step)
        elif name == "state":
            ends[-1] = step + 1
    return ends


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nccl", action="store_true")
    parser.add_argument("--seeds", type=int, nargs=2, default=(0, 10), metavar=("FIRST", "END"))
    options = parser.parse_args()
    print(f"{hardware()}; jobs of {EPOCHS * BATCHES} batches")
    tally = collections.Counter()
    setup = NCCL if options.nccl else GLOO
    wrong = [seed for seed in range(*options.seeds) if campaign(setup, seed, tally)]
    for what, count in sorted(tally.items()):
        print(f"{count:4} {what}")
    print(f"jobs with a wrong step: {wrong or 'none'}")
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main())
