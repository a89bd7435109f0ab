"""Ask the kernel about this process's threads and sockets."""

import os
import select
import socket
import struct
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from safe_dist._faults import swallow, tolerate

_UCRED = struct.Struct("iII")


def status_field(pid: int, field: str) -> str:
    """Return a field of /proc/PID/status, or "" if there is no such process."""
    with tolerate("reading a process's status", OSError):
        for line in Path(f"/proc/{pid}/status").read_text(errors="replace").splitlines():
            if line.startswith(field + ":"):
                return line.split()[1]
    return ""


def catches(pid: int, signal_number: int) -> bool:
    return bool(int(status_field(pid, "SigCgt") or "0", 16) >> (signal_number - 1) & 1)


def peer_user(connection: socket.socket) -> int:
    """Return the user of the process at the other end of a Unix socket."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _UCRED.size)
    return int(_UCRED.unpack(credentials)[1])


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
