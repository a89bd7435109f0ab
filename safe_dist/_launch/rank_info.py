"""What this process says about itself at the roll call."""

import contextlib
import os
import socket

from safe_dist._compat import c10d, nccl
from safe_dist._launch.gpus import visible_gpus
from safe_dist._launch.rendezvous import Rendezvous
from safe_dist._model.protocol import PROTOCOL
from safe_dist._model.rank_info import RankInfo
from safe_dist._native.process import network_identity
from safe_dist._settings import NAMES, Settings
from safe_dist._version import VERSION


def _gloo_uses_loopback() -> bool:
    if interfaces := os.environ.get("GLOO_SOCKET_IFNAME"):
        return interfaces.split(",")[0] in ("lo", "lo0")
    # As gloo does: the first address of the machine's name that can be bound, or else loopback.
    with contextlib.suppress(OSError):
        for family, kind, *_, address in socket.getaddrinfo(
            socket.gethostname(), 0, type=socket.SOCK_STREAM
        ):
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.bind(address)
                return str(address[0]).startswith("127.") or address[0] == "::1"
    return True


def rank_info(place: Rendezvous, backend: str, settings: Settings, calls_before: int) -> RankInfo:
    backends = c10d.device_backends(backend)
    gpus = None
    if backend == "nccl" and not (nccl.sharing_allowed() or place.attached_late):
        gpus = visible_gpus(os.environ.get("CUDA_VISIBLE_DEVICES"), nccl.machine_gpus())
    facts = {
        "the torch version": c10d.TORCH_VERSION,
        "the NCCL version": nccl.version() if "nccl" in backends.values() else "",
        "the safe_dist version": VERSION,
        **{f"the setting {n}": str(getattr(settings, n)) for n in NAMES if n != "report_dir"},
    }
    connects_now = "gloo" in backends.values() and not place.attached_late
    return RankInfo(
        place.rank,
        place.world,
        socket.gethostname(),
        os.getpid(),
        PROTOCOL,
        backend or ",".join(f"{device}:{name}" for device, name in backends.items()),
        tuple(sorted(backends.items())),
        gpus,
        network_identity(),
        connects_now and _gloo_uses_loopback(),
        place.hosts_store,
        settings.strict,
        calls_before,
        tuple(facts.items()),
    )
