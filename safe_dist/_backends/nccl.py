"""NCCL queues its calls on a GPU's streams, and needs a GPU for each rank."""

import os
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from safe_dist._backends.generic import Backend
from safe_dist._backends.gpus import visible_gpus
from safe_dist._compat import c10d, nccl


class Nccl(Backend):
    @staticmethod
    def default_timeout(spec: object) -> timedelta:
        # A torch without NCCL would warn.
        return c10d.default_timeout(spec) if dist.is_nccl_available() else timedelta(minutes=10)

    def gpu_of(self, tensor: Any) -> str | None:
        return nccl.gpu_in_use(tensor.device.index) if tensor.is_cuda else None

    def visible_gpus(self) -> tuple[str, ...] | None:
        if nccl.sharing_allowed():
            return None
        return visible_gpus(os.environ.get("CUDA_VISIBLE_DEVICES"), nccl.machine_gpus())

    def facts(self) -> dict[str, str]:
        return {"the NCCL version": nccl.version()}
