"""`check_finite` looks at what goes into each reduction, without waiting for a GPU."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

from safe_dist._model.calls import Record
from safe_dist._rank.torch_api import cuda, dispatcher
from safe_dist._rank.torch_api.dynamo import uncompiled
from safe_dist._rank.trace.pending import Call

_SLOTS = 4096


def _tensors(value: Any) -> Iterator[Any]:
    if isinstance(value, list):
        for item in value:
            yield from _tensors(item)
    elif value.is_floating_point() and value.dtype.itemsize > 1 and value.numel():
        yield value.detach()._values() if value.is_sparse else value.detach()


class FiniteCheck:
    """The threads that make calls inspect them, and the watchdog asks for the first bad one."""

    def __init__(self) -> None:
        self.scaling = False
        """A GradScaler is in use, whose gradients overflow by design."""
        self._first: Record | None = None
        self._flags: Any = None
        self._queued: deque[tuple[int, Call]] = deque(maxlen=_SLOTS)
        self._count = 0

    @uncompiled
    def inspect(self, call: Call, inputs: Any) -> None:
        if self._first or (self.scaling and dispatcher.in_backward()):
            return
        # An infinity is the usual starting value of a minimum or a maximum.
        nan_only = call.description.operation.reduce in ("min", "max", "")
        for tensor in _tensors(inputs):
            if tensor.is_cuda and cuda.is_capturing():
                continue
            # Both ends are finite only if everything is, and this needs no full-size temporary.
            ends = torch.stack(torch.aminmax(tensor))
            bad = (ends.isnan() if nan_only and self._can_tell(call) else ~ends.isfinite()).any()
            if tensor.is_cuda:
                self._copy_later(call, bad)
            elif tensor.is_cpu and bad:
                self._first = call.record()

    @staticmethod
    def _can_tell(call: Call) -> bool:
        """Where the reduce op is unreadable, gradients are still known to be summed."""
        return bool(call.description.operation.reduce) or not dispatcher.in_backward()

    def _copy_later(self, call: Call, bad: Any) -> None:
        if self._flags is None:
            with torch.inference_mode(False):
                self._flags = torch.zeros(_SLOTS, dtype=torch.bool, device="cpu", pin_memory=True)
        self._count += 1
        self._flags[self._count % _SLOTS].copy_(bad, non_blocking=True)
        self._queued.append((self._count % _SLOTS, call))

    def first(self) -> Record | None:
        if self._first is None and self._flags is not None and self._flags.any():
            flags = self._flags.tolist()
            self._first = next((c.record() for slot, c in self._queued.copy() if flags[slot]), None)
        return self._first
