"""A real TCPStore in a process of its own, which can be frozen or metered."""

import contextlib
import subprocess
import sys

# The server looks up each client's name. On a socket of its own it would see ::ffff:127.0.0.1,
# which /etc/hosts does not list, and so wait for a name server at every connection.
_SERVER = """
import socket, sys, torch.distributed as dist
ours = socket.create_server(("127.0.0.1", 0))
port = ours.getsockname()[1]
options = {"wait_for_workers": False, "master_listen_fd": ours.detach()}
try:
    store = dist.TCPStore("127.0.0.1", port, None, True, **options)
except NotImplementedError:  # torch 2.4's libuv server cannot take a socket.
    store = dist.TCPStore("127.0.0.1", 0, None, True, wait_for_workers=False)
print(store.port, flush=True)
sys.stdin.read()
"""


@contextlib.contextmanager
def store_process(stderr=None):
    """This yields the process, whose first line of output is its port."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": stderr}
    with subprocess.Popen([sys.executable, "-c", _SERVER], **pipes) as server:
        try:
            yield server
        finally:
            server.kill()
