"""Connections of safe_dist's own to the job's store."""

import os
from datetime import timedelta
from typing import Any

import torch.distributed as dist

_CONNECT = timedelta(seconds=60)


def uses_libuv(query: dict[str, str]) -> bool:
    return query.get("use_libuv", os.environ.get("USE_LIBUV", "1")) == "1"


def serve(host: str, port: int, libuv: bool) -> Any:
    """The server that torch is about to start: being multi-tenant, the two share it."""
    return dist.TCPStore(
        host, port, None, True, _CONNECT, wait_for_workers=False, multi_tenant=True, use_libuv=libuv
    )


def connect(host: str, port: int) -> Any:
    return dist.TCPStore(host, port, None, False, _CONNECT, wait_for_workers=False)


def root(store: Any) -> Any:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


def second_connection(store: Any, *, keep_prefix: bool) -> Any:
    """The store itself where torch offers no other: its calls then queue behind torch's."""
    base = root(store)
    if not isinstance(base, dist.TCPStore):
        return store
    if hasattr(store, "clone"):
        return store.clone()
    return store if keep_prefix and base is not store else connect(base.host, base.port)
