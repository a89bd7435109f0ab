"""Inspect each reduction's inputs for NaN and Inf, without waiting for a GPU."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch.compiler import is_compiling

from safe_dist._checks.probe import Probe
from safe_dist._model.calls import Record
from safe_dist._rank.patches.integration import Integration
from safe_dist._rank.patches.patching import Function
from safe_dist._rank.torch_api import dispatcher, tensors
from safe_dist._rank.torch_api.dynamo import transparent
from safe_dist._rank.trace.events import Events, SnapshotRequest
from safe_dist._rank.trace.pending import Call
from safe_dist._rank.trace.recorder import Current, Recorder

_FLAG_SLOTS = 4096


def _float_tensors(value: Any) -> Iterator[Any]:
    if isinstance(value, list):
        for item in value:
            yield from _float_tensors(item)
    elif value.is_floating_point() and value.dtype.itemsize > 1 and value.numel():
        yield value.detach()._values() if value.is_sparse else value.detach()


def _scale(original: Function) -> Function:
    @transparent
    def scale(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_compiling() and (recorder := Current.recorder):
            recorder.events.named("loss scaled")(self)
        return original(self, *args, **kwargs)

    return scale


class NonFiniteProbe(Probe):
    """Inspects tensors on the threads that make calls. The agent reads the first bad call."""

    field = "non_finite"
    integrations = (
        Integration(
            "GradScaler",
            "torch.amp",
            "Staying quiet where gradients overflow by design",
            {"GradScaler.scale": _scale},
        ),
    )

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._scaling = False
        """A GradScaler is in use, whose gradients overflow by design."""
        self._first: Record | None = None
        self._flags: Any = None
        self._queued: deque[tuple[int, Call]] = deque(maxlen=_FLAG_SLOTS)
        self._count = 0

    def subscribe(self, events: Events, code: str) -> None:
        events.reduction.subscribe(code, self._inspect)
        events.named("loss scaled").subscribe(code, self._note_scaler)

    def _note_scaler(self, scaler: Any) -> None:
        self._scaling |= scaler.is_enabled()

    def _inspect(self, call: Call, inputs: Any) -> None:
        """Record `call` if it is the first whose inputs are not finite."""
        if self._first or (self._scaling and dispatcher.in_backward()):
            return
        # An infinity is the usual starting value of a minimum or a maximum.
        nan_only = call.description.operation.reduce in ("min", "max", "")
        for tensor in _float_tensors(inputs):
            if tensor.is_cuda and tensors.is_capturing():
                continue
            # Both ends are finite only if everything is, and this needs no full-size temporary.
            ends = torch.stack(torch.aminmax(tensor))
            bad = (
                ends.isnan() if nan_only and self._may_be_min_or_max(call) else ~ends.isfinite()
            ).any()
            if tensor.is_cuda:
                self._copy_later(call, bad)
            elif tensor.is_cpu and bad:
                self._first = call.record()

    @staticmethod
    def _may_be_min_or_max(call: Call) -> bool:
        """Return False for gradients whose reduce op is unreadable, since those are summed."""
        return bool(call.description.operation.reduce) or not dispatcher.in_backward()

    def _copy_later(self, call: Call, bad: Any) -> None:
        """Queue a copy of the flag `bad` into pinned memory, where `sample` polls it."""
        if self._flags is None:
            with torch.inference_mode(False):
                self._flags = torch.zeros(
                    _FLAG_SLOTS, dtype=torch.bool, device="cpu", pin_memory=True
                )
        self._count += 1
        self._flags[self._count % _FLAG_SLOTS].copy_(bad, non_blocking=True)
        self._queued.append((self._count % _FLAG_SLOTS, call))

    def sample(self, request: SnapshotRequest) -> Record | None:
        if self._first is None and self._flags is not None and self._flags.any():
            flags = self._flags.tolist()
            self._first = next((c.record() for slot, c in self._queued.copy() if flags[slot]), None)
        return self._first


PROBE = NonFiniteProbe
