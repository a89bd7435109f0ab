"""What one rank knows about itself at one moment.

These tuples are stored by position. Add fields at the end, with a default, and remove none.
Ages are seconds on the rank's own clock, so the ranks' clocks need not agree.
"""

from typing import NamedTuple

from safe_dist._model.calls import Frame, Record, Site

RUNNING = "running"
EXITED = "exited"
DESTROYED = "destroyed"
CRASHED = "crashed"
TERMINATED = "terminated"
DEAD = "dead"
"""Found dead by a neighbour on its machine, with no word of its own."""


class Wait(NamedTuple):
    """A call that was issued and is not known to have succeeded."""

    record: Record
    age: float = 0.0
    blocked: bool = False
    """A thread is seen to be stopped until the call finishes."""
    failed: bool = False
    limit: float = 0.0
    """The per-call timeout, if any."""
    excused: bool = False
    """Its caller expects that it may fail, or nobody waits for it yet."""
    on_device: bool = False
    optional: bool = False
    """The script can end without it, so it is timed, but a peer's leaving is no fault."""
    opaque: bool = False
    """Only a wait would show that it has finished."""


class GroupState(NamedTuple):
    name: str
    members: str
    """Packed: see `ranks.pack`."""
    calls: int = 0
    digest: int = 0
    timeout: float = 1800.0
    label: str = ""
    site_sum: int = 0
    balance: int = 0
    marks: tuple[tuple[int, int], ...] = ()
    """Positions and their digests."""
    messages: tuple[tuple[str, int], ...] = ()
    """How many were issued, by channel."""
    uncounted: bool = False
    """There are too many channels to count them all."""
    created: Site | None = None
    destroyed: Site | None = None
    connected: bool = True
    """False for a group that its backend sets up at the first call, until then."""
    broken: bool = False
    """A call failed as its caller allowed it to, so positions no longer mean anything."""
    gpu: str = ""
    on_device: bool = False


class Forward(NamedTuple):
    """A DDP forward pass worth remembering."""

    number: int
    """Among the passes with gradients; for one without, how many of those came before it."""
    site: Site
    steps: int = 0


class Training(NamedTuple):
    steps: int = 0
    batches: int = 0
    forwards: int = 0
    wraps: int = 0
    evaluations: int = 0
    """DDP forward passes with gradients off."""
    last_evaluation: Forward | None = None
    unanswered: tuple[Forward, ...] = ()
    """The latest forward passes that no backward pass followed."""
    without_gradient: tuple[str, ...] = ()
    last_forward: Forward | None = None


class Stack(NamedTuple):
    owner: str
    frames: tuple[Frame, ...]
    inside: str = ""
    """The library function that the innermost user frame is in."""


class Handled(NamedTuple):
    """An exception, and where it was raised."""

    text: str
    site: Site


class Snapshot(NamedTuple):
    rank: int
    world: int
    host: str = ""
    pid: int = 0
    run: str = ""
    taken: float = 0.0
    state: str = RUNNING
    groups: tuple[GroupState, ...] = ()
    waits: tuple[Wait, ...] = ()
    groups_made: int = 0
    idle: float = 0.0
    """Time since the last sign of progress."""
    note: str = ""
    section: str = ""
    allowance: float = 0.0
    paused: bool = False
    threads: tuple[str, ...] = ()
    """Threads that are not blocked in a call and might yet make one."""
    stacks: tuple[Stack, ...] = ()
    left_at: Site | None = None
    error: str = ""
    training: Training = Training()
    history: tuple[Record, ...] = ()
    non_finite: Record | None = None
    disagrees: bool = False
    """Its digest differs from a neighbour's."""
    answered: str = ""
    """The last request for details that it answered."""
    silent: float = 0.0
    """Added by a reader: for how long the rank has published nothing."""
    process: str = ""
    """Added by a reader on the same machine, for a silent rank: `alive` or `stopped`."""
    stack_file: int = -1
    handling: Handled | None = None
    """The main thread is in its `except` or `finally` block."""

    @property
    def gone(self) -> bool:
        return self.state != RUNNING
