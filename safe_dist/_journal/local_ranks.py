"""The other ranks on this machine are known through their journals, even when they cannot speak."""

import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from safe_dist import _process
from safe_dist._faults import swallow, tolerate
from safe_dist._journal import layout
from safe_dist._journal.reader import JournalFile
from safe_dist._model import codec
from safe_dist._model.snapshot import DEAD, Snapshot, Wait

_MOST = 256
APPENDIX = b"\n\n"
"""In a journal's slot, this may follow the snapshot. A reader of snapshots stops there."""


class _Seen(NamedTuple):
    text: bytes
    changed: float


def _unblocked(snapshot: Snapshot) -> tuple[Wait, ...]:
    return tuple(wait._replace(blocked=False) for wait in snapshot.waits)


class LocalRanks:
    """One thread uses each of these objects."""

    def __init__(self, run: str, rank: int) -> None:
        self._run = run
        self._rank = rank
        self._files: dict[int, JournalFile] = {}
        self._elsewhere: set[Path] = set()
        self._seen: dict[int, _Seen] = {}
        self._decoded: dict[int, tuple[bytes, Snapshot]] = {}
        self._dead: dict[int, Snapshot] = {}

    def ranks(self) -> list[int]:
        return sorted(self._files)

    def lives(self, rank: int) -> bool:
        return self._files[rank].owner_lives() is not False

    def published(self, rank: int, now: float) -> bytes:
        """The text is empty if there is none."""
        text = b""
        with tolerate(f"reading rank {rank}'s journal", codec.UnreadableError):
            text = self._files[rank].reader().published()
            if rank not in self._seen or self._seen[rank].text != text:
                self._seen[rank] = _Seen(text, now)
        return text

    def discover(self) -> None:
        prefix = f"{layout.PREFIX}{self._run}-"
        with tolerate("listing the local journals", OSError):
            for path in layout.folder().glob(f"{prefix}*.journal"):
                with tolerate(f"opening {path.name}", OSError, ValueError):
                    rank = int(path.stem.removeprefix(prefix))
                    if rank == self._rank or rank in self._files or path in self._elsewhere:
                        continue
                    if not layout.is_written_here(path):
                        self._elsewhere.add(path)
                    elif len(self._files) < _MOST:
                        self._files[rank] = JournalFile(path)

    def dead(self) -> set[int]:
        """This includes the ranks that left in good order, since the lock ends either way."""
        return {rank for rank, file in self._files.items() if file.owner_lives() is False}

    def is_the_rank(self, snapshot: Snapshot) -> bool:
        """A process number from a file can mean another process by now, or in this container."""
        return _process.has_open(snapshot.pid, self._files[snapshot.rank].path)

    def heartbeats(self, now: float, among: Iterable[int] | None = None) -> dict[int, Snapshot]:
        found = {}
        for rank in self._files.keys() if among is None else self._files.keys() & among:
            with tolerate(f"reading rank {rank}'s heartbeat", codec.UnreadableError):
                found[rank] = self._dead.get(rank) or self._heartbeat(rank, now)
        return found

    def _heartbeat(self, rank: int, now: float) -> Snapshot:
        # This comes first: a rank that ends in between must not look dead with its old state.
        lives = self.lives(rank)
        text = self.published(rank, now).partition(APPENDIX)[0]
        if rank not in self._decoded or self._decoded[rank][0] != text:
            self._decoded[rank] = text, codec.decode_snapshot(text)
        last = self._decoded[rank][1]
        if last.gone:
            return last
        if lives:
            return self._alive(last, now - self._seen[rank].changed)
        self._dead[rank] = self._files[rank].reader().snapshot(1, {})._replace(state=DEAD)
        return self._dead[rank]

    def _alive(self, last: Snapshot, quiet: float) -> Snapshot:
        if quiet < 1.25 and time.time() - last.taken < 1.5:
            return last
        known = self.is_the_rank(last)
        return last._replace(
            # The machine's clock runs on through a suspension, so it only tells silent from fresh.
            silent=max(quiet, 1.5),
            process="stopped" if known and _process.is_stopped(last.pid) else "alive",
            paused=known and _process.is_in_debugger(last.pid),
            waits=_unblocked(last),
            stacks=(),
        )

    def details(self, heartbeat: Snapshot, per_group: int, focus: Mapping[str, int]) -> Snapshot:
        try:
            full = self._files[heartbeat.rank].reader().snapshot(per_group, focus)
        except codec.UnreadableError as error:
            swallow(f"reading rank {heartbeat.rank}'s calls", error)
            return heartbeat
        full = full._replace(
            state=heartbeat.state,
            silent=heartbeat.silent,
            process=heartbeat.process,
            paused=heartbeat.paused,
        )
        return full._replace(waits=_unblocked(full), stacks=()) if heartbeat.process else full

    def has_journal(self, rank: int) -> bool:
        return self._files[rank].path.exists()

    def remove_journal(self, rank: int) -> None:
        with tolerate(f"removing rank {rank}'s journal", OSError):
            self._files[rank].path.unlink()

    def close(self) -> None:
        for file in self._files.values():
            file.close()
        self._files.clear()
