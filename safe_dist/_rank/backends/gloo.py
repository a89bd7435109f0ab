"""The gloo backend, which runs calls on its own threads, over a connection to each peer."""

import os
import socket
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

from safe_dist._faults import swallow, tolerate
from safe_dist._rank.backends.generic import ABLE, Ability, Backend
from safe_dist._rank.torch_api import dispatcher

_UNUSED_TAG = 0x5AFED157
_CLOSING_TRANSPORTS = ("TCP", "TCP_TLS")
"""The transports that close their connections when a `recv` times out."""


def transport() -> str:
    """Return the name of gloo's transport, chosen as torch's `GlooDeviceFactory` does."""
    return os.environ.get("GLOO_DEVICE_TRANSPORT") or ("TCP" if sys.platform == "linux" else "UV")


def _connects_lazily() -> bool:
    return os.environ.get("TORCH_GLOO_LAZY_INIT", "").lower() in ("1", "y", "yes", "t", "true")


class Gloo(Backend):
    fails_catchably = True

    def __init__(self, name: str, *, serves_cpu: bool) -> None:
        super().__init__(name, serves_cpu=True)  # It copies a device's tensors to the CPU.

    def connects_at_creation(self, *, device_bound: bool, options: object) -> bool:
        return not _connects_lazily()

    def meets_in_the_store(self, options: object) -> bool:
        return not _connects_lazily()

    def can_unblock(self) -> Ability:
        if transport() not in _CLOSING_TRANSPORTS:
            return Ability(obstacle=f"gloo cannot be interrupted on its {transport()} transport")
        if _connects_lazily():
            return Ability(obstacle="gloo cannot be interrupted while it connects lazily")
        return ABLE

    def timeout_is_fixed(self) -> bool:
        return not hasattr(dist.ProcessGroupGloo, "set_timeout")

    def shows_completion(self, operation: str) -> bool:
        # gloo finishes a reduce-scatter inside its `wait`, and says "not completed" even then.
        return not operation.startswith("reduce_scatter")

    def unblock(self) -> None:
        """Close every connection, by a `recv` that times out. gloo's `abort` does nothing."""
        if (handle := self.handle) is None or transport() not in _CLOSING_TRANSPORTS:
            return
        buffer = [torch.empty(1, device="cpu")]
        for peer in set(range(handle.size())) - {handle.rank()}:
            try:
                # The patched `Work.wait` would take the failed calls, and their finding, for its
                # own, and leave gloo's error to the thread that is waiting for them.
                work = handle.recv(buffer, peer, _UNUSED_TAG)
                dispatcher.wait_for(work, timedelta(milliseconds=1))
            except RuntimeError as error:
                if "Timed out" in str(error):
                    return
                swallow(f"closing gloo's connections through peer {peer}", error)

    def offers_loopback(self) -> bool:
        if interfaces := os.environ.get("GLOO_SOCKET_IFNAME"):
            return interfaces.split(",")[0] in ("lo", "lo0")
        # gloo takes the first address of the machine's name that can be bound, or else loopback.
        with tolerate("resolving this machine's name", OSError):
            for family, kind, *_, address in socket.getaddrinfo(
                socket.gethostname(), 0, type=socket.SOCK_STREAM
            ):
                with tolerate("binding an address", OSError), socket.socket(family, kind) as probe:
                    probe.bind(address)
                    return str(address[0]).startswith("127.") or address[0] == "::1"
        return True
