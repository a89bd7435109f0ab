"""Time a GPU's work by CUDA events, without waiting for it."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from safe_dist._rank.torch_api import cuda, nvidia, tensors

_cuda: Any = torch.cuda


class Moment(NamedTuple):
    """A recorded event, and the CPU's time when it was recorded."""

    event: Any
    issued: float


class Reading(NamedTuple):
    seconds: list[float]
    backlog: float
    """The most by which the GPU was behind its CPU, in seconds."""


class DeviceClock:
    """Records events on a GPU's default stream, where a script's own kernels run."""

    def __init__(self, device: int) -> None:
        self._device = device
        self.stream = _cuda.default_stream(device)
        self._idle_stream = _cuda.Stream(device)

    @staticmethod
    def _moment(stream: Any) -> Moment | None:
        """Record an event on a stream. Return None while the thread captures a graph."""
        if tensors.is_capturing():
            return None
        event = _cuda.Event(enable_timing=True)
        event.record(stream)
        return Moment(event, time.perf_counter())

    def __call__(self) -> Moment | None:
        return self._moment(self.stream)

    def at_once(self) -> Moment | None:
        """Record an event on an idle stream, where it waits for none of the script's kernels."""
        return self._moment(self._idle_stream)

    def read(self, origin: Moment, moments: Sequence[Moment]) -> Reading | None:
        """Return the time from `origin` to each moment, or None until the GPU has reached all.

        `origin` comes from `at_once`.
        """
        if tensors.is_capturing():
            return None
        with nvidia.relaxed_capture_mode(), cuda.device(self._device):
            if not (cuda.is_reached(origin.event) and cuda.is_reached(moments[-1].event)):
                return None
            seconds = [cuda.seconds_between(origin.event, moment.event) for moment in moments]
        pairs = zip(seconds, moments, strict=True)
        return Reading(seconds, max(at - (moment.issued - origin.issued) for at, moment in pairs))
