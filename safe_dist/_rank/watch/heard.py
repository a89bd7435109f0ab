"""A rank keeps here the snapshots that it has decoded, so that it decodes each text once."""

from safe_dist._model import codec
from safe_dist._model.snapshot import Snapshot


def decode(text: bytes, run: str, rank: int | None) -> Snapshot | None:
    try:
        snapshot = codec.decode_snapshot(text)
    except codec.UnreadableError:
        return None
    return snapshot if snapshot.run == run and rank in (None, snapshot.rank) else None


class Heard:
    """Only the watchdog's thread uses this."""

    def __init__(self, run: str) -> None:
        self._run = run
        self._of: dict[int, tuple[bytes, Snapshot | None]] = {}

    def snapshot(self, rank: int, text: bytes) -> Snapshot | None:
        if rank not in self._of or self._of[rank][0] != text:
            self._of[rank] = text, decode(text, self._run, rank) if text else None
        return self._of[rank][1]

    def departed(self) -> list[Snapshot]:
        return [snapshot for _, snapshot in self._of.values() if snapshot and snapshot.gone]
