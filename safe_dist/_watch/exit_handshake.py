"""A rank's last words over the store."""

import time
from collections.abc import Callable

from safe_dist._model import codec
from safe_dist._model.finding import Diagnosis
from safe_dist._model.snapshot import Snapshot
from safe_dist._store.client import FolderClient, StoreClient
from safe_dist._store.thread import StoreThread
from safe_dist._watch.exchange import STAND_DOWN, Exchange

LINGER = 2.0
LEAVING = 0.1
"""The share of a beat between looks, for a rank that is waiting to go."""


class ExitHandshake:
    def __init__(self, exchange: Exchange, store: StoreThread, client: StoreClient) -> None:
        self._exchange, self._store, self._client = exchange, store, client

    def send(self, patience: float, reads: list[str] | None = None) -> dict[str, bytes] | None:
        """Whatever has been posted. None if the store does not answer."""
        if self._store.busy and self._store.receive(patience) is None:
            return None
        self._store.send(self._exchange.flush(reads or []))
        answer = self._store.receive(patience)
        return answer if isinstance(answer, dict) else None

    def say(
        self,
        details: Snapshot,
        heartbeat: str,
        store_host: int | None,
        count_lost: Callable[[], int],
    ) -> None:
        exchange, is_host = self._exchange, store_host == details.rank
        exchange.resign()
        exchange.post(f"heartbeat/{details.rank}", heartbeat)
        exchange.post(f"detail/{details.rank}", codec.encode_snapshot(details))
        if not details.gone:
            exchange.announce(Diagnosis(STAND_DOWN, (), ""))
        if is_host:
            exchange.post("bye", codec.encode_snapshot(details))
        exchange.add("gone", ".")
        self.send(1)
        if is_host or isinstance(self._client, FolderClient):
            # The store goes with its host, and a rank that then asked it would print a C++ trace.
            self._await_the_others(LINGER if is_host else 0, count_lost)

    def _await_the_others(self, patience: float, count_lost: Callable[[], int]) -> None:
        exchange, deadline = self._exchange, time.monotonic() + patience
        while answer := self.send(1, [exchange.key("gone")]):
            gone = len(answer[exchange.key("gone")])
            if isinstance(self._client, FolderClient) and gone >= exchange.world:
                self._client.remove(exchange.run)
            if gone + count_lost() >= exchange.world or time.monotonic() >= deadline:
                break
            time.sleep(exchange.beat * LEAVING)
