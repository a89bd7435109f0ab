"""CUDA events show when a GPU reached a point in the script, with no wait for it."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from safe_dist._rank.torch_api import cuda, nvidia

_cuda: Any = torch.cuda


class Moment(NamedTuple):
    event: Any
    issued: float


class Reading(NamedTuple):
    seconds: list[float]
    backlog: float
    """The GPU was at most so far behind its CPU."""


class DeviceClock:
    """Its moments lie on the GPU's default stream, where a script's own kernels run."""

    def __init__(self, device: int) -> None:
        self._device = device
        self.stream = _cuda.default_stream(device)
        self._idle_stream = _cuda.Stream(device)

    @staticmethod
    def _moment(stream: Any) -> Moment | None:
        """There is no moment while the thread captures a graph."""
        if cuda.is_capturing():
            return None
        event = _cuda.Event(enable_timing=True)
        event.record(stream)
        return Moment(event, time.perf_counter())

    def __call__(self) -> Moment | None:
        return self._moment(self.stream)

    def at_once(self) -> Moment | None:
        """The GPU reaches this moment without waiting for the script's kernels."""
        return self._moment(self._idle_stream)

    def read(self, origin: Moment, moments: Sequence[Moment]) -> Reading | None:
        """`origin` comes from `at_once`. The answer is None until the GPU has reached them all."""
        if cuda.is_capturing():
            return None
        with nvidia.apart_from_captures(), cuda.device(self._device):
            if not (cuda.is_reached(origin.event) and cuda.is_reached(moments[-1].event)):
                return None
            seconds = [cuda.seconds_between(origin.event, moment.event) for moment in moments]
        pairs = zip(seconds, moments, strict=True)
        return Reading(seconds, max(at - (moment.issued - origin.issued) for at, moment in pairs))
