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
import math
import random
import resource
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from common import Job, hardware
from jobs import scratch_folder
from mesh_jobs import CODES, MeshJob
from network import Network
from played_jobs import TO_WAKE, PlayedJob

import safe_dist
from safe_dist._model.protocol import BEAT, beat_for, initial_keys
from safe_dist._store.tcp import TcpClient
from safe_dist._store.thread import deliver
from safe_dist._watch.investigator import Inquiry
from safe_dist._watch.notes import long_wait

PER_MACHINE = 8
MOST_NAMESPACES = 16
"""The kernel's one table of neighbours has no room for many more."""
STALL_TIMEOUT = 3.0
HEALTHY_FOR = 10.0
LONG_WAIT = 120.0
SERVER = """
import sys, torch.distributed as dist
store = dist.TCPStore("127.0.0.1", 0, None, True, wait_for_workers=False)
print(store.port, flush=True)
sys.stdin.read()
"""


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
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", SERVER], **pipes) as server:
        try:
            yield MeteredStore(world, server)
        finally:
            server.kill()


def shape_of(world):
    """A large job is tensor-, data- and pipeline-parallel."""
    return (8, world // 64, 8) if world >= 512 and world % 64 == 0 else (world,)


def store_share(job, seconds):
    used, talks = job.store_time, job.talks
    job.run(seconds)
    used, talks = (job.store_time - used) / seconds, (job.talks - talks) / seconds
    return f"{100 * used:.2f}% of a core, for {talks:.0f} batches a second"


def play(world, fault):
    """The fault comes at 0 on the job's clock. This returns when all machines have the verdict."""
    timeout = STALL_TIMEOUT if fault == "stall" else 600.0
    mesh = MeshJob(shape_of(world), fault, world * 5 // 8 + 3, timeout=timeout)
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


def real_rank(rank, culprit):
    @safe_dist.on_finding
    def note_the_time(finding):
        Path(f"heard-{rank}").write_text(json.dumps([time.monotonic(), finding.culprits]))

    dist.barrier()
    time.sleep(3)
    before = store_thread_time()
    for _ in range(int(HEALTHY_FOR * 10)):
        time.sleep(0.1)
        safe_dist.progress()
    if rank == 0:
        Path("store").write_text(str((store_thread_time() - before) / HEALTHY_FOR))
    dist.barrier()
    Path(f"arrived-{rank}").write_text(str(time.monotonic()))
    with contextlib.suppress(RuntimeError):
        dist.barrier() if rank == culprit else dist.all_reduce(torch.ones(1))
    time.sleep(600)


def run_for_real(world):
    """Each machine has its own folder for journals, and shares a namespace only beyond 16."""
    culprit = world * 5 // 8 + 3
    folder = scratch_folder()
    machines = math.ceil(world / PER_MACHINE)
    with Network(min(machines, MOST_NAMESPACES)) as network:

        def variables(rank):
            (own := folder / str(rank // PER_MACHINE)).mkdir(exist_ok=True)
            places = {"TMPDIR": str(own), "SAFE_DIST_REPORT_DIR": str(own)}
            return places | {"GLOO_SOCKET_IFNAME": "eth0", "MASTER_ADDR": network.address(0)}

        hosts = [network.hosts[r // PER_MACHINE % MOST_NAMESPACES] for r in range(world)]
        with Job(real_rank, world, args=[culprit], hosts=hosts, env=variables, grace=60) as job:
            while len([path for path in job.folder.glob("heard-*") if path.stat().st_size]) < world:
                assert set(job.statuses) == {None}, job.output
                time.sleep(1)
    heard = [json.loads(path.read_text()) for path in job.folder.glob("heard-*")]
    assert all(culprits == [culprit] for _, culprits in heard), job.output
    fault = max(float(path.read_text()) for path in job.folder.glob("arrived-*"))
    share = 100 * float((job.folder / "store").read_text())
    print(
        f"real processes in {len(network.hosts)} namespaces: the store took {share:.2f}% of a core"
    )
    first, last = (pick(when for when, _ in heard) - fault for pick in (min, max))
    print(f"real processes: the first has its finding after {first:.2f} s, the last {last:.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=16384, help="at least 16")
    parser.add_argument(
        "--fault",
        choices=[*CODES, "save"],
        default="mismatch",
        help="a stall is timed from its timeout; a save is no fault, and gets no verdict",
    )
    parser.add_argument("--real", action="store_true", help="first run a mismatch for real")
    options = parser.parse_args()
    if options.ranks < 16:
        parser.error("--ranks must be at least 16")
    print(hardware())
    if options.real:
        run_for_real(options.ranks)
    if (seconds := play(options.ranks, options.fault)) is not None:
        print(f"verdict: {seconds:.2f} s")


if __name__ == "__main__":
    main()
