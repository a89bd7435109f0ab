"""The ranks of one machine leave these for each other in their journals, after their heartbeats."""

from typing import NamedTuple

from safe_dist._model.protocol import verdict_within

CALM = 0
UNEASY = 1
"""It has a suspicion such as a healthy job often has, a long wait above all."""
ALARMED = 2
"""It has seen something happen that the leader must hear of."""


def long_wait(world: int) -> float:
    """A look at a large job is dear, so it should come when all ranks of a hang are in it."""
    return 0.3 + (verdict_within(world) - 1) / 16


class Note(NamedTuple):
    concern: int = CALM
    waited: float = 0.0
    """This is the age of its oldest wait."""
    slow: bool = False
    leaving: bool = False
    unconfirmed: bool = False
    """It has announced a verdict, and has not seen that in the store's list yet."""
    watches: tuple[int, ...] = ()
    """It compares itself with these ranks on other machines."""
    census: str = ""
    """Its heartbeat was taken after this census was called."""


class Bulletin(NamedTuple):
    """A speaker passes on what it has read in the store."""

    covers: tuple[int, ...] = ()
    values: tuple[tuple[str, str], ...] = ()
    """Each pair holds a name, and its value as Latin-1."""
    unanswered: float = 0.0
    """The store has owed an answer for so long."""
    lost: bool = False
