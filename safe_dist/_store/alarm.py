"""Let a monitor hear at once that there is something to read, at no cost to the store."""

import threading
from collections.abc import Callable

from safe_dist import _threads
from safe_dist._faults import tolerate
from safe_dist._store.tcp import Listener, TcpClient

_RETRY_PAUSE_S = 1.0
_CLOSE_TIMEOUT_S = 0.2


class Alarm:
    """A thread of its own is parked on a key. It is in no code of torch's, so an exit is safe.

    A ring that comes while it is not parked is lost. So it tells of a ring only once it is parked
    again, and also the first time: whatever the caller reads then is no older than a lost ring.
    """

    def __init__(self, client: TcpClient, key: str, on_ring: Callable[[], object]) -> None:
        self.parked = False
        self._client = client
        self._key = key
        self._on_ring = on_ring
        self._listener: Listener | None = None
        self._closed = threading.Event()
        self._ended = _threads.start(self._run)

    def _run(self) -> None:
        while not self._closed.is_set():
            with tolerate("listening for the alarm", OSError):
                listener = self._listener = self._client.listener(self._key)
                try:
                    while not self._closed.is_set():
                        listener.park()
                        self._tell(parked=True)
                        listener.await_ring()
                finally:
                    listener.close()
            if self.parked:
                self._tell(parked=False)  # The store may have gone.
            self._closed.wait(_RETRY_PAUSE_S)

    def _tell(self, *, parked: bool) -> None:
        self.parked = parked
        if not self._closed.is_set():
            self._on_ring()

    def close(self) -> None:
        self._closed.set()
        if listener := self._listener:
            listener.interrupt()
        if self._ended:
            self._ended.wait(_CLOSE_TIMEOUT_S)
