"""The store clients, against torch's own servers."""

import socket
import threading
from unittest.mock import Mock

import pytest
import torch.distributed as dist
from jobs import free_port

from safe_dist._store.client import StoreGoneError, TorchClient
from safe_dist._store.folder import FolderClient
from safe_dist._store.tcp import TcpClient
from safe_dist._store.thread import Batch, StoreThread


def serve(port, libuv=True):
    return dist.TCPStore("127.0.0.1", port, None, True, wait_for_workers=False, use_libuv=libuv)


@pytest.fixture(params=["libuv", "older server", "torch", "folder"])
def client(request, tmp_path):
    server = serve(0, libuv=request.param != "older server")
    if request.param == "torch":
        made = TorchClient(dist.HashStore())
    elif request.param == "folder":
        made = FolderClient(str(tmp_path / "store"))
    else:
        made = TcpClient("127.0.0.1", server.port)
    yield made
    made.close()


def test_every_client_behaves_alike(client):
    values = {f"k/{n}": b"\xff\n" * n for n in range(300)} | {"large": b"x" * (4 << 20)}
    client.put(values)
    assert client.read(list(values)) == list(values.values())
    client.append("list", "é")
    client.append("list", b"!")
    assert client.peek("list") == "é!".encode()
    client.delete("list")
    client.delete("list")
    assert client.peek("list") == b""
    client.close()
    with pytest.raises(StoreGoneError):
        client.peek("large")


def test_torchs_client_sees_the_same_keys():
    server = serve(0)
    client = TcpClient("127.0.0.1", server.port)
    client.put({"ours": "1"})
    server.set("safe_dist/theirs", "2")
    assert (client.peek("theirs"), server.get("safe_dist/ours")) == (b"2", b"1")
    client.close()


@pytest.mark.parametrize("failures", [2, 7])
def test_the_store_thread_outlasts_operations_that_fail(failures):
    outcomes = [RuntimeError("try again")] * failures + [[b"value"]]
    thread = StoreThread(TorchClient(Mock(**{"multi_get.side_effect": outcomes})))
    thread.send(Batch(["key"], {}, []))
    assert (thread.receive(20), thread.lost) == ({"key": b"value"}, False)
    thread.close()


def test_a_broken_connection_is_made_anew():
    server = serve(0)
    client = TcpClient("127.0.0.1", server.port)
    client._latest.socket.shutdown(socket.SHUT_RDWR)
    client.put({"key": "value"})
    assert client.peek("key") == b"value"
    client.close()


@pytest.mark.parametrize("successor", [False, True])
def test_a_store_that_has_gone_is_not_mistaken_for_the_next(successor, capfd):
    port = free_port()
    server = serve(port)
    client = TcpClient("127.0.0.1", port)
    assert client.still_served()
    del server
    server = serve(port) if successor else None
    with pytest.raises(StoreGoneError):
        client.peek("key")
    assert not client.still_served()
    assert server is None or server.num_keys() == 0
    assert "frame #" not in capfd.readouterr().err


def test_closing_wakes_a_thread_that_waits_for_a_frozen_store():
    server = serve(0)
    client = TcpClient("127.0.0.1", server.port)
    errors = []

    def ask_in_vain():
        with pytest.raises(OSError) as caught:
            client._talk(lambda connection: connection.take(1))
        errors.append(caught.value)

    thread = threading.Thread(target=ask_in_vain)
    thread.start()
    thread.join(0.1)
    client.close()
    thread.join(20)
    assert errors
