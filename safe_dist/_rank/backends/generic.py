"""Every backend answers these questions. The answers here assume nothing about it."""

import time
from collections import deque
from collections.abc import Callable, Collection
from datetime import timedelta
from typing import Any, NamedTuple

from safe_dist._rank.torch_api import c10d


class Ticket:
    """A device backend finds out by this whether a queued call, or a batch, has finished."""

    __slots__ = ("issued", "messages", "number", "outcome")

    def __init__(self, number: int, outcome: Any, *, messages: bool) -> None:
        self.number = number
        self.outcome = outcome
        """This future, if there is one, is done once the call is over."""
        self.messages = messages
        self.issued = time.monotonic()


class Gauges(NamedTuple):
    """These tell of the collective that this thread has just queued, and run no Python code.

    tap.cpp reads the fields by their places.
    """

    is_capturing: Callable[[], bool]
    number: Callable[[], int]
    stream: Callable[[], int]
    outcomes: deque[tuple[int, Any]] | None
    """If given, this takes the call's number and its `Work.get_future_result()`."""


class Ability(NamedTuple):
    """Whether a backend can do something. Neither field is set until the group has shown it."""

    confirmed: bool = False
    obstacle: str = ""
    """Why the backend cannot, worded for the user."""


ABLE = Ability(confirmed=True)
UNPROVEN = Ability()


class Backend:
    """One object stands for one group's backend. It keeps no call and no tensor.

    The script's threads bind it and take tickets. One thread at a time asks what has finished.
    """

    # The compiled tap reads these in place.
    __slots__ = ("__dict__", "gauges")

    fails_catchably = False
    """A lost peer, a timeout and `unblock` all make the call raise, and spoil nothing else."""

    def __init__(self, name: str, *, serves_cpu: bool) -> None:
        self.name = name
        self.on_device = not serves_cpu
        """A call returns when it is queued on a device, and its ticket shows when it finishes."""
        self.handle: Any = None
        self.gauges: Gauges | None = None
        """A backend has these if it numbers its collectives for `reached`."""
        self.aborted = False
        """`abort` was called on the handle, by the script or by `unblock`."""

    def bind(self, handle: Any) -> None:
        self.handle = handle

    def release(self) -> None:
        """torch closes a group's connections only when nothing refers to its backend."""
        self.handle = self.gauges = None

    @staticmethod
    def default_timeout(spec: object) -> timedelta:
        return c10d.default_timeout(spec)

    def prepare(self) -> None:
        """Set the process up for this backend, just before torch creates the group."""

    def connects_at_creation(self, *, device_bound: bool, options: object) -> bool:
        """Return whether creating the group waits for its members. `options` are the script's."""
        return device_bound

    def meets_in_the_store(self, options: object) -> bool:
        """Return whether creation waits in the store, uninterruptibly, for the group's timeout."""
        return False

    def timeout_is_fixed(self) -> bool:
        """Such a backend keeps the limit that a group was created with."""
        return False

    def shows_completion(self, operation: str) -> bool:
        """Otherwise only a wait shows that a collective has finished."""
        return self.on_device

    def sees_completion(self) -> Ability:
        """Return whether safe_dist can tell when a call of this group ends."""
        if self.on_device:
            return Ability(obstacle=f"the backend {self.name} does not show when its calls finish")
        return ABLE

    def can_unblock(self) -> Ability:
        """Return whether `unblock` cuts a call of this group short."""
        return Ability(obstacle=f"safe_dist cannot interrupt the backend {self.name}")

    def can_replace_timeout(self) -> bool:
        """Return whether safe_dist's limit may take the place of torch's timeout."""
        return self.sees_completion().confirmed and self.can_unblock().confirmed

    def holds_back(self, *, message: bool) -> bool:
        """Return whether such a call, made while coalescing, is queued only when that ends."""
        return True

    def ticket(self, work: Any, *, messages: bool) -> Ticket | None:
        """A call has just been queued. None means that its end will not be seen."""
        return None

    def finished(self, tickets: Collection[Ticket]) -> set[Ticket]:
        return set(tickets)

    def reached(self) -> int:
        """Every collective up to the one with this number has finished."""
        return -1

    def stream(self) -> int:
        """This is the calling thread's current stream."""
        return 0

    def failure(self) -> str:
        """These are the backend's words for a link that has failed with no error raised."""
        return ""

    def flight_record(self) -> bytes | None:
        """This is the process's record of its calls, in the form that `torchfrtrace` reads."""
        return None

    def unblock(self) -> None:
        """This ends the unfinished calls. It can block for good, and outputs may be garbage."""
        if abort := getattr(self.handle, "abort", None) or getattr(self.handle, "_shutdown", None):
            abort()

    def gpu_at(self, device: Any) -> str | None:
        """This names the GPU that no other rank of the group may use. None means not known yet."""
        return ""

    def gpu_index(self) -> int | None:
        """This is the CUDA device on which the calls have been made, once that is known."""
        return None

    def gpu_host(self) -> str:
        """Ranks that differ in this may share a GPU."""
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
