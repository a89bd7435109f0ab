"""The store thread talks to the store for the watchdog, which a frozen store must not hold up."""

import queue
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

from safe_dist._faults import tolerate
from safe_dist._store.alarm import Alarm
from safe_dist._store.client import StoreClient, StoreGoneError
from safe_dist._store.tcp import TcpClient

_BETWEEN_ATTEMPTS = 0.25


class Batch(NamedTuple):
    reads: list[str]
    puts: dict[str, str | bytes]
    appends: list[tuple[str, str | bytes]]
    rings: Sequence[str] = ()


def deliver(client: StoreClient, batch: Batch) -> dict[str, bytes]:
    """Reads come first, so that a rank sees a rival's claim and not its own."""
    values = dict(zip(batch.reads, client.read(batch.reads), strict=True)) if batch.reads else {}
    if batch.puts:
        client.put(batch.puts)
    for key, text in batch.appends:
        client.append(key, text)
    if batch.rings and isinstance(client, TcpClient):
        client.ring(batch.rings)
    return values


class StoreThread:
    """The watchdog calls the methods, and shares only the two queues with the thread."""

    def __init__(self, client: StoreClient) -> None:
        self.busy = False
        self.lost = False
        self.alarm: Alarm | None = None
        self._client = client
        self._closed = threading.Event()
        self._outbox: queue.SimpleQueue[Batch | None] = queue.SimpleQueue()
        self._inbox: queue.SimpleQueue[dict[str, bytes] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="safe_dist-store", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        while (batch := self._outbox.get()) is not None:
            self._inbox.put(self._deliver(batch))

    def _deliver(self, batch: Batch) -> dict[str, bytes] | None:
        """A store that keeps failing counts as silent. Only one that has gone is given up."""
        while True:
            with tolerate("a beat's talk with the store", Exception):
                try:
                    return deliver(self._client, batch)
                except StoreGoneError:
                    return None
            if self._closed.wait(_BETWEEN_ATTEMPTS):
                return None

    def send(self, batch: Batch) -> None:
        self.busy = True
        self._outbox.put(batch)

    def receive(self, patience: float) -> dict[str, bytes] | None:
        """The answer is None while the store is silent, and once it is lost."""
        try:
            answer = self._inbox.get(timeout=patience)
        except queue.Empty:
            return None
        self.busy = False
        self.lost |= answer is None
        return answer

    def listen(self, key: str, on_ring: Callable[[], None]) -> None:
        """Only a TCPStore has an alarm."""
        if self.alarm is None and isinstance(self._client, TcpClient):
            self.alarm = Alarm(self._client, key, on_ring)

    def stop_listening(self) -> None:
        if self.alarm:
            self.alarm.close()
        self.alarm = None

    def close(self) -> None:
        self.stop_listening()
        # A thread that returns from torch while the interpreter exits aborts the process.
        self._closed.set()
        self._outbox.put(None)
        self._thread.join(1)
