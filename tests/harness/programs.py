"""Seeded random distributed programs, correct or with one planted fault."""

import random
from typing import NamedTuple

from safe_dist._model.calls import Operation

CAUSES = {
    "size": "size differs",
    "dtype": "int32 on one side",
    "reduce": "different reductions",
    "other-call": "cannot tell",
    "exit": "cannot tell",
    "crash": "the exception above is the first cause",
    "stall": "stuck at the line shown",
    "order": "groups in different orders",
}
"""Each fault has the words of its true reason. These programs have no source to show more."""
FAULTS = tuple(CAUSES)


class Step(NamedTuple):
    kind: str  # call, start, wait, delay, exit, crash or stall
    line: int
    group: int = 0
    operation: Operation | None = None


class Program(NamedTuple):
    groups: list[tuple[int, ...]]
    steps: list[list[Step]]
    code: str = ""
    culprits: tuple[int, ...] | None = None
    cause: str = ""


def _collective(rng, members):
    name = rng.choice(["all_reduce", "all_reduce", "broadcast", "all_gather", "barrier", "reduce"])
    if name == "barrier":
        return Operation(name)
    numel = rng.randint(1, 9)
    root = rng.choice(members) if name in ("broadcast", "reduce") else -1
    return Operation(name, numel, "float32", (numel,), root, "sum" * name.endswith("reduce"))


def correct(seed, world=None, length=25):
    """One global order of events, of which each rank keeps its own part, cannot deadlock."""
    rng = random.Random(seed)
    world = world or rng.randint(3, 7)
    groups = [tuple(range(world))]
    groups += [tuple(sorted(rng.sample(range(world), rng.randint(2, world)))) for _ in range(3)]
    steps, started = [[] for _ in range(world)], [[] for _ in range(world)]
    for line in range(1, length):
        group, dice = rng.randrange(len(groups)), rng.random()
        if dice < 0.2:
            (source, target), tag = rng.sample(groups[group], 2), rng.randrange(2)
            message = Operation("send", 2, "float32", (2,), peer=target, tag=tag, nbytes=8)
            parts = {source: message, target: message._replace(name="recv", peer=source)}
        else:
            parts = dict.fromkeys(groups[group], _collective(rng, groups[group]))
        for rank, operation in parts.items():
            own = steps[rank]
            if rng.random() < 0.1:
                own.append(Step("delay", line))
            own.append(Step("start" if rng.random() < 0.3 else "call", line, group, operation))
            if own[-1].kind == "start":
                started[rank].append(line)
                # Asynchronous calls on different groups may come in any order.
                if len(own) > 1 and own[-2].kind == "start" and own[-2].group != group:
                    own[-2:] = own[-1], own[-2]
            if started[rank] and rng.random() < 0.3:
                own.append(Step("wait", started[rank].pop(rng.randrange(len(started[rank])))))
    for own, lines in zip(steps, started, strict=True):
        own += [Step("wait", line) for line in lines]
    return Program(groups, steps)


def faulty(seed, fault, world=None, length=25):
    """Two correct halves, and between them the fault and a call that shows it."""
    program, rng = correct(seed, world, length), random.Random(-seed)
    culprit = rng.randrange(len(program.steps))
    usual = Operation("all_reduce", 4, "float32", (4,), reduce="sum")
    shared = next(i for i, members in enumerate(program.groups) if i and len(members) > 1)
    odd = {
        "size": usual._replace(numel=5, shape=(5,)),
        "dtype": usual._replace(dtype="int32"),
        "reduce": usual._replace(reduce="max"),
        "other-call": Operation("barrier"),
    }
    if fault == "order":
        culprit = rng.choice(program.groups[shared])
    for rank, own in enumerate(program.steps):
        calls = [Step("call", 900, 0, odd.get(fault, usual) if rank == culprit else usual)]
        if rank == culprit and fault in ("exit", "crash", "stall"):
            calls = [Step(fault, 901)]
        if fault == "order" and rank in program.groups[shared]:
            calls.insert(rank != culprit, Step("call", 902, shared, usual))
        rest = [step._replace(line=step.line + 1000) for step in own]
        own += [Step("call", 899, 0, Operation("barrier")), *calls, *rest]
    codes = {"exit": "rank-exited", "crash": "rank-crashed", "stall": "rank-stalled"}
    program = program._replace(cause=CAUSES[fault])
    if fault == "order":
        return program._replace(code="deadlock")
    return program._replace(code=codes.get(fault, "collective-mismatch"), culprits=(culprit,))


def execute(program, rank, on_fault=lambda: None):
    """Runs one rank's part on torch. Returns a checksum of everything that it received."""
    import time

    import torch
    import torch.distributed as dist

    groups = [None, *(dist.new_group(list(members)) for members in program.groups[1:])]
    pending, tensors = {}, []
    for step in program.steps[rank]:
        if 900 <= step.line <= 902:
            on_fault()
        if step.kind in ("delay", "stall"):
            time.sleep(600 if step.kind == "stall" else (step.line * (rank + 1) % 7) / 10)
        elif step.kind in ("exit", "crash"):
            raise SystemExit(0) if step.kind == "exit" else KeyError("planted")
        elif step.kind == "wait":
            pending.pop(step.line).wait()
        else:
            op, group = step.operation, groups[step.group]
            tensor = torch.full(op.shape, rank + 1, dtype=getattr(torch, op.dtype or "float32"))
            options = {"group": group, "async_op": True}
            if op.reduce:
                options["op"] = getattr(dist.ReduceOp, op.reduce.upper())
            if op.is_message:
                work = getattr(dist, f"i{op.name}")(tensor, op.peer, group, op.tag)
            elif op.name == "all_gather":
                outputs = [torch.empty_like(tensor) for _ in program.groups[step.group]]
                work, tensor = dist.all_gather(outputs, tensor, **options), outputs[0]
            else:
                arguments = [tensor] * bool(op.dtype) + [op.root] * (op.root >= 0)
                work = getattr(dist, op.name)(*arguments, **options)
            if op.name != "reduce" or op.root == rank:
                tensors.append(tensor)
            pending[step.line] = work
            if step.kind == "call":
                pending.pop(step.line).wait()
    return sum(tensor.sum().item() for tensor in tensors)
