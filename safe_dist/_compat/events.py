"""CUDA events show when a GPU reached a point in the script, with no wait for it."""

from collections.abc import Sequence
from typing import Any

import torch

from safe_dist._compat import cuda, nvidia

_cuda: Any = torch.cuda


class DeviceClock:
    """Its moments lie on the GPU's default stream, where a script's own kernels run."""

    def __init__(self, device: int) -> None:
        self._device = device
        self.stream = _cuda.default_stream(device)

    def __call__(self) -> Any:
        """There is no moment while the thread captures a graph."""
        if cuda.is_capturing():
            return None
        event = _cuda.Event(enable_timing=True)
        event.record(self.stream)
        return event

    def seconds(self, moments: Sequence[Any]) -> list[float] | None:
        """The answer is None until the GPU has reached the last of them."""
        if cuda.is_capturing():
            return None
        with nvidia.apart_from_captures(), cuda.device(self._device):
            if not moments[-1].query():
                return None
            return [moments[0].elapsed_time(moment) / 1000 for moment in moments]
