"""Create and inspect stores as torch's rendezvous does."""

import importlib
import os
import sys
from datetime import timedelta
from typing import Any

import torch.distributed as dist

# `torch.distributed.rendezvous` is also the name of a function.
_rendezvous: Any = importlib.import_module("torch.distributed.rendezvous")


def uses_libuv(query: dict[str, str]) -> bool:
    usual = "0" if sys.platform == "win32" else "1"  # Windows builds have no libuv.
    return query.get("use_libuv", os.environ.get("USE_LIBUV", usual)) == "1"


def agent_serves(host: str, port: int) -> bool:
    """Return whether torchrun's agent hosts the store: from torch 2.14, only at its own address."""
    if hasattr(_rendezvous, "_agent_store_serves"):
        return bool(_rendezvous._agent_store_serves(host, port))
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def serve(host: str, port: int, libuv: bool) -> Any:
    """Start the server that torch is about to start. It is multi-tenant, so torch shares it."""
    return dist.TCPStore(
        host,
        port,
        is_master=True,
        timeout=timedelta(seconds=60),
        wait_for_workers=False,
        multi_tenant=True,
        use_libuv=libuv,
    )


def root(store: Any) -> Any:
    """Return the store beneath any prefixes."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


def address(store: Any) -> object:
    """Return a value that is equal for stores that reach the same data."""
    base = root(store)
    if isinstance(base, dist.TCPStore):
        return base.host, base.port
    return getattr(base, "path", base)
