"""Follow the weights from one boundary between steps to the next, and judge if they may be saved.

A boundary is where the next batch is about to be fetched, and no gradients are pending. Weights
that have had their update since can still be saved, if the step can be replayed without it.
"""

from dataclasses import dataclass
from typing import Any

from safe_dist._rank.rescue.objects import Group, Reading
from safe_dist._rank.rescue.records import Record, Replay


class RefusedError(Exception):
    """The state must not be saved. The message says why."""


@dataclass
class Window:
    """What has happened since a boundary. A new one replaces it whole, at the next."""

    record: Record
    state: Any
    expected: dict[Group, Reading]
    """The readings at the boundary, or after the group's latest update."""
    previous: Record | None = None
    earlier: Replay | None = None
    """The step before this one, if it can be replayed."""
    updates: int = 0
    replayable: bool = True
    """False once the script has changed weights before their update, which a replay would redo."""

    def _changed(self, now: dict[Group, Reading]) -> str:
        """Return the name of an object that the script itself has changed, or ""."""
        return next((g[0] for g, one in now.items() if one != self.expected.get(g, one)), "")

    def followed_by(
        self, record: Record, state: Any, closing: dict[Group, Reading], now: dict[Group, Reading]
    ) -> "Window":
        """Return the next window. The readings differ only where the tensors were listed anew."""
        replayable = self.replayable and not self._changed(closing)
        earlier = Replay(self.record, self.updates) if replayable else None
        return Window(record, state, now, self.record, earlier)

    def replays(self, now: dict[Group, Reading]) -> list[Replay]:
        """Return the ways to go on with these weights, the best first, or raise `RefusedError`."""
        # The change may be half done, or meant to be undone, and a replay would make it twice.
        if name := self._changed(now):
            raise RefusedError(f"{name} has been changed outside optimizer.step()")
        if not self.updates:
            return [Replay(self.record), *filter(None, [self.earlier])]
        if not self.replayable:
            raise RefusedError(
                "the step is unfinished, and changed weights before optimizer.step()"
            )
        return [Replay(self.record, self.updates)]
