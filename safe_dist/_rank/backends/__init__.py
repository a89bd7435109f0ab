"""This package alone knows one backend from another."""

from datetime import timedelta

from safe_dist._rank.backends.generic import Backend
from safe_dist._rank.backends.gloo import Gloo
from safe_dist._rank.backends.nccl import Nccl
from safe_dist._rank.torch_api import c10d

_KINDS: dict[str, type[Backend]] = {
    "gloo": Gloo,
    **dict.fromkeys(("nccl", "nccl2", "nccl-legacy", "nccl-lazy"), Nccl),
}


def by_device(spec: object) -> dict[str, Backend]:
    """This makes the backends for what `init_process_group` was given, the accelerator's first."""
    names = c10d.device_backends(spec)
    made = {
        name: _KINDS.get(name, Backend)(name, serves_cpu=names.get("cpu") == name)
        for name in names.values()
    }
    devices = sorted(names, key=lambda device: (names[device] == names.get("cpu"), device != "cpu"))
    return {device: made[names[device]] for device in devices}


def distinct(spec: object) -> list[Backend]:
    return list(dict.fromkeys(by_device(spec).values()))


def has_store(spec: object) -> bool:
    return str(spec).lower() not in ("mpi", "fake")


def default_timeout(spec: object) -> timedelta:
    return _KINDS.get(str(spec).lower(), Backend).default_timeout(spec)
