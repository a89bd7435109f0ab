"""One rank of a test job.

Importing torch takes seconds, so `--serve` does it once and forks a process for each rank. The
child leaves through the interpreter's ordinary exit, like any script.
"""

import gc
import importlib
import json
import marshal
import os
import sys
import time
import types
from pathlib import Path


def run_rank(folder):
    import torch.distributed as dist

    import safe_dist

    spec = json.loads((folder / "job.json").read_text())
    rank = int(os.environ["RANK" if "TORCHELASTIC_RUN_ID" in os.environ else "LOCAL_RANK"])
    sys.path.append(spec["path"])
    code = marshal.loads((folder / "body").read_bytes())
    body = types.FunctionType(code, vars(importlib.import_module(spec["module"])))
    (folder / f"pid-{os.getpid()}").touch()
    while len(list(folder.glob("pid-*"))) < spec["ranks"]:
        time.sleep(0.005)
    if spec["start"] == "safe":
        safe_dist.init("gloo", **spec["settings"])
    elif spec["start"] == "stock":
        dist.init_process_group("gloo")
    result = body(rank, *spec["args"])
    (folder / f"result-{rank}").write_text(json.dumps(result))
    gc.collect()  # torch can hang if a DDP wrapper outlives its group.
    if dist.is_initialized():
        dist.destroy_process_group()


def enter(request):
    os.setsid()
    if namespace := request["namespace"]:
        import ctypes

        descriptor = os.open(f"/run/netns/{namespace}", os.O_RDONLY)
        assert ctypes.CDLL(None).setns(descriptor, 0) == 0
    log = os.open(request["log"], os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.chdir(request["folder"])
    os.environ.update(request["env"])
    sys.modules["tempfile"].tempdir = None


def serve():
    """Returns only in a rank."""
    import pytest  # noqa: F401
    import torch._dynamo
    import torch.distributed.fsdp  # noqa: F401

    gc.freeze()
    while line := sys.stdin.readline():
        request = json.loads(line)
        # A go-between waits for the rank, since the test is not its parent.
        if os.fork() == 0:
            if os.fork():
                os._exit(0)
            if (pid := os.fork()) == 0:
                enter(request)
                return Path(request["folder"])
            print(pid, flush=True)
            status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            Path(request["log"] + ".status").write_text(f"{status}\n")
            os._exit(0)
        os.wait()
    sys.exit()


if __name__ == "__main__":
    run_rank(serve() if sys.argv[1] == "--serve" else Path(sys.argv[1]))
