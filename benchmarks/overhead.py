"""What safe_dist costs a healthy job, as ratios to stock torch.

The contenders take turns in the same processes, each with a new process group, and every ratio is
to the stock turn of the same round. `--gpu` uses NCCL, with a rank on each of up to two GPUs.
"""

import argparse
import gc
import os
import statistics
import time

import torch
import torch.distributed as dist
from common import hardware, run, spread
from torch import nn

import safe_dist

CONTENDERS = ("stock", "safe_dist", "stock again", "strict", "DETAIL")


def deep(frames, call):
    return deep(frames - 1, call) if frames else call()


def training_step(shard, device):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(128, 4, 512, dropout=0, batch_first=True)
    model = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False).to(device)
    if shard:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh(device, (dist.get_world_size(),))
        for part in (*model.layers, model):
            fully_shard(part, mesh=mesh)
    else:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer, batch = torch.optim.AdamW(model.parameters()), torch.randn(8, 64, 128, device=device)

    def step():
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return step


def workloads(contender, device):
    one, mebibyte = torch.zeros(1, device=device), torch.zeros(1 << 18, device=device)
    yield "one-element all-reduce", 300, lambda: dist.all_reduce(one)
    yield "the same, 40 frames deep", 300, lambda: deep(40, lambda: dist.all_reduce(one))
    yield "1 MiB all-reduce", 100, lambda: dist.all_reduce(mebibyte)
    if contender not in ("strict", "DETAIL"):
        yield "DDP step", 6, training_step(False, device)
        yield "FSDP step", 6, training_step(True, device)


def seconds_each(repeats, call, device):
    """The median call: on a shared machine the mean is mostly the scheduler's."""
    times = []
    for _ in range(repeats + 2):
        began = time.perf_counter()
        call()
        if device == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return statistics.median(times[2:])


def take_turns(rank, rounds, device, chosen):
    world, backend = int(os.environ["WORLD_SIZE"]), "nccl" if device == "cuda" else "gloo"
    store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]), world, rank == 0)
    if device == "cuda":
        torch.cuda.set_device(rank)
    results = {}
    for number in range(rounds):
        for contender in CONTENDERS[:: -1 if number % 2 else 1]:
            dist.set_debug_level(
                getattr(dist.DebugLevel, "DETAIL" if contender == "DETAIL" else "OFF")
            )
            place = {"store": dist.PrefixStore(f"{number}{contender}", store), "rank": rank}
            if contender in ("safe_dist", "strict"):
                safe_dist.init(backend, **place, world_size=world, strict=contender == "strict")
            else:
                dist.init_process_group(backend, **place, world_size=world)
            for name, repeats, call in workloads(contender, device):
                if chosen in name:
                    taken = seconds_each(repeats, call, device)
                    results.setdefault(name, {}).setdefault(contender, []).append(taken)
            del call
            gc.collect()
            dist.destroy_process_group()
            safe_dist.shutdown()
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=16)
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--only", default="", help="the workloads with this in their name")
    options = parser.parse_args()
    ranks = min(torch.cuda.device_count(), 2) if options.gpu else 2
    if not ranks:
        parser.error("no GPU is visible")
    arguments = [options.rounds, "cuda" if options.gpu else "cpu", options.only]
    outcome = run(take_turns, ranks, args=arguments, start=None, limit=3000).healthy()
    print(f"{hardware()}, {ranks} ranks")
    for name, times in outcome.results[0].items():
        print(f"{name}: stock takes {statistics.median(times['stock']) * 1e6:.0f} us")
        for contender in (c for c in CONTENDERS[1:] if c in times):
            ratios = [a / b for a, b in zip(times[contender], times["stock"], strict=True)]
            print(f"  {contender:12} {spread(ratios)}")


if __name__ == "__main__":
    main()
