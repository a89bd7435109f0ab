"""What the checks for drift, repeated data and stragglers add to a training step.

A share of 0.3% is lost in the noise between two runs, so every way into the checks is timed where
it is called, as its thread's CPU time, on the script's thread and the agent's.
"""

import argparse
import collections
import functools
import inspect
import pkgutil
import statistics
import threading
import time
import tracemalloc
from pathlib import Path

import torch
from common import hardware, run
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, DistributedSampler

import safe_dist
from safe_dist._checks import fingerprints
from safe_dist._checks.drift import schedule

FINGERPRINTS = "fingerprints"
ENTRIES = {
    FINGERPRINTS: ["_checks.drift.replicas:Replicas._check"],
    "replica-drift": [
        "_checks.drift.probe:DriftProbe._before_step",
        "_checks.drift.replicas:Replicas",
    ],
    "data-repeats": [
        *(
            f"_checks.repeats.probe:RepeatsProbe.{name}"
            for name in ("_ddp_forward", "_step", "_index_drawn", "sample")
        ),
    ],
    "straggler": [
        "_checks.straggler.stopwatch:Stopwatch",
        "_checks.straggler.probe:StragglerProbe._tick",
        "_checks.idleness.probe:IdlenessProbe._tick",
    ],
}
"""A class stands for all its public methods."""
MODELS = {"tight": (180, 3, 32, 5000), "small": (180, 3, 1024, 1000), "large": (4096, 16, 1, 10)}
"""Each has its width, layers, batch size and steps. A small batch is the worst case."""


class Timers(threading.local):
    part = None


class Ledger:
    """Only the outermost entry is timed, and fingerprints apart from whatever leads to them."""

    def __init__(self):
        self.times = collections.defaultdict(list)
        self._timers = Timers()

    def timed(self, part, function):
        timers, times = self._timers, self.times

        @functools.wraps(function)
        def call(*args, **kwargs):
            if (outer := timers.part) and part != FINGERPRINTS:
                return function(*args, **kwargs)
            timers.part = part
            began = time.thread_time()
            try:
                return function(*args, **kwargs)
            finally:
                taken = time.thread_time() - began
                timers.part = outer
                times[part].append(taken)
                if outer:
                    times[f"inside {outer}"].append(taken)

        return call

    def attach(self):
        for part, entries in ENTRIES.items():
            for entry in entries:
                module, _, path = f"safe_dist.{entry}".partition(":")
                holder, _, name = path.rpartition(".")
                owner, names = pkgutil.resolve_name(f"{module}:{holder}"), [name]
                if inspect.isclass(found := getattr(owner, name)):
                    methods = (n for n, f in vars(found).items() if inspect.isfunction(f))
                    owner, names = found, [n for n in methods if not n.startswith("_")]
                for one in names:
                    setattr(owner, one, self.timed(part, getattr(owner, one)))

    def seconds(self, part):
        """The timer's own cost is what it shows for a function that does nothing."""
        own = statistics.fmean(self.times["nothing"]) * len(self.times[part])
        return sum(self.times[part]) - sum(self.times[f"inside {part}"]) - own


class BytesRead(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not (operator.is_view or "new_" in operator.name()):
            given = args[operator is torch.ops.aten.copy_.default :]
            tensors = (t for t in tree_leaves(given) if isinstance(t, torch.Tensor))
            self.total += sum(tensor.nbytes for tensor in tensors)
        return operator(*args, **kwargs or {})


def bytes_read(action):
    with BytesRead() as counter:
        action()
    return counter.total


def peak_memory(action):
    def status(field):
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024

    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    action()
    return status("VmHWM") - before


def training(width, layers, batch_size):
    """This yields the model and the loader's iterator after each step."""
    parts = (part for _ in range(layers) for part in (nn.Linear(width, width), nn.ReLU()))
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*parts))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    rows = torch.randn(300 * batch_size, width)
    loader = DataLoader(rows, batch_size, sampler=DistributedSampler(rows))
    for epoch in range(1000):
        loader.sampler.set_epoch(epoch)
        for batch in (batches := iter(loader)):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
            yield model, batches


def measure(rank, width, layers, batch_size, steps):
    ledger = Ledger()
    ledger.attach()
    nothing = ledger.timed("nothing", lambda: None)
    safe_dist.init("gloo")
    tracemalloc.start()
    job = training(width, layers, batch_size)
    for _ in range(max(steps // 10, 2)):
        parameters = list(next(job)[0].parameters())
    own = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/safe_dist/*")])
    tracemalloc.stop()
    ledger.times.clear()
    began, cpu = time.monotonic(), time.process_time()
    for _ in range(steps):
        next(job)
        nothing()
    wall, cpu = (time.monotonic() - began) / steps, (time.process_time() - cpu) / steps
    seconds = {part: ledger.seconds(part) / steps for part in ENTRIES}
    check = statistics.median(ledger.times[FINGERPRINTS])
    # A large model takes too long to reach its final interval, so the schedule is asked for it.
    plan, late = schedule.Schedule(), 100 << 20
    for tick in (late - 100, late):
        plan.checked(tick, tick * wall + check * (tick == late), check)
    take = functools.partial(fingerprints.take, parameters, 0)
    return {
        "parameters": sum(parameter.numel() for parameter in parameters),
        "step": cpu,
        "check": check,
        "gap": plan.next - late,
        "seconds": seconds,
        "bytes": bytes_read(take) / bytes_read(lambda: next(job)),
        "kept": sum(trace.size for trace in own.traces),
        "peak": peak_memory(take),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=MODELS)
    chosen = parser.parse_args().only
    print(f"{hardware()}, 2 ranks; the worse rank's figures")
    for name in [chosen] if chosen else MODELS:
        results = run(measure, args=MODELS[name], start=None, limit=3000).healthy().results
        found = max(results, key=lambda one: sum(one["seconds"].values()) / one["step"])
        step, gap = found["step"], found["gap"]
        print(f"{found['parameters']:,} parameters, in batches of {MODELS[name][2]}")
        print(f"  a step takes {step * 1e3:.1f} ms of CPU")
        print(f"  a check takes {found['check'] * 1e3:.2f} ms, and comes every {gap} steps")
        print(f"  in these steps, fingerprints took {found['seconds'][FINGERPRINTS] / step:.3%}")
        shares = found["seconds"] | {FINGERPRINTS: found["check"] / gap}
        for part, seconds in (*shares.items(), ("all", sum(shares.values()))):
            print(f"  CPU time in the long run, {part}: {seconds / step:.3%}")
        print(f"  bytes read: {found['bytes'] / gap:.3%}")
        kept, peak = found["kept"] / 2**20, found["peak"] / 2**20
        print(f"  memory: {kept:.2f} MiB of objects, and {peak:.2f} MiB more during a check")


if __name__ == "__main__":
    main()
