"""Talks to the store on a thread of its own: a frozen store ignores every timeout."""

import queue
import threading
from typing import NamedTuple

from safe_dist._store.client import StoreClient


class Batch(NamedTuple):
    reads: list[str]
    puts: dict[str, str]
    appends: list[tuple[str, str]]


def deliver(client: StoreClient, batch: Batch) -> dict[str, bytes]:
    """Reads come first, so that a rank sees a rival's claim and not its own."""
    values = dict(zip(batch.reads, client.read(batch.reads), strict=True)) if batch.reads else {}
    if batch.puts:
        client.put(batch.puts)
    for key, text in batch.appends:
        client.append(key, text)
    return values


class StoreThread:
    def __init__(self, client: StoreClient) -> None:
        self.busy = False
        self._outbox: queue.SimpleQueue[Batch | None] = queue.SimpleQueue()
        self._inbox: queue.SimpleQueue[dict[str, bytes] | Exception] = queue.SimpleQueue()
        self._thread = threading.Thread(
            target=self._run, args=(client,), name="safe_dist-store", daemon=True
        )
        self._thread.start()

    def _run(self, client: StoreClient) -> None:
        while (batch := self._outbox.get()) is not None:
            try:
                self._inbox.put(deliver(client, batch))
            except Exception as error:
                self._inbox.put(error.with_traceback(None))

    def send(self, batch: Batch) -> None:
        self.busy = True
        self._outbox.put(batch)

    def receive(self, patience: float) -> dict[str, bytes] | Exception | None:
        """None while the store has not answered."""
        try:
            answer = self._inbox.get(timeout=patience)
        except queue.Empty:
            return None
        self.busy = False
        return answer

    def close(self) -> None:
        # A thread that returns from torch while the interpreter exits aborts the process.
        self._outbox.put(None)
        self._thread.join(1)
