"""The other ranks on this machine are known through their journals, even when they cannot speak."""

import time
from collections.abc import Mapping
from typing import NamedTuple

from safe_dist._faults import swallow, tolerate
from safe_dist._journal import layout
from safe_dist._journal.reader import JournalFile
from safe_dist._model import codec
from safe_dist._model.snapshot import DEAD, Snapshot, Wait
from safe_dist._native import process

_MOST = 256


class _Seen(NamedTuple):
    text: bytes
    snapshot: Snapshot
    changed: float


def _unblocked(snapshot: Snapshot) -> tuple[Wait, ...]:
    return tuple(wait._replace(blocked=False) for wait in snapshot.waits)


class LocalRanks:
    """One thread uses each of these objects."""

    def __init__(self, run: str, rank: int) -> None:
        self._run = run
        self._rank = rank
        self._files: dict[int, JournalFile] = {}
        self._seen: dict[int, _Seen] = {}

    def discover(self) -> None:
        prefix = f"{layout.PREFIX}{self._run}-"
        with tolerate("listing the local journals", OSError):
            for path in layout.folder().glob(f"{prefix}*.journal"):
                with tolerate(f"opening {path.name}", OSError, ValueError):
                    rank = int(path.stem.removeprefix(prefix))
                    if rank != self._rank and rank not in self._files and len(self._files) < _MOST:
                        self._files[rank] = JournalFile(path)

    def dead(self) -> set[int]:
        """This includes the ranks that left in good order, since the lock ends either way."""
        return {rank for rank, file in self._files.items() if file.owner_lives() is False}

    def is_the_rank(self, snapshot: Snapshot) -> bool:
        """A process number from a file can mean another process by now, or in this container."""
        return process.has_open(snapshot.pid, self._files[snapshot.rank].path)

    def heartbeats(self, now: float) -> dict[int, Snapshot]:
        found = {}
        for rank, file in self._files.items():
            # This comes first: a rank that ends in between must not look dead with its old state.
            lives = file.owner_lives()
            with tolerate(f"reading rank {rank}'s journal", codec.UnreadableError):
                text = file.reader().published()
                seen = self._seen.get(rank)
                if seen is None or seen.text != text:
                    seen = self._seen[rank] = _Seen(text, codec.decode_snapshot(text), now)
                if seen.snapshot.gone:
                    found[rank] = seen.snapshot
                elif lives is False:
                    found[rank] = file.reader().snapshot(1, {})._replace(state=DEAD)
                else:
                    found[rank] = self._alive(seen.snapshot, now - seen.changed)
        return found

    def _alive(self, last: Snapshot, quiet: float) -> Snapshot:
        if quiet < 1 and time.time() - last.taken < 1.5:
            return last
        known = self.is_the_rank(last)
        return last._replace(
            # The machine's clock runs on through a suspension, so it only tells silent from fresh.
            silent=max(quiet, 1.5),
            process="stopped" if known and process.is_stopped(last.pid) else "alive",
            paused=known and process.is_in_debugger(last.pid),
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

    def remove_journal(self, rank: int) -> None:
        with tolerate(f"removing rank {rank}'s journal", OSError):
            self._files[rank].path.unlink()

    def close(self) -> None:
        for file in self._files.values():
            file.close()
        self._files.clear()
