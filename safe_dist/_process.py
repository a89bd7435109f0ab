"""The kernel says these things about a process, its threads and its sockets."""

import contextlib
import os
import select
import signal
import socket
import struct
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from safe_dist._faults import swallow, tolerate

_UCRED = struct.Struct("iII")
# These are from linux/pidfd.h. The structure has `mask` first and `exit_code` last.
_PIDFD_INFO = struct.Struct("Q52xi")
_PIDFD_GET_INFO = 0xC040FF0B
_PIDFD_INFO_EXIT = 8


def _status(pid: int, field: str) -> str:
    with tolerate("reading a process's status", OSError):
        for line in Path(f"/proc/{pid}/status").read_text(errors="replace").splitlines():
            if line.startswith(field + ":"):
                return line.split()[1]
    return ""


def catches(pid: int, signal_number: int) -> bool:
    return bool(int(_status(pid, "SigCgt") or "0", 16) >> (signal_number - 1) & 1)


def is_running(pid: int) -> bool:
    return _status(pid, "State") not in ("", "Z")


def is_stopped(pid: int) -> bool:
    return _status(pid, "State") == "T"


def is_in_debugger(pid: int) -> bool:
    return _status(pid, "State") == "t"


class Process:
    """Another process on this machine, whose exit status only its parent is told."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._handle: int | None = None
        with tolerate("opening a pidfd", OSError, AttributeError):
            self._handle = os.pidfd_open(pid)

    def is_running(self) -> bool:
        return self.pid == os.getpid() or is_running(self.pid)

    def is_stopped(self) -> bool:
        return is_stopped(self.pid)

    def is_in_debugger(self) -> bool:
        return is_in_debugger(self.pid)

    def exit_status(self) -> int | None:
        """Return the status, negative for a signal, of a process that is exiting or has exited.

        /proc shows it until the parent reaps the process, and from Linux 6.15 a pidfd afterwards.
        """
        with tolerate("reading an exit status", OSError, ValueError):
            wait_status = Path(f"/proc/{self.pid}/stat").read_bytes().split()[-1]
            return os.waitstatus_to_exitcode(int(wait_status))
        with tolerate("asking a pidfd for the exit status", OSError, ValueError):
            if self._handle is not None:
                import fcntl

                request = _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0)
                answer = fcntl.ioctl(self._handle, _PIDFD_GET_INFO, request)
                known, code = _PIDFD_INFO.unpack(answer)
                return os.waitstatus_to_exitcode(code) if known & _PIDFD_INFO_EXIT else None
        return None

    def kill(self) -> None:
        with tolerate(f"killing process {self.pid}", OSError):
            if self._handle is not None:
                signal.pidfd_send_signal(self._handle, signal.SIGKILL)
            else:
                os.kill(self.pid, getattr(signal, "SIGKILL", signal.SIGTERM))

    def close(self) -> None:
        if self._handle is not None:
            os.close(self._handle)
        self._handle = None


def peer_user(connection: socket.socket) -> int:
    """Return the user of the process at the other end of a Unix socket."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _UCRED.size)
    return int(_UCRED.unpack(credentials)[1])


def has_open(pid: int, path: Path) -> bool:
    """A pid from a file can mean another process here, in another container."""
    for link in Path(f"/proc/{pid}/fd").glob("*"):
        with contextlib.suppress(FileNotFoundError, PermissionError):
            if os.readlink(link).removesuffix(" (deleted)") == os.path.realpath(path):
                return True
    return False


def thread_cpu_time(native_id: int) -> float | None:
    if sys.platform != "linux":
        return None
    try:
        # The clock that pthread_getcpuclockid would name, which crashes if the thread has ended.
        return time.clock_gettime(~native_id << 3 | 6)
    except OSError:
        return None


def network_identity() -> str:
    """Processes that share a loopback interface have the same identity."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()[:8]
        return f"{boot}-{os.stat('/proc/self/ns/net').st_ino}"
    except OSError as error:
        swallow("reading the network namespace", error)
        return socket.gethostname()


def _sockets() -> Iterator[tuple[int, socket.socket]]:
    for link in Path("/proc/self/fd").glob("*"):
        try:
            if not os.readlink(link).startswith("socket:"):
                continue
            copy = os.dup(int(link.name))
        except OSError as error:
            if error.errno is None:  # A signal handler raised it.
                raise
            continue  # The descriptor was closed meanwhile.
        # The constructor applies any default timeout, to a flag that the copy shares.
        blocking = os.get_blocking(copy)
        try:
            wrapper = socket.socket(fileno=copy)
        except OSError as error:
            os.close(copy)
            swallow("looking at a socket", error)
            continue
        with wrapper:
            os.set_blocking(copy, blocking)
            if wrapper.family in (socket.AF_INET, socket.AF_INET6):
                yield int(link.name), wrapper


def _connections(port: int) -> Iterator[tuple[int, socket.socket]]:
    for descriptor, connection in _sockets():
        try:
            matches = connection.getpeername()[1] == port
        except OSError as error:
            if error.errno is None:
                raise
            continue  # The socket is not connected.
        if matches:
            yield descriptor, connection


def connections_to(port: int) -> set[int]:
    return {descriptor for descriptor, _ in _connections(port)}


def cut_connections(port: int, spare: set[int]) -> None:
    for descriptor, connection in _connections(port):
        if descriptor not in spare:
            with tolerate("cutting a connection", OSError):
                connection.shutdown(socket.SHUT_RDWR)


def listens_on(port: int) -> bool:
    return any(
        s.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN) and s.getsockname()[1] == port
        for _, s in _sockets()
    )


def readable(descriptors: list[int], patience: float) -> list[int]:
    if not hasattr(select, "poll"):
        return select.select(descriptors, [], [], patience)[0]
    poll = select.poll()  # Unlike select, it takes descriptors over 1023.
    for descriptor in descriptors:
        poll.register(descriptor, select.POLLIN)
    return [descriptor for descriptor, _ in poll.poll(patience * 1000)]
