"""Send and receive messages on the socket between an agent and its monitor, one JSON line each."""

import socket
import threading
import time
from collections.abc import Sequence
from typing import Any

from safe_dist._faults import tolerate
from safe_dist._model import codec
from safe_dist._model.messages import KINDS

_KINDS: dict[str, Any] = {kind.__name__: kind for kind in KINDS}
_LOCK_TIMEOUT_S = 2.0
_READ_BYTES = 1 << 18
# A script may have made SIGPIPE fatal again.
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)


def encode(message: tuple[Any, ...]) -> bytes:
    return codec.dumps([type(message).__name__, message]).encode() + b"\n"


class Channel:
    """One end of the connection. No method blocks. Any thread may send, and one receives."""

    def __init__(self, connection: socket.socket, *, takes_descriptors: bool = False) -> None:
        connection.setblocking(False)
        self.descriptors: list[int] | None = [] if takes_descriptors else None
        """Those that have come, for the messages that announce them."""
        self.socket = connection
        self.closed = False
        """The other end has gone."""
        self._unsent = bytearray()
        self._received = bytearray()
        self._lock = threading.Lock()

    @property
    def congested(self) -> bool:
        return bool(self._unsent)

    def send(self, message: tuple[Any, ...] | None = None) -> None:
        """Queue the message, if any, and send as much of the queue as the socket takes."""
        # The limit is for a signal handler that sends while the thread below it has the lock.
        if not self._lock.acquire(timeout=_LOCK_TIMEOUT_S):
            return
        try:
            if message is not None:
                self._unsent += encode(message)
            while self._unsent:
                del self._unsent[: self.socket.send(self._unsent, _NO_SIGPIPE)]
        except BlockingIOError:
            pass
        except OSError as error:
            if error.errno is None:  # A signal handler raised it.
                raise
            self._unsent.clear()  # `receive` finds the connection closed.
        finally:
            self._lock.release()

    def send_with_descriptors(self, message: tuple[Any, ...], descriptors: list[int]) -> bool:
        """Send a short message and the descriptors now, or return False and send nothing."""
        with self._lock, tolerate("passing a descriptor", OSError):
            if not self._unsent:
                socket.send_fds(self.socket, [encode(message)], descriptors, _NO_SIGPIPE)
                return True
        return False

    def flush(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while self._unsent and time.monotonic() < deadline:
            time.sleep(0.001)
            self.send()

    def receive(self) -> Sequence[Any]:
        """Return the messages that have come."""
        try:
            if self.descriptors is None:
                data = self.socket.recv(_READ_BYTES)
            else:
                data, passed, _, _ = socket.recv_fds(self.socket, _READ_BYTES, 1)
                self.descriptors += passed
        except BlockingIOError:
            return ()
        except OSError:
            data = b""
        self.closed |= not data
        self._received += data
        if b"\n" not in data:
            return ()
        *lines, self._received = self._received.split(b"\n")
        parsed = (codec.parse(bytes(line)) for line in lines)
        return [codec.build(_KINDS[name], fields) for name, fields in parsed]
