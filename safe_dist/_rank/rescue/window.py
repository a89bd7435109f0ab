"""Follow the weights from one boundary between steps to the next, and judge if they may be saved.

A boundary is where the next batch is about to be fetched, and no gradients are pending. Weights
that have had their update since can still be saved, if the step can be replayed without it.
"""

from dataclasses import dataclass, field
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
    usual_changes: dict[Group, object] = field(default_factory=dict)
    """How the script last changed each group between an update and the next boundary."""
    usual_updates: int = 0
    earlier: Replay | None = None
    updates: int = 0
    replayable: bool = True
    """False once the script has changed weights before their update, which a replay would redo."""

    def _changes(self, now: dict[Group, Reading]) -> dict[Group, object]:
        return {
            group: reading.change_from(self.expected[group])
            for group, reading in now.items()
            if reading != self.expected.get(group, reading)
        }

    def _replay(self, changes: dict[Group, object]) -> Replay:
        return Replay(self.record, self.updates, tuple({name: None for name, _ in changes}))

    def followed_by(
        self, record: Record, state: Any, closing: dict[Group, Reading], now: dict[Group, Reading]
    ) -> "Window":
        """Return the next window. The readings differ only where the tensors were listed anew."""
        changes = self._changes(closing)
        earlier = self._replay(changes) if self.replayable else None
        usual = self.usual_changes | changes
        return Window(record, state, now, usual, self.updates or self.usual_updates, earlier)

    def replays(self, now: dict[Group, Reading]) -> list[Replay]:
        """Return the ways to go on with these weights, the best first, or raise `RefusedError`."""
        changes = self._changes(now)
        all_updated = self.updates and self.updates >= self.usual_updates
        for group, change in changes.items():
            # Any other change may be half done, or meant to be undone, as a swap for validation is.
            if not all_updated or change != self.usual_changes.get(group):
                raise RefusedError(f"{group[0]} has been changed outside optimizer.step()")
        if not self.updates:
            return [Replay(self.record), *filter(None, [self.earlier])]
        if not self.replayable:
            raise RefusedError(
                "the step is unfinished, and changed weights before optimizer.step()"
            )
        return [self._replay(changes)]
