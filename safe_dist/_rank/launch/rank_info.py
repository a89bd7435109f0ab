"""Describe this process for the init handshake."""

import os
import socket
from typing import Any

import torch

from safe_dist._faults import tolerate
from safe_dist._model.protocol import PROTOCOL
from safe_dist._model.rank_info import RankInfo
from safe_dist._process import network_identity
from safe_dist._rank.backends import distinct
from safe_dist._rank.backends.generic import Backend
from safe_dist._rank.launch.rendezvous import Rendezvous
from safe_dist._rank.torch_api import c10d
from safe_dist._settings import NAMES, Settings
from safe_dist._version import VERSION


def _bound_gpu(backend: Backend, device_id: Any) -> str:
    """Return the UUID of `device_id`'s GPU, or "". torch itself refuses a missing device."""
    with tolerate("naming the GPU of device_id", Exception):
        if device_id is not None:
            return backend.gpu_at(torch.device(device_id)) or ""
    return ""


def rank_info(
    place: Rendezvous, spec: str, settings: Settings, calls_before: int, device_id: Any = None
) -> RankInfo:
    names = c10d.device_backends(spec)
    backends = distinct(spec)
    connects_now = not place.attached_late
    # With a second backend at hand, a script need not use the GPUs at all.
    alone = connects_now and spec == backends[0].name
    facts = {
        "the torch version": c10d.TORCH_VERSION,
        **{name: fact for backend in backends for name, fact in backend.facts().items()},
        **{f"the setting {n}": str(getattr(settings, n)) for n in NAMES if n != "report_dir"},
    }
    return RankInfo(
        rank=place.rank,
        world=place.world,
        host=socket.gethostname(),
        pid=os.getpid(),
        protocol=PROTOCOL,
        backend=spec or ",".join(f"{device}:{name}" for device, name in names.items()),
        backends=tuple(sorted(names.items())),
        gpus=backends[0].visible_gpus() if alone else None,
        network=network_identity(),
        loopback=connects_now and any(backend.offers_loopback() for backend in backends),
        hosts_store=place.hosts_store,
        strict=settings.strict,
        calls_before=calls_before,
        facts=tuple(facts.items()),
        gpu_host=backends[0].gpu_host(),
        bound_gpu=_bound_gpu(backends[0], device_id),
        version=VERSION,
    )
