"""A rank's pace says how it spends a typical step. All times are seconds on its own clock.

These tuples are stored by position. Add fields at the end, with a default, and remove none.
"""

from typing import NamedTuple

from safe_dist._model.calls import Frame, Record

LOADER = "loader"
FORWARD = "forward"
BACKWARD = "backward"
REST = "rest"

# A job's steps are marked by the first of these that it has.
BY_OPTIMIZER = "optimizer"
BY_BACKWARD = "backward"
BY_LOOP = "loop"


class Spread(NamedTuple):
    """The bounds enclose the true median beyond doubt, and at least the middle third of steps."""

    low: float
    median: float
    high: float


class Profile(NamedTuple):
    """Only a report has a use for this part of a pace."""

    phases: tuple[tuple[str, float], ...] = ()
    """Each pair holds a phase, such as `LOADER`, and the median of the work in it."""
    lines: tuple[tuple[Frame, int], ...] = ()
    """The main thread was seen most often at these lines, so many times."""
    looks: int = 0
    waits_in: Record | None = None


class Pace(NamedTuple):
    work: Spread
    wait: Spread
    """This is the time in which the rank could do nothing until a call had finished."""
    timed: int
    """So many steps were timed, as a random sample of those in the last `seconds`."""
    steps: int
    seconds: float
    marked_by: str
    groups: tuple[str, ...] = ()
    """Most steps have collectives on these groups."""
    peers: tuple[int, ...] = ()
    """Most steps exchange messages with these ranks, as a pipeline's stages do."""
    on_device: bool = False
    profile: Profile | None = None
    on_cpu: float = 0.0
    """The CPU takes so long over a step, which is less than its GPU does while it runs ahead."""
    backlog: float = 0.0
    """In a typical step the GPU is at most so far behind its CPU."""

    @property
    def step(self) -> float:
        return self.work.median + self.wait.median
