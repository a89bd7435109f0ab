"""The other ranks on this machine, known through their journals even when they cannot speak."""

import contextlib
import os
import signal
import time
from collections.abc import Mapping

from safe_dist._journal import layout
from safe_dist._journal.reader import JournalFile
from safe_dist._model import codec
from safe_dist._model.snapshot import DEAD, Snapshot, Wait
from safe_dist._native import process, stack_dump
from safe_dist._trace import frames

_MOST = 256


def _unblocked(snapshot: Snapshot) -> tuple[Wait, ...]:
    return tuple(wait._replace(blocked=False) for wait in snapshot.waits)


class LocalRanks:
    def __init__(self, run: str, rank: int) -> None:
        self._run, self._rank = run, rank
        self._files: dict[int, JournalFile] = {}
        self.frozen: set[int] = set()
        """Asking for a stack can free a rank for just long enough to look alive again."""
        self._seen: dict[int, tuple[bytes, Snapshot, float]] = {}

    def discover(self) -> None:
        prefix = f"{layout.PREFIX}{self._run}-"
        with contextlib.suppress(OSError):
            for path in layout.folder().glob(f"{prefix}*.journal"):
                with contextlib.suppress(OSError, ValueError):
                    rank = int(path.stem.removeprefix(prefix))
                    if rank != self._rank and rank not in self._files and len(self._files) < _MOST:
                        self._files[rank] = JournalFile(path)

    def dead(self) -> set[int]:
        """Or gone in good order: the lock ends with either."""
        return {rank for rank, file in self._files.items() if file.owner_lives() is False}

    def heartbeats(self, now: float) -> dict[int, Snapshot]:
        found = {}
        for rank, file in self._files.items():
            # Asked first: a rank that ends in between must not look dead with its old state.
            lives = file.owner_lives()
            with contextlib.suppress(codec.UnreadableError):
                text = file.reader().published()
                if rank not in self._seen or self._seen[rank][0] != text:
                    self._seen[rank] = text, codec.decode_snapshot(text), now
                _, snapshot, changed = self._seen[rank]
                if lives is False and not snapshot.gone:
                    snapshot = file.reader().snapshot(1, {})
                found[rank] = self._as_seen(file, snapshot, lives, now - changed)
        return found

    @staticmethod
    def _as_seen(file: JournalFile, last: Snapshot, lives: bool | None, quiet: float) -> Snapshot:
        if last.gone:
            return last
        if lives is False:
            return last._replace(state=DEAD)
        if quiet < 1 and time.time() - last.taken < 1.5:
            return last
        known = process.has_open(last.pid, file.path)
        return last._replace(
            # The machine's clock runs on through a suspension, so it only tells silent from fresh.
            silent=max(quiet, 1.5),
            process="stopped" if known and process.is_stopped(last.pid) else "alive",
            paused=known and process.is_in_debugger(last.pid),
            waits=_unblocked(last),
            stacks=(),
        )

    def details(
        self, heartbeat: Snapshot, per_group: int, focus: Mapping[str, int], *, stack: bool = False
    ) -> Snapshot:
        file = self._files[heartbeat.rank]
        try:
            full = file.reader().snapshot(per_group, focus)
        except codec.UnreadableError:
            return heartbeat
        full = full._replace(
            state=heartbeat.state,
            silent=heartbeat.silent,
            process=heartbeat.process,
            paused=heartbeat.paused,
        )
        if heartbeat.process:
            full = full._replace(waits=_unblocked(full), stacks=())
        if stack and heartbeat.process == "alive" and process.has_open(heartbeat.pid, file.path):
            self.frozen.add(heartbeat.rank)
            threads = stack_dump.fetch(heartbeat.pid, heartbeat.pid, heartbeat.stack_file)
            stacks = [frames.describe_stack("thread", raw) for raw in threads]
            full = full._replace(stacks=(*stacks[:1], *(s for s in stacks[1:] if s.frames)))
        return full

    def kill(self, heartbeat: Snapshot) -> None:
        """For a rank of this job that can never learn that the job is over."""
        if process.has_open(heartbeat.pid, self._files[heartbeat.rank].path):
            with contextlib.suppress(OSError):
                os.kill(heartbeat.pid, signal.SIGKILL)

    def remove_journal(self, rank: int) -> None:
        with contextlib.suppress(OSError):
            self._files[rank].path.unlink()

    def close(self) -> None:
        for file in self._files.values():
            file.close()
        self._files.clear()
