"""The steps and the time that a kill and a hang cost: with `rescue`, checkpoints, and torchft.

Two ranks run under torchrun, which restarts them, and rank 1 is struck after its forward pass.
The time lost runs from the fault until rank 0 has finished that step, less one step. Steps take
their full time only meanwhile, to keep the benchmark short. All contenders have one timeout.

torchft must be on PYTHONPATH, with opentelemetry-sdk 1.39.0, or it is left out. Its servers listen
on every interface, so the benchmark moves into a network namespace that has only loopback.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import socket
import statistics
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

from common import free_port, hardware
from jobs import Processes, scratch_folder, torchrun

CHECKPOINT_EVERY = 50
TIMEOUT = timedelta(seconds=5)
FAST_STEP_S = 0.02
FAULTS = [(kind, offset) for kind in ("kill", "hang") for offset in (10, 25, 40)]
"""Each is so many steps after a checkpoint."""


def log(*fields):
    with open("events", "a") as file:
        file.write(json.dumps([time.time(), *fields]) + "\n")


def events(folder, name):
    path = Path(folder, "events")
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [(when, *rest) for when, kind, *rest in map(json.loads, lines) if kind == name]


def work(net, rank, step, step_s, *, everyone=True):
    """Run a forward and a backward pass, and plant the next fault if it is due."""
    import torch

    loss = net(torch.randn(16, 256)).square().mean()
    faults = events(".", "fault")
    last = faults[-1][2] if faults else 0
    time.sleep(step_s if step <= last and faults else FAST_STEP_S)
    if rank == 1 and everyone and step > last + CHECKPOINT_EVERY // 2 and len(faults) < len(FAULTS):
        kind, offset = FAULTS[len(faults)]
        if step % CHECKPOINT_EVERY == offset:
            log("fault", kind, step)
            # Under torchft nothing else would end a rank that hangs.
            time.sleep(4 * TIMEOUT.total_seconds() if kind == "hang" else 0)
            os.kill(os.getpid(), 9)
    loss.backward()


def parts():
    import torch

    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4)))
    return model, torch.optim.Adam(model.parameters())


def with_ddp(contender, step_s):
    import torch
    import torch.distributed as dist

    # torchrun's store outlives a restart, and stock gloo would read the last attempt's addresses.
    store, rank, world = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    arguments = {"store": store, "rank": rank, "world_size": world, "timeout": TIMEOUT}
    if contender == "rescue":
        import safe_dist

        safe_dist.init("gloo", **arguments)
    else:
        dist.init_process_group("gloo", **arguments)
    model, optimizer = parts()
    net = torch.nn.parallel.DistributedDataParallel(model)

    def take(step):
        optimizer.zero_grad()
        work(net, rank, step, step_s)
        optimizer.step()
        if rank == 0:
            log("step", step, 2)

    if contender == "rescue":
        with safe_dist.rescue("rescue", model=net, optimizer=optimizer) as run:
            for step in run.batches(range(10**6)):
                take(step)
    first = 0
    if Path("last.pt").exists():
        weights, moments, first = torch.load("last.pt")
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    for step in range(first, 10**6):
        if rank == 0 and step % CHECKPOINT_EVERY == 0:
            torch.save((model.state_dict(), optimizer.state_dict(), step), "draft.pt")
            os.replace("draft.pt", "last.pt")
        take(step)


def with_torchft(step_s):
    import torchft

    rank = int(os.environ["REPLICA"])
    model, adam = parts()

    def load(state):
        model.load_state_dict(state["model"])
        adam.load_state_dict(state["optimizer"])

    manager = torchft.Manager(
        torchft.ProcessGroupGloo(TIMEOUT),
        load,
        lambda: {"model": model.state_dict(), "optimizer": adam.state_dict()},
        min_replica_size=1,
        timeout=TIMEOUT,
        replica_id=f"replica_{rank}",
    )
    optimizer = torchft.Optimizer(manager, adam)
    while True:
        optimizer.zero_grad()
        everyone, step = manager.num_participants() == 2, manager.current_step()
        work(model, rank, step, step_s, everyone=everyone)
        # The hook of torchft 0.2.0's own DDP fails an assertion once a peer has died.
        for call in [manager.allreduce(parameter.grad) for parameter in model.parameters()]:
            call.wait()
        optimizer.step()
        if rank == 0 and manager.current_step() > step:
            log("step", manager.current_step() - 1, manager.num_participants())


def losses(folder, step_s):
    """Yield each past fault's kind, the steps repeated, and the seconds lost and spent alone."""
    steps = events(folder, "step")
    for when, kind, struck in events(folder, "fault"):
        after = [(then, step, ranks) for then, step, ranks in steps if then > when]
        healed = (i for i, (_, step, ranks) in enumerate(after) if step >= struck and ranks == 2)
        whole = next(healed, None)
        if whole is not None:
            done = next(then for then, step, _ in after if step >= struck)
            repeated = sum(step < struck for _, step, _ in after[:whole])
            alone = [then for then, _, ranks in after[:whole] if ranks == 1]
            yield kind, repeated, done - when - step_s, alone[-1] - alone[0] if alone else 0


def measure(contender, step_s):
    folder = scratch_folder()
    script = [Path(__file__).resolve(), "--rank-of", contender, "--step", step_s]
    options = "--max-restarts=20", "--monitor-interval=0.1"
    with contextlib.ExitStack() as stack:
        env = {"TMPDIR": str(folder / "tmp")}
        launches = [(torchrun(2, *options), env)]
        if contender == "torchft":
            from torchft.coordination import LighthouseServer

            address = f"127.0.0.1:{free_port()}"
            lighthouse = LighthouseServer(address, min_replicas=1, join_timeout_ms=100)
            stack.callback(lighthouse.shutdown)
            env |= {"TORCHFT_LIGHTHOUSE": f"http://{address}"}
            launches = [(torchrun(1, *options), env | {"REPLICA": str(n)}) for n in range(2)]
        job = stack.enter_context(Processes(folder, ()))
        for index, (launcher, variables) in enumerate(launches):
            job.start(folder / f"log-{index}", variables, command=list(map(str, launcher + script)))

        def over():
            time.sleep(1)  # Reading the events more often would take the ranks' CPU time.
            return len(list(losses(folder, step_s))) == len(FAULTS)

        job.until(over, 900)
    return list(losses(folder, step_s))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--step", type=float, nargs="+", default=[0.02, 0.5], help="in seconds")
    parser.add_argument("--rank-of", help=argparse.SUPPRESS)
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rank_of == "torchft":
        return with_torchft(*options.step)
    if options.rank_of:
        return with_ddp(options.rank_of, *options.step)
    contenders = ["checkpoints", "rescue"]
    if importlib.util.find_spec("torchft"):
        if not options.isolated:
            unshare = ["unshare", "--map-root-user", "--net", "--uts"]
            os.execvp("unshare", [*unshare, sys.executable, *sys.argv, "--isolated"])
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        socket.sethostname("localhost")
        os.environ["RUST_LOG"] = "error"
        contenders.append("torchft")
    print(hardware())
    for step_s in options.step:
        means = {}
        for contender in contenders:
            found = measure(contender, step_s)
            for kind in ("kill", "hang"):
                columns = zip(*(fields for own, *fields in found if own == kind), strict=True)
                repeated, seconds, alone = map(statistics.mean, columns)
                means[contender, kind] = seconds
                print(
                    f"step {step_s} s, {contender}, a {kind}: {repeated:.0f} steps repeated, "
                    f"{seconds:.1f} s lost, {seconds / means['checkpoints', kind]:.2f}x; "
                    f"{alone:.1f} s on one rank's data",
                    flush=True,
                )


if __name__ == "__main__":
    main()
