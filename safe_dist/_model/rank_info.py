"""How a process introduces itself at the roll call. Add fields at the end, with a default."""

from typing import NamedTuple

Presence = tuple[tuple[str, str], ...]
"""Each host with its ranks, packed."""


class RankInfo(NamedTuple):
    rank: int
    world: int
    host: str = ""
    pid: int = 0
    protocol: int = 0
    backend: str = ""
    """As the user gave it."""
    backends: tuple[tuple[str, str], ...] = ()
    """By type of device."""
    gpus: tuple[str, ...] | None = None
    """The UUIDs that this process can see; None if unknown, or if ranks may share a GPU."""
    network: str = ""
    loopback: bool = False
    """gloo would give its peers a loopback address."""
    hosts_store: bool = False
    strict: bool = False
    calls_before: int = 0
    """Calls that the default group made before safe_dist attached."""
    facts: tuple[tuple[str, str], ...] = ()
    """Versions and settings, which had better be the same on every rank."""
