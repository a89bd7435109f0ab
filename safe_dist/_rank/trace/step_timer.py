"""The interface through which the tap and the waits time a step."""

import math

from safe_dist._rank.trace.pending import Call


class StepTimer:
    """A timer that times nothing. The straggler check replaces it with its `Stopwatch`.

    The tap's hot path only reads `due` and `lap`, which is cheaper than emitting an event.
    """

    # The compiled tap reads these in place.
    __slots__ = ("__dict__", "due", "lap")

    def __init__(self) -> None:
        self.due = math.inf
        """The serial of the first call that `call_begins` has to see."""
        self.lap: object = None
        """The step that is being timed, if any."""

    def call_begins(self, call: Call) -> None:
        """Note that a call is about to enter the backend."""

    def call_returned(self) -> None:
        """Note that the backend's function has returned."""

    def wait_begins(self, call: Call | None = None) -> None:
        """Note that the thread blocks on `call`, or on an unknown call."""

    def wait_ends(self) -> None:
        """Note that the thread has stopped blocking."""

    def times(self, stream: object) -> bool:
        """Return whether a step is being timed on this CUDA stream."""
        return False

    def drop_destroyed(self) -> None:
        """Release references to destroyed groups."""

    def close(self) -> None:
        """Stop timing, and free the CUDA events."""
