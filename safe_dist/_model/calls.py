"""One traced call: what it was, and where it was made.

These tuples are stored by position. Add fields at the end, with a default, and remove none.
"""

from typing import NamedTuple

NONE = -1
"""A count, root or peer that does not apply. As the peer of a `recv`: any rank."""

# Different spellings of one exchange, which the backends match with each other.
_FAMILIES = {"all_gather_into_tensor": "all_gather", "reduce_scatter_tensor": "reduce_scatter"}


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    text: str = ""
    arms: tuple[tuple[int, int], ...] = ()
    """For each branching statement around the line: its own line, and which arm this is."""
    rank_test: str = ""
    """The condition of the innermost branch around the line that singles out a rank."""


class Site(NamedTuple):
    frames: tuple[Frame, ...] = ()
    """The user's frames, innermost first."""
    via: str = ""
    """Which part of torch made the call, such as `ddp-backward`."""
    api: str = ""
    """The public function that was called, such as `all_gather_object`."""
    framework: str = ""
    """Such as `Accelerate's gather`."""
    inner: tuple[Frame, ...] = ()
    """The framework's innermost frames."""


class Operation(NamedTuple):
    name: str
    numel: int = NONE
    dtype: str = ""
    shape: tuple[int, ...] = ()
    root: int = NONE
    reduce: str = ""
    parts: tuple[int, ...] = ()
    """Element counts, where they are not all one: the same on every rank."""
    sends: tuple[int, ...] = ()
    receives: tuple[int, ...] = ()
    """With `sends`, an all-to-all's element counts by group rank."""
    peer: int = NONE
    tag: int = 0
    nbytes: int = 0

    @property
    def is_message(self) -> bool:
        return self.name in ("send", "recv")

    @property
    def family(self) -> str:
        return _FAMILIES.get(self.name, self.name)

    def terms(self) -> tuple[str, int, str, int, tuple[int, ...], str]:
        """Every rank must agree on these. Digests hash the repr, so this stays a plain tuple."""
        return self.family, self.numel, self.dtype, self.root, self.parts, self.reduce


class Record(NamedTuple):
    group: str
    position: int
    """From 1 among the group's collectives, or among messages of one direction, peer and tag.

    0 is the group's creation, or a message that was not counted.
    """
    operation: Operation
    site: Site
    started: float = 0.0
    ended: float = 0.0
    """Seconds since the epoch, on that rank's clock; 0 until the call is known to be over."""
    before: int = 0
    """The group's digest before this call."""
    steps: int = 0
    forwards: int = 0


def channel(direction: str, peer: int, tag: int) -> str:
    """Names a stream of messages that are matched in order."""
    return f"{direction}:{peer}:{tag}"
