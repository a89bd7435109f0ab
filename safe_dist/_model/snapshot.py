"""A snapshot is what one rank knows about itself at one moment.

These tuples are stored by position. Add fields at the end, with a default, and remove none.
Ages are seconds on the rank's own clock, so the ranks' clocks need not agree.
"""

from typing import NamedTuple

from safe_dist._model.calls import NONE, Frame, Record, Site, wildcard_tag
from safe_dist._model.pace import Pace
from safe_dist._model.replicas import Replica, Samples

RUNNING = "running"
EXITED = "exited"
DESTROYED = "destroyed"
CRASHED = "crashed"
TERMINATED = "terminated"
DEAD = "dead"
"""Another rank on its machine found it dead, with no word of its own."""


UNANSWERED_KEPT = 8
SYNCED_KEPT = 64
UNUSED_KEPT = 32


class Wait(NamedTuple):
    """A wait is a call that was issued and is not known to have succeeded."""

    record: Record
    age: float = 0.0
    blocked: bool = False
    """A thread is seen to be stopped until the call finishes."""
    failed: bool = False
    limit: float = 0.0
    """This is the call's own timeout, if it has one."""
    excused: bool = False
    """Its caller expects that it may fail, or nobody waits for it yet."""
    on_device: bool = False
    optional: bool = False
    """The script can end without it, so it is timed, but a peer's leaving is no fault."""
    opaque: bool = False
    """Only a wait would show that it has finished."""
    serial: int = 0
    """A call that is queued on a device has this number on its rank."""
    behind: tuple[int, ...] = ()
    """It cannot begin on the device before the calls with these serials have finished."""
    set_up_limit: float = 0.0
    """It is connecting its group, for which torch has no limit and the user has set none."""
    timed_for: int = NONE
    """torch does limit the wait for this rank, which hands out the group's id."""
    error: str = ""
    """The backend said this of the link that failed."""
    lenient: bool = False
    """A save or an exit handler made it. Those of a rank that has left may still make its side."""
    failed_at: float = 0.0
    """This is on the clock of the snapshot's `taken`."""


class GroupState(NamedTuple):
    name: str
    members: str
    """The members are packed by `ranks.pack`."""
    calls: int = 0
    digest: int = 0
    timeout: float = 1800.0
    label: str = ""
    site_sum: int = 0
    balance: int = 0
    marks: tuple[tuple[int, int], ...] = ()
    """Each pair holds a position and its digest."""
    messages: tuple[tuple[str, int], ...] = ()
    """Each pair holds a channel and how many messages were issued on it."""
    uncounted: bool = False
    """There are too many channels to count them all."""
    created: Site | None = None
    destroyed: Site | None = None
    connected: bool = True
    """A group that its backend sets up at the first call is not connected until then."""
    broken: bool = False
    """A call failed as its caller allowed it to, so positions no longer mean anything."""
    gpu: str = ""
    on_device: bool = False
    gpu_host: str = ""
    """The backend knows the machine of `gpu` by this name."""

    @property
    def wildcard_tags(self) -> set[str]:
        """The tags on which the rank has received from any rank."""
        return {tag for key, _ in self.messages if (tag := wildcard_tag(key)) is not None}


class Forward(NamedTuple):
    """This records a DDP forward pass that a report may need."""

    number: int
    """It counts the passes with gradients; one without them gets the count so far."""
    site: Site
    steps: int = 0


ELIDED = "..."


class Handled(NamedTuple):
    """This records an exception, and where it was raised."""

    text: str
    site: Site

    @property
    def headline(self) -> str:
        """The line that names the error: the last one if `text` quotes an elided traceback."""
        lines = self.text.splitlines() or [""]
        return f"{lines[-1] if ELIDED in lines else lines[0]:.200}"


class Caught(NamedTuple):
    """The script went on from an exception. The counts are those of the latest time."""

    error: Handled
    times: int
    """It was seen in so many steps."""
    forwards: int
    batches: int
    when: float


class Pass(NamedTuple):
    """This records one pass over a DataLoader."""

    loop: int
    """This identifies the stack that began it."""
    number: int
    place: tuple[Frame, ...]
    length: int
    """The answer to `len(loader)`, or NONE if nobody has asked."""
    began: float
    given: int = 0
    ended: bool = False
    communicates: bool = False
    """The rank made calls between its batches."""
    latest: float = 0.0
    """It gave its last batch at this time."""
    unused: tuple[int, ...] = ()
    """No forward or backward pass followed these batches, of which only the latest are kept."""


class Value(NamedTuple):
    function: str
    name: str
    text: str
    digest: str = ""
    """Shows whether two ranks that answered one request hold the same text."""
    digest_of: str = ""
    """What `digest` covers: `text` or `keys`."""


class Training(NamedTuple):
    steps: int = 0
    batches: int = 0
    forwards: int = 0
    wraps: int = 0
    evaluations: int = 0
    """This counts the DDP forward passes with gradients off."""
    last_evaluation: Forward | None = None
    unanswered: tuple[Forward, ...] = ()
    """No backward pass followed these forward passes. Only the latest are kept."""
    without_gradient: tuple[str, ...] = ()
    last_forward: Forward | None = None
    synced: tuple[int, ...] | None = None
    """These are the latest forward passes outside `no_sync`, if any was inside it."""
    backwards: int = 0
    passes: tuple[Pass, ...] = ()
    caught: tuple[Caught, ...] = ()
    arguments: tuple[tuple[str, str], ...] = ()
    """The latest DDP wrapper was given these."""
    buffers: tuple[tuple[str, str], ...] = ()
    """Each pair holds a buffer that has changed since the wrap, and its dtype and shape."""


LOADER_WORKER = "DataLoader worker"
NATIVE_THREAD = "native thread"


class Stack(NamedTuple):
    owner: str
    frames: tuple[Frame, ...]
    inside: str = ""
    """The innermost user frame is in this library function."""
    loading: str = ""
    """A DataLoader has it loading this, such as `sample 12`."""

    @property
    def is_loader_worker(self) -> bool:
        return self.owner.startswith(LOADER_WORKER)

    @property
    def is_native_thread(self) -> bool:
        """Whether Python did not start the thread. `threading` calls such a thread `Dummy-N`."""
        return self.owner.startswith((f"thread '{NATIVE_THREAD}", "thread 'Dummy-"))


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
    """This much time has passed since the last sign of progress."""
    note: str = ""
    section: str = ""
    allowance: float = 0.0
    paused: bool = False
    threads: tuple[str, ...] = ()
    """These threads are not blocked in a call and might yet make one."""
    stacks: tuple[Stack, ...] = ()
    left_at: Site | None = None
    error: str = ""
    training: Training = Training()
    history: tuple[Record, ...] = ()
    non_finite: Record | None = None
    disagrees: bool = False
    """Its digest differs from a ring peer's."""
    answered: str = ""
    """This is the last request for details that the rank answered."""
    silent: float = 0.0
    """A reader adds for how long the rank has published nothing."""
    process: str = ""
    """A reader on the same machine adds whether a silent rank is `alive` or `stopped`."""
    stack_file: int = -1
    handling: Handled | None = None
    """The main thread is in its `except` or `finally` block."""

    handlers: tuple[str, ...] = ()
    """These functions handle signals, which a reader of a frozen rank's stack has to know."""
    at_rest: float = 0.0
    """This much time has passed with no progress, and no work such as a save, which shows none."""
    pace: Pace | None = None
    replicas: tuple[Replica, ...] = ()
    samples: Samples | None = None
    values: tuple[Value, ...] = ()
    """The conditions in the main thread's functions test these names."""
    file_appeared: bool = False
    """The file whose absence crashed the rank is there now."""

    @property
    def gone(self) -> bool:
        return self.state != RUNNING
