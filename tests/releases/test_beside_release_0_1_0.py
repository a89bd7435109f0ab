"""A job in which one rank runs release 0.1.0 gets a notice, and its guards still meet.

That rank is played by stock torch, with the keys and values that the release uses in the store.
"""

import io
import json
import os
import socket
import time

import pytest
import torch
import torch.distributed as dist
from jobs import run

import safe_dist

NOTICE = "not watching this job: the ranks run releases of safe_dist that cannot talk to each other"


def call_the_roll(store):
    store.set("safe_dist/old/roll", '["waiting",[],null,null,false,false]')
    store.set("safe_dist/old/roster", "")
    store.set("safe_dist/call", "old")
    while not (roster := store.get("safe_dist/old/roster")):
        time.sleep(0.01)
    info = json.loads(roster)
    assert info[:2] == [1, 2] and info[4] != 1
    assert dict(info[13])["the NCCL version"] == ""
    store.set("safe_dist/old/roll", '["unwatched",[],null,null,false,false]')


def answer_the_roll(store):
    name = store.get("safe_dist/call").decode()
    assert json.loads(store.get(f"safe_dist/{name}/roll"))[0] == "waiting"
    info = [1, 2, socket.gethostname(), os.getpid(), 1, "gloo", [["cpu", "gloo"], ["cuda", "gloo"]]]
    info += [None, "", False, False, False, 0, [["the torch version", torch.__version__]]]
    store.append(f"safe_dist/{name}/roster", json.dumps(info) + "\n")
    while (state := json.loads(store.get(f"safe_dist/{name}/roll"))[0]) == "waiting":
        time.sleep(0.01)
    assert state == "unwatched"


def old_guards(rank, store):
    """These are `on_rank_zero` and `rank_zero_first(local=True)` in a job that is not watched."""
    token = ["token"]
    dist.broadcast_object_list(token, 0)
    meetings = f"safe_dist//meeting/{token[0]}"

    def hand_out(name, data):
        if rank:
            data = store.get(f"{meetings}/{name}").removeprefix(b"1 ")
            store.append(f"{meetings}/{name}-read", "1 \n")
        else:
            store.set(f"{meetings}/{name}", b"1 " + data)
            assert store.get(f"{meetings}/{name}-read") == b"1 \n"
        return data

    torch.save(rank + 7, saved := io.BytesIO())
    result = hand_out("0/result", b"+" + saved.getvalue())
    store.append(f"{meetings}/1/hosts", f"{rank} {socket.gethostname()}\n")
    assert hand_out("1/leaders", b"[0,0]") == b"[0,0]"
    assert hand_out("1/done-0", b"+") == b"+"
    return torch.load(io.BytesIO(result[1:]), weights_only=True)


@pytest.mark.parametrize("old", [0, 1])
@pytest.mark.parametrize("late", [False, True])
def test_one_rank_of_each_release(old, late):
    def body(rank, old, late):
        (dist.init_process_group if late or rank == old else safe_dist.init)("gloo")
        if rank == old:
            store = root = dist.distributed_c10d._get_default_store()
            while isinstance(root, dist.PrefixStore):
                root = root.underlying_store
            (answer_the_roll if rank else call_the_roll)(store if late else root)
            result = old_guards(rank, store)
        else:
            if late:
                safe_dist.install()
            result = safe_dist.on_rank_zero(lambda: rank + 7)()
            with safe_dist.rank_zero_first(local=True):
                pass
        dist.barrier()
        return result

    if late and not hasattr(dist.Store, "clone"):
        pytest.skip("on this torch, release 0.1.0 attaches outside the store's prefix")
    outcome = run(body, args=[old, late], start=None).healthy()
    assert outcome.results == [7, 7]
    assert (NOTICE in outcome.output) == (old == 1)  # Only rank 0 says it.
    assert "differs" not in outcome.output
