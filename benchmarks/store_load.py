"""What the init handshake, the guards and `strict` cost a real TCPStore in a large job.

One process plays every rank over one connection, and the store has a process of its own.
"""

import argparse
import multiprocessing
import time

import torch.distributed as dist
from common import hardware
from crowd import Crowd

from safe_dist._rank.launch.handshake import READY

SCENARIOS = {
    "handshake": lambda crowd: all(outcome.state == READY for outcome in crowd.handshake()),
    "model": lambda crowd: not any(crowd.model_check()),
    "odd-model": lambda crowd: all(crowd.model_check(lambda rank: 4 + (rank == 7))),
    "on_rank_zero": lambda crowd: all(crowd.broadcast(b"x" * 100)),
    "local-first": lambda crowd: all(size == 8 for _, size in crowd.machine_leaders()),
    "strict": lambda crowd: all(crowd.strict()),
}


def serve(pipe):
    server = dist.TCPStore("127.0.0.1", 0, None, True, wait_for_workers=False)
    pipe.send(server.port)
    began = time.process_time()
    pipe.recv()
    pipe.send(time.process_time() - began)


def measure(name, world):
    pipe, theirs = multiprocessing.Pipe()
    store = multiprocessing.get_context("fork").Process(target=serve, args=[theirs], daemon=True)
    store.start()
    crowd = Crowd(pipe.recv(), world)
    if not SCENARIOS[name](crowd):
        raise SystemExit(f"{name} gave a wrong result")
    crowd.client.peek("all writes have landed")
    crowd.client.close()
    pipe.send(None)
    cost, of_the_store = crowd.cost, pipe.recv()
    store.join()
    of_rank_0 = cost["rank 0's CPU"]
    print(
        f"{name:12} {cost['requests'] / world:4.1f} requests and "
        f"{cost['bytes'] / world:5.0f} bytes a rank; CPU of the store {of_the_store:4.1f} s, "
        f"of rank 0 {of_rank_0:4.1f} s; pauses {cost['pauses']:4.1f} s",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=16_384, help="a multiple of 8")
    parser.add_argument("--only", choices=SCENARIOS, nargs="+", default=SCENARIOS)
    arguments = parser.parse_args()
    print(f"{arguments.ranks} ranks; {hardware()}")
    for scenario in arguments.only:
        measure(scenario, arguments.ranks)
