"""These seeded programs catch errors, take signals and re-initialise. `soak.py` runs them."""

import gc
import os
import random
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

TIMEOUT = 6
EVENTS = ("save", "raise", "again", "side", "die", "exit", "crash", "stall")


def _total(value, group=None, asynchronous=False):
    tensor = torch.tensor([float(value)])
    if work := dist.all_reduce(tensor, group=group, async_op=asynchronous):
        work.wait()
    return tensor.item()


def _init_again(rank, world, turn):
    dist.destroy_process_group()
    gc.collect()
    place = f"file://{os.getcwd()}/tmp/again-{turn}"
    dist.init_process_group("gloo", place, timedelta(seconds=40), world, rank)


def _leave(how):
    if how == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "stall":
        time.sleep(TIMEOUT + 3)
    if how == "crash":
        raise KeyError("planted")
    sys.exit(0 if how == "stall" else 3)


def _interrupt(*_):
    raise TimeoutError


def program(rank, seed):
    """Every rank draws the same events. Only the last leaves, so the others keep their numbers."""
    rng = random.Random(seed)
    seen = []
    signal.signal(signal.SIGUSR1, lambda *_: torch.save(torch.tensor(seen), f"saved-{rank}.pt"))
    signal.signal(signal.SIGALRM, _interrupt)
    for turn in range(5):
        world = dist.get_world_size()
        event = rng.choice(EVENTS[: 3 if world == 2 else None if turn == 0 else -1])
        chosen = rng.randrange(world)
        asynchronous = rng.random() < 0.5
        time.sleep(rng.choices([0, 0.3, 1], [4, 2, 1], k=world)[rank])
        seen.append(_total(rank + turn, asynchronous=asynchronous))
        if event == "save" and rank == chosen:
            signal.raise_signal(signal.SIGUSR1)
        elif event == "raise" and rank == chosen:
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.05)
                time.sleep(30)
            except TimeoutError:
                seen.append(-2)
        elif event == "again":
            _init_again(rank, world, turn)
        elif event in EVENTS[3:]:
            others = dist.new_group(range(world - 1), timedelta(seconds=40))
            dist.barrier()
            if rank == world - 1:
                time.sleep(0.5)  # The barrier has ended on every rank.
                _leave("die" if event == "side" else event)
            try:
                _total(0, asynchronous=asynchronous)
            except RuntimeError:
                seen.append(-1)
                Path(f"rescued-{rank}").write_text(str(seen))
            seen.append(_total(rank, others) if event == "side" else 0)
            del others
            _init_again(rank, world - 1, turn)
    Path(f"seen-{rank}").write_text(str(seen))
    sys.exit(rng.choice([0, 75]))
