"""A rank reaches the others on its machine through their journals, and wakes them by a bell."""

import time
from collections.abc import Iterable
from functools import lru_cache

from safe_dist._journal.local_ranks import APPENDIX, LocalRanks
from safe_dist._journal.writer import Journal
from safe_dist._model import codec
from safe_dist._model.protocol import BEAT
from safe_dist._model.snapshot import Snapshot
from safe_dist._rank.watch.bell import Bell
from safe_dist._rank.watch.notes import Bulletin, Note

FROZEN_AFTER = 1.0
_LONGEST_TEXT = 250_000
"""This fits a journal's slot."""


@lru_cache(maxsize=256)
def _note_in(text: bytes) -> Note | None:
    """A calm rank leaves the same note at every beat."""
    return codec.decode_or_none(Note, text)


@lru_cache(maxsize=1)
def _text_of(bulletin: Bulletin) -> str:
    """It changes only when the speaker has talked."""
    return codec.dumps(bulletin)


class Machine:
    """Only the watchdog's thread uses this. Ranks that share no journals are on different ones."""

    def __init__(self, local: LocalRanks, journal: Journal, bell: Bell) -> None:
        self.ranks: list[int] = []
        """These are the others, in order."""
        self._local = local
        self._journal = journal
        self._bell = bell
        self._next_search = 0.0
        self._parts: dict[int, list[bytes]] = {}
        self._bulletin: tuple[bytes, Bulletin | None] = b"", None

    def look_for_ranks(self, now: float) -> None:
        """Ranks start at about the same time, so the searches become ever rarer."""
        if now >= self._next_search:
            self._next_search = now + max(BEAT / 2, now / 2)
            self._local.discover()
            self.ranks = self._local.ranks()

    def note(self, rank: int, now: float) -> Note | None:
        """A rank has none if it has died, frozen or said goodbye. This reads its journal anew."""
        parts = self._parts[rank] = self._local.published(rank, now).split(APPENDIX)
        if not 0 < self.trusted_for(rank) <= FROZEN_AFTER or not self._local.lives(rank):
            return None
        return _note_in(parts[2])

    def trusted_for(self, rank: int) -> float:
        """The note that was last read is out of date in so many seconds."""
        parts = self._parts[rank]
        if len(parts) < 4 or not parts[1].isdigit():
            return 0.0
        return FROZEN_AFTER - (time.monotonic_ns() - int(parts[1])) / 1e9

    def bulletin(self, rank: int) -> Bulletin | None:
        """It came with the note that was last read."""
        if (text := self._parts[rank][3]) != self._bulletin[0]:
            self._bulletin = text, codec.decode_or_none(Bulletin, text)
        return self._bulletin[1]

    def text(self, rank: int) -> bytes:
        """This heartbeat came with the note that was last read."""
        return self._parts[rank][0]

    def has_begun(self, rank: int) -> bool:
        return bool(self.text(rank))

    def lives(self, rank: int) -> bool:
        return self._local.lives(rank)

    def heartbeats(self, now: float, among: Iterable[int] | None = None) -> dict[int, Snapshot]:
        return self._local.heartbeats(now, among)

    def publish(self, heartbeat: str, note: Note, bulletin: Bulletin | None) -> None:
        """Without a bulletin, as when it is too long, the others go to the store themselves."""
        parts = [heartbeat, str(time.monotonic_ns()), codec.dumps(note), ""]
        if bulletin and len(text := _text_of(bulletin)) + len(heartbeat) < _LONGEST_TEXT:
            parts[-1] = text
        self._journal.publish(APPENDIX.decode().join(parts))

    def wake(self, ranks: Iterable[int]) -> None:
        for rank in ranks:
            self._bell.ring_for(rank)
