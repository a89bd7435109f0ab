"""How diagnosis grows with the job: the pure rules, and the exchange over a real TCPStore."""

import gc
import heapq
import random
import time

import torch.distributed as dist
from common import hardware, spread
from simulation import three_d_job

from safe_dist._diagnose import Assessment
from safe_dist._model import codec
from safe_dist._model.protocol import initial_keys
from safe_dist._report.text import render
from safe_dist._store.tcp import TcpClient
from safe_dist._store.thread import deliver
from safe_dist._watch.exchange import Exchange
from safe_dist._watch.investigator import Inquiry


def time_rules(fault):
    jobs = {world: three_d_job(world, 1234, fault) for world in (16384, 1664)}
    times = {world: [] for world in jobs}
    gc.collect()
    gc.freeze()
    for _ in range(7):
        for world, snapshots in jobs.items():
            began = time.process_time()
            finding = render(Assessment(snapshots).diagnosis())
            times[world].append(time.process_time() - began)
            assert finding.culprits == [1234]
    ratios = [large / small for large, small in zip(*times.values(), strict=True)]
    lines = len(finding.text.splitlines())
    print(f"{finding.code}, 16,384 snapshots: {spread(times[16384], ' s', 2)}, {lines} lines")
    print(f"  against 1,664 snapshots: {spread(ratios, digits=1)}")


class SimulatedRank:
    """The real exchange, with described snapshots in place of a job."""

    def __init__(self, details):
        self.exchange = Exchange(details.run, details.rank, details.world, lambda _: None)
        self.details = details
        self.heartbeat = details._replace(history=())
        self.ring_peers = self.exchange.ring_peers(self.heartbeat)

    def beat(self, client, now):
        """Returns the seconds spent, those of them in the store, and the keys and bytes moved."""
        exchange, began = self.exchange, time.perf_counter()
        if exchange.request:
            exchange.answer(self.details, now)
            self.heartbeat = self.heartbeat._replace(answered=exchange.answered)
        text = codec.encode_snapshot(self.heartbeat._replace(taken=now))
        batch = exchange.plan(
            self.heartbeat, text, self.ring_peers, bool(self.heartbeat.waits), now
        )
        asked = time.perf_counter()
        values = deliver(client, batch)
        in_store = time.perf_counter() - asked
        exchange.absorb(values, Inquiry(warn_after=1e9), now)
        size = sum(map(len, (*values.values(), *batch.puts.values())))
        return time.perf_counter() - began, in_store, len(values) + len(batch.puts), size


def time_exchange(world):
    """Each rank has a processor of its own, and all queue for the one store.

    One process plays them in turn, so the job's clock is kept apart from the wall's: a beat takes
    its measured time, and waits while the store serves others.
    """
    server = dist.TCPStore("127.0.0.1", 0, None, True, wait_for_workers=False)
    client = TcpClient("127.0.0.1", server.port)
    client.put(dict.fromkeys(initial_keys("run", world), ""))
    rng = random.Random(world)
    ranks = [SimulatedRank(s) for s in three_d_job(world, 77, "size", history=2, run="run")]
    beat = ranks[0].exchange.beat
    due = [(rng.random() * beat, rank) for rank in range(world)]
    heapq.heapify(due)
    gc.collect()
    gc.freeze()
    store_free = keys = size = 0
    wall = time.perf_counter()
    while True:
        now, index = heapq.heappop(due)
        rank = ranks[index]
        spent, in_store, more_keys, more_size = rank.beat(client, now)
        start = max(now, store_free)
        store_free, keys, size = start + in_store, keys + more_keys, size + more_size
        if rank.exchange.verdicts:
            assert rank.exchange.verdicts[0].diagnosis.culprits == (77,)
            return start + spent, time.perf_counter() - wall, keys / world, size / world
        assert now < 120, "no verdict"
        heapq.heappush(due, (start + spent + rank.exchange.pause(now, waiting=False), index))


def main():
    print(hardware())
    for fault in ("size", "stall"):
        time_rules(fault)
    for world in (1024, 4096):
        seconds, wall, keys, size = time_exchange(world)
        print(
            f"{world:,} simulated ranks: verdict after {seconds:.1f} s of the job's time "
            f"({wall:.1f} s to play them all); {keys:.0f} keys and {size / 1024:.0f} KiB a rank"
        )


if __name__ == "__main__":
    main()
