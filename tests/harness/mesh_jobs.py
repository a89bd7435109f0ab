"""Snapshots of a job on a mesh of any size, in which all ranks end up waiting on one rank."""

import math
from functools import cache

from safe_dist._model.calls import Frame, Operation, Record, Site
from safe_dist._model.digest import fingerprint, roll
from safe_dist._model.pace import BY_OPTIMIZER, Pace, Spread
from safe_dist._model.replicas import Check, Replica, Samples
from safe_dist._model.snapshot import CRASHED, GroupState, Snapshot, Stack, Training, Wait

CODES = {
    "mismatch": "collective-mismatch",
    "deadlock": "deadlock",
    "crash": "rank-crashed",
    "stall": "rank-stalled",
}
"""With the fault `save` the rank is only slow, and with none nobody waits."""
USUAL = Operation("all_reduce", 4096, "bfloat16", (4096,), reduce="sum")
ODD = USUAL._replace(numel=4000, shape=(4000,))
CALLS = 1000
_DIGESTS = [0]
for _ in range(CALLS):
    _DIGESTS.append(roll(_DIGESTS[-1], fingerprint(USUAL.terms())))


@cache
def site(line):
    """It is as deep, and its lines are as long, as in a training script."""
    text = "output = self.reduce_from_parallel_region(hidden_states, group=group)"
    return Site(
        tuple(
            Frame(f"/home/user/model/layer_{depth}.py", line + depth, f"forward_{depth}", text)
            for depth in range(6)
        )
    )


class MeshJob:
    """A step has a call on each dimension in turn, and the fault is in the first of them."""

    def __init__(self, shape, fault=None, culprit=0, *, timeout=600.0, per_machine=8):
        self.shape, self.fault, self.culprit = shape, fault, culprit
        self.world, self.timeout, self.per_machine = math.prod(shape), timeout, per_machine
        self.strides = [math.prod(shape[:dimension]) for dimension in range(len(shape))]
        self.pace = Pace(Spread(0.9, 1, 1.1), Spread(0.1, 0.2, 0.3), 40, 100, 120, BY_OPTIMIZER)

    def _groups(self, rank):
        for dimension, (size, stride) in enumerate(zip(self.shape, self.strides, strict=True)):
            first = rank - rank // stride % size * stride
            yield f"mesh{dimension}-{first}", f"{first}:{first + (size - 1) * stride + 1}:{stride}"

    def _call(self, rank):
        """This is the dimension in which the rank is held up, or -1 for the default group."""
        if rank == self.culprit:
            calls = {"mismatch": (0, ODD, 40), "deadlock": (-1, Operation("barrier"), 90)}
            return calls.get(self.fault)
        apart = (rank // stride != self.culprit // stride for stride in self.strides)
        dimension = sum(apart) - 1
        return dimension, USUAL, 40 + 10 * dimension

    def snapshot(self, rank, now, history=0):
        """The fault comes when `now` is 0."""
        struck = self.fault and now >= 0
        call = self._call(rank) if struck else None
        named = [*self._groups(rank), ("0", f"0:{self.world}:1")]
        groups = [
            GroupState(*group, CALLS, _DIGESTS[-1], self.timeout, marks=((896, _DIGESTS[896]),))
            for group in named
        ]
        groups[-1] = groups[-1]._replace(label="default")
        records = [
            Record(name, position, USUAL, site(40), position, position, _DIGESTS[position - 1])
            for position in range(CALLS - history + 1, CALLS + 1)
            for name, _ in named
        ]
        waits = ()
        if call:
            dimension, operation, line = call
            state = groups[dimension]
            record = Record(state.name, CALLS + 1, operation, site(line), 2e3, 0, state.digest)
            digest = roll(state.digest, fingerprint(operation.terms()))
            groups[dimension] = state._replace(calls=CALLS + 1, digest=digest)
            waits = (Wait(record, round(now, 3), blocked=True),)
            records += [record] * bool(history)
        model = fingerprint(named[-2])
        snapshot = Snapshot(
            rank,
            self.world,
            f"node-{rank // self.per_machine}",
            1000 + rank,
            "run",
            taken=1.7e9 + now,
            groups=tuple(groups),
            waits=waits,
            idle=round(now, 3) if struck and (call or self.fault != "save") else 0,
            stacks=(Stack("main thread", site(31).frames),) if struck and not call else (),
            training=Training(100, 100, 100),
            history=tuple(records),
            pace=self.pace,
            replicas=(Replica(model, (Check(100, 100, model),)),),
            samples=Samples(named[-2][0], fingerprint(rank)),
        )
        if struck and self.fault == "crash" and rank == self.culprit:
            return snapshot._replace(state=CRASHED, error="KeyError: 'planted'", left_at=site(31))
        return snapshot
