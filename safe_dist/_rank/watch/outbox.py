"""A rank collects here what it will write to the store in its next batch."""

from collections.abc import Iterable

from safe_dist._store.thread import Batch


class Outbox:
    """Only the watchdog's thread uses this. Names are keys without the run's prefix."""

    def __init__(self, run: str) -> None:
        self.prefix = f"{run}/"
        self._puts: dict[str, str | bytes] = {}
        self._appends: list[tuple[str, str | bytes]] = []
        self._rings: set[int] = set()

    def __bool__(self) -> bool:
        return bool(self._puts or self._appends or self._rings)

    def post(self, name: str, text: str | bytes) -> None:
        """Values land in the order of their latest posts."""
        self._puts.pop(self.prefix + name, None)
        self._puts[self.prefix + name] = text

    def add(self, name: str, text: str | bytes) -> None:
        self._appends.append((self.prefix + name, text))

    def alarm(self, block: int) -> str:
        return f"{self.prefix}alarm/{block}"

    def ring(self, blocks: Iterable[int]) -> None:
        """These blocks' speakers are woken once all else in the batch has been written."""
        self._rings.update(blocks)

    def flush(self, names: Iterable[str] = ()) -> Batch:
        reads = [self.prefix + name for name in names]
        batch = Batch(reads, self._puts, self._appends, list(map(self.alarm, sorted(self._rings))))
        self._puts = {}
        self._appends = []
        self._rings = set()
        return batch
