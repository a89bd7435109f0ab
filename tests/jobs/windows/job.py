"""One rank of a job under Wine: `job.py stock|safe CASE`."""

import datetime
import sys
import time

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import safe_dist


class Videos:
    def __len__(self):
        return 9

    def __getitem__(self, index):
        time.sleep(45)  # a stuck decoder


def main(mode, case):
    if mode == "safe":
        safe_dist.install(grace=2)
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=15))
    rank = dist.get_rank()
    print(f"began {time.time()}", flush=True)
    if case == "stall" and rank:
        next(iter(DataLoader(Videos())))
    elif case == "crash" and rank:
        raise ValueError("a bad label")
    elif case == "mismatch" and rank:
        dist.barrier()
    elif case != "healthy":
        dist.all_reduce(torch.ones(1))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
