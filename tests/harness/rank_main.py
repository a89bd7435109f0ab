"""One rank of a test job, in a fresh interpreter or, after `--serve`, in a fork of a warm one.

Either leaves through the interpreter's ordinary exit, like any script.
"""

import gc
import importlib
import json
import marshal
import os
import socket
import sys
import time
import types
from pathlib import Path

import keeper


def wait_for_store():
    """Wait until rank 0 listens. torch retries only a second later, which a short timeout ends."""
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    while True:
        with socket.socket() as probe:
            if probe.connect_ex(address) == 0:
                return
        time.sleep(0.005)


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
        timeout = spec["settings"].get("timeout")
        if timeout and rank:
            wait_for_store()
        dist.init_process_group(
            "gloo", timeout=timeout and safe_dist.Settings(timeout=timeout).timeout
        )
    result = body(rank, *spec["args"])
    (folder / f"result-{rank}").write_text(json.dumps(result))
    gc.collect()  # torch can hang if a DDP wrapper outlives its group.
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    if sys.argv[1] == "--serve":
        request = keeper.serve(socket.socket(fileno=int(sys.argv[2])))
        keeper.enter(request)
        if not request["whole_exit"]:
            keeper.skip_library_teardown()
        if request["command"]:
            keeper.run_command(request["command"], request["warm"])
        else:
            run_rank(Path(request["folder"]))
    else:
        run_rank(Path(sys.argv[1]))
