"""The time to a verdict, and the store's load, for a job of any size with 8 ranks on a machine.

One process plays every machine's speaker in turn, over a real TCPStore in another. What each step
costs the rank and the store is measured. The time to the verdict is computed from that: each
speaker has a processor of its own, and all queue for the store. `--real` checks the computation
against a job of real processes in network namespaces, which needs root.
"""

import argparse
import contextlib
import gc
import json
import os
import random
import resource
import time
from pathlib import Path

import torch
import torch.distributed as dist
from common import Job, hardware
from jobs import on_machines
from mesh_jobs import CODES, MeshJob
from network import Network
from played_jobs import TO_WAKE, PlayedJob
from store_process import store_process

import safe_dist
from safe_dist._diagnose.inquiry import Inquiry
from safe_dist._model.protocol import BEAT, beat_for, initial_keys
from safe_dist._rank.watch.notes import long_wait
from safe_dist._store.tcp import TcpClient
from safe_dist._store.thread import deliver

PER_MACHINE = 8
MOST_NAMESPACES = 16
"""The kernel's one table of neighbours has no room for many more."""
STALL_TIMEOUT = 3.0
HEALTHY_FOR = 10.0
LONG_WAIT = 120.0
TO_CALM_DOWN = 5.0
REAL_WAIT = 30.0
REAL_LIMIT = 600.0
MEMORY_LEFT = 6


def cpu_time_of(pid):
    """This is the kernel's number for the CPU clock of a process."""
    return time.clock_gettime(~pid << 3 | 2)


class MeteredStore:
    """Each method returns the CPU time that the server has taken since the last returned."""

    def __init__(self, world, server):
        self._pid = server.pid
        self._client = TcpClient("127.0.0.1", int(server.stdout.readline()))
        self._client.put(dict.fromkeys(initial_keys("run", world), ""))
        self._client.peek("run/lead")
        self._listeners = {}
        self._used = cpu_time_of(self._pid)

    def _meter(self):
        before, self._used = self._used, cpu_time_of(self._pid)
        return self._used - before

    def serve(self, batch):
        return deliver(self._client, batch), self._meter()

    def park(self, rank, key):
        if rank in self._listeners:
            self._listeners[rank].await_ring()
        else:
            self._listeners[rank] = self._client.listener(key)
        self._listeners[rank].park()
        return self._meter()


@contextlib.contextmanager
def metered_store(world):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with store_process() as server:
        yield MeteredStore(world, server)


def shape_of(world):
    """A large job is tensor-, data- and pipeline-parallel."""
    return (8, world // 64, 8) if world >= 512 and world % 64 == 0 else (world,)


def culprit_of(world):
    return world * 5 // 8 + 3


def store_share(job, seconds):
    used, talks = job.store_time, job.talks
    job.run(seconds)
    used, talks = (job.store_time - used) / seconds, (job.talks - talks) / seconds
    return f"{100 * used:.2f}% of a core, for {talks:.0f} batches a second"


def play(world, fault):
    """The fault comes at 0 on the job's clock. This returns when all machines have the verdict."""
    timeout = STALL_TIMEOUT if fault == "stall" else 600.0
    mesh = MeshJob(shape_of(world), fault, culprit_of(world), timeout=timeout)
    healthy_for = max(2 * beat_for(world), HEALTHY_FOR)
    to_settle = 2.0 + world / 32768
    with metered_store(world) as store:
        job = PlayedJob(
            mesh.snapshot,
            world,
            per_machine=PER_MACHINE,
            store=store,
            puppets=True,
            timed=True,
            now=-to_settle - healthy_for,
        )
        job.inquiry = Inquiry()
        gc.disable()  # A real rank would not walk the objects of thousands.
        job.run(to_settle)
        print(f"the store in a healthy job: {store_share(job, healthy_for)}", flush=True)
        rng = random.Random(world)
        for speaker in job.ranks.values():
            # A watchdog sees a wait at its next beat, and then looks until the wait is long.
            seen = rng.uniform(0, 2 * BEAT)
            when = max(seen, long_wait(world)) + rng.uniform(0, BEAT / 2)
            job.at(when, speaker.beat_by, when)
        if fault == "save":
            share = store_share(job, LONG_WAIT)
            print(f"the store while all wait {LONG_WAIT:.0f} s for a rank at work: {share}")
            assert not job.heard, job.verdicts()
            return None
        before = job.store_time, job.talks
        job.run(60, until=lambda: len(job.heard) == len(job.ranks))
    ((code, culprits),) = {found[0] if found else ("", ()) for found in job.verdicts()}
    assert code == CODES[fault], code
    assert culprits == (mesh.culprit,) or (fault == "deadlock" and not culprits), culprits
    used, talks = job.store_time - before[0], job.talks - before[1]
    print(f"{code}: {talks:,} batches took the store {used:.2f} s of CPU time")
    due = timeout if fault == "stall" else 0
    print(f"the first machine has it after {min(job.heard.values()) - due:.2f} s")
    return max(job.heard.values()) + TO_WAKE - due


def store_thread_time():
    tasks = Path("/proc/self/task").iterdir()
    own = (task for task in tasks if "tcpstore" in (task / "comm").read_text())
    return sum(int((task / "schedstat").read_text().split()[0]) for task in own) / 1e9


def work_for(seconds):
    for _ in range(int(seconds)):
        time.sleep(1)
        safe_dist.progress()


def real_rank(rank, culprit, fault):
    """Rank 0 hosts the store. Each rank ends its part with a file of what it has measured."""
    measured = {}

    def hand_in():
        Path(f"draft-{rank}").write_text(json.dumps(measured))
        Path(f"draft-{rank}").rename(f"measured-{rank}")

    @contextlib.contextmanager
    def metering_the_store(name):
        before, began = store_thread_time(), time.monotonic()
        yield
        measured[name] = (store_thread_time() - before) / (time.monotonic() - began)

    @safe_dist.on_finding
    def note_the_time(finding):
        measured.update(heard=time.monotonic(), culprits=finding.culprits)
        measured["cpu"] = time.process_time() - measured["cpu"]
        hand_in()

    dist.barrier()
    work_for(TO_CALM_DOWN)
    with metering_the_store("healthy"):
        work_for(HEALTHY_FOR)
    dist.barrier()
    measured.update(arrived=time.monotonic(), cpu=time.process_time())
    if fault == "save":
        with metering_the_store("waiting"):
            work_for(REAL_WAIT * (rank == culprit))
            dist.barrier()
        hand_in()
    else:
        with contextlib.suppress(RuntimeError):
            dist.barrier() if rank == culprit else dist.all_reduce(torch.ones(1))
    time.sleep(600)


def free_memory():
    lines = Path("/proc/meminfo").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if "MemAvailable" in line) / 2**20


def measure_real_ranks(world, culprit, fault):
    """Each machine has its own folder for journals, and shares a namespace only beyond 16."""
    where = [rank // PER_MACHINE for rank in range(world)]
    folder_of = on_machines(where)
    least = before = free_memory()
    with Network(min(where[-1] + 1, MOST_NAMESPACES)) as network:

        def variables(rank):
            own = folder_of(rank) | {"SAFE_DIST_REPORT_DIR": folder_of(rank)["TMPDIR"]}
            return own | {"GLOO_SOCKET_IFNAME": "eth0", "MASTER_ADDR": network.address(0)}

        hosts = [network.hosts[machine % MOST_NAMESPACES] for machine in where]
        # With so many ranks to a core, `stop` could take a culprit that waits for one for frozen.
        options = {"hosts": hosts, "env": variables, "grace": 60, "on_error": "raise"}
        with Job(real_rank, world, args=[culprit, fault], **options) as job:
            deadline = time.monotonic() + REAL_LIMIT
            while len(list(job.folder.glob("measured-*"))) < world:
                assert set(job.statuses) == {None} and time.monotonic() < deadline, job.output
                if (least := min(least, free_memory())) < MEMORY_LEFT:
                    raise SystemExit(f"{world} ranks leave less than {MEMORY_LEFT} GiB free")
                time.sleep(1)
    print(f"{world} real ranks in {len(network.hosts)} namespaces took {before - least:.1f} GiB")
    return [json.loads((job.folder / f"measured-{rank}").read_text()) for rank in range(world)]


def run_for_real(world, fault):
    culprit = culprit_of(world)
    ranks = measure_real_ranks(world, culprit, fault)
    expected = None if fault == "save" else [culprit]
    assert all(one.get("culprits") == expected for one in ranks), ranks
    print(f"  the store in a healthy job: {ranks[0]['healthy']:.2%} of a core")
    if fault == "save":
        print(f"  the store while all wait {REAL_WAIT:.0f} s: {ranks[0]['waiting']:.2%} of a core")
        return
    began = max(one["arrived"] for one in ranks)
    first, last = (pick(one["heard"] for one in ranks) - began for pick in (min, max))
    print(f"  the first has its finding after {first:.2f} s, the last after {last:.2f} s")
    cpu = sum(one["cpu"] for one in ranks)
    print(f"  until then they took {cpu:.1f} s of CPU time, on {os.cpu_count()} cores")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=16384, help="at least 16")
    parser.add_argument(
        "--fault",
        choices=[*CODES, "save"],
        default="mismatch",
        help="a stall is timed from its timeout; a save is no fault, and gets no verdict",
    )
    parser.add_argument("--real", action="store_true", help="first run a mismatch or a save")
    options = parser.parse_args()
    if options.ranks < 16:
        parser.error("--ranks must be at least 16")
    if options.real and options.fault not in ("mismatch", "save"):
        parser.error("--real runs only a mismatch or a save")
    print(hardware())
    if options.real:
        run_for_real(options.ranks, options.fault)
        print("played:")
    if (seconds := play(options.ranks, options.fault)) is not None:
        print(f"verdict: {seconds:.2f} s")


if __name__ == "__main__":
    main()
