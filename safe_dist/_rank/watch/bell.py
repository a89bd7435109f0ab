"""A bell ends a watchdog's sleep. It carries nothing, so a stranger who rings it gains nothing."""

import contextlib
import socket
import sys

from safe_dist._faults import tolerate

_RINGS_AT_ONCE = 256


class Bell:
    """Any thread may ring. A rank whose bell is out of reach looks at its next beat instead."""

    def __init__(self, run: str, rank: int) -> None:
        self._run = run
        self._own = ""
        if sys.platform != "linux":
            self.socket, self._rope = socket.socketpair()
        else:
            self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
            self._rope = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
            with tolerate("naming the watchdog's bell", OSError):
                self.socket.bind(self._address(rank))
            if not self.socket.getsockname():
                self.socket.bind("")  # The kernel chooses a name.
            self._own = self.socket.getsockname()
        self._rope.setblocking(False)
        self.socket.setblocking(False)

    def _address(self, rank: int) -> str:
        """An abstract address leaves no file behind."""
        return f"\0safe_dist-{self._run}-{rank}"

    def ring(self) -> None:
        with tolerate("waking the watchdog", OSError):
            if self._own:
                self._rope.sendto(b".", self._own)
            else:
                self._rope.send(b".")

    def ring_for(self, rank: int) -> None:
        with tolerate(f"waking rank {rank}", OSError):
            self._rope.sendto(b".", self._address(rank))

    def silence(self) -> None:
        """One beat answers all the rings before it."""
        with contextlib.suppress(BlockingIOError):
            for _ in range(_RINGS_AT_ONCE):
                self.socket.recv(1)

    def close(self) -> None:
        self.socket.close()
        self._rope.close()
