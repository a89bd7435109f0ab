"""Every backend answers these questions. The answers here assume nothing about it."""

from datetime import timedelta
from typing import Any

from safe_dist._compat import c10d, nccl
from safe_dist._compat.nccl import Counters


class Backend:
    """One object stands for one group's backend. It changes only in `bind` and `release`."""

    fails_catchably = False
    """A lost peer, a timeout and `unblock` all make the call raise, and spoil nothing else."""

    def __init__(self, name: str, *, serves_cpu: bool) -> None:
        self.name = name
        self.on_device = not serves_cpu
        """A call returns when it is queued on a device, and `counters` shows when it finishes."""
        self.handle: Any = None
        self.recorder_id: str | None = None

    def bind(self, handle: Any) -> None:
        self.handle = handle
        self.recorder_id = nccl.recorder_id(handle) if self.on_device else None

    def release(self) -> None:
        """torch closes a group's connections only when nothing refers to its backend."""
        self.handle = None

    @staticmethod
    def default_timeout(spec: object) -> timedelta:
        return c10d.default_timeout(spec)

    def connects_at_creation(self, *, device_bound: bool) -> bool:
        return device_bound

    def meets_in_the_store(self) -> bool:
        """Creating a group waits for its members in the store, where nothing can interrupt it."""
        return False

    def timeout_is_fixed(self) -> bool:
        """Such a backend keeps the limit that a group was created with."""
        return False

    def shows_completion(self, operation: str) -> bool:
        """Otherwise only a wait shows that a collective has finished."""
        return self.on_device

    def counters(self) -> Counters | None:
        return nccl.counters().get(self.recorder_id) if self.recorder_id else None

    def unblock(self) -> None:
        """This ends the unfinished calls. It can block for good, and outputs may be garbage."""
        if abort := getattr(self.handle, "abort", None) or getattr(self.handle, "_shutdown", None):
            abort()

    def gpu_of(self, tensor: Any) -> str | None:
        """This names the GPU that no other rank of the group may use. None means not known yet."""
        return ""

    def visible_gpus(self) -> tuple[str, ...] | None:
        """The answer is None unless each rank needs a GPU of its own."""
        return None

    def offers_loopback(self) -> bool:
        """The backend is about to give its peers an address that only this machine can reach."""
        return False

    def facts(self) -> dict[str, str]:
        """These had better be the same on every rank."""
        return {}
