"""One class for each backend. No code outside this package tells gloo from NCCL."""

from datetime import timedelta

from safe_dist._rank.backends.generic import Backend
from safe_dist._rank.backends.gloo import Gloo
from safe_dist._rank.backends.nccl import Nccl
from safe_dist._rank.torch_api import c10d

_CLASSES: dict[str, type[Backend]] = {
    "gloo": Gloo,
    **dict.fromkeys(("nccl", "nccl2", "nccl-legacy", "nccl-lazy"), Nccl),
}


def by_device(spec: object) -> dict[str, Backend]:
    """Create a backend for each type of device, from `init_process_group`'s `backend` argument.

    The accelerator's backend comes first.
    """
    names = c10d.device_backends(spec)
    made = {
        name: _CLASSES.get(name, Backend)(name, serves_cpu=names.get("cpu") == name)
        for name in names.values()
    }
    devices = sorted(names, key=lambda device: (names[device] == names.get("cpu"), device != "cpu"))
    return {device: made[names[device]] for device in devices}


def distinct(spec: object) -> list[Backend]:
    """Return the backends of `by_device`, each once."""
    return list(dict.fromkeys(by_device(spec).values()))


def has_store(spec: object) -> bool:
    """Return whether a job on this backend has a store."""
    return str(spec).lower() not in ("mpi", "fake")


def default_timeout(spec: object) -> timedelta:
    """Return the timeout that torch gives a group of this backend."""
    return _CLASSES.get(str(spec).lower(), Backend).default_timeout(spec)
