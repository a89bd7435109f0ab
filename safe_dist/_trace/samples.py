"""This module notes which indices the training loop draws from its loader's sampler."""

import numbers
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch

from safe_dist._compat import samplers, tensors
from safe_dist._model.digest import fingerprint
from safe_dist._model.replicas import Epochs, Samples
from safe_dist._trace import datasets
from safe_dist._trace.activity import activity
from safe_dist._trace.groups import GroupTrace, GroupTraces
from safe_dist._trace.pending import Description
from safe_dist._trace.sites import Sites
from safe_dist._trace.training import TrainingLog

_BATCHES = 3
"""A loader is trained on if a backward pass followed each of so many batches in a row."""
_PATIENCE = 256
"""It is not, if that has not happened within so many."""
_SHOWN = 6
_REMEMBERED = 64


class _Shuffle(NamedTuple):
    sources: tuple[int, int]
    """These are the ids of the sampler and of its dataset. Either ties it to a loader."""
    epoch: int
    was_set: bool
    rank: int


class _Trainee(NamedTuple):
    """This tells one model from the next, which may get the same ids."""

    optimizer: weakref.ref[Any]
    parameter: int
    version: int

    def continues(self, earlier: "_Trainee") -> bool:
        if (optimizer := earlier.optimizer()) is not None and optimizer is self.optimizer():
            return True
        return self.parameter == earlier.parameter and self.version > earlier.version


class _Order:
    """This counts the passes of training that took one dataset in one order."""

    passes = 0
    whole = 0
    """So many of them went on to the end."""

    def __init__(self, trainee: _Trainee) -> None:
        self.trainee = trainee


class _Pass:
    """This is one run through a loader."""

    def __init__(self, batches: Any) -> None:
        self.batches = weakref.ref(batches)
        self.source = samplers.pass_of(batches)
        self.gives_keys = datasets.holds_only_numbers(samplers.dataset_of(batches))
        self.trainee: _Trainee | None = None
        self.undecided = True
        self.drawn = 0
        self.batch_size = 1
        self.streak = 0
        self.indices: list[int] = []
        self.shuffle: _Shuffle | None = None
        self.order: _Order | None = None
        self.trace: GroupTrace | None = None
        """The DDP or FSDP model that is given its batches is on this group."""
        self.offsets: list[int] = []
        """They are views that begin here, which shows if each rank takes its own slice."""
        self.inputs: int | None = None
        """Where the loader gives only keys, this is a digest of what the model got for them."""


def _tensors(value: Any, depth: int = 3) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield value
    elif depth and isinstance(value, list | tuple | dict):
        for item in list(value.values() if isinstance(value, dict) else value)[:16]:
            yield from _tensors(item, depth - 1)


def _shares_sequences(call: Description, trace: GroupTrace) -> bool:
    """Ranks that share out each sequence need the same samples, and pass its parts around."""
    name = call.operation.name
    scatters = name.startswith("reduce_scatter") and not call.site.via.startswith("fsdp")
    passes_parts = call.is_message or scatters or name.startswith("all_to_all")
    return passes_parts and set(call.trace.members) <= set(trace.members)


class SampleLog:
    """The threads that run loaders write this. The watchdog reads `trained_on`."""

    def __init__(self, traces: GroupTraces, sites: Sites, training: TrainingLog) -> None:
        self.reported = False
        self.trained_on: Samples | None = None
        self._traces = traces
        self._sites = sites
        self._training = training
        self._passes: weakref.WeakKeyDictionary[Any, _Pass] = weakref.WeakKeyDictionary()
        self.listening: _Pass | None = None
        """The last batch came from this pass, which is still undecided."""
        self.decided: _Pass | None = None
        """Only the end of this pass still matters."""
        self._batches = 0
        self._backwards = 0
        self._evaluations = 0
        self._shuffle: _Shuffle | None = None
        self._samplers_set: deque[int] = deque(maxlen=_REMEMBERED)
        self._epochs_set: set[int] = set()
        self._orders: dict[tuple[int, ...], _Order] = {}
        self._noted: deque[tuple[int, int]] = deque(maxlen=_REMEMBERED)

    def latest(self) -> Samples | None:
        return self.trained_on and Samples(*self.trained_on[:2])

    def epoch_set(self, sampler: Any) -> None:
        self._samplers_set.append(id(sampler))

    def shuffled(self, sampler: Any) -> None:
        self._shuffle = None
        if sampler.shuffle and isinstance(sampler.epoch, int):
            was_set = bool(sampler.epoch) or id(sampler) in self._samplers_set
            if was_set and len(self._epochs_set) < 2:
                self._epochs_set.add(sampler.epoch)
            # A script that moves its epoch on may well make several passes in each.
            if not was_set or len(self._epochs_set) < 2:
                sources = id(sampler), id(sampler.dataset)
                self._shuffle = _Shuffle(sources, sampler.epoch, was_set, sampler.rank)

    def forward(self, group: Any, inputs: Any) -> None:
        """The ranks of a model's group are data-parallel, if it is given whole batches."""
        run = self.listening
        if run and (run.batches() is None or activity.batches - self._batches > 1):
            run = self.listening = None
        if run and not run.offsets and torch.is_grad_enabled():
            with tensors.unobserved():
                given = [t for t in _tensors(inputs) if tensors.plain(t) is t]
                whole = [t for t in given if t.dim() and not len(t) % run.batch_size]
                run.offsets = [tensor.storage_offset() for tensor in whole]
            run.trace = self._traces.first_of(group) if whole else None
            if whole and run.gives_keys:
                run.inputs = datasets.identity(*whole)

    def stepped(self, optimizer: Any) -> None:
        if (run := self.listening) and run.trainee is None:
            parameters = (p for group in optimizer.param_groups for p in group["params"])
            if (first := next((p for p in parameters if p.requires_grad), None)) is not None:
                run.trainee = _Trainee(weakref.ref(optimizer), id(first), tensors.version(first))

    def drawn(
        self, batches: Any, index: Any, frame: FrameType, calls: Iterable[Description]
    ) -> Epochs | None:
        """The index is None at the end of a pass. The result is a fault to report."""
        training = self._training
        run = self._passes.get(batches)
        if run is None or run.source != samplers.pass_of(batches):
            run = self._passes[batches] = _Pass(batches)
            own = {id(samplers.sampler_of(batches)), id(samplers.dataset_of(batches))}
            if self._shuffle and own.intersection(self._shuffle.sources):
                run.shuffle = self._shuffle
            self._shuffle = None
        # Where two loaders take turns, nothing shows which of them is trained on.
        alone = run is self.listening and activity.batches - self._batches <= 1
        trained = alone and training.backwards != self._backwards
        trained &= training.evaluations == self._evaluations
        self._batches = activity.batches
        self._backwards = training.backwards
        self._evaluations = training.evaluations
        fault = None
        if run.undecided:
            run.streak = run.streak + 1 if trained and torch.is_grad_enabled() else 0
            if run.streak >= _BATCHES and run.trainee:
                run.undecided = False
                self._note_samples(run, batches, frame, calls)
                fault = self._note_order(run, batches, frame)
            elif index is not None:
                self._note_index(run, index)
        if index is None and run.order:
            run.order.whole += 1
            run.order = None
        self.listening = run if run.undecided else None
        self.decided = self.decided if run.undecided else run
        return fault

    @staticmethod
    def _note_index(run: _Pass, index: Any) -> None:
        run.drawn += 1
        run.undecided = run.drawn < _PATIENCE
        if run.drawn <= _BATCHES:
            batch = index if isinstance(index, list | tuple) else [index]
            if batch and all(isinstance(one, numbers.Integral) for one in batch[:_REMEMBERED]):
                run.batch_size = len(batch) if run.drawn == 1 else run.batch_size
                run.indices += map(int, batch[:_REMEMBERED])
            else:
                run.undecided = False

    def _note_samples(
        self, run: _Pass, batches: Any, frame: FrameType, calls: Iterable[Description]
    ) -> None:
        """Only the first pass counts, so that the ranks need not be asked at the same time."""
        dataset = samplers.dataset_of(batches)
        key = id(dataset), self._training.wraps
        if (trace := run.trace) is None or len(trace.members) == 1 or key in self._noted:
            return
        self._noted.append(key)
        if any(_shares_sequences(call, trace) for call in list(calls)):
            return
        if (identity := datasets.identity(dataset, samplers.collate_of(batches))) is not None:
            self.trained_on = Samples(
                trace.name,
                fingerprint((identity, run.indices, run.offsets, run.inputs, trace.packed)),
                tuple(run.indices[:_SHOWN]),
                type(samplers.sampler_of(batches)).__name__,
                self._sites.find(frame).site,
            )

    def _note_order(self, run: _Pass, batches: Any, frame: FrameType) -> Epochs | None:
        # One rank of each data-parallel group is enough to say it.
        if (shuffle := run.shuffle) is None or shuffle.rank or run.trainee is None:
            return None
        if (identity := datasets.identity(samplers.dataset_of(batches))) is None:
            return None
        if len(self._orders) >= _REMEMBERED:
            self._orders.clear()
        # A new wrap or model begins another run of training, which may begin in the same order.
        key = identity, shuffle.epoch, shuffle.was_set, self._training.wraps, *run.indices
        if (order := self._orders.get(key)) is None or not run.trainee.continues(order.trainee):
            order = self._orders[key] = _Order(run.trainee)
        run.order = order
        order.passes += 1
        # A few batches may be a warm-up, and one epoch may be run again.
        if order.passes < (4 if shuffle.was_set else 2 if order.whole else 3):
            return None
        self.reported = True
        site = self._sites.find(frame).site
        return Epochs(
            order.passes, tuple(run.indices[:_SHOWN]), shuffle.epoch, shuffle.was_set, site
        )
