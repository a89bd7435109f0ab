"""These records say what a traced call was, and where it was made.

These tuples are stored by position. Add fields at the end, with a default, and remove none.
"""

import re
from typing import NamedTuple

NONE = -1
"""This marks a count, root or peer that does not apply. As the peer of a `recv` it is any rank."""

# Different spellings of one exchange, which the backends match with each other.
_FAMILIES = {"all_gather_into_tensor": "all_gather", "reduce_scatter_tensor": "reduce_scatter"}
_BITS = re.compile(r"[a-z]+(\d+)")
FROM_ROOT = ("broadcast", "scatter")
TO_ROOT = ("reduce", "gather", "gather_into_tensor")
NEEDS_EVERYONE = ("all_reduce", "all_gather", "reduce_scatter", "barrier")
"""A call of these families finishes on no rank before every member has begun it."""


LOOPS = ("for", "while")
JUMPS = ("continue", "break", "return")
FSDP_MODULE = "FSDP module"
METRIC = "metric"
CHECKPOINT = "checkpoint"


class Branch(NamedTuple):
    """A branch is a statement that decides whether a line runs, or how often."""

    kind: str
    """It is `if`, `else`, `except`, `try`, `for`, `while` or `decorator` around the line, or a
    `continue`, `break` or `return` that can jump over it."""
    line: int
    first: int
    last: int
    """It decides about the lines from `first` to `last`."""
    text: str
    """This quotes it, as in `if loss < best`. A jump quotes the condition under which it is."""
    names: tuple[str, ...] = ()
    """These plain names are what it tests, or loops over."""
    opaque: bool = False
    """More than these names decides it, such as a function's result."""
    counters: tuple[str, ...] = ()
    """These are a loop's own variables."""


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    text: str = ""
    arms: tuple[tuple[int, int], ...] = ()
    """Only files of releases before 0.2.0 have this: the branches around the line, as pairs."""
    rank_test: str = ""
    """Only the first release's files have this: an enclosing condition that singles out a rank."""
    branches: tuple[Branch, ...] = ()
    """The outermost comes first."""


class FrameworkFunction(NamedTuple):
    """A framework's function. A `Site` stores it as one string, such as `Trainer's train`."""

    framework: str
    function: str = ""

    def encode(self) -> str:
        return f"{self.framework}'s {self.function}" if self.function else self.framework

    @staticmethod
    def decode(stored: str) -> "FrameworkFunction":
        framework, _, function = stored.partition("'s ")
        return FrameworkFunction(framework, function)


class Site(NamedTuple):
    frames: tuple[Frame, ...] = ()
    """These are the user's frames, innermost first."""
    via: str = ""
    """This part of torch made the call, such as `ddp-backward`."""
    api: str = ""
    """This public function was called, such as `all_gather_object`."""
    framework: str = ""
    """This framework function made the call, such as `Accelerate's gather`."""
    inner: tuple[Frame, ...] = ()
    """These are the framework's innermost frames."""
    called: str = ""
    """The user's code called this framework function, such as `Trainer's save_model`."""
    frameworks: tuple[str, ...] = ()
    """These frameworks are on the stack, innermost first."""
    thread: str = ""
    """This names the thread that made the call, unless that is the main one or autograd's."""

    @property
    def entry_point(self) -> FrameworkFunction:
        """`called`, decoded."""
        return FrameworkFunction.decode(self.called)

    @property
    def issuer(self) -> FrameworkFunction:
        """`framework`, decoded."""
        return FrameworkFunction.decode(self.framework)


class Operation(NamedTuple):
    name: str
    numel: int = NONE
    dtype: str = ""
    shape: tuple[int, ...] = ()
    root: int = NONE
    reduce: str = ""
    parts: tuple[int, ...] = ()
    """These element counts are given where they vary. Every rank must give the same list."""
    sends: tuple[int, ...] = ()
    receives: tuple[int, ...] = ()
    """`sends` and `receives` hold an all-to-all's element counts by group rank."""
    peer: int = NONE
    tag: int = 0
    nbytes: int = 0

    @property
    def is_message(self) -> bool:
        return self.name in ("send", "recv")

    @property
    def family(self) -> str:
        return _FAMILIES.get(self.name, self.name)

    @property
    def bytes_per_element(self) -> int:
        """The element size in a call that only moves data, and 0 in any other."""
        bits = _BITS.match(self.dtype.replace("bool", "uint8"))
        return max(int(bits[1]) // 8, 1) if bits and "reduce" not in self.name else 0

    def in_bytes(self, counts: tuple[int, ...]) -> tuple[int, ...]:
        """Return element counts as bytes, if the call only moves data."""
        size = self.bytes_per_element or 1
        return tuple(count if count == NONE else count * size for count in counts)

    def terms(self) -> tuple[str, int, str, int, tuple[int, ...], str]:
        """Return what the backend needs every rank to agree on.

        A call that only moves data needs equal bytes. Digests hash the repr of this plain tuple.
        """
        size, *parts = self.in_bytes((self.numel, *self.parts))
        dtype = "" if self.bytes_per_element else self.dtype
        return self.family, size, dtype, self.root, tuple(parts), self.reduce


class Record(NamedTuple):
    group: str
    position: int
    """It counts from 1 among a group's collectives, or messages of one direction, peer and tag.

    0 is the group's creation, or a message that was not counted.
    """
    operation: Operation
    site: Site
    started: float = 0.0
    ended: float = 0.0
    """Times are seconds since the epoch on the rank's clock. This is 0 until the end is seen."""
    before: int = 0
    """The group had this digest before the call."""
    steps: int = 0
    forwards: int = 0
    serves: str = ""
    """The call is for this, such as `FSDP module layers.1` or `pipeline stage 1, micro-batch 3`."""


def channel(direction: str, peer: int, tag: int) -> str:
    """A channel is a stream of messages that are matched in order."""
    return f"{direction}:{peer}:{tag}"


def wildcard_tag(key: str) -> str | None:
    """Return a channel's tag if the channel receives from any rank."""
    stream, _, tag = key.rpartition(":")
    return tag if stream == f"recv:{NONE}" else None
