"""Fingerprint, now and then, the weights that the ranks should keep equal.

A check comes just before an optimizer step. By then whatever followed the last step is over, such
as ZeRO's broadcast, and weights that were swapped in or perturbed for a pass are back in place.
"""

import itertools
import math
import threading
import time
import weakref
from array import array
from collections import Counter, deque
from collections.abc import Mapping
from types import FrameType
from typing import Any, NamedTuple

import torch

from safe_dist._checks import fingerprints
from safe_dist._checks.drift.replicated import Named, OnMesh, Wrapped, on_meshes, stepped_by
from safe_dist._checks.drift.schedule import Schedule
from safe_dist._model.calls import Site
from safe_dist._model.digest import fingerprint, roll
from safe_dist._model.replicas import Check, Replica, Weights, weights_key
from safe_dist._rank.evidence.training import TrainingLog
from safe_dist._rank.torch_api import ddp, tensors
from safe_dist._rank.trace.groups import GroupTrace, GroupTraces
from safe_dist._rank.trace.sites import Sites

_MAX_MODELS = 16
_MAX_CHECKS = 48
_CHECKS_IN_HEARTBEAT = 4
"""Ranks check at different intervals, so their latest checks need not be of the same step."""
_MAX_ENTRIES = 1024
_MAX_RATES = 4096
_GPU_BYTES_PER_S = 5e11
"""For estimating a check's cost on a GPU, which could be measured only by waiting for it."""


class _FinishedCheck(NamedTuple):
    """A finished check, with the name and the digest of each entry."""

    check: Check
    labels: Weights
    values: "array[int]"


def _labels(named: Named, late: list[int]) -> Weights:
    """Name the entries of a check. In a very large model, an entry covers several parameters."""
    count = len(named)
    entries = min(count, _MAX_ENTRIES)
    starts = [-(-entry * count // entries) for entry in range(entries + 1)]
    names = (
        named[start][0] if end == start + 1 else f"one of {named[start][0]} to {named[end - 1][0]}"
        for start, end in itertools.pairwise(starts)
    )
    return Weights(tuple(names), tuple(sorted({i * entries // count for i in late})), count)


class _Model:
    """The state of one replicated model.

    The thread that steps the optimizer writes it, except for `taken`, which `_collect` fills.
    """

    def __init__(self, key: int, trace: GroupTrace, source: Wrapped | OnMesh) -> None:
        self.key = key
        self.trace = trace
        self.source = source
        self.schedule = Schedule()
        self.followed = self.due = True
        self.awaits_firm = False
        """Whether the last check was not firm, so that another is due as soon as one would be."""
        self.steps = 0
        self.backwards = -1
        self.reductions = 0
        """The rank's number of backward passes with calls, at the last step."""
        self.origin = 0
        """The same number when the model was new."""
        self.local_steps = 0
        """The number of steps in a row that followed no backward pass with calls."""
        self.tick = 0
        """The model's position in training. Unlike `steps`, it stays equal if a rank skips one."""
        self.sent = 0
        self.rates: set[float] = set()
        self.latest_rates: set[float] = set()
        self.unsynced = ""
        self.loaded: Site | None = None
        self.site: Site | None = None
        self.layout_digest = 0
        self.labels = Weights()
        self.taken: deque[_FinishedCheck] = deque(maxlen=_MAX_CHECKS)

    def describe(self, named: Named, plain: list[Any]) -> None:
        """Record the parameters' names and a digest of their layout. There can be 100,000."""
        digest = 0
        late = []
        for index, ((name, parameter), tensor) in enumerate(zip(named, plain, strict=True)):
            digest = roll(digest, fingerprint((name, tensor.shape, tensor.stride(), tensor.dtype)))
            if self.source.is_late(parameter):
                late.append(index)
        self.layout_digest = digest
        # The checks that are kept share one list of names.
        if (labels := _labels(named, late)) != self.labels:
            self.labels = labels

    def finish(self, sent: int) -> None:
        """Make the last check firm if the script has ended without ever averaging its weights."""
        source = self.source
        if not (self.awaits_firm and self.taken and isinstance(source, Wrapped)):
            return
        if source.never_reduced(self.steps, sent - self.sent):
            last = self.taken[-1]
            self.taken[-1] = last._replace(check=last.check._replace(firm=True))


class _Optimizer(NamedTuple):
    """The models that an optimizer steps."""

    models: list[_Model]
    groups: int
    alive: weakref.ref[Any]
    """Its callback forgets the optimizer, before another can get the same id."""


def _rates(optimizer: Any) -> set[float]:
    """Return the learning rates, except those on a GPU, since reading one would wait for it."""
    rates = set()
    for group in optimizer.param_groups:
        rate = group.get("lr")
        if isinstance(rate, (float, int)) or (isinstance(rate, torch.Tensor) and rate.is_cpu):
            rates.add(float(rate))
    return rates


class Replicas:
    """Follows a rank's replicated models. The script's threads take checks, and any may read."""

    def __init__(self, traces: GroupTraces, sites: Sites, training: TrainingLog) -> None:
        self.open_joins = 0
        self.not_due: set[int] = set()
        """The ids of the optimizers before whose next step no check is due."""
        self._traces = traces
        self._sites = sites
        self._training = training
        self._models: tuple[_Model, ...] = ()
        self._wrapped: dict[int, Wrapped] = {}
        self._optimizers: dict[int, _Optimizer] = {}
        self._on_meshes: dict[int, list[_Model]] = {}
        self._numbers: Counter[GroupTrace] = Counter()
        self._reductions = 0
        self._sent_in_backward = 0
        self._refreshed = -1
        self._readback = fingerprints.Readback()
        self._in_flight: deque[tuple[_Model, Check, Weights, fingerprints.Reading]] = deque()
        self._collecting = threading.Lock()

    def _follow(self, group: Any, source: Wrapped | OnMesh) -> list[_Model]:
        """Start following a model on `group`. Return it in a list, empty for a lone rank."""
        trace = self._traces.first_of(group)
        if trace is None or len(trace.members) == 1:
            return []
        self._numbers[trace] += 1
        model = _Model(fingerprint((trace.name, trace.packed, self._numbers[trace])), trace, source)
        # A mesh shows itself only at its first step, after a backward pass.
        model.origin = model.reductions = self._reductions - isinstance(source, OnMesh)
        for oldest in self._models[: 1 - _MAX_MODELS]:
            oldest.followed = False
        self._models = (*self._models[1 - _MAX_MODELS :], model)
        return [model]

    def wrapped(self, wrapper: Any, caller: FrameType) -> None:
        """Follow a new DDP wrapper, in place of any earlier wrapper of the same parameters."""
        source = Wrapped(wrapper, ddp.composable_names(caller))
        for model in self._models:
            if isinstance(model.source, Wrapped) and model.source.ids & source.ids:
                model.followed = False
        self._follow(wrapper.process_group, source)
        self._optimizers.clear()
        self.not_due.clear()
        self._wrapped = {}
        for model in self._models:
            model.sent = self._training.volume - self._sent_in_backward
            if isinstance(model.source, Wrapped) and (alive := model.source.wrapper()) is not None:
                self._wrapped[id(alive)] = model.source
        if wrapper.device_type == "cuda":
            self._readback.prepare()

    def joined(self, change: int) -> None:
        """Stop following all models when a `Join` block begins (1) or ends (-1).

        A rank that runs out of data misses steps, so its optimizer's state differs for good.
        """
        self.open_joins += change
        for model in self._models:
            model.followed = False

    def loaded(self, module: Any, frame: FrameType) -> None:
        """Record where `load_state_dict` changed a followed model."""
        if followed := [model for model in self._models if model.followed]:
            ids = {id(parameter) for _, parameter in torch.nn.Module.named_parameters(module)}
            for model in followed:
                if any(id(parameter) in ids for _, parameter in model.source.parameters()):
                    model.loaded = self._sites.find(frame).site

    def forward(self, wrapper: Any, *_: object) -> None:
        """Record whether DDP will sync the gradients of this forward pass."""
        if (source := self._wrapped.get(id(wrapper))) and torch.is_grad_enabled():
            source.synced = ddp.will_sync_gradients(wrapper)

    def backward_ended(self, sent: int) -> None:
        """Count a backward pass whose calls held `sent` elements."""
        self._reductions += sent > 0
        self._sent_in_backward += sent

    def _forget(self, optimizer: int) -> None:
        self._optimizers.pop(optimizer, None)
        self.not_due.discard(optimizer)

    def _stepped_by(self, optimizer: Any) -> list[_Model]:
        """Return the models whose parameters `optimizer` steps."""
        key = id(optimizer)
        if known := self._optimizers.get(key):
            return known.models
        if key not in self._on_meshes:
            sources = on_meshes(optimizer).items()
            self._on_meshes[key] = [m for pair in sources for m in self._follow(*pair)]
            weakref.finalize(optimizer, self._on_meshes.pop, key)
        models = self._on_meshes[key].copy()
        ids = set(map(id, stepped_by(optimizer)))
        for model in self._models:
            if isinstance(model.source, Wrapped) and model.followed:
                if self._refreshed != self._training.backwards:
                    model.source.refresh()
                models += [model] if ids & model.source.ids else []
        self._refreshed = self._training.backwards
        alive = weakref.ref(optimizer, lambda _: self._forget(key))
        self._optimizers[key] = _Optimizer(models, len(optimizer.param_groups), alive)
        return models

    def before_step(self, optimizer: Any, frame: FrameType, *, closure: bool) -> None:
        """Take the checks that are due on the models of `optimizer`."""
        models = self._stepped_by(optimizer)
        for model in models:
            # With several optimizers, only the first after a backward pass finds the model whole.
            if model.due and (closure or model.backwards != self._training.backwards):
                self._check(model, optimizer, frame)
        if not any(model.due for model in models):
            self.not_due.add(id(optimizer))

    def after_step(self, optimizer: Any) -> None:
        """Count a step, and decide whether a check is due before the next.

        This runs at every step, with cold caches, so the usual path calls no other function.
        """
        if (known := self._optimizers.get(id(optimizer))) is None:
            return
        training = self._training
        groups = optimizer.param_groups
        for model in known.models:
            if not model.followed:
                continue
            if len(model.rates) < _MAX_RATES:
                for group in groups:
                    if isinstance(rate := group.get("lr"), float):
                        model.rates.add(rate)
            # With an optimizer for each parameter, one backward pass is followed by many steps.
            if model.backwards != training.backwards:
                model.backwards = training.backwards
                model.steps += 1
                source = model.source
                reduced = model.reductions != self._reductions
                model.reductions = self._reductions
                model.local_steps = 0 if reduced else model.local_steps + 1
                sent = training.volume - self._sent_in_backward
                if not (reduced and source.synced) or source.ever_local:
                    why = source.stepped(optimizer, reduced=reduced, sent=sent - model.sent)
                    model.unsynced = model.unsynced or why
                source.synced = source.synced_by_default
                model.sent = sent
                model.tick = model.reductions - model.origin + model.local_steps
                model.due = model.tick >= model.schedule.next or (model.awaits_firm and source.firm)
            if model.due:
                model.latest_rates |= _rates(optimizer)
                self.not_due.clear()
        if len(groups) != known.groups:
            self._forget(id(optimizer))

    def _check(self, model: _Model, optimizer: Any, frame: FrameType) -> None:
        """Start fingerprinting a model's weights, and schedule its next check."""
        trace = model.trace
        model.followed &= trace.compared and trace.destroyed is None and not self.open_joins
        model.followed &= model.source.kept_equal
        if not model.followed or tensors.is_capturing():
            model.due = model.followed
            return
        model.due = False
        now = time.monotonic()
        began = time.thread_time()
        tick = model.tick
        if not self._in_flight:
            self._readback.reuse()
        with tensors.unobserved():
            named = [(n, p) for n, p in model.source.parameters() if tensors.plain(p) is not None]
            if not (plain := [tensors.plain(parameter) for _, parameter in named]):
                return
            model.describe(named, plain)
            sums = fingerprints.take(plain, salt=tick)
            reading = self._readback.start(sums, len(plain), len(model.labels.names))
            on_gpu = sum(tensor.nbytes for tensor in plain if tensor.is_cuda)
        if reading:
            place = tick, self._reductions - model.origin, trace.head.calls, model.layout_digest
            check = Check(
                tick,
                moment=fingerprint(place),
                digest=0,
                steps=model.steps,
                firm=model.source.firm,
                rates=fingerprint(sorted(map(float.hex, model.rates | model.latest_rates))),
                latest_rates=tuple(sorted(filter(math.isfinite, model.latest_rates))[-8:]),
                unsynced=model.unsynced,
                loaded=model.loaded,
            )
            model.awaits_firm = not check.firm
            model.rates = set()
            model.latest_rates = set()
            model.unsynced = ""
            model.loaded = None
            model.site = self._sites.find(frame).site
            self._in_flight.append((model, check, model.labels, reading))
            self._collect()
        cost = time.thread_time() - began + on_gpu / _GPU_BYTES_PER_S
        if tick >= model.schedule.next:
            model.schedule.checked(tick, now, cost)

    def _collect(self) -> None:
        """Move each check whose sums have reached the host to its model's `taken`."""
        if not self._in_flight or not self._collecting.acquire(blocking=False):
            return
        try:
            while self._in_flight:
                model, check, labels, reading = self._in_flight[0]
                with tensors.unobserved():
                    if (values := reading.result()) is None:
                        return
                check = check._replace(digest=fingerprint(values))
                model.taken.append(_FinishedCheck(check, labels, array("q", values)))
                self._in_flight.popleft()
        finally:
            self._collecting.release()

    def latest(self, *, finished: bool = False) -> tuple[Replica, ...]:
        """Return each model's last few firm checks, for a heartbeat."""
        self._collect()
        replicas = []
        for model in self._models:
            if finished:
                model.finish(self._training.volume - self._sent_in_backward)
            firm = (taken.check for taken in reversed(model.taken.copy()) if taken.check.firm)
            if checks := [Check(*c[:4]) for c in itertools.islice(firm, _CHECKS_IN_HEARTBEAT)]:
                on_mesh = isinstance(model.source, OnMesh)
                replica = Replica(model.key, tuple(reversed(checks)), model.trace.name, on_mesh)
                replicas.append(replica._replace(abridged=True))
        return tuple(replicas)

    def details(self, checks: int, focus: Mapping[str, int]) -> tuple[Replica, ...]:
        """Return each model's last `checks` checks, and the weights that `focus` asks for."""
        replicas = []
        for model in self._models:
            taken = list(model.taken.copy())
            moment = focus.get(weights_key(model.key, self._traces.rank))
            asked = (one for one in taken if one.check.moment == moment)
            weights = next((one.labels._replace(values=tuple(one.values)) for one in asked), None)
            replica = Replica(
                model.key,
                tuple(one.check for one in taken[-checks:]),
                model.trace.name,
                on_mesh=isinstance(model.source, OnMesh),
                site=model.site,
                weights=weights,
            )
            replicas += [replica] if taken else []
        return tuple(replicas)
