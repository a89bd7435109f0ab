"""A real TCPStore in a process of its own, which can be frozen or metered."""

import contextlib
import subprocess
import sys

_SERVER = """
import sys, torch.distributed as dist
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
