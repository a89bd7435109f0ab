"""Fingerprint what a data-parallel model is given, to find ranks that train on the same data."""

from collections import UserDict
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch

from safe_dist._checks import fingerprints
from safe_dist._checks.repeats.epochs import EpochLog
from safe_dist._model.digest import fingerprint
from safe_dist._model.replicas import STEPS_COMPARED, Samples
from safe_dist._rank.evidence import plain
from safe_dist._rank.evidence.training import TrainingLog
from safe_dist._rank.torch_api import tensors
from safe_dist._rank.trace.activity import activity
from safe_dist._rank.trace.groups import GroupTrace, GroupTraces
from safe_dist._rank.trace.pending import Description
from safe_dist._rank.trace.sites import Sites

_RESTART_STEPS = frozenset(10**power for power in range(2, 9))
_MAX_FORWARDS_PER_STEP = 8
_MAX_LEAVES = 256
_MAX_DEPTH = 4


def _leaves(value: Any, depth: int = _MAX_DEPTH) -> Iterator[Any]:
    """Yield what the containers hold, without calling a subclass's methods."""
    if issubclass(type(value), UserDict):
        value = plain.attribute(value, "data")
    base: Any = next((kind for kind in (list, tuple, dict) if issubclass(type(value), kind)), None)
    if base and depth and base.__len__(value) <= _MAX_LEAVES:
        for item in dict.values(value) if base is dict else base.__iter__(value):
            yield from _leaves(item, depth - 1)
    else:
        yield value


def _shares_sequences(call: Description, trace: GroupTrace) -> bool:
    """Return whether a call passes parts of a sequence, for which ranks need the same samples."""
    name = call.operation.name
    scatters = name.startswith("reduce_scatter") and not call.site.via.startswith("fsdp")
    passes_parts = call.is_message or scatters or name.startswith("all_to_all")
    return passes_parts and set(call.trace.members) <= set(trace.members)


class _Inputs(NamedTuple):
    tensors: fingerprints.Reading
    rest: int
    """A digest of the shapes, and of the numbers and text beside the tensors."""


class _Window:
    """The inputs of a few optimizer steps in a row."""

    def __init__(self) -> None:
        self.steps: list[list[_Inputs]] = [[]]
        self.trace: GroupTrace | None = None
        self.batches = activity.batches
        self.samples = Samples("", 0)

    def digest(self) -> int | None:
        """Return the digest, 0 for inputs that hardly change, or None while a GPU still has it."""
        sums = [[inputs.tensors.result() for inputs in step] for step in self.steps]
        if any(None in step for step in sums):
            return None
        # A benchmark or a warm-up feeds every rank one made-up batch, on purpose.
        if len(set(map(repr, sums))) <= STEPS_COMPARED // 2:
            return 0
        return fingerprint((sums, [[inputs.rest for inputs in step] for step in self.steps]))


class SampleLog:
    """Fingerprints inputs. The training thread fills a window, and the agent reads a full one."""

    def __init__(self, traces: GroupTraces, sites: Sites, training: TrainingLog) -> None:
        self.epochs = EpochLog(sites, training)
        self.window: _Window | None = _Window()
        self.trained_on: Samples | None = None
        self._full: _Window | None = None
        self._traces = traces
        self._sites = sites
        self._training = training
        self._readback = fingerprints.Readback()

    def wrapped(self, wrapper: Any, *_: object) -> None:
        """Start a new window for a new DDP wrapper."""
        self.window = _Window()
        if wrapper.device_type == "cuda":
            self._readback.prepare()

    def forward(self, group: Any, given: Any, frame: FrameType) -> None:
        """Add a forward pass's inputs to the window."""
        window = self.window
        if window is None or len(window.steps[-1]) == _MAX_FORWARDS_PER_STEP:
            return
        if not torch.is_grad_enabled() or tensors.is_capturing():
            return
        # Whatever cannot be read may be what differs, so it ends the window, as an error does.
        self.window = None
        trace = self._traces.first_of(group)
        if trace and len(trace.members) > 1 and (inputs := self._take(given)):
            if window.trace is None:
                window.trace = trace
                window.samples = Samples(trace.name, 0, site=self._sites.find(frame).site)
            window.steps[-1].append(inputs)
            self.window = window

    def _take(self, given: Any) -> _Inputs | None:
        """Start fingerprinting inputs. Return None if any part cannot be read."""
        leaves = list(_leaves(given))
        scalars = [leaf for leaf in leaves if type(leaf) in plain.SCALARS]
        with tensors.unobserved():
            found = (tensors.plain(x) for x in leaves if issubclass(type(x), torch.Tensor))
            readable = [tensor for tensor in found if tensor is not None]
            if len(readable) + len(scalars) < len(leaves) or len(leaves) > _MAX_LEAVES:
                return None
            shapes = [tuple(tensor.shape) for tensor in readable]
            reading = self._readback.start(fingerprints.take(readable, salt=0), len(readable), 1)
        return _Inputs(reading, fingerprint((shapes, scalars))) if reading else None

    def stepped(self, calls: Iterable[Description]) -> None:
        """End a step of the window, and publish the window once it is full."""
        if (window := self.window) is None:
            if self._training.steps in _RESTART_STEPS:
                self.window = _Window()
        elif window.trace and window.steps[-1]:
            if len(window.steps) < STEPS_COMPARED:
                window.steps.append([])
                return
            self.window = None
            if not any(_shares_sequences(call, window.trace) for call in list(calls)):
                if activity.batches - window.batches >= STEPS_COMPARED - 1:
                    indices, sampler = self.epochs.source()
                    window.samples = window.samples._replace(indices=indices, sampler=sampler)
                self._full = window

    def latest(self) -> Samples | None:
        """Return the group and digest for a heartbeat."""
        if (window := self._full) and (digest := window.digest()) is not None:
            self._full = None
            self.trained_on = window.samples._replace(digest=digest) if digest else None
        return self.trained_on and Samples(*self.trained_on[:2])
