"""Each process sends its rank info in the init handshake."""

from collections.abc import Collection
from typing import NamedTuple

from safe_dist._model.ranks import unpack

Presence = tuple[tuple[str, str], ...]
"""Each pair holds a host and its packed ranks."""


def hosts_of(ranks: Collection[int], present: Presence) -> tuple[str, ...]:
    wanted = set(ranks)
    return tuple(sorted(host for host, there in present if not wanted.isdisjoint(unpack(there))))


class RankInfo(NamedTuple):
    rank: int
    world: int
    host: str = ""
    pid: int = 0
    protocol: int = 0
    backend: str = ""
    """This is the name as the user gave it."""
    backends: tuple[tuple[str, str], ...] = ()
    """Each pair holds a type of device and its backend."""
    gpus: tuple[str, ...] | None = None
    """The process can see these UUIDs. It is None if unknown, or if ranks may share a GPU."""
    network: str = ""
    loopback: bool = False
    """gloo would give its peers a loopback address."""
    hosts_store: bool = False
    strict: bool = False
    calls_before: int = 0
    """The default group made this many calls before safe_dist attached."""
    facts: tuple[tuple[str, str], ...] = ()
    """These versions and settings had better be the same on every rank."""
    gpu_host: str = ""
    """The backend knows this machine by this name. Ranks that differ in it may share a GPU."""
    bound_gpu: str = ""
    """`device_id` names the GPU with this UUID."""
    version: str = ""
    """safe_dist's own. A job is watched only if this and `protocol` agree on all ranks."""
